//! The sizes and constants that decoder architectures share.

use crate::{
    Error, Result,
    format::{FromValue, Metadata},
    graph::Heads,
};

const MAX_LAYERS: usize = 4096;
const MAX_SIZE: usize = 1 << 24;

/// The metadata under an architecture's prefix.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    pub architecture: &'static str,
    pub metadata: &'a Metadata,
}

impl<'a> Settings<'a> {
    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&format!("{}.{key}", self.architecture))
    }

    /// A size from 1 to `most`. Without a default the key is required.
    pub fn size(&self, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
        match self.get(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => Err(self.invalid(key, format!("is {size}, outside 1 to {most}"))),
            None => Err(self.invalid(key, "is missing".into())),
        }
    }

    /// A number above zero. Without a default the key is required.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        match self.get(key)?.or(default) {
            Some(number) if number > 0.0 => Ok(number),
            Some(number) => Err(self.invalid(key, format!("is {number}, not above zero"))),
            None => Err(self.invalid(key, "is missing".into())),
        }
    }

    /// Refuses a setting that would change the arithmetic, unless it has its neutral value.
    pub fn only<T: FromValue<'a> + PartialEq + std::fmt::Debug>(&self, key: &str, neutral: T) -> Result<()> {
        match self.get::<T>(key)? {
            Some(value) if value != neutral => Err(self.unsupported(key, value)),
            _ => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str, value: impl std::fmt::Debug) -> Error {
        let problem =
            format!("the setting {}.{key} = {value:?} is not supported; use another model", self.architecture);
        Error::unsupported(&self.metadata.file, problem)
    }

    fn invalid(&self, key: &str, problem: String) -> Error {
        self.metadata.invalid(format!("the setting {}.{key} {problem}", self.architecture))
    }
}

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
    pub fn read(settings: Settings<'_>) -> Result<Self> {
        let size = |key, default| settings.size(key, default, MAX_SIZE);
        let width = size("embedding_length", None)?;
        let queries = size("attention.head_count", None)?;
        let keys = size("attention.head_count_kv", Some(queries))?;
        let head_size = size("attention.key_length", Some(width / queries))?;
        settings.only("attention.value_length", head_size)?;
        settings.only("attention.causal", true)?;
        settings.only("attention.max_alibi_bias", 0.0)?;
        settings.only("attention.clamp_kqv", 0.0)?;
        settings.only("hidden_activation", "silu")?;
        settings.only("expert_count", 0usize)?;
        Ok(Self {
            layers: settings.size("block_count", None, MAX_LAYERS)?,
            width,
            hidden: size("feed_forward_length", None)?,
            heads: Heads::new(queries, keys, head_size),
            epsilon: settings.positive("attention.layer_norm_rms_epsilon", None)? as f32,
            context: size("context_length", Some(4096))?,
        })
    }
}
