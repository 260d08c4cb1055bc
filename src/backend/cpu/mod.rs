//! The CPU backend: vector kernels on all processors, or plain arithmetic to check kernels against.

mod cache;
mod ceilings;
mod columns;
mod convolution;
mod fast;
mod kernels;
mod matrix;
mod ngrams;
mod recurrence;
mod reference;
#[cfg(test)]
mod tests;
mod workers;

use std::{collections::BTreeSet, fmt, sync::Arc};

pub(super) use cache::encode_cache_row;
use parking_lot::Mutex;

use self::{
    fast::{Context, Workspace},
    kernels::Isa,
    matrix::{Matrix, Stacks},
    workers::{Team, Workers},
};
use super::{
    Backend, Batch, BatchLimits, BatchProgram, Bindings, Buffer, CacheType, Capabilities, Pending, Pools, Program,
    Span, Step, StepLimits, Transfer,
};
use crate::{
    HostRegion, Result,
    error::require,
    graph::{Adjustment, Experts, Graph, Op, Value, Weight},
    host::os,
    units::KIB,
};

/// One thread reads this much in the time that it takes to wake the others, and then the caller again.
const BRIEF_BYTES: usize = 512 * KIB;

/// Runs graphs on this machine's processors, reading weights where they lie.
///
/// Results depend neither on the number of threads nor on how weights are cut into shards.
pub struct CpuBackend {
    capabilities: Capabilities,
    workers: Arc<Workers>,
    /// `None` for the reference.
    isa: Option<Isa>,
    /// Those not in use. There are as many as steps have run at once.
    workspaces: Arc<Mutex<Vec<Workspace>>>,
}

impl CpuBackend {
    /// The CPU, as one device, with a thread for each processor. All such backends share the threads.
    ///
    /// The inputs of quantised weights are rounded to 8 bits, with a scale for every 32.
    pub fn new() -> Self {
        Self::with(Workers::shared(), Some(Isa::best()))
    }

    /// Like [`new`](Self::new), with this many threads of its own, and at least one.
    pub fn with_threads(threads: usize) -> Self {
        Self::with(Workers::new(threads), Some(Isa::best()))
    }

    /// Computes each operation by its definition, in `f32`: slow, and the yardstick for all kernels.
    pub fn reference() -> Self {
        Self::with(Workers::shared(), None)
    }

    fn runner(&self, graph: &Graph, bindings: &Bindings, pools: Option<&Pools>) -> CpuProgram {
        CpuProgram {
            graph: graph.clone(),
            bindings: bindings.clone(),
            pools: pools.cloned(),
            expiring: expiring(graph),
            is_brief: is_brief(graph, bindings.tokens),
            workers: self.workers.clone(),
            isa: self.isa,
            workspaces: self.workspaces.clone(),
        }
    }

    fn with(workers: Arc<Workers>, isa: Option<Isa>) -> Self {
        let capabilities = Capabilities { unified_memory: true, import_alignment: Some(1), ..Capabilities::new("CPU") };
        Self { capabilities, workers, isa, workspaces: Arc::default() }
    }
}

impl fmt::Debug for CpuBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuBackend").field("workers", &self.workers).field("isa", &self.isa).finish_non_exhaustive()
    }
}

impl Default for CpuBackend {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for CpuBackend {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn supports_op(&self, _: &Op) -> bool {
        true
    }

    fn supports_cache(&self, _: CacheType) -> bool {
        true
    }

