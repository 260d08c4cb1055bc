//! Ends a stream of text before a stop string, which may be spread over several pieces.

#[derive(Debug)]
pub(crate) struct StopStrings {
    stops: Vec<String>,
    /// What may turn out to be the start of a stop string.
    held: String,
    /// The index of the one that was found.
    found: Option<usize>,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.to_vec(), held: String::new(), found: None }
    }

    pub fn found(&self) -> Option<&str> {
        Some(&self.stops[self.found?])
    }

    /// The text that is now certain to come before any stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.found.is_some() {
            return String::new();
        }
        self.held.push_str(piece);
        let finds = self.stops.iter().enumerate().filter_map(|(index, stop)| Some((self.held.find(stop)?, index)));
        if let Some((start, index)) = finds.min() {
            self.found = Some(index);
            self.held.truncate(start);
            return self.finish();
        }
        let may_begin_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_begin_stop).unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }

    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_cutting_gives_the_text_before_the_stop(pieces in vec("[aé]{0,3}", 0..8), stop in "[aé]{1,4}") {
            let mut stream = StopStrings::new(std::slice::from_ref(&stop));
            let text = String::from_iter(pieces.iter().map(|piece| stream.push(piece))) + &stream.finish();
            let whole = pieces.concat();
            prop_assert_eq!(Some(&*text), whole.split(&stop).next());
            prop_assert_eq!(stream.found().is_some(), whole.contains(&stop));
        }
    }
}
