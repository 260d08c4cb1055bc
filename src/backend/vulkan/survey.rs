//! Lowers a graph onto buffers that do not exist, to learn which kernels it would use.

use std::sync::Arc;

use super::{
    VulkanBackend,
    kernel::Dispatch,
    lower::lower,
    schedule::Command,
    variants::{Problem, Variant},
};
use crate::{
    Result,
    backend::{Backend, Bindings, Buffer, Cache, CacheType, Shard},
    graph::Graph,
};

impl VulkanBackend {
    pub(super) fn survey(
        &self,
        graph: &Graph,
        tokens: usize,
        cache_type: CacheType,
        choose: &mut dyn FnMut(Problem) -> Variant,
    ) -> Result<Vec<Dispatch>> {
        let nowhere = |bytes| Buffer::on_device(Arc::new(()), bytes);
        let rows = |width| nowhere(4 * tokens * width);
        let mut bindings =
            Bindings::new(tokens, nowhere(self.scratch_bytes(graph, tokens)), rows(graph.output_width()));
        (bindings.cache_type, bindings.inputs) = (cache_type, graph.input_widths().map(rows).collect());
        for weight in graph.weights() {
            bindings.weights.insert(weight.id, vec![Shard::new(0..weight.rows, nowhere(weight.bytes()))]);
        }
        for (number, heads) in graph.caches() {
            let bytes = tokens * cache_type.row_bytes(heads.cache_width());
            bindings.caches.insert(number, Cache::new(nowhere(bytes), nowhere(bytes)));
        }
        bindings.states = graph.recurrent_states().map(|(number, bytes)| (number, nowhere(bytes))).collect();
        let lowered = lower(graph, &bindings, None, self.trust.hardware(), choose)?;
        Ok(lowered.commands.iter().filter_map(Command::as_dispatch).cloned().collect())
    }
}
