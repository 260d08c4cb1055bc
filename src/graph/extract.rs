//! Takes a part of a graph out as a graph of its own.

use std::collections::{BTreeMap, BTreeSet};

use super::{Graph, Node, Op, Value};

impl Graph {
    /// The nodes that compute `outputs`, and the values that their inputs stand for.
    ///
    /// `given` says in how many parts a value arrives from outside. Each part is an input, and they are
    /// added up in order. A value that comes in no parts is computed, as angles always are: that is
    /// cheaper than passing them on.
    pub(crate) fn extract(&self, outputs: &[Value], given: impl Fn(Value) -> usize) -> (Self, Vec<Value>) {
        let parts = |value: Value| match self.node(value).op {
            Op::Angles { .. } => 0,
            Op::Input { .. } => given(value).max(1),
            _ => given(value),
        };
        let (mut needed, mut unvisited) = (BTreeSet::new(), outputs.to_vec());
        while let Some(value) = unvisited.pop() {
            if needed.insert(value) && parts(value) == 0 {
                unvisited.extend(self.node(value).op.inputs());
            }
        }

        let (mut nodes, mut sources, mut renamed) = (Vec::new(), Vec::new(), BTreeMap::new());
        for value in needed {
            let Node { mut op, width } = self.node(value).clone();
            if parts(value) == 0 {
                op.inputs_mut().into_iter().for_each(|input| *input = renamed[input]);
                nodes.push(Node { op, width });
            } else {
                sources.push(value);
            }
            for part in 0..parts(value) {
                let slot = nodes.iter().filter(|node| matches!(node.op, Op::Input { .. })).count();
                nodes.push(Node { op: Op::Input { slot }, width });
                if part > 0 {
                    let [a, b] = [2, 1].map(|back| Value(nodes.len() - back));
                    nodes.push(Node { op: Op::Add { a, b }, width });
                }
            }
            renamed.insert(value, Value(nodes.len() - 1));
        }
        (Self { nodes, outputs: outputs.iter().map(|value| renamed[value]).collect() }, sources)
    }

    /// Cuts layers in two where the last one's attention has joined the residual stream. The second part, the
    /// tail, treats each row on its own and stores nothing, so it is needed only for rows whose result is.
    pub(crate) fn split_off_tail(&self) -> Option<(Self, Self)> {
        let attention = self.values().rfind(|&value| matches!(self.node(value).op, Op::Attention { .. }))?;
        let carries_all = |&cut: &Value| {
            let mut read_later = self.nodes[cut.0 + 1..].iter().flat_map(|node| node.op.inputs());
            self.width(cut) == self.output_width() && read_later.all(|value| value >= cut)
        };
        let cut = (attention.0..self.nodes.len() - 1).map(Value).find(carries_all)?;
        let (stem, _) = self.extract(&[cut], |_| 0);
        let (tail, _) = self.extract(&self.outputs, |value| usize::from(value == cut));
        Some((stem, tail))
    }
}
