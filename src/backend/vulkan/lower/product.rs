//! Matrix products: cuts them at the shards' edges, and packs the pieces into dispatches.

use std::ops::Range;

use super::{Lowering, binding_offset, row_alignment};
use crate::{
    Result,
    backend::{
        Buffer, Shard,
        vulkan::{
            fuse::{Finish, Product, Target},
            kernel::{Constant, Dispatch, Kernel, MATRIX_SLOTS, parameters},
            variants::{MatrixShape, Problem, Tile, Variant},
        },
    },
    graph::Weight,
};

// As in product.glsl.
const STORE: u32 = 0;
const ADD_RESIDUAL: u32 = 1;
const GATE: u32 = 2;
const FILL_HEADS: u32 = 3;
const ROTATE: u32 = 1;
const TO_CACHE: u32 = 2;

/// A split must have this many units of each row to be worth its partial sums.
const FEWEST_UNITS: usize = 8;
/// Reading a weight costs about as much as this many multiply-adds.
const READ_COST: usize = 16;

/// Rows of one weight that lie together, and where their sums go.
struct Piece {
    weight: Weight,
    rows: Range<usize>,
    matrix: Buffer,
    out: Buffer,
    flags: u32,
}

/// A kernel, and how it covers a product.
struct Shape {
    kernel: Kernel,
    workgroup: usize,
    tile_pairs: usize,
    tile_tokens: usize,
    /// Units in a step, if the kernel can split rows among workgroups.
    split_depth: Option<usize>,
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, product: &Product) -> Result<()> {
        match product.finish {
            Finish::Store { weight, out, .. } => {
                let pieces = self.pieces(weight, self.value(out)?, 0);
                self.run(product, weight, weight.rows, pieces.chunks(1))
            }
            Finish::Gate { gate, up, out } => {
                let out = self.value(out)?;
                let pieces = paired(&self.pieces(gate, out.clone(), 0), &self.pieces(up, out, 0))?;
                self.run(product, gate, 2 * gate.rows, pieces.chunks(2))
            }
            Finish::Heads { parts, .. } => {
                // One kernel reads one format.
                let mut parts: Vec<_> = parts.into_iter().zip([ROTATE, ROTATE, 0]).collect();
                parts.sort_by_key(|((weight, _), _)| weight.dtype);
                for alike in parts.chunk_by(|a, b| a.0.0.dtype == b.0.0.dtype) {
                    let mut pieces = Vec::new();
                    for &((weight, target), flags) in alike {
                        pieces.extend(match target {
                            Target::Value(value) => self.pieces(weight, self.value(value)?, flags),
                            Target::Keys(cache) => {
                                self.pieces(weight, self.cache(cache, weight.rows)?.keys, flags | TO_CACHE)
                            }
                            Target::Values(cache) => {
                                self.pieces(weight, self.cache(cache, weight.rows)?.values, TO_CACHE)
                            }
                        });
                    }
                    let rows = pieces.iter().map(|piece| piece.rows.len()).sum();
                    self.run(product, alike[0].0.0, rows, pieces.chunks(MATRIX_SLOTS as usize))?;
                }
                Ok(())
            }
        }
    }

    fn pieces(&self, weight: Weight, out: Buffer, flags: u32) -> Vec<Piece> {
        let piece = |Shard { rows, buffer }: &Shard| Piece {
            weight,
            rows: rows.clone(),
            matrix: buffer.clone(),
            out: out.clone(),
            flags,
        };
        self.bindings.weights[&weight.id].iter().map(piece).collect()
    }

    /// The variant and the splits depend on all `rows`, so that results do not depend on the shards.
    fn run<'a>(
        &mut self,
        product: &Product,
        like: Weight,
        rows: usize,
        batches: impl Iterator<Item = &'a [Piece]>,
    ) -> Result<()> {
        let (Weight { dtype, columns, .. }, tokens) = (like, self.tokens);
        let variant = (self.choose)(Problem::Product { dtype, rows, columns, tokens });
        let shape = self.shape(variant);
        let splits = self.splits(&shape, rows, columns);
        let (gains, vector_format) = self.vector(product.norm.map(|(gain, _)| gain))?;
        let mut inputs = self.convert(variant, vec![self.value(product.x)?, gains], columns)?;
        let (operation, third) = match product.finish {
            Finish::Store { residual: Some(residual), .. } => (ADD_RESIDUAL, self.value(residual)?),
            Finish::Store { .. } => (STORE, self.step()?),
            Finish::Gate { .. } => (GATE, self.step()?),
            Finish::Heads { rotation, .. } => (FILL_HEADS, self.value(rotation.angles)?),
        };
        inputs.extend([third, self.step()?]);
        let finishing = |it: &Self, kernel: Kernel| {
            let kernel = kernel.with(Constant::Operation, operation).with(Constant::TilePairs, shape.tile_pairs);
            match product.finish {
                Finish::Heads { rotation, .. } => it.rotating(kernel, rotation),
                _ => kernel,
            }
        };

        for pieces in batches {
            let (tiles, table) = matrix_table(pieces, shape.tile_pairs, operation == GATE);
            let epsilon = product.norm.map_or(0.0, |(_, epsilon)| epsilon);
            let parameters = [parameters![tokens, tiles, splits, epsilon], table].concat();
            let matrices: Vec<_> = pieces.iter().map(|piece| piece.matrix.clone()).collect();
            let outputs: Vec<_> = pieces.iter().map(|piece| piece.out.clone()).collect();
            let kernel = finishing(self, shape.kernel.clone())
                .reading(dtype)
                .with(Constant::Columns, columns)
                .with(Constant::Alignment, row_alignment(like, &matrices))
                .with(Constant::TileTokens, shape.tile_tokens)
                .with(Constant::VectorFormat, vector_format)
                .with(Constant::Split, splits > 1);
            let weights: usize = pieces.iter().map(|piece| piece.rows.len() * columns).sum();
            let partials = self.scratch(&self.layout.partials)?;
            self.push(Dispatch {
                label: format!("{kernel} {rows}x{columns}"),
                kernel,
                parameters: parameters.clone(),
                groups: tiles * tokens.div_ceil(shape.tile_tokens) * splits,
                matrices,
                inputs: inputs.clone(),
                outputs: if splits > 1 { vec![partials.clone()] } else { outputs.clone() },
                cost: (weights * tokens.max(READ_COST)) as f64,
            });
            if splits > 1 {
                let kernel = finishing(self, Kernel::new("sum_splits", shape.tile_pairs as u32))
                    .with(Constant::TileTokens, 1u32);
                let inputs = [&[partials], &inputs[1..]].concat();
                self.push(Dispatch::new(kernel, tiles * tokens, parameters, inputs, outputs));
            }
        }
        Ok(())
    }

    fn shape(&self, variant: Variant) -> Shape {
        let subgroup = self.hardware.subgroup;
        let tiled = |shader, tile: Tile| {
            let kernel = Kernel::new(shader, tile.workgroup()).with(Constant::Depth, tile.depth);
            (kernel, [tile.pairs, tile.tokens], [tile.tile_pairs, tile.tile_tokens], Some(tile.depth))
        };
        let (kernel, [pairs, tokens], [tile_pairs, tile_tokens], split_depth) = match (variant, self.hardware.matrices)
        {
            (Variant::Vector { workgroup, lanes, pairs, tokens, prefetch }, _) => {
                let kernel = Kernel::new("matvec", workgroup)
                    .with(Constant::Lanes, lanes)
                    .in_subgroups(subgroup)
                    .with(Constant::Prefetch, prefetch);
                (kernel, [pairs, tokens], [workgroup / lanes * pairs, tokens], None)
            }
            (Variant::Tiled(tile), _) => tiled("matmul", tile),
            (Variant::Integer(tile), _) => tiled("matmul_integer", tile),
            (Variant::Cooperative { row_blocks, token_blocks }, Some(matrices)) => {
                let own = [row_blocks * matrices.m / 2, token_blocks * matrices.n];
                (self.cooperative("matmul_cooperative", 4, matrices), own, own.map(|size| 2 * size), Some(1))
            }
            _ => unreachable!("{variant} is no candidate for a product"),
        };
        Shape {
            workgroup: kernel.constants[&Constant::Workgroup] as usize,
            kernel: kernel.with(Constant::Pairs, pairs).with(Constant::Tokens, tokens),
            tile_pairs: tile_pairs as usize,
            tile_tokens: tile_tokens as usize,
            split_depth: split_depth.map(|depth| depth as usize),
        }
    }

    pub(super) fn cooperative(&self, shader: &'static str, subgroups: u32, shape: MatrixShape) -> Kernel {
        Kernel::new(shader, subgroups * self.hardware.widest_team())
            .in_subgroups(self.hardware.subgroup)
            .with(Constant::MatrixM, shape.m)
            .with(Constant::MatrixN, shape.n)
            .with(Constant::MatrixK, shape.k)
    }

    /// Into how many parts to cut each row, so that a narrow product still fills the device.
    fn splits(&self, shape: &Shape, rows: usize, columns: usize) -> usize {
        let Some(depth) = shape.split_depth else { return 1 };
        // Each matrix of a dispatch may end in a part of a tile.
        let tiles = rows.div_ceil(2 * shape.tile_pairs);
        let partial_bytes = 8 * self.tokens * (tiles + MATRIX_SLOTS as usize) * shape.tile_pairs;
        let invocations = tiles * self.tokens.div_ceil(shape.tile_tokens) * shape.workgroup;
        let limits = [
            self.hardware.busy_invocations() / invocations,
            columns / 32 / FEWEST_UNITS.max(depth),
            self.layout.partials.len() / partial_bytes,
        ];
        limits.into_iter().fold(8, usize::min).max(1)
    }

    /// The first two inputs of the kernel: `plain` itself, or the input in the variant's own format.
    fn convert(&mut self, variant: Variant, plain: Vec<Buffer>, columns: usize) -> Result<Vec<Buffer>> {
        let (tokens, runs) = (self.tokens, self.tokens * columns / 16);
        let ((kernel, groups), count, [first, second]) = match variant {
            Variant::Integer(_) => (self.per_item("to_bytes", runs), runs, [16 * runs, 8 * runs]),
            Variant::Cooperative { .. } => (
                self.per_row("to_halves", tokens, columns),
                tokens,
                [2 * tokens * columns.next_multiple_of(32), 4 * tokens],
            ),
            _ => return Ok(plain),
        };
        let converted = self.divide(&self.layout.converted, first, second)?;
        self.push(Dispatch::new(kernel, groups, parameters![count], plain[..1].to_vec(), converted.clone()));
        Ok(converted)
    }
}

/// For each run of rows that is in one shard of both weights: its gate, and then its `up`.
fn paired(gates: &[Piece], ups: &[Piece]) -> Result<Vec<Piece>> {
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
fn matrix_table(pieces: &[Piece], tile_pairs: usize, gated: bool) -> (usize, Vec<u32>) {
    let (mut tiles, mut table) = (0, Vec::new());
    for Piece { weight, rows, matrix, flags, .. } in pieces {
        table.extend(parameters![binding_offset(matrix), rows.len(), rows.start, weight.rows, tiles, *flags]);
        tiles = if gated { rows.len().div_ceil(tile_pairs) } else { tiles + rows.len().div_ceil(2 * tile_pairs) };
    }
    table.resize(6 * MATRIX_SLOTS as usize, u32::MAX);
    (tiles, table)
}
