//! Takes a part of a graph out as a graph of its own.

use std::collections::{BTreeMap, BTreeSet};

use super::{Graph, Node, Op, RowSource, Value};

impl Graph {
    /// The nodes that compute `outputs`, and the values that their inputs stand for.
    ///
    /// `given` says in how many parts a value arrives from outside. Each part is an input, and they are
    /// added up in order. A value that comes in no parts is computed, as angles always are: that is
    /// cheaper than passing them on.
    pub(crate) fn extract(&self, outputs: &[Value], given: impl Fn(Value) -> usize) -> (Self, Vec<Value>) {
        let parts = |value: Value| match self.describe(value).rows {
            RowSource::Position => 0,
            RowSource::Input(_) => given(value).max(1),
            RowSource::Row | RowSource::State(..) => given(value),
        };
        let mut needed = BTreeSet::new();
        let mut unvisited = outputs.to_vec();
        while let Some(value) = unvisited.pop() {
            if needed.insert(value) && parts(value) == 0 {
                unvisited.extend(self.node(value).op.inputs());
            }
        }

        let mut nodes = Vec::new();
        let mut sources = Vec::new();
        let mut renamed = BTreeMap::new();
        for value in needed {
            let Node { mut op, width, block } = self.node(value).clone();
            if parts(value) == 0 {
                op.inputs_mut().into_iter().for_each(|input| *input = renamed[input]);
                nodes.push(Node { op, width, block });
            } else {
                sources.push(value);
            }
            for part in 0..parts(value) {
                let slot = nodes.iter().filter(|node| matches!(node.op, Op::Input { .. })).count();
                nodes.push(Node { op: Op::Input { slot }, width, block });
                if part > 0 {
                    let [a, b] = [2, 1].map(|back| Value(nodes.len() - back));
                    nodes.push(Node { op: Op::Add { a, b }, width, block });
                }
            }
            renamed.insert(value, Value(nodes.len() - 1));
        }
        (Self { nodes, outputs: outputs.iter().map(|value| renamed[value]).collect() }, sources)
    }
}
