//! Lays out a program's scratch: its values, which reuse each other's room, and the kernels' workspaces.

use std::{collections::BTreeMap, ops::Range};

use super::{
    fuse::{CacheWrites, fuse},
    steps::Fused,
};
use crate::{
    backend::BUFFER_ALIGNMENT,
    graph::{Experts, Graph, Op, Value},
    units::MIB,
};

/// Byte ranges of the scratch buffer.
pub(super) struct Layout {
    /// The position, and then the tokens.
    pub step: Range<usize>,
    /// The frequencies of each `Angles` node.
    pub tables: BTreeMap<Value, Range<usize>>,
    /// The step and the tables, which are copied in from the host.
    pub header_bytes: usize,
    pub values: BTreeMap<Value, Range<usize>>,
    /// A product's input, normed or in another format.
    pub converted: Range<usize>,
    /// Partial sums. Work is split only as far as they fit.
    pub partials: Range<usize>,
    /// A mixture's picks by expert, and a row for each pick after its first and second products.
    pub sorted_picks: Range<usize>,
    pub expert_hidden: Range<usize>,
    pub expert_outputs: Range<usize>,
    pub bytes: usize,
}

/// No kernel has more tokens in a tile.
const WIDEST_TILE: usize = 256;

/// The most slots that picks take once each expert's are padded to whole tiles.
pub(super) fn most_slots(picks: usize, experts: usize, tile_tokens: usize) -> usize {
    (picks + experts.min(picks) * (tile_tokens - 1)) / tile_tokens * tile_tokens
}

/// Whether one product computes the gates with what they gate. A kernel reads one format, and a weight that gates
/// itself is better multiplied once.
pub(super) fn gates_in_product(experts: &Experts) -> bool {
    experts.gate.dtype == experts.up.dtype && (experts.gate != experts.up || experts.inner.is_some())
}

/// A layout only grows with the tokens, except that a single token is fused otherwise.
pub(super) fn bytes_for_up_to(graph: &Graph, tokens: usize) -> usize {
    let layout = |tokens, cache_writes| Layout::new(graph, &fuse(graph, tokens, cache_writes), tokens).bytes;
    let cases = [tokens, 1].into_iter();
    cases.flat_map(|tokens| [CacheWrites::Fused, CacheWrites::Separate].map(|it| layout(tokens, it))).max().unwrap_or(0)
}

impl Layout {
    pub fn new(graph: &Graph, steps: &[Fused], tokens: usize) -> Self {
        let mut end = 0;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(BUFFER_ALIGNMENT);
            start..start + bytes
        };
        let step = take(4 * (1 + tokens));
        let angles = graph.values().filter(|&value| matches!(graph.node(value).op, Op::Angles { .. }));
        let tables = angles.map(|value| (value, take(2 * graph.node(value).width))).collect();

        let (offsets, row_bytes) = place_rows(graph, steps);
        let first = take(row_bytes * tokens).start;
        let range = |(value, offset): (Value, usize)| {
            let start = first + offset * tokens;
            (value, start..start + 4 * graph.node(value).width * tokens)
        };

        let (mut converted, mut partials) = (0, 0);
        let (mut sorted, mut hidden, mut outputs) = (0, 0, 0);
        // Halves, padded to whole units, and a scale a row. Bytes and their factors take less.
        let as_halves = |rows: usize, columns: usize| rows * (2 * columns + 128) + BUFFER_ALIGNMENT;
        for node in graph.nodes() {
            match node.op {
                // Kernels that take their input in f32 need the norm's result whole.
                Op::RmsNorm { .. } => converted = converted.max(4 * tokens * node.width),
                Op::Mixture { routes, experts, .. } | Op::AdjustedMixture { routes, experts, .. } => {
                    let picks = tokens * graph.width(routes) / 2;
                    let between = (4 * picks * experts.down.columns).next_multiple_of(BUFFER_ALIGNMENT);
                    // Gates that are computed apart wait where the outputs go later.
                    let unfused = if gates_in_product(&experts) { 0 } else { 2 * between };
                    sorted = sorted.max(8 * (picks + experts.count * WIDEST_TILE));
                    (hidden, outputs) = (hidden.max(between), outputs.max(4 * picks * node.width).max(unfused));
                    let inputs = as_halves(tokens, experts.gate.columns);
                    converted = converted.max(inputs).max(as_halves(picks, experts.down.columns));
                }
                Op::MatMul { weight, .. } => {
                    converted = converted.max(as_halves(tokens, weight.columns));
                    partials = partials.max((4096 * weight.rows.min(weight.columns)).min(8 * MIB));
                }
                Op::MatMulHeads { weight, heads, .. } => {
                    converted = converted.max(as_halves(tokens * heads, weight.columns))
                }
                Op::Attention { .. } | Op::Attend(_) => partials = partials.max((4096 * node.width).min(8 * MIB)),
                // The scores of as many tokens at a time as fit.
                Op::SelectBlocks(_) => partials = partials.max(8 * MIB),
                // Two rounds of the tournament, each of at most a quarter of the candidates.
                Op::TopK { x, .. } => partials = partials.max(tokens * (4 * graph.node(x).width + 2048)),
                Op::Input { .. }
                | Op::Embed { .. }
                | Op::Bias { .. }
                | Op::Scale { .. }
                | Op::Angles { .. }
                | Op::Rope { .. }
                | Op::Gated { .. }
                | Op::Add { .. }
                | Op::Route { .. }
                | Op::Multiply { .. }
                | Op::Convolve { .. }
                | Op::RouteSigmoid { .. }
                | Op::RouteGroups { .. }
                | Op::Reroute { .. }
                | Op::Gain { .. }
                | Op::Map { .. }
                | Op::Broadcast { .. }
                | Op::Reduce { .. }
                | Op::Join { .. }
                | Op::Recur(_)
                | Op::EmbedNgrams { .. } => {}
            }
        }
        let [converted, partials, sorted_picks, expert_hidden, expert_outputs] =
            [converted, partials, sorted, hidden, outputs].map(take);
        let values = offsets.into_iter().map(range).collect();
        Self {
            step,
            tables,
            header_bytes: first,
            values,
            converted,
            partials,
            sorted_picks,
            expert_hidden,
            expert_outputs,
            bytes: end,
        }
    }
}

/// First fit for a single token: each value's offset, and the bytes that all need.
fn place_rows(graph: &Graph, steps: &[Fused]) -> (BTreeMap<Value, usize>, usize) {
    let uses: Vec<_> = steps.iter().map(|step| step.values(graph)).collect();
    let mut last_read = BTreeMap::new();
    for (index, (reads, _)) in uses.iter().enumerate() {
        last_read.extend(reads.iter().map(|&value| (value, index)));
    }
    last_read.extend(graph.outputs().iter().map(|&value| (value, steps.len())));

    let (mut offsets, mut total) = (BTreeMap::new(), 0);
    let mut live: Vec<(Range<usize>, Value)> = Vec::new();
    for (index, (_, writes)) in uses.into_iter().enumerate() {
        live.retain(|(_, value)| last_read.get(value).is_some_and(|&last| last >= index));
        for value in writes {
            let bytes = (4 * graph.node(value).width).next_multiple_of(BUFFER_ALIGNMENT);
            live.sort_by_key(|(range, _)| range.start);
            let start =
                live.iter().fold(0, |start, (taken, _)| if start + bytes <= taken.start { start } else { taken.end });
            live.push((start..start + bytes, value));
            offsets.insert(value, start);
            total = total.max(start + bytes);
        }
    }
    (offsets, total)
}
