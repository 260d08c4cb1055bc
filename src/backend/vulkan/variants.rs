//! The shapes that kernels can take.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::hardware::MatrixUnits;
use crate::{
    DType,
    backend::CacheType,
    graph::{Heads, RecurrentHeads},
};

/// Up to this many tokens, reading the weights is all the cost, and the mat-vec kernel is used.
pub(super) const MAX_VECTOR_TOKENS: usize = 8;
/// Attention on matrix units holds sums for so many dimensions of the values at a time.
pub(super) const MATRIX_VALUE_SLICE: usize = 128;

/// Work whose best kernel may differ from other work's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Problem {
    Product { dtype: DType, rows: usize, columns: usize, tokens: usize },
    Attention { heads: Heads, latent: Option<usize>, cache_type: CacheType, tokens: usize },
    Recurrence { shape: RecurrentHeads, is_mamba: bool, tokens: usize },
}

/// A family of kernels, with its sizes. `common.glsl` explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Variant {
    Vector { workgroup: u32, lanes: u32, pairs: u32, tokens: u32, prefetch: bool },
    IntegerVector { workgroup: u32, lanes: u32, pairs: u32, tokens: u32 },
    Tiled(Tile),
    Integer(Tile),
    Cooperative(MatrixFormat, MatrixTile),
    Attend { workgroup: u32, lanes: u32, queries: u32, depth: u32, split: bool },
    AttendCooperative { subgroups: u32, depth: u32 },
    Scan { workgroup: u32, lanes: u32, rows: u32, depth: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Tile {
    pub tile_pairs: u32,
    pub tile_tokens: u32,
    pub pairs: u32,
    pub tokens: u32,
}

impl Tile {
    pub fn workgroup(&self) -> u32 {
        self.tile_pairs / self.pairs * (self.tile_tokens / self.tokens)
    }
}

/// What matrix units multiply and sum in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum MatrixFormat {
    /// Halves, summed in f32.
    Single,
    /// Halves, summed in f16 over short runs.
    Half,
    Integer,
}

/// A workgroup has two subgroups along the rows, and `token_subgroups` along the tokens. Each has so many
/// matrices along the rows, and along the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct MatrixTile {
    pub row_blocks: u32,
    pub token_blocks: u32,
    pub token_subgroups: u32,
}

impl MatrixTile {
    pub fn subgroups(&self) -> u32 {
        2 * self.token_subgroups
    }

    pub fn pairs(&self, units: MatrixUnits) -> u32 {
        self.row_blocks * units.m
    }

    pub fn tokens(&self, units: MatrixUnits) -> u32 {
        self.token_subgroups * self.token_blocks * units.n
    }
}

impl Problem {
    /// Token counts are tuned in classes: 1, 2, 4, 8, 16, 32, 128, and more.
    fn token_class(tokens: usize) -> usize {
        [1, 2, 4, 8, 16, 32, 128].into_iter().find(|&class| tokens <= class).unwrap_or(512)
    }
}

/// Also the key under which a tuned variant is stored.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Product { dtype, rows, columns, tokens } => {
                write!(f, "{dtype} {rows}x{columns}, batch {}", Self::token_class(tokens))
            }
            Self::Attention { heads: Heads { queries, keys, size, .. }, latent, cache_type, tokens } => {
                let name = if latent.is_some() { "latent attention" } else { "attention" };
                write!(f, "{name} {cache_type:?} {queries}/{keys}x{size}, batch {}", Self::token_class(tokens))
            }
            Self::Recurrence { shape: RecurrentHeads { heads, key_size, value_size, .. }, is_mamba, tokens } => {
                let name = if is_mamba { "Mamba scan" } else { "delta rule" };
                write!(f, "{name} {heads}x{value_size}x{key_size}, batch {}", Self::token_class(tokens))
            }
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match *self {
            Self::Vector { workgroup, lanes, pairs, tokens, .. } => {
                format!("matvec {}x{tokens}, {lanes} of {workgroup} lanes", 2 * pairs)
            }
            Self::IntegerVector { workgroup, lanes, pairs, tokens } => {
                format!("int8 matvec {}x{tokens}, {lanes} of {workgroup} lanes", 2 * pairs)
            }
            Self::Tiled(tile) => format!("tiled {}x{}", 2 * tile.tile_pairs, tile.tile_tokens),
            Self::Integer(tile) => format!("int8 {}x{}", 2 * tile.tile_pairs, tile.tile_tokens),
            Self::Cooperative(format, tile) => {
                let format = match format {
                    MatrixFormat::Single => "",
                    MatrixFormat::Half => " f16 sums",
                    MatrixFormat::Integer => " int8",
                };
                format!("cooperative{format} {}x{}, {} subgroups", tile.row_blocks, tile.token_blocks, tile.subgroups())
            }
            Self::Attend { workgroup, lanes, queries, depth, split } => {
                format!("flash {queries}x{depth}, {lanes} of {workgroup} lanes{}", if split { ", split" } else { "" })
            }
            Self::AttendCooperative { subgroups, depth } => format!("cooperative flash {subgroups}x{depth}"),
            Self::Scan { workgroup, lanes, rows, depth } => {
                format!("scan {rows}x{depth}, {lanes} of {workgroup} lanes")
            }
        })
    }
}

impl Variant {
    /// The relative error that its number formats allow.
    pub fn tolerance(&self) -> f32 {
        match self {
            Self::IntegerVector { .. } | Self::Integer(_) | Self::Cooperative(MatrixFormat::Integer, _) => 1.5e-2,
            Self::Cooperative(MatrixFormat::Half, _) => 6e-3,
            Self::Cooperative(MatrixFormat::Single, _) | Self::AttendCooperative { .. } => 3e-3,
            Self::Vector { .. } | Self::Tiled(_) | Self::Attend { .. } | Self::Scan { .. } => 0.0,
        }
    }

    /// The name of its shader, which all sizes of one family share.
    pub fn shader(&self) -> &'static str {
        match self {
            Self::Vector { .. } => "matvec",
            Self::IntegerVector { .. } => "matvec_integer",
            Self::Tiled(_) => "matmul",
            Self::Integer(_) => "matmul_integer",
            Self::Cooperative(MatrixFormat::Single, _) => "matmul_cooperative",
            Self::Cooperative(MatrixFormat::Half, _) => "matmul_cooperative_half",
            Self::Cooperative(MatrixFormat::Integer, _) => "matmul_cooperative_integer",
            Self::Attend { .. } => "attention",
            Self::AttendCooperative { .. } => "attention_cooperative",
            Self::Scan { .. } => "recurrence",
        }
    }
}
