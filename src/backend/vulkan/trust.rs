//! Tries each family of kernels against the CPU before its first use, and does without what the driver
//! gets wrong.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    VulkanBackend,
    disk_cache::CacheFile,
    hardware::{Feature, Hardware},
    lower::{Lowered, lower},
    physical::Physical,
    probe::{Probe, probes},
    schedule::Command,
    self_check::tolerance,
};
use crate::{
    Error, Result,
    backend::Backend,
    backend::{
        Bindings, Pools,
        check::{Data, Fixture, deviation},
        cpu::CpuBackend,
    },
    error::require,
    graph::Graph,
    threads,
};

/// A faulty kernel is far off. One that only rounds worse than most must not cost the user a feature.
const LENIENCE: f32 = 3.0;

/// By device and features, so that a process without a cache folder also tries each kernel only once.
static VERDICTS: Mutex<BTreeMap<String, Arc<Mutex<Verdict>>>> = Mutex::new(BTreeMap::new());

#[derive(Default, Serialize, Deserialize)]
struct Verdict {
    /// The features to do without, each with the probe that it failed.
    faulty: BTreeMap<Feature, String>,
    /// The probes that passed without them.
    passed: BTreeSet<String>,
}

pub(super) struct Trust {
    offered: Hardware,
    verdict: Arc<Mutex<Verdict>>,
    file: Option<CacheFile>,
}

impl Trust {
    pub fn load(physical: &Physical, cache_folder: Option<&Path>) -> Self {
        let key = format!("{} {:?}", physical.identity, physical.hardware);
        let file = cache_folder.map(|folder| CacheFile::new(folder, &key, "verdict"));
        let saved = || serde_json::from_slice(&file.as_ref()?.load()?).ok();
        let verdict =
            VERDICTS.lock().entry(key).or_insert_with(|| Arc::new(Mutex::new(saved().unwrap_or_default()))).clone();
        Self { offered: physical.hardware, verdict, file }
    }

    /// What the device offers, less what it has got wrong so far.
    pub fn hardware(&self) -> Hardware {
        self.offered.without(self.verdict.lock().faulty.keys().copied())
    }

    fn save(&self, verdict: &Verdict) {
        let (Some(file), Ok(json)) = (&self.file, serde_json::to_vec_pretty(verdict)) else { return };
        if let Err(error) = file.store(&json) {
            tracing::debug!("the verdict on the kernels was not saved: {error}");
        }
    }
}

impl VulkanBackend {
    /// The features that it does without, each with the reason: known quirks, and faults that were found.
    pub(crate) fn avoided_features(&self) -> Vec<String> {
        let known = self.device.physical.traits.quirks().map(|quirk| format!("{}: {}", quirk.feature, quirk.reason));
        let verdict = self.trust.verdict.lock();
        let found = verdict.faulty.iter().map(|(feature, probe)| format!("{feature}: the driver got {probe} wrong"));
        known.chain(found).collect()
    }

    /// Lowers `graph` onto kernels that have all given right results on this device.
    pub(super) fn lower_onto_trusted_kernels(
        &self,
        graph: &Graph,
        bindings: &Bindings,
        pools: Option<&Pools>,
    ) -> Result<Lowered> {
        let is_supported = graph.nodes().iter().all(|node| self.supports_op(&node.op));
        require!(is_supported, "{} cannot read an n-gram table; leave that to the CPU", self.device.name);
        let mut verdict = self.trust.verdict.lock();
        loop {
            let hardware = self.trust.offered.without(verdict.faulty.keys().copied());
            let mut choices = Vec::new();
            let lowered = lower(graph, bindings, pools, hardware, &mut |problem| {
                let variant = self.tuning.choose(problem, &hardware.candidates(problem));
                choices.push((problem, variant));
                variant
            })?;
            let mut untried =
                probes(bindings.tokens, &choices, lowered.commands.iter().filter_map(Command::as_dispatch));
            untried.retain(|name, _| !verdict.passed.contains(name));
            if untried.is_empty() || self.device.physical.traits.only_compiles() {
                return Ok(lowered);
            }
            self.judge(untried, hardware, &mut verdict)?;
            self.trust.save(&verdict);
        }
    }

    /// Runs the probes. If any fails, the features that the first of those needs gone are given up.
    fn judge(&self, probes: BTreeMap<String, Probe>, hardware: Hardware, verdict: &mut Verdict) -> Result<()> {
        let _span = tracing::info_span!("try kernels", probes = probes.len()).entered();
        let outcomes = threads::share_out(probes.values(), |&probe| self.passes(probe, hardware));
        let outcomes = outcomes.into_iter().collect::<Result<Vec<bool>>>()?;
        let Some(((name, &probe), _)) = probes.iter().zip(outcomes).find(|(_, passed)| !passed) else {
            verdict.passed.extend(probes.into_keys());
            return Ok(());
        };
        let device = &self.device.name;
        let Some(blamed) = self.blame(probe, hardware)? else {
            let reason = format!("even the plainest kernel gets {name} wrong (the self-check shows more)");
            return Err(Error::driver(device, "trying its kernels", reason));
        };
        let features = Vec::from_iter(blamed.iter().map(Feature::to_string)).join(" and ");
        tracing::warn!("{device} gets {name} wrong, so it runs without {features}; a newer driver may be faster");
        verdict.faulty.extend(blamed.into_iter().map(|feature| (feature, name.clone())));
        // The other kernels change with the features.
        verdict.passed.clear();
        Ok(())
    }

    /// What must go for `probe` to pass: one feature if that is enough, and as few as can be otherwise.
    fn blame(&self, probe: Probe, hardware: Hardware) -> Result<Option<Vec<Feature>>> {
        let present = Vec::from_iter(Feature::ALL.into_iter().filter(|&it| hardware.without([it]) != hardware));
        let passes_without = |features: &[Feature]| self.passes(probe, hardware.without(features.iter().copied()));
        for &feature in &present {
            if passes_without(&[feature])? {
                return Ok(Some(vec![feature]));
            }
        }
        if present.len() < 2 || !passes_without(&present)? {
            return Ok(None);
        }
        // Each comes back if the probe allows it, from the one that is missed most.
        let mut blamed = present.clone();
        for feature in present.into_iter().rev() {
            let others = Vec::from_iter(blamed.iter().copied().filter(|&it| it != feature));
            if !others.is_empty() && passes_without(&others)? {
                blamed = others;
            }
        }
        Ok(Some(blamed))
    }

    fn passes(&self, probe: Probe, hardware: Hardware) -> Result<bool> {
        for case in probe.subject.cases(probe.tokens)? {
            let data = Data::new(&case);
            let expected = Fixture::new(&CpuBackend::reference(), &case, &data)?.run_default()?;
            let fixture = Fixture::new(self, &case, &data)?;
            let mut used = Vec::new();
            let program = self.compile_with(&fixture, hardware, &mut |own| {
                let problem = probe.problem.unwrap_or(own);
                let variant = self.tuning.choose(problem, &hardware.candidates(problem));
                used.push(variant);
                variant
            });
            match program.and_then(|mut program| fixture.run(&mut *program)) {
                Ok(found) if deviation(&found, &expected) <= LENIENCE * tolerance(&case, &used) => {}
                // A kernel that does not compile, or writes past its buffer, is as faulty as a wrong one.
                Ok(_) | Err(Error::Driver { .. }) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}
