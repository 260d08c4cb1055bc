//! The variants that won on this device, and other measurements of it, kept between runs.

use std::{collections::BTreeMap, path::Path};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{
    disk_cache::CacheFile,
    variants::{Problem, Variant},
};
use crate::{Error, Result};

pub(super) struct Tuning {
    findings: RwLock<Findings>,
    file: Option<CacheFile>,
}

#[derive(Default, Serialize, Deserialize)]
struct Findings {
    winners: BTreeMap<String, Variant>,
    measurements: BTreeMap<String, f64>,
}

impl Tuning {
    pub fn load(file: Option<CacheFile>) -> Self {
        Self { findings: RwLock::new(saved(file.as_ref()).unwrap_or_default()), file }
    }

    /// The winner, if there is one and it is still a candidate, or else the default.
    pub fn choose(&self, problem: Problem, candidates: &[Variant]) -> Variant {
        let winner = self.findings.read().winners.get(&problem.to_string()).copied();
        winner.filter(|winner| candidates.contains(winner)).unwrap_or(candidates[0])
    }

    pub fn record(&self, problem: Problem, winner: Variant) -> Result<()> {
        self.change(|it| it.winners.extend([(problem.to_string(), winner)]))
    }

    pub fn remember(&self, key: &str, value: f64) -> Result<()> {
        self.change(|it| it.measurements.extend([(key.to_owned(), value)]))
    }

    pub fn recall(&self, key: &str) -> Option<f64> {
        self.findings.read().measurements.get(key).copied()
    }

    fn change(&self, change: impl FnOnce(&mut Findings)) -> Result<()> {
        let mut findings = self.findings.write();
        // Another process may have stored some since.
        if let Some(newer) = saved(self.file.as_ref()) {
            *findings = newer;
        }
        change(&mut findings);
        let json =
            serde_json::to_vec_pretty(&*findings).map_err(|error| Error::io("the tuning cache", error.into()))?;
        self.file.iter().try_for_each(|file| file.store(&json))
    }

    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|file| file.path.as_path())
    }
}

fn saved(file: Option<&CacheFile>) -> Option<Findings> {
    serde_json::from_slice(&file?.load()?).ok()
}
