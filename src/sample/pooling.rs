//! One vector for a text, from the last hidden states of its tokens.

use serde_json::Value as Json;

use super::check_finite;
use crate::{Result, format::Index};

/// Whose hidden states make the vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pooling {
    Mean,
    First,
    Last,
}

/// What a model's files say about its embeddings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Embedder {
    pub pooling: Pooling,
    /// The token that its tokenizer appends to a text, and whose state is then the last.
    pub end_token: Option<u32>,
}

impl Embedder {
    /// Where the files are silent it is the last token, the only one that has seen the whole text.
    pub fn read(index: &Index, architecture: &str) -> Result<Self> {
        let Some(folder) = &index.folder else {
            let metadata = &index.metadata;
            let pooling = match metadata.get::<usize>(&format!("{architecture}.pooling_type")) {
                Ok(Some(1)) => Pooling::Mean,
                Ok(Some(2)) => Pooling::First,
                _ => Pooling::Last,
            };
            // The tokenizer reports what is wrong with its keys.
            let adds_end = matches!(metadata.get("tokenizer.ggml.add_eos_token"), Ok(Some(true)));
            let end_token = metadata.get::<usize>("tokenizer.ggml.eos_token_id").ok().flatten().filter(|_| adds_end);
            return Ok(Self { pooling, end_token: end_token.and_then(|token| token.try_into().ok()) });
        };
        // Only a folder of sentence-transformers has this, so no other pays for reading its tokenizer.
        let Some(modes) = folder.json::<Json>("1_Pooling/config.json")? else {
            return Ok(Self { pooling: Pooling::Last, end_token: None });
        };
        let pooling = match (modes["pooling_mode_mean_tokens"] == true, modes["pooling_mode_cls_token"] == true) {
            (true, _) => Pooling::Mean,
            (false, true) => Pooling::First,
            (false, false) => Pooling::Last,
        };
        let tokenizer = folder.json::<Json>("tokenizer.json")?.unwrap_or_default();
        let steps = tokenizer["post_processor"]["processors"].as_array().into_iter().flatten();
        let end_token = steps.chain([&tokenizer["post_processor"]]).find_map(|step| {
            let name = step["single"].as_array()?.last()?["SpecialToken"]["id"].as_str()?;
            step["special_tokens"][name]["ids"][0].as_u64()?.try_into().ok()
        });
        Ok(Self { pooling, end_token })
    }
}

/// The sum of some hidden states.
#[derive(Debug, Default)]
pub(crate) struct Pool(Vec<f64>);

impl Pool {
    pub fn add(&mut self, state: &[f32]) {
        self.0.resize(state.len(), 0.0);
        self.0.iter_mut().zip(state).for_each(|(sum, &number)| *sum += f64::from(number));
    }

    /// The sum, scaled to a length of one.
    pub fn normalised(&self) -> Result<Vec<f32>> {
        let length = self.0.iter().map(|sum| sum * sum).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let vector = Vec::from_iter(self.0.iter().map(|sum| (sum / length) as f32));
        check_finite(&vector).map(|()| vector)
    }
}
