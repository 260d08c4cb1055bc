//! Cuts every layer of a model among several devices.
//!
//! Each block of a layer fans out into heads, hidden columns or experts, and then sums over them. A
//! device takes some of those, and so computes a part of that sum, which is called a joint.

use std::ops::Range;

use super::split::{Dealer, by_shares};
use crate::{
    Result,
    arch::Network,
    error::require,
    graph::{Heads, Op, Value, Weight},
};

/// A network for each share, and the joints. The networks number their values alike. A joint to which
/// a device adds nothing is an input in its graph.
pub(super) fn slice(network: &Network, shares: &[f64]) -> Result<(Vec<Network>, Vec<Value>)> {
    let (graph, devices, vocabulary) = (&network.graph, shares.len(), network.vocabulary());
    require!(vocabulary >= devices, "{vocabulary} tokens cannot be split {devices} ways; choose the other split mode");
    let slice = |device: usize| Slice { network: network.clone(), first_id: (device + 1) * network.origins.len() };
    let mut slices = Vec::from_iter((0..devices).map(slice));
    // Every device has a head, and so at least one token.
    let tokens = by_shares(vocabulary - devices, shares).into_iter().zip(0..);
    let tokens = Vec::from_iter(tokens.map(|(run, before)| run.start + before..run.end + before + 1));
    let (mut heads, mut hidden) = (Dealer::new(shares), Dealer::new(shares));

    let mut joints = Vec::new();
    for value in graph.values() {
        let runs = match graph.node(value).op {
            Op::Embed { .. } => tokens.clone(),
            Op::Mixture { experts, .. } => hidden.deal(experts.count, 1),
            Op::MatMul { x, weight } => match graph.node(x).op {
                Op::Gated { .. } => hidden.deal(weight.columns, weight.dtype.block_weights().max(32)),
                Op::Attention { q, heads: shape, .. } => {
                    heads.deal(weight.columns, head_grain(network, q, shape, weight))
                }
                _ => continue,
            },
            _ => continue,
        };
        slices.iter_mut().zip(runs).for_each(|(slice, run)| slice.sum_over(value, run));
        joints.push(value);
    }
    let networks = slices.into_iter().zip(tokens).map(|(mut slice, tokens)| {
        slice.narrow(graph.outputs()[0], tokens);
        Network { grains: slice.network.graph.grains(), long: None, ..slice.network }
    });
    Ok((networks.collect(), joints))
}

/// The fewest columns of attention's result that a device can take: whole key heads with their
/// queries, and whole blocks of the `output` matrix. A norm across heads keeps them all together.
fn head_grain(network: &Network, mut q: Value, heads: Heads, output: Weight) -> usize {
    loop {
        match network.graph.node(q).op {
            Op::RmsNorm { norm, .. } if norm.gain.columns > heads.size => return output.columns,
            Op::Rope { x, .. } | Op::RmsNorm { x, .. } | Op::Bias { x, .. } => q = x,
            _ => break,
        }
    }
    let mut whole_groups = (1..=heads.keys).map(|count| count * output.columns / heads.keys);
    whole_groups.find(|columns| columns % output.dtype.block_weights() == 0).unwrap_or(output.columns)
}

struct Slice {
    network: Network,
    /// A part of a weight has the weight's id, plus this.
    first_id: usize,
}

impl Slice {
    /// Makes `joint` sum over only this `run` of its tokens, experts or input columns.
    fn sum_over(&mut self, joint: Value, run: Range<usize>) {
        self.network.graph.node_mut(joint).op = match self.network.graph.node(joint).op.clone() {
            _ if run.is_empty() => Op::Input { slot: 0 },
            Op::Embed { table, vocabulary, .. } => {
                Op::Embed { first: run.start, table: self.part(table, run, 0..table.columns), vocabulary }
            }
            Op::Mixture { x, routes, experts: all } => {
                let mut experts = all.resized(run.start, run.len());
                [experts.gate, experts.up, experts.down] = all.stacks().map(|stack| {
                    let each = stack.rows / all.count;
                    self.part(stack, run.start * each..run.end * each, 0..stack.columns)
                });
                Op::Mixture { x, routes, experts }
            }
            Op::MatMul { x, weight } => {
                self.narrow(x, run.clone());
                Op::MatMul { x, weight: self.part(weight, 0..weight.rows, run) }
            }
            other => other,
        };
    }

    /// Makes `value` only these of its columns, and so on back to the products that it comes from.
    fn narrow(&mut self, value: Value, columns: Range<usize>) {
        let mut node = self.network.graph.node(value).clone();
        node.width = columns.len();
        match &mut node.op {
            Op::MatMul { weight, .. } => *weight = self.part(*weight, columns, 0..weight.columns),
            Op::Bias { x, bias } => {
                *bias = self.part(*bias, 0..1, columns.clone());
                self.narrow(*x, columns);
            }
            Op::RmsNorm { x, .. } | Op::Rope { x, .. } | Op::Scale { x, .. } => self.narrow(*x, columns),
            Op::Attention { q, k, v, heads, .. } => {
                let group = heads.queries / heads.keys;
                (heads.queries, heads.keys) = (columns.len() / heads.size, columns.len() / heads.size / group);
                [*k, *v].into_iter().for_each(|it| self.narrow(it, columns.start / group..columns.end / group));
                self.narrow(*q, columns);
            }
            pointwise => pointwise.inputs().into_iter().for_each(|input| self.narrow(input, columns.clone())),
        }
        *self.network.graph.node_mut(value) = node;
    }

    fn part(&mut self, weight: Weight, rows: Range<usize>, columns: Range<usize>) -> Weight {
        let part = Weight { id: self.first_id + weight.id, rows: rows.len(), columns: columns.len(), ..weight };
        let origin = self.network.origin(weight).slice(rows, weight.dtype.bytes(columns.start));
        self.network.origins.insert(part.id, origin);
        part
    }
}
