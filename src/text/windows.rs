//! Encodes a long text in overlapping windows. At once, an encoder takes over a hundred times its size.
//!
//! A window's first and last tokens are spoilt by its edges. So the overlap is also encoded alone: if its
//! middle agrees with both windows, they are joined there. This needs to know nothing of the encoder.

use tokenizers::Result;

use super::tokenizer::Encoder;

const WINDOW: usize = 64 << 10;
const OVERLAP: usize = 4 << 10;
/// In a run of digits or of one letter, where tokens fall depends on where the window starts. So this many
/// starts are tried.
const STARTS: usize = 256;

struct Window {
    start: usize,
    end: usize,
    tokens: Vec<u32>,
    /// How many of the tokens the window before has accounted for.
    taken: usize,
}

pub(super) fn encode(encoder: &dyn Encoder, text: &str) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    let mut window = Window::new(encoder, text, 0, WINDOW)?;
    while window.end < text.len() {
        window = match window.next(encoder, text)? {
            Some((kept, next)) => {
                tokens.extend(&window.tokens[window.taken..kept]);
                next
            }
            None => Window { taken: window.taken, ..Window::new(encoder, text, window.start, 2 * window.len())? },
        };
    }
    tokens.extend(window.tokens.iter().skip(window.taken));
    Ok(tokens)
}

impl Window {
    fn new(encoder: &dyn Encoder, text: &str, start: usize, len: usize) -> Result<Self> {
        let end = (start + len..text.len()).find(|&end| text.is_char_boundary(end)).unwrap_or(text.len());
        Ok(Self { start, end, tokens: encoder.encode(&text[start..end])?, taken: 0 })
    }

    fn len(&self) -> usize {
        self.end - self.start
    }

    /// How many of this window's tokens hold, and the window that goes on from there.
    fn next(&self, encoder: &dyn Encoder, text: &str) -> Result<Option<(usize, Self)>> {
        let starts = (self.end - OVERLAP..self.end).filter(|&start| text.is_char_boundary(start));
        for start in starts.take(STARTS) {
            let overlap = encoder.encode(&text[start..self.end])?;
            let quarter = overlap.len() / 4;
            if quarter == 0 || !self.tokens[self.taken.min(self.tokens.len())..].ends_with(&overlap[quarter..]) {
                continue;
            }
            let next = Self::new(encoder, text, start, WINDOW)?;
            let agrees = next.tokens.starts_with(&overlap[..3 * quarter]);
            let kept = self.tokens.len() - (overlap.len() - 2 * quarter);
            return Ok(agrees.then_some((kept, Self { taken: 2 * quarter, ..next })));
        }
        Ok(None)
    }
}
