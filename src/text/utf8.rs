//! Joins the bytes of tokens into text, when a character may span several.

#[derive(Debug, Default)]
pub(crate) struct Utf8Stream {
    /// The start of a character whose end has not come.
    held: Vec<u8>,
}

impl Utf8Stream {
    /// The characters that `bytes` complete. Bytes that can be part of none become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete = self.held.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.held.drain(..complete).as_slice()).into_owned()
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_character_comes_out_with_its_last_byte() {
        let mut stream = Utf8Stream::default();
        let pieces = Vec::from_iter("a🦀é".bytes().map(|byte| stream.push(&[byte])));
        assert_eq!(pieces, ["a", "", "", "", "🦀", "", "é"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_cutting_gives_the_text_of_the_whole(tokens in vec(vec(prop_oneof![0x61u8..0x63, 0x80u8..0xa0, 0xc2u8..0xf8], 0..4), 0..20)) {
            let mut stream = Utf8Stream::default();
            let text = String::from_iter(tokens.iter().map(|token| stream.push(token))) + &stream.finish();
            prop_assert_eq!(text, String::from_utf8_lossy(&tokens.concat()).into_owned());
        }
    }
}
