//! Makes up the data of a case, puts it on a device, and runs it between guard bytes.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::Case;
use crate::{
    Error, Result,
    backend::{BUFFER_ALIGNMENT, Backend, Bindings, Buffer, Cache, Program, Shard, Step, Transfer, cpu},
    graph::Op,
    plan::cut_rows,
};

const GUARD_BYTES: usize = BUFFER_ALIGNMENT;
/// As a number of any format this is NaN, so reading what nothing wrote shows.
const POISON: u8 = 0xff;

/// A case's numbers, the same for every backend.
pub(crate) struct Data {
    pub weights: BTreeMap<usize, Vec<u8>>,
    pub input: Vec<f32>,
    tokens: Vec<u32>,
    /// Keys and values of the earlier positions.
    caches: BTreeMap<usize, [Vec<u8>; 2]>,
}

impl Data {
    pub fn new(case: &Case) -> Self {
        let mut random = Rng::with_seed(1);
        let mut weights = BTreeMap::new();
        let mut vocabulary = u32::MAX;
        for node in case.graph.nodes() {
            for weight in node.op.weights() {
                // Products keep the size of their inputs, as in a trained model.
                let multiplies = matches!(node.op, Op::MatMul { .. } | Op::Mixture { .. });
                let size = if multiplies { 3.0 / (weight.columns as f32).sqrt() } else { 2.0 };
                let size = case.subnormal_scales.then(|| weight.dtype.subnormal_size()).flatten().unwrap_or(size);
                weights.insert(weight.id, weight.dtype.random_weights(weight.rows * weight.columns, size, &mut random));
            }
            if let Op::Embed { vocabulary: size, .. } = node.op {
                vocabulary = vocabulary.min(size as u32);
            }
        }
        let tokens = (0..case.tokens).map(|_| random.u32(..vocabulary)).collect();
        // A thousand levels, so that top-k meets ties.
        let mut numbers =
            |count, size: f32| Vec::from_iter((0..count).map(|_| random.i32(-500..500) as f32 / 500.0 * size));
        let input = numbers(case.tokens * case.graph.input_widths().sum::<usize>(), case.magnitude);
        let caches = case.graph.caches().map(|(number, heads)| {
            let (width, row_bytes) = (heads.cache_width(), case.cache_type.row_bytes(heads.cache_width()));
            let mut history = || {
                let mut bytes = vec![POISON; heads.cache_rows(context(case), case.tokens) * row_bytes];
                for row in bytes.chunks_mut(row_bytes).take(case.position) {
                    cpu::encode_cache_row(case.cache_type, &numbers(width, 2.0), row);
                }
                bytes
            };
            (number, [history(), history()])
        });
        Self { weights, caches: caches.collect(), input, tokens }
    }
}

/// Room beyond the step, which stays poisoned.
fn context(case: &Case) -> usize {
    case.position + case.tokens + 5
}

/// A case on one device.
pub(crate) struct Fixture<'a> {
    backend: &'a dyn Backend,
    case: &'a Case,
    data: &'a Data,
    pub bindings: Bindings,
    /// What follows the scratch, the output and each cache.
    guards: Vec<Buffer>,
}

