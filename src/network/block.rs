//! A run of nodes between which and the next only the residual stream passes, such as half a layer.

use std::ops::Range;

use crate::{
    Result,
    error::require,
    graph::{Graph, RowSource, Terms, Value},
};

#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub nodes: Range<usize>,
    /// The residual stream as it comes in. The first block has none.
    pub stream: Option<Value>,
    /// The values of which each device in a tensor split computes a part.
    pub sums: Vec<Sum>,
    /// Where the devices' parts are added up. A block without this is run whole by every device.
    pub all_reduce: Option<Value>,
    /// The numbers of its caches and recurrent states.
    pub states: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sum {
    pub value: Value,
    pub axis: SplitAxis,
    pub terms: Terms,
}

/// What a sum is over.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SplitAxis {
    Tokens,
    Heads,
    /// Hidden columns of a feed-forward network, or the channels of a convolution.
    Columns,
    Experts,
}

/// A block as an architecture declares it.
#[derive(Default)]
pub(crate) struct DeclaredBlock {
    pub nodes: Range<usize>,
    pub sums: Vec<(Value, SplitAxis)>,
    /// What it adds to the residual stream.
    pub branch: Option<Value>,
}

impl Block {
    /// Checks a declaration against the graph. `readers` is from [`Graph::readers`].
    pub(super) fn new(graph: &Graph, readers: &[usize], declared: DeclaredBlock) -> Result<Self> {
        let DeclaredBlock { nodes, sums, branch } = declared;
        let stream = nodes.start.checked_sub(1).map(Value);
        let values = Vec::from_iter(sums.iter().map(|&(value, _)| value));
        // Whatever is read across a cut must be passed over it, or else be computed again on the other side.
        let crosses = |cut: usize, passed: [Option<Value>; 2]| {
            let mut read = graph.nodes()[cut..nodes.end].iter().flat_map(|node| node.op.inputs());
            let is_at_hand = |value| passed.contains(&Some(value)) || can_repeat(graph, value, stream, &values);
            read.any(|value| value.0 < cut && !is_at_hand(value))
        };
        require!(!crosses(nodes.start, [stream, None]), "a block reads more than the residual stream");

        let all_reduce = match values[..] {
            [] => None,
            [only] => Some(only),
            // One exchange serves several sums, if they are only added up.
            _ => branch.filter(|&branch| graph.is_linear_in(branch, &values)),
        };
        let all_reduce = all_reduce.filter(|&value| !crosses(value.0 + 1, [stream, Some(value)]));
        let sums = sums.into_iter().map(|(value, axis)| Some(Sum { value, axis, terms: graph.terms(value, readers)? }));
        let (all_reduce, sums) = all_reduce.zip(sums.collect::<Option<Vec<Sum>>>()).unzip();
        let states = nodes.clone().filter_map(|node| match graph.describe(Value(node)).rows {
            RowSource::State(number, _) => Some(number),
            RowSource::Input(_) | RowSource::Row | RowSource::Position => None,
        });
        Ok(Self { states: states.collect(), nodes, stream, sums: sums.unwrap_or_default(), all_reduce })
    }

    pub fn result(&self) -> Value {
        Value(self.nodes.end - 1)
    }
}

/// Whether `value` follows from the tokens and the `stream` alone, with no state and none of the `sums`.
fn can_repeat(graph: &Graph, value: Value, stream: Option<Value>, sums: &[Value]) -> bool {
    let inputs = graph.node(value).op.inputs();
    match graph.describe(value).rows {
        _ if Some(value) == stream => true,
        RowSource::Position => true,
        RowSource::Input(_) | RowSource::State(..) => false,
        // Of an earlier block, only a look-up is cheap enough.
        RowSource::Row if Some(value) < stream => inputs.is_empty(),
        RowSource::Row => !sums.contains(&value) && inputs.into_iter().all(|it| can_repeat(graph, it, stream, sums)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        DType,
        graph::{Activation, Builder},
    };

    /// The block after an embedding, with two products that `join` makes its branch of.
    fn block(join: impl Fn(&mut Builder, Value, Value) -> Value) -> Block {
        let mut graph = Builder::new();
        let weight = graph.weight(DType::F32, 8, 8);
        let x = graph.embed(weight);
        let [a, b] = [(); 2].map(|()| graph.matmul(x, weight));
        let branch = join(&mut graph, a, b);
        graph.add(x, branch);
        let graph = graph.finish().unwrap();
        let sums = vec![(a, SplitAxis::Columns), (b, SplitAxis::Columns)];
        let declared = DeclaredBlock { nodes: 1..graph.nodes().len(), sums, branch: Some(branch) };
        Block::new(&graph, &graph.readers(), declared).unwrap()
    }

    #[test]
    fn sums_that_are_only_added_up_share_an_exchange_and_others_are_run_whole() {
        assert_eq!(block(Builder::add).all_reduce, Some(Value(3)));
        let gated = block(|graph, a, b| graph.gated(a, b, Activation::Silu));
        assert!(gated.all_reduce.is_none() && gated.sums.is_empty());
    }

    #[test]
    fn an_input_with_other_readers_is_not_divided() {
        assert!(block(Builder::add).sums.iter().all(|sum| sum.terms.grain == sum.terms.count));
    }

    #[test]
    fn a_block_may_read_only_the_stream() {
        let mut graph = Builder::new();
        let [a, b] = [(); 2].map(|()| graph.input(8));
        graph.add(a, b);
        let graph = graph.finish().unwrap();
        assert!(Block::new(&graph, &graph.readers(), DeclaredBlock { nodes: 2..3, ..Default::default() }).is_err());
    }
}
