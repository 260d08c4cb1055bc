//! Puts a case on a device, and runs it between guard bytes.

use std::collections::BTreeMap;

use super::{
    Case, Data,
    data::{PAGE_ROWS, POISON},
};
use crate::{
    Error, Result,
    backend::{
        BUFFER_ALIGNMENT, Backend, BatchProgram, Bindings, Buffer, Cache, CachePool, OneSequence, Pools, Shard,
        Transfer, cut_rows,
    },
};

const GUARD_BYTES: usize = BUFFER_ALIGNMENT;

/// A case on one device.
pub(crate) struct Fixture<'a> {
    backend: &'a dyn Backend,
    pub case: &'a Case,
    pub data: &'a Data,
    pub bindings: Bindings,
    /// For a batch of sequences.
    pub pools: Option<Pools>,
    /// Each cache and state, with what it holds before a run.
    histories: Vec<(Buffer, &'a [u8])>,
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
        bindings.context = case.context();
        bindings.cache_type = case.cache_type;
        let workspace =
            guarded(Pools::workspace_bytes(case.tokens, case.spans.len(), case.context().div_ceil(PAGE_ROWS)))?;
        let mut histories = Vec::new();
        let mut holding = |bytes: &'a [u8]| guarded(bytes.len()).inspect(|it| histories.push((it.clone(), bytes)));
        for (&number, bytes) in &data.states {
            bindings.states.insert(number, holding(bytes)?);
        }
        let mut caches = BTreeMap::new();
        let shards = if backend.capabilities().max_binding == usize::MAX { 1 } else { case.cache_shards };
        for (number, heads) in case.graph.caches() {
            let ring_rows = case.ring_rows(heads);
            let shard_rows = case.cache_rows(heads).div_ceil(shards).next_multiple_of(ring_rows.unwrap_or(PAGE_ROWS));
            let shard_bytes = shard_rows * case.cache_type.row_bytes(heads.cache_width());
            let [keys, values] = data.caches[&number].each_ref().map(|bytes| bytes.chunks(shard_bytes));
            let shards = keys.zip(values).map(|(keys, values)| Ok(Cache::new(holding(keys)?, holding(values)?)));
            caches.insert(number, CachePool { shards: shards.collect::<Result<_>>()?, shard_rows, ring_rows });
        }
        let span_rows = Vec::from_iter(case.spans.iter().map(|&(_, rows)| rows));
        let pools = match span_rows.len() {
            0 => {
                bindings.caches =
                    caches.into_iter().map(|(number, mut pool)| (number, pool.shards.remove(0))).collect();
                None
            }
            slots => Some(Pools { span_rows, page_rows: PAGE_ROWS, pages: case.pages(), slots, caches, workspace }),
        };
        let mut it = Self { backend, case, data, bindings, pools, histories, guards };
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

    /// With the backend's own choice of kernels.
    pub fn compile(&self) -> Result<Box<dyn BatchProgram>> {
        match &self.pools {
            Some(pools) => self.backend.compile_batched(&self.case.graph, &self.bindings, pools),
            None => Ok(Box::new(OneSequence(self.backend.compile(&self.case.graph, &self.bindings)?))),
        }
    }

    pub fn run_default(&self) -> Result<Vec<f32>> {
        self.run(&mut *self.compile()?)
    }

    /// Runs `program` on fresh caches and poisoned scratch, and returns its output and then its states. Fails
    /// if it wrote past a buffer.
    pub fn run(&self, program: &mut dyn BatchProgram) -> Result<Vec<f32>> {
        let Bindings { scratch, outputs, states, .. } = &self.bindings;
        let output = &outputs[0];
        for buffer in self.guards.iter().chain([scratch, output]).filter(|buffer| !buffer.is_empty()) {
            self.write(buffer, &vec![POISON; buffer.len()])?;
        }
        for (buffer, bytes) in &self.histories {
            self.write(buffer, bytes)?;
        }
        program.submit(&self.data.batch)?;
        program.wait()?;
        for guard in &self.guards {
            if self.read(guard)?.iter().any(|&byte| byte != POISON) {
                let (device, action) =
                    (self.backend.capabilities().name.clone(), format!("running {}", self.case.name));
                return Err(Error::Driver { device, action, reason: "a kernel wrote past its buffer".into() });
            }
        }
        let results = [output].into_iter().chain(states.values()).map(|buffer| self.read(buffer));
        Ok(bytemuck::pod_collect_to_vec(&results.collect::<Result<Vec<_>>>()?.concat()))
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