impl<'a> Fixture<'a> {
    pub fn new(backend: &'a dyn Backend, case: &'a Case, data: &'a Data) -> Result<Self> {
        let mut guards = Vec::new();
        let mut guarded = |bytes: usize| {
            let whole = backend.allocate(bytes.next_multiple_of(16) + GUARD_BYTES)?;
            guards.push(whole.slice(bytes.next_multiple_of(16), GUARD_BYTES)?);
            whole.slice(0, bytes)
        };
        let scratch = guarded(backend.scratch_bytes(&case.graph, case.tokens))?;
        let mut bindings = Bindings::new(case.tokens, scratch, guarded(4 * case.tokens * case.graph.output_width())?);
        (bindings.context, bindings.cache_type) = (context(case), case.cache_type);
        for (&number, [keys, values]) in &data.caches {
            bindings.caches.insert(number, Cache::new(guarded(keys.len())?, guarded(values.len())?));
        }
        let mut it = Self { backend, case, data, bindings, guards };
        let mut unread = &data.input[..];
        for width in case.graph.input_widths() {
            let input;
            (input, unread) = unread.split_at(case.tokens * width);
            let buffer = it.store(bytemuck::cast_slice(input), 0)?;
            it.bindings.inputs.push(buffer);
        }
        let grains = case.graph.grains();
        for weight in case.graph.weights() {
            let row_bytes = weight.row_bytes();
            // Sizes that differ from weight to weight, so that a gate and its `up` are cut unlike.
            let limit = case
                .shard_rows
                .saturating_add(weight.id)
                .saturating_mul(row_bytes)
                .min(backend.capabilities().max_shard());
            let shards = cut_rows(weight, 0..weight.rows, grains.of(weight), limit).map(|rows| {
                let bytes = &data.weights[&weight.id][rows.start * row_bytes..rows.end * row_bytes];
                Ok(Shard::new(rows, it.store(bytes, if weight.rows > 1 { case.misalignment } else { 0 })?))
            });
            let shards = shards.collect::<Result<_>>()?;
            it.bindings.weights.insert(weight.id, shards);
        }
        Ok(it)
    }

    pub fn step(&self) -> Step<'a> {
        Step::new(self.case.position, &self.data.tokens)
    }

    /// The result of the backend's own choice of kernels.
    pub fn run_default(&self) -> Result<Vec<f32>> {
        self.run(&mut *self.backend.compile(&self.case.graph, &self.bindings)?)
    }

    /// Runs `program` on fresh caches and poisoned scratch. Fails if it wrote past a buffer.
    pub fn run(&self, program: &mut dyn Program) -> Result<Vec<f32>> {
        let Bindings { scratch, outputs, caches, .. } = &self.bindings;
        let output = &outputs[0];
        for buffer in self.guards.iter().chain([scratch, output]).filter(|buffer| !buffer.is_empty()) {
            self.write(buffer, &vec![POISON; buffer.len()])?;
        }
        for (cache, [keys, values]) in caches.values().zip(self.data.caches.values()) {
            self.write(&cache.keys, keys).and_then(|()| self.write(&cache.values, values))?;
        }
        program.submit(self.step())?;
        program.wait()?;
        for guard in &self.guards {
            if self.read(guard)?.iter().any(|&byte| byte != POISON) {
                let (device, action) =
                    (self.backend.capabilities().name.clone(), format!("running {}", self.case.name));
                return Err(Error::Driver { device, action, reason: "a kernel wrote past its buffer".into() });
            }
        }
        Ok(bytemuck::pod_collect_to_vec(&self.read(output)?))
    }

    fn store(&self, bytes: &[u8], offset: usize) -> Result<Buffer> {
        let buffer = self.backend.allocate(offset + bytes.len())?.slice(offset, bytes.len())?;
        self.write(&buffer, bytes).map(|()| buffer)
    }

    fn write(&self, buffer: &Buffer, bytes: &[u8]) -> Result<()> {
        let staging = self.backend.allocate_host(bytes.len())?;
        staging.host()?.write()?.copy_from_slice(bytes);
        self.backend.copy(&[Transfer::new(staging, buffer)?])?.wait()
    }

    fn read(&self, buffer: &Buffer) -> Result<Vec<u8>> {
        let staging = self.backend.allocate_host(buffer.len())?;
        self.backend.copy(&[Transfer::new(buffer.clone(), &staging)?])?.wait()?;
        Ok(staging.host()?.read()?.to_vec())
    }
}

/// The largest difference, as a share of the largest expected number. NaN gives infinity.
pub(crate) fn deviation(found: &[f32], expected: &[f32]) -> f32 {
    let scale = expected.iter().fold(f32::MIN_POSITIVE, |peak, it| peak.max(it.abs()));
    let differences = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs() / scale);
    differences.fold(0.0, |worst, it| if it.is_nan() { f32::INFINITY } else { it.max(worst) })
}
