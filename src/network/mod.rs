//! A model's graph with its declared structure: sections, blocks, and where its weights lie.

mod block;
mod origin;
mod shares;
mod slice;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

pub(crate) use block::{Block, DeclaredBlock, SplitAxis};
pub(crate) use origin::{Extent, Origin, ReadSource, Recipe, Run};
pub(crate) use shares::by_shares;

use crate::{
    Result,
    graph::{Grains, Graph, Value, Weight},
};

#[derive(Clone)]
pub(crate) struct Network {
    pub architecture: &'static str,
    pub graph: Graph,
    /// The blocks of each section: the embedding, each layer, and the output head.
    sections: Vec<Vec<Block>>,
    /// By weight id.
    pub origins: BTreeMap<usize, Origin>,
    /// For weights that may be cut only between heads or experts, the rows in one, by id.
    grains: Grains,
    pub trained_context: usize,
    /// Beyond this context, the same model with other angles.
    pub long: Option<(usize, Arc<Network>)>,
}

/// Layers, cut in two before the last block. That one, the tail, remembers nothing, and so is needed only for
/// the rows whose logits are.
pub(crate) struct StemAndTail {
    pub stem: Graph,
    pub tail: Graph,
}

impl Network {
    pub fn new(
        architecture: &'static str,
        graph: Graph,
        sections: Vec<Vec<DeclaredBlock>>,
        origins: BTreeMap<usize, Origin>,
        trained_context: usize,
    ) -> Result<Self> {
        let readers = graph.readers();
        let check =
            |blocks: Vec<DeclaredBlock>| blocks.into_iter().map(|it| Block::new(&graph, &readers, it)).collect();
        let sections = sections.into_iter().map(check).collect::<Result<_>>()?;
        Ok(Self { architecture, grains: graph.grains(), graph, sections, origins, trained_context, long: None })
    }

    pub fn layers(&self) -> usize {
        self.sections() - 2
    }

    pub fn sections(&self) -> usize {
        self.sections.len()
    }

    /// The number of the last section, which gives the logits.
    pub fn head(&self) -> usize {
        self.sections() - 1
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.sections.iter().flatten()
    }

    pub fn vocabulary(&self) -> usize {
        self.graph.output_width()
    }

    /// Columns of the residual stream.
    pub fn width(&self) -> usize {
        self.graph.width(self.result(0))
    }

    pub fn weight_bytes(&self) -> usize {
        self.graph.weights().iter().map(Weight::bytes).sum()
    }

    /// A weight's shards start at multiples of this many rows.
    pub fn grain(&self, weight: Weight) -> usize {
        self.grains.of(weight)
    }

    pub fn origin(&self, weight: Weight) -> &Origin {
        &self.origins[&weight.id]
    }

    /// The value that a section ends in.
    pub fn result(&self, section: usize) -> Value {
        self.last_block(section).result()
    }

    /// A run of sections, as a graph of its own.
    pub fn piece(&self, sections: Range<usize>) -> Graph {
        self.between(self.sections[sections.start][0].stream, self.result(sections.end - 1))
    }

    /// For the sections from `first` to the last layer.
    pub fn stem_and_tail(&self, first: usize) -> Option<StemAndTail> {
        let last_layer = self.head() - 1;
        let tail = self.last_block(last_layer);
        if self.sections[last_layer].len() < 2 {
            return None;
        }
        let stem = self.between(self.sections[first][0].stream, tail.stream?);
        let tail = self.between(tail.stream, tail.result());
        tail.is_by_row().then_some(StemAndTail { stem, tail })
    }

    /// Whether the layers from this one on can be on another device than those before: they share no cache.
    pub fn can_cut_before(&self, layer: usize) -> bool {
        let numbers = |sections: &[Vec<Block>]| -> BTreeSet<usize> {
            sections.iter().flatten().flat_map(|block| block.states.iter().copied()).collect()
        };
        let (before, after) = self.sections.split_at(layer + 1);
        numbers(before).is_disjoint(&numbers(after))
    }

    fn last_block(&self, section: usize) -> &Block {
        let blocks = &self.sections[section];
        &blocks[blocks.len() - 1]
    }

    fn between(&self, input: Option<Value>, output: Value) -> Graph {
        self.graph.extract(&[output], |value| usize::from(Some(value) == input)).0
    }
}
