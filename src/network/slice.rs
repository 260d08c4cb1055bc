//! Cuts every layer of a model among several devices.
//!
//! A block fans out into heads, hidden columns or experts, and then sums over them. A device takes some of
//! those, and so computes a part of the sum.

use std::{collections::BTreeMap, ops::Range};

use super::{
    Network, SplitAxis,
    block::Sum,
    shares::{Dealer, by_shares},
};
use crate::{
    Result,
    error::require,
    graph::{Terms, Value, Weight, lcm},
};

/// Kernels take a row's weights this many at a time.
const COLUMN_GRAIN: usize = 32;

impl Network {
    /// A network for each share. They number their values alike, and each block lists only the sums that its
    /// device has a part of.
    pub fn slice(&self, shares: &[f64]) -> Result<Vec<Self>> {
        let devices = shares.len();
        let vocabulary = self.vocabulary();
        require!(
            vocabulary >= devices,
            "{vocabulary} tokens cannot be split {devices} ways; choose the other split mode"
        );
        // Every device has a head, and so at least one token.
        let tokens = by_shares(vocabulary - devices, shares).into_iter().zip(0..);
        let tokens = Vec::from_iter(tokens.map(|(run, before)| run.start + before..run.end + before + 1));

        // Attention and the rest are dealt apart, so that each device gets its share of the cache too.
        let mut heads = Dealer::new(shares);
        let mut others = Dealer::new(shares);
        let mut deal = |&Sum { axis, terms, .. }: &Sum| match axis {
            SplitAxis::Tokens => tokens.clone(),
            SplitAxis::Heads => heads.deal(terms.count, terms.grain),
            SplitAxis::Columns => others.deal(terms.count, lcm(terms.grain, COLUMN_GRAIN)),
            SplitAxis::Experts => others.deal(terms.count, terms.grain),
        };
        // Blocks that share a cache must give each device the same heads.
        let mut by_cache = BTreeMap::new();
        let mut dealt = Vec::new();
        for block in self.blocks() {
            for sum in &block.sums {
                let (SplitAxis::Heads, Some(&cache)) = (sum.axis, block.states.last()) else {
                    dealt.push(deal(sum));
                    continue;
                };
                let sharing = self.blocks().filter(|other| other.states.last() == Some(&cache));
                let grain = sharing.flat_map(|other| &other.sums).map(|other| other.terms.grain).fold(1, lcm);
                let for_all = Sum { terms: Terms { grain, ..sum.terms }, ..*sum };
                dealt.push(by_cache.entry(cache).or_insert_with(|| deal(&for_all)).clone());
            }
        }
        let slice = |device: usize| self.part(device, dealt.iter().map(|runs| &runs[device]), &tokens[device]);
        Ok((0..devices).map(slice).collect())
    }

    /// `terms` has the device's run for each sum, in order.
    fn part<'a>(
        &self,
        device: usize,
        mut terms: impl Iterator<Item = &'a Range<usize>>,
        tokens: &Range<usize>,
    ) -> Self {
        let mut part = Self { long: None, ..self.clone() };
        let Self { graph, sections, origins, .. } = &mut part;
        let first_id = (device + 1) * self.origins.len();
        let mut cut = |weight: Weight, rows: Range<usize>, columns: Range<usize>| {
            let piece = Weight { id: first_id + weight.id, rows: rows.len(), columns: columns.len(), ..weight };
            origins.insert(piece.id, self.origin(weight).slice(rows, weight.dtype.bytes(columns.start)));
            piece
        };
        for block in sections.iter_mut().flatten() {
            block.sums.retain(|sum| {
                let run = terms.next().filter(|run| !run.is_empty());
                run.map(|run| graph.keep_terms(sum.value, run.clone(), &mut cut)).is_some()
            });
            let kept: Vec<Value> = block.sums.iter().map(|sum| sum.value).collect();
            if let Some(value) = block.all_reduce {
                graph.keep_sums(value, &kept);
            }
        }
        graph.keep_columns(graph.outputs()[0], tokens.clone(), &mut cut);
        part.grains = part.graph.grains();
        part
    }
}
