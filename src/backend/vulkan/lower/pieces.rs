//! Weights as kernels get them: cut at the shards' edges, and described by records.

use std::ops::Range;

use super::Lowering;
use crate::{
    Result,
    backend::{
        BUFFER_ALIGNMENT, Buffer, Shard,
        vulkan::kernel::{MATRIX_SLOTS, parameters},
    },
    graph::Weight,
};

/// In a `Matrix` of product.glsl.
pub(super) const RECORD_WORDS: usize = 6;

/// Rows of one weight that lie together, and where their sums go.
pub(super) struct Piece {
    pub weight: Weight,
    pub rows: Range<usize>,
    pub matrix: Buffer,
    pub out: Buffer,
    pub flags: u32,
}

impl Lowering<'_> {
    pub(super) fn pieces(&self, weight: Weight, out: Buffer, flags: u32) -> Vec<Piece> {
        let piece = |Shard { rows, buffer }: &Shard| Piece {
            weight,
            rows: rows.clone(),
            matrix: buffer.clone(),
            out: out.clone(),
            flags,
        };
        self.bindings.weights[&weight.id].iter().map(piece).collect()
    }
}

/// For each run of rows that is in one shard of both weights: its gate, and then its `up`.
pub(super) fn paired(gates: &[Piece], ups: &[Piece]) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    for (gate, up) in gates.iter().flat_map(|gate| ups.iter().map(move |up| (gate, up))) {
        let rows = gate.rows.start.max(up.rows.start)..gate.rows.end.min(up.rows.end);
        for whole in [gate, up].into_iter().filter(|_| !rows.is_empty()) {
            let row_bytes = whole.weight.row_bytes();
            let matrix = whole.matrix.slice((rows.start - whole.rows.start) * row_bytes, rows.len() * row_bytes)?;
            pieces.push(Piece { rows: rows.clone(), matrix, out: whole.out.clone(), ..*whole });
        }
    }
    Ok(pieces)
}

/// The tiles of one dispatch, and its `Matrix` records. An empty slot starts after every tile.
/// For a stack of `experts` a record describes one of them.
pub(super) fn matrix_table(
    pieces: &[Piece],
    tile_pairs: usize,
    gated: bool,
    experts: Option<usize>,
) -> (usize, Vec<u32>) {
    let (mut tiles, mut table) = (0, Vec::new());
    for Piece { weight, rows, matrix, flags, .. } in pieces {
        let width = weight.rows / experts.unwrap_or(1);
        let rows = if experts.is_some() { 0..width } else { rows.clone() };
        table.extend(parameters![binding_offset(matrix), rows.len(), rows.start, width, tiles, *flags]);
        tiles = if gated { rows.len().div_ceil(tile_pairs) } else { tiles + rows.len().div_ceil(2 * tile_pairs) };
    }
    table.resize(RECORD_WORDS * MATRIX_SLOTS as usize, u32::MAX);
    (tiles, table)
}

/// `ALIGNMENT`: the power of two, up to 16, that every row of these matrices starts at.
pub(super) fn row_alignment<'a>(weight: Weight, matrices: impl IntoIterator<Item = &'a Buffer>) -> u32 {
    1 << matrices.into_iter().fold(weight.row_bytes() | 16, |bits, matrix| bits | matrix.offset()).trailing_zeros()
}

/// How far into its binding a matrix starts.
pub(super) fn binding_offset(matrix: &Buffer) -> usize {
    matrix.offset() % BUFFER_ALIGNMENT
}
