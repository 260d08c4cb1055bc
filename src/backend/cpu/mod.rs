//! The CPU backend: plain arithmetic, which the Vulkan kernels are checked against.

mod attention;
mod ops;

use std::sync::Arc;

pub(super) use attention::encode_cache_row;

use super::{Backend, Bindings, Buffer, Capabilities, Pending, Program, Step, StepLimits, Transfer};
use crate::{
    HostRegion, Result,
    graph::{Graph, Op, Value},
    host::os,
};

/// Runs graphs on this machine's processors, reading weights where they lie.
#[derive(Debug)]
pub struct CpuBackend {
    capabilities: Capabilities,
}

impl CpuBackend {
    /// The CPU, as one device.
    pub fn new() -> Self {
        let capabilities = Capabilities { unified_memory: true, import_alignment: Some(1), ..Capabilities::new("CPU") };
        Self { capabilities }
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
        let mut last_readers: Vec<Value> = graph.values().collect();
        for value in graph.values() {
            for input in graph.node(value).op.inputs() {
                last_readers[input.index()] = value;
            }
        }
        for output in graph.outputs() {
            last_readers[output.index()] = *output;
        }
        Ok(Box::new(CpuProgram { graph: graph.clone(), bindings: bindings.clone(), limits, last_readers }))
    }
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
    limits: StepLimits,
    last_readers: Vec<Value>,
}

impl Pending for CpuProgram {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Program for CpuProgram {
    fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.limits.check(step)?;
        let mut values: Vec<Vec<f32>> = Vec::new();
        for value in self.graph.values() {
            values.push(self.evaluate(value, &values, step)?);
            for input in self.graph.node(value).op.inputs() {
                if self.last_readers[input.index()] == value {
                    values[input.index()] = Vec::new();
                }
            }
        }
        for (value, buffer) in self.graph.outputs().iter().zip(&self.bindings.outputs) {
            let output: &[u8] = bytemuck::cast_slice(&values[value.index()]);
            buffer.host()?.slice(0, output.len())?.write()?.copy_from_slice(output);
        }
        Ok(())
    }
}

impl CpuProgram {
    fn evaluate(&self, value: Value, values: &[Vec<f32>], step: Step<'_>) -> Result<Vec<f32>> {
        let Bindings { tokens, weights, caches, cache_type, inputs, .. } = &self.bindings;
        let node = self.graph.node(value);
        let at = |value: Value| values[value.index()].as_slice();
        let width = |value: Value| self.graph.node(value).width;
        let matrix = |weight: crate::graph::Weight| ops::Matrix::borrow(weight, &weights[&weight.id]);
        Ok(match node.op {
            Op::Input { slot } => {
                bytemuck::pod_collect_to_vec(&inputs[slot].host()?.slice(0, 4 * tokens * node.width)?.read()?)
            }
            Op::Embed { table, first, .. } => ops::embed(&matrix(table)?, first, step.tokens),
            Op::RmsNorm { x, norm } => ops::rms_norm(at(x), &matrix(norm.gain)?.row(0), norm),
            Op::MatMul { x, weight } => ops::matmul(at(x), &matrix(weight)?, 0..weight.rows),
            Op::Bias { x, bias } => at(x).iter().zip(matrix(bias)?.row(0).iter().cycle()).map(|(x, b)| x + b).collect(),
            Op::Scale { x, factor } => at(x).iter().map(|x| x * factor).collect(),
            Op::Angles { ref frequencies, divisors, magnitude } => {
                let divisors = divisors.map(matrix).transpose()?.map(|divisors| divisors.row(0));
                ops::angles(step.position..step.position + tokens, frequencies, divisors.as_deref(), magnitude)
            }
            Op::Rope { x, angles, head_size, pairing } => {
                ops::rope(at(x), node.width, at(angles), width(angles), head_size, pairing)
            }
            Op::Attention { q, k, v, heads, cache } => {
                attention::attend([at(q), at(k), at(v)], heads, &caches[&cache], *cache_type, step.position)?
            }
            Op::Gated { gate, up, activation } => ops::gated(at(gate), at(up), activation),
            Op::Add { a, b } => at(a).iter().zip(at(b)).map(|(a, b)| a + b).collect(),
            Op::TopK { x, count } => at(x).chunks(width(x)).flat_map(|row| ops::top_k(row, count)).collect(),
            Op::Route { x, count, normalise } => {
                at(x).chunks(width(x)).flat_map(|row| ops::route(row, count, normalise)).collect()
            }
            Op::Mixture { x, routes, experts } => {
                let stacks = [matrix(experts.gate)?, matrix(experts.up)?, matrix(experts.down)?];
                let rows = at(x).chunks(width(x)).zip(at(routes).chunks(width(routes)));
                rows.flat_map(|(x, routes)| ops::mixture(x, routes, &stacks, experts)).collect()
            }
        })
    }
}
