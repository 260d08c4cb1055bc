//! The sizes and constants that decoder architectures share.

use super::settings::Settings;
use crate::{Result, graph::Heads};

const MAX_LAYERS: usize = 4096;
pub(super) const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(super) struct Config {
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: Heads,
    pub epsilon: f32,
    pub context: usize,
}

impl Config {
    /// For the layer that `settings` are at.
    pub fn read(settings: &Settings<'_>) -> Result<Self> {
        let size = |key, default| settings.size(key, default, MAX_SIZE);
        let width = size("embedding_length", None)?;
        let queries = size("attention.head_count", None)?;
        let keys = size("attention.head_count_kv", Some(queries))?;
        let head_size = size("attention.key_length", Some(width / queries))?;
        let epsilon = settings.get("attention.layer_norm_epsilon")?;
        Ok(Self {
            layers: settings.size("block_count", None, MAX_LAYERS)?,
            width,
            hidden: size("feed_forward_length", settings.get("expert_feed_forward_length")?)?,
            heads: Heads::new(queries, keys, head_size),
            epsilon: settings.positive("attention.layer_norm_rms_epsilon", epsilon)? as f32,
            context: size("context_length", Some(4096))?,
        })
    }
}
