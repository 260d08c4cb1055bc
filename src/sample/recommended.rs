//! The sampling that a model's makers recommend.

use serde_json::Value as Json;

use super::Sampling;
use crate::format::Index;

type Setter = fn(&mut Sampling, f64);

/// The key after `general.sampling.` in a GGUF, the key in `generation_config.json`, and the setting.
/// A folder's `repetition_penalty` is not among them: it covers the whole text, and no GGUF gets it.
const SETTINGS: [(&str, &str, Setter); 6] = [
    ("temp", "temperature", |it, number| it.temperature = number as f32),
    ("top_k", "top_k", |it, number| it.top_k = number as usize),
    ("top_p", "top_p", |it, number| it.top_p = number as f32),
    ("min_p", "min_p", |it, number| it.min_p = number as f32),
    ("penalty_repeat", "penalty_repeat", |it, number| it.repeat_penalty = number as f32),
    ("penalty_last_n", "penalty_last_n", |it, number| {
        it.penalty_window = if number < 0.0 { usize::MAX } else { number as usize }
    }),
];

impl Sampling {
    /// Bad advice is no reason to refuse a model. The tokenizer reports a damaged `generation_config.json`.
    pub(crate) fn recommended(index: &Index) -> Self {
        let config = index.folder.as_ref().and_then(|folder| folder.json::<Json>("generation_config.json").ok()?);
        let mut sampling = Self::default();
        for (gguf_key, json_key, set) in SETTINGS {
            let number = match &config {
                Some(config) => config[json_key].as_f64(),
                None => index.metadata.get(&format!("general.sampling.{gguf_key}")).ok().flatten(),
            };
            let mut changed = sampling.clone();
            number.into_iter().for_each(|number| set(&mut changed, number));
            match changed.check() {
                Ok(()) => sampling = changed,
                Err(error) => tracing::info!("ignoring the advice of {}: {error}", index.metadata.file),
            }
        }
        sampling
    }
}