    fn free_memory(&self) -> usize {
        os::available_memory()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_host(bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<Buffer> {
        self.import(&HostRegion::allocate(bytes, 1)?.slice(0, bytes)?)
    }

    fn import(&self, region: &HostRegion) -> Result<Buffer> {
        Ok(Buffer::on_host(Arc::new(()), region.clone()))
    }

    fn copy(&self, transfers: &[Transfer]) -> Result<Box<dyn Pending>> {
        for Transfer { from, to } in transfers {
            to.host()?.copy_from(from.host()?)?;
        }
        Ok(Box::new(Done))
    }

    /// Values live on the heap, each for as long as it is needed.
    fn scratch_bytes(&self, _: &Graph, _: usize) -> usize {
        0
    }

    fn compile(&self, graph: &Graph, bindings: &Bindings) -> Result<Box<dyn Program>> {
        let limits = bindings.check(graph, &self.capabilities, 0)?;
        Ok(Box::new(Checked { program: self.runner(graph, bindings, None), limits }))
    }

    fn supports_batches(&self) -> bool {
        true
    }

    fn compile_batched(&self, graph: &Graph, bindings: &Bindings, pools: &Pools) -> Result<Box<dyn BatchProgram>> {
        let limits = pools.check(graph, bindings, &self.capabilities, 0)?;
        require!(pools.caches.values().all(|pool| pool.shards.len() == 1), "the CPU takes each cache in one shard");
        Ok(Box::new(Checked { program: self.runner(graph, bindings, Some(pools)), limits }))
    }
}

/// Whether a step touches too few bytes to be worth more threads. The cost of attention is not known here, so a graph
/// with a cache never counts.
fn is_brief(graph: &Graph, tokens: usize) -> bool {
    let weights: usize = graph.weights().iter().map(Weight::bytes).sum();
    let values: usize = graph.nodes().iter().map(|node| 4 * node.width).sum();
    !graph.is_positional() && tokens.saturating_mul(weights + values) <= BRIEF_BYTES
}

/// For each node, the values that it is the last to read. Outputs never expire.
fn expiring(graph: &Graph) -> Vec<Vec<Value>> {
    let mut needed = BTreeSet::from_iter(graph.outputs().iter().copied());
    let mut expiring = vec![Vec::new(); graph.nodes().len()];
    for value in graph.values().rev() {
        expiring[value.index()].extend(graph.node(value).op.inputs().into_iter().filter(|&input| needed.insert(input)));
    }
    expiring
}

struct Done;

impl Pending for Done {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

struct CpuProgram {
    graph: Graph,
    bindings: Bindings,
    pools: Option<Pools>,
    expiring: Vec<Vec<Value>>,
    /// Whether the caller's thread is done with it before others could be woken.
    is_brief: bool,
    workers: Arc<Workers>,
    isa: Option<Isa>,
    workspaces: Arc<Mutex<Vec<Workspace>>>,
}

/// A program, with what its steps or its batches must keep to.
struct Checked<L> {
    program: CpuProgram,
    limits: L,
}

impl<L: Send> Pending for Checked<L> {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Program for Checked<StepLimits> {
    fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.limits.check(step)?;
        let span = Span { position: step.position, rows: self.program.bindings.tokens, ..Span::default() };
        self.program.run(&Batch { tokens: step.tokens.to_vec(), spans: vec![span] })
    }
}

impl BatchProgram for Checked<BatchLimits> {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.limits.check(batch)?;
        self.program.run(batch)
    }
}

/// The position of each row.
fn positions(batch: &Batch) -> impl Iterator<Item = usize> {
    batch.spans.iter().flat_map(|span| span.position..span.end())
}

impl CpuProgram {
    fn run(&self, batch: &Batch) -> Result<()> {
        let Some(isa) = self.isa else { return reference::run(self, batch) };
        let mut workspace = self.workspaces.lock().pop().unwrap_or_default();
        let mut step = |team: Team| workspace.run(Context { team, isa }, self, batch);
        let outcome = if self.is_brief { step(Team::ALONE) } else { self.workers.run(step) };
        self.workspaces.lock().push(workspace);
        outcome
    }

    fn matrix(&self, weight: Weight) -> Result<Matrix> {
        Matrix::borrow(weight, &self.bindings.weights[&weight.id])
    }

    /// Decoded, if there is one.
    fn vector(&self, weight: Option<Weight>) -> Result<Option<Vec<f32>>> {
        weight.map(|weight| Ok(self.matrix(weight)?.row(0))).transpose()
    }

    fn stacks(&self, experts: Experts) -> Result<Stacks> {
        let with_table = |adjustment: Adjustment| Ok::<_, crate::Error>((adjustment, self.matrix(adjustment.table())?));
        Ok(Stacks {
            gate: self.matrix(experts.gate)?,
            up: self.matrix(experts.up)?,
            down: self.matrix(experts.down)?,
            inner: experts.inner.map(with_table).transpose()?,
            outer: experts.outer.map(with_table).transpose()?,
        })
    }

    fn write_outputs(&self, values: &[Vec<f32>]) -> Result<()> {
        for (value, buffer) in self.graph.outputs().iter().zip(&self.bindings.outputs) {
            let output: &[u8] = bytemuck::cast_slice(&values[value.index()]);
            buffer.host()?.slice(0, output.len())?.write()?.copy_from_slice(output);
        }
        Ok(())
    }
}
