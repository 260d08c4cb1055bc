//! The weights of a mixture.

use super::{Activation, Weight};

/// Gated feed-forward networks of one shape. Each weight stacks their matrices, one after another.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    /// From the input to the gates.
    pub gate: Weight,
    /// From the input to what is gated. It may be the same weight as `gate`.
    pub up: Weight,
    /// From there to the output.
    pub down: Weight,
    /// How many are stacked here.
    pub count: usize,
    /// The number of the first. A route to an expert that is not here adds nothing.
    pub first: usize,
    /// How many the tokens are spread over, here and elsewhere.
    pub total: usize,
    /// What the gates go through.
    pub activation: Activation,
    /// For the gates, and then for what they gate. Only an [`AdjustedMixture`](super::Op::AdjustedMixture) has it.
    pub inner: Option<Adjustment>,
    /// For the outputs, likewise.
    pub outer: Option<Adjustment>,
}

impl Experts {
    /// All `count` experts of a layer, with SiLU.
    pub fn new(gate: Weight, up: Weight, down: Weight, count: usize) -> Self {
        Self { gate, up, down, count, first: 0, total: count, activation: Activation::Silu, inner: None, outer: None }
    }

    /// Each weight once. All of them have the same number of rows for every expert.
    pub(crate) fn stacks(&self) -> Vec<Weight> {
        let up = Some(self.up).filter(|&up| up != self.gate);
        [self.gate].into_iter().chain(up).chain([self.down]).chain(self.tables()).collect()
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = Weight> + use<> {
        self.inner.into_iter().chain(self.outer).map(Adjustment::table)
    }

    /// With each weight replaced.
    pub(crate) fn map_stacks(mut self, mut replace: impl FnMut(Weight) -> Weight) -> Self {
        let tables = self.inner.iter_mut().chain(&mut self.outer).map(Adjustment::table_mut);
        for stack in [&mut self.gate, &mut self.up, &mut self.down].into_iter().chain(tables) {
            *stack = replace(*stack);
        }
        self
    }

    /// Bytes of one expert.
    pub(crate) fn bytes_each(&self) -> usize {
        self.stacks().iter().map(Weight::bytes).sum::<usize>() / self.count
    }

    /// Stacks of the same shape for `count` experts, numbered from `first`.
    pub(crate) fn resized(&self, first: usize, count: usize) -> Self {
        Self { first, count, ..self.map_stacks(|stack| Weight { rows: stack.rows / self.count * count, ..stack }) }
    }
}

/// An `F32` table with a row for each expert, which changes that expert's products.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Adjustment {
    /// It is added.
    Bias(Weight),
    /// It multiplies.
    Gain(Weight),
}

impl Adjustment {
    pub(crate) fn table(mut self) -> Weight {
        *self.table_mut()
    }

    fn table_mut(&mut self) -> &mut Weight {
        match self {
            Self::Bias(table) | Self::Gain(table) => table,
        }
    }
}
