//! Compiles graphs for batches on one device, in the best way that its backend has.

use std::sync::Arc;

use super::{in_turn::InTurn, states::States};
use crate::{
    Result,
    backend::{Backend, BatchProgram, Bindings, Buffer, OneSequence},
    graph::Graph,
};

pub(super) struct Compiler {
    pub backend: Arc<dyn Backend>,
    states: Arc<States>,
    method: Method,
}

enum Method {
    /// There is one sequence, whose caches are in one piece.
    Contiguous,
    Batched {
        workspace: Buffer,
    },
    /// The backend has no batches, so each sequence is copied to `staging` in turn.
    InTurn {
        staging: Arc<States>,
    },
}

impl Compiler {
    /// `graph` is all that the device computes, and `states` are its own.
    pub fn new(backend: Arc<dyn Backend>, graph: &Graph, states: Arc<States>) -> Result<Self> {
        let layout = states.layout;
        let method = match (layout.is_paged, backend.supports_batches()) {
            (false, _) => Method::Contiguous,
            (true, true) => Method::Batched { workspace: backend.allocate(layout.workspace_bytes())? },
            (true, false) => {
                Method::InTurn { staging: Arc::new(States::new(&*backend, graph, layout.staging(), usize::MAX, &[])?) }
            }
        };
        Ok(Self { backend, states, method })
    }

    /// `bindings` have no states yet.
    pub fn compile(&self, graph: &Graph, bindings: &Bindings, span_rows: &[usize]) -> Result<Box<dyn BatchProgram>> {
        let Self { backend, states, method } = self;
        match method {
            Method::Batched { workspace } if graph.is_positional() => {
                let pools = states.pools(graph, span_rows, workspace);
                backend.compile_batched(graph, &states.bind_recurrent(graph, bindings), &pools)
            }
            Method::InTurn { staging } if graph.is_positional() => {
                Ok(Box::new(InTurn::compile(backend, graph, bindings, span_rows, states, staging)?))
            }
            // Where positions do not matter, the rows of many sequences are like those of one.
            _ => Ok(Box::new(OneSequence(backend.compile(graph, &states.bind_one_sequence(graph, bindings))?))),
        }
    }
}
