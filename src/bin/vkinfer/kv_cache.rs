//! The flags that say how keys and values are stored.

use clap::ValueEnum;
use vkinfer::backend::CacheType;

/// From the least precise to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum CacheName {
    #[value(name = "q4_0")]
    Q4_0,
    #[value(name = "q8_0")]
    Q8_0,
    F16,
}

#[derive(clap::Args, Clone)]
pub struct CacheArgs {
    /// How keys and values are stored [default: f16]
    #[arg(long, value_name = "TYPE", help_heading = "Placement")]
    cache_type: Option<CacheName>,
    /// The same; of two types, the more precise is used for both
    #[arg(long, value_name = "TYPE", help_heading = "Placement")]
    cache_type_k: Option<CacheName>,
    /// The same
    #[arg(long, value_name = "TYPE", help_heading = "Placement")]
    cache_type_v: Option<CacheName>,
}

impl CacheArgs {
    pub fn cache_type(&self) -> CacheType {
        match self.cache_type.max(self.cache_type_k).max(self.cache_type_v) {
            Some(CacheName::Q4_0) => CacheType::Q4_0,
            Some(CacheName::Q8_0) => CacheType::Q8_0,
            Some(CacheName::F16) | None => CacheType::F16,
        }
    }

    /// Says so if keys and values were asked to differ.
    pub fn notice(&self) -> Option<String> {
        let differ = self.cache_type_k.or(self.cache_type) != self.cache_type_v.or(self.cache_type);
        differ.then(|| format!("keys and values share one type, so both are stored as {:?}", self.cache_type()))
    }
}
