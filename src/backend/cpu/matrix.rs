//! Weights, read where they lie.

use std::{borrow::Cow, iter, ops::Range};

use crate::{
    Result,
    backend::Shard,
    graph::{Adjustment, Weight},
    host::ReadGuard,
};

/// A weight whose shards are borrowed for one operation.
pub(super) struct Matrix {
    pub weight: Weight,
    /// Apart from the rest, so that a weight in one piece is borrowed without allocating.
    first: (Range<usize>, ReadGuard),
    rest: Vec<(Range<usize>, ReadGuard)>,
}

/// The weights of a mixture.
pub(super) struct Stacks {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub inner: Option<(Adjustment, Matrix)>,
    pub outer: Option<(Adjustment, Matrix)>,
}

impl Matrix {
    pub fn borrow(weight: Weight, shards: &[Shard]) -> Result<Self> {
        let borrow = |shard: &Shard| Ok((shard.rows.clone(), shard.buffer.host()?.read()?));
        Ok(Self { weight, first: borrow(&shards[0])?, rest: shards[1..].iter().map(borrow).collect::<Result<_>>()? })
    }

    /// The bytes of `rows`, shard by shard, each piece with its first row.
    pub fn pieces(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, &[u8])> {
        let row_bytes = self.weight.row_bytes();
        iter::once(&self.first).chain(&self.rest).filter_map(move |(held, bytes)| {
            let (start, end) = (rows.start.max(held.start), rows.end.min(held.end));
            (start < end).then(|| (start, &bytes[(start - held.start) * row_bytes..(end - held.start) * row_bytes]))
        })
    }

    pub fn decode(&self, row: usize, weights: &mut [f32]) {
        self.pieces(row..row + 1).for_each(|(_, bytes)| self.weight.dtype.decode(bytes, weights));
    }

    /// A row of a weight in `F32`. It is copied only if its bytes are not aligned.
    pub fn singles(&self, row: usize) -> Cow<'_, [f32]> {
        let in_place = self.pieces(row..row + 1).find_map(|(_, bytes)| bytemuck::try_cast_slice(bytes).ok());
        in_place.map_or_else(|| self.row(row).into(), Cow::Borrowed)
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let mut weights = vec![0.0; self.weight.columns];
        self.decode(row, &mut weights);
        weights
    }
}
