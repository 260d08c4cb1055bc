//! The variants that won on this device, kept between runs.

use std::{collections::BTreeMap, path::Path};

use parking_lot::RwLock;

use super::{
    disk_cache::CacheFile,
    variants::{Problem, Variant},
};
use crate::{Error, Result};

pub(super) struct Tuning {
    winners: RwLock<BTreeMap<String, Variant>>,
    file: Option<CacheFile>,
}

impl Tuning {
    pub fn load(file: Option<CacheFile>) -> Self {
        let saved = file.as_ref().and_then(CacheFile::load).and_then(|json| serde_json::from_slice(&json).ok());
        Self { winners: RwLock::new(saved.unwrap_or_default()), file }
    }

    /// The winner, if there is one and it is still a candidate, or else the default.
    pub fn choose(&self, problem: Problem, candidates: &[Variant]) -> Variant {
        let winner = self.winners.read().get(&problem.to_string()).copied();
        winner.filter(|winner| candidates.contains(winner)).unwrap_or(candidates[0])
    }

    pub fn record(&self, problem: Problem, winner: Variant) -> Result<()> {
        let mut winners = self.winners.write();
        winners.insert(problem.to_string(), winner);
        let json = serde_json::to_vec_pretty(&*winners).map_err(|error| Error::io("the tuning cache", error.into()))?;
        self.file.iter().try_for_each(|file| file.store(&json))
    }

    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|file| file.path.as_path())
    }
}
