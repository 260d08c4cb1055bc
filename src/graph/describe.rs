//! All that planning and running a model need to know about an operation.
//!
//! Nothing outside `graph/` and `backend/` matches on [`Op`], so a new one is described here, and nowhere guessed.

use std::collections::BTreeMap;

use super::{Experts, Graph, Op, Value, Weight};

#[derive(Clone, Copy)]
pub(crate) struct Description {
    /// The variant's name, for messages.
    pub name: &'static str,
    pub weights: WeightUse,
    pub rows: RowSource,
    /// Whether it is best computed wherever its inputs were: it is cheap, and its result is no larger.
    pub follows_inputs: bool,
}

/// How an operation reads its weights, which decides where they are worth keeping.
#[derive(Clone, Copy)]
pub(crate) enum WeightUse {
    /// It has vectors, which are small, or no weights at all.
    Vectors,
    /// Each token reads one row.
    Table,
    /// Each token reads a few rows of a table that is too large to load. The CPU takes them from the file.
    FileTable,
    /// Each token reads all of it.
    Matrix(Weight),
    /// Each token reads the experts that its row of `routes` names.
    Experts { x: Value, routes: Value, experts: Experts },
}

/// What a row of the result depends on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RowSource {
    /// It comes from outside the graph, in this slot.
    Input(usize),
    /// On the same row of the inputs, or on its token.
    Row,
    /// On its position alone, so that it is cheaper to compute again than to pass on.
    Position,
    /// On earlier tokens of its sequence too, through the state of this number.
    State(usize, State),
}

/// What an operation remembers of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum State {
    /// Keys and values of this `width`, for every position.
    Paged { width: usize },
    /// The same for the last positions only.
    Ring { width: usize, window: usize },
    /// Keys alone, for every position.
    Keys { width: usize },
    /// So many numbers, which every step overwrites.
    Recurrent { floats: usize },
}

impl Graph {
    pub(crate) fn describe(&self, value: Value) -> Description {
        let node = self.node(value);
        let plain =
            |name| Description { name, weights: WeightUse::Vectors, rows: RowSource::Row, follows_inputs: false };
        let follower = |name| Description { follows_inputs: true, ..plain(name) };
        let attention = |name| {
            let rows = node.op.as_attention().map_or(RowSource::Row, |it| RowSource::State(it.cache, it.state()));
            Description { rows, ..plain(name) }
        };
        match node.op {
            Op::Input { slot } => Description { rows: RowSource::Input(slot), ..plain("Input") },
            Op::Embed { .. } => Description { weights: WeightUse::Table, ..plain("Embed") },
            Op::MatMul { weight, .. } => Description { weights: WeightUse::Matrix(weight), ..plain("MatMul") },
            Op::Mixture { x, routes, experts } => {
                Description { weights: WeightUse::Experts { x, routes, experts }, ..plain("Mixture") }
            }
            Op::Angles { .. } => Description { rows: RowSource::Position, ..plain("Angles") },
            Op::Attention { .. } => attention("Attention"),
            Op::Attend(_) => attention("Attend"),
            Op::SelectBlocks(select) => {
                let state = State::Keys { width: select.heads.size };
                Description { rows: RowSource::State(select.cache, state), ..plain("SelectBlocks") }
            }
            Op::Recur(recurrence) => {
                let floats = recurrence.shape.heads * recurrence.shape.floats_a_head();
                Description { rows: RowSource::State(recurrence.state, State::Recurrent { floats }), ..plain("Recur") }
            }
            Op::AdjustedMixture { x, routes, experts } => {
                Description { weights: WeightUse::Experts { x, routes, experts }, ..plain("AdjustedMixture") }
            }
            Op::MatMulHeads { weight, .. } => {
                Description { weights: WeightUse::Matrix(weight), ..plain("MatMulHeads") }
            }
            Op::EmbedNgrams { .. } => Description { weights: WeightUse::FileTable, ..plain("EmbedNgrams") },
            Op::Map { .. } => follower("Map"),
            Op::Convolve { taps, state, .. } => {
                let floats = taps.columns - node.width;
                Description { rows: RowSource::State(state, State::Recurrent { floats }), ..plain("Convolve") }
            }
            Op::Scale { .. } => follower("Scale"),
            Op::Gated { .. } => follower("Gated"),
            Op::Multiply { .. } => follower("Multiply"),
            Op::TopK { .. } => follower("TopK"),
            // Its result is the residual stream, which belongs on the device.
            Op::Add { .. } => plain("Add"),
            Op::RmsNorm { .. } => plain("RmsNorm"),
            Op::Bias { .. } => plain("Bias"),
            Op::Rope { .. } => plain("Rope"),
            Op::Route { .. } => plain("Route"),
            Op::RouteSigmoid { .. } => plain("RouteSigmoid"),
            Op::RouteGroups { .. } => plain("RouteGroups"),
            Op::Reroute { .. } => plain("Reroute"),
            Op::Gain { .. } => plain("Gain"),
            Op::Broadcast { .. } => plain("Broadcast"),
            Op::Reduce { .. } => plain("Reduce"),
            Op::Join { .. } => plain("Join"),
        }
    }

    pub(crate) fn descriptions(&self) -> impl Iterator<Item = Description> {
        self.values().map(|value| self.describe(value))
    }

    /// Its caches and recurrent states, by number, each once.
    pub(crate) fn states(&self) -> impl Iterator<Item = (usize, State)> {
        let states = self.descriptions().filter_map(|it| match it.rows {
            RowSource::State(number, state) => Some((number, state)),
            RowSource::Input(_) | RowSource::Row | RowSource::Position => None,
        });
        BTreeMap::from_iter(states).into_iter()
    }

    /// The bytes of each recurrent state, by number.
    pub(crate) fn recurrent_states(&self) -> impl Iterator<Item = (usize, usize)> {
        self.states().filter_map(|(number, state)| match state {
            State::Recurrent { floats } => Some((number, 4 * floats)),
            State::Paged { .. } | State::Ring { .. } | State::Keys { .. } => None,
        })
    }

    /// Whether it matters which sequence a row belongs to, and where in it.
    pub(crate) fn is_positional(&self) -> bool {
        self.descriptions().any(|it| matches!(it.rows, RowSource::Position | RowSource::State(..)))
    }

    /// Whether each row needs nothing but the same row of the inputs: no position, and no token.
    pub(crate) fn is_by_row(&self) -> bool {
        !self.is_positional() && !self.descriptions().any(|it| matches!(it.weights, WeightUse::Table))
    }

    pub(crate) fn mixtures(&self) -> impl Iterator<Item = Experts> {
        self.descriptions().filter_map(|it| match it.weights {
            WeightUse::Experts { experts, .. } => Some(experts),
            WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable | WeightUse::Matrix(_) => None,
        })
    }

    /// The matrices that `value` is multiplied by.
    pub(crate) fn factors(&self, value: Value) -> Vec<Weight> {
        match self.describe(value).weights {
            WeightUse::Matrix(weight) => vec![weight],
            WeightUse::Experts { experts, .. } => experts.stacks(),
            WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable => Vec::new(),
        }
    }

    /// How many experts a token takes, by its `routes`.
    pub(crate) fn picks(&self, routes: Value) -> usize {
        self.width(routes) / 2
    }
}
