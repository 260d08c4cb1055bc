//! The shapes that kernels can take, and which to try first on each class of device.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{DType, backend::CacheType, graph::Heads};

/// Up to this many tokens, reading the weights is all the cost, and the mat-vec kernel is used.
pub(super) const MAX_VECTOR_TOKENS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    Amd,
    Nvidia,
    Intel,
    Other,
    /// Runs on the processor, and likes the opposite of what GPUs do.
    Software,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct MatrixShape {
    pub m: u32,
    pub n: u32,
    pub k: u32,
}

/// What the choice of kernels depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hardware {
    pub class: Class,
    /// The size that pipelines run at. Without one, sums go through shared memory.
    pub subgroup: Option<u32>,
    /// Whether they must ask for that size.
    pub pins_subgroups: bool,
    pub max_workgroup: u32,
    pub shared_bytes: u32,
    pub integer_dot: bool,
    pub fast_integer_dot: bool,
    pub matrices: Option<MatrixShape>,
}

/// Work whose best kernel may differ from other work's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Problem {
    Product { dtype: DType, rows: usize, columns: usize, tokens: usize },
    Attention { heads: Heads, cache_type: CacheType, tokens: usize },
}

/// A family of kernels, with its sizes. `common.glsl` explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Variant {
    Vector {
        workgroup: u32,
        lanes: u32,
        pairs: u32,
        tokens: u32,
        prefetch: bool,
    },
    Tiled(Tile),
    Integer(Tile),
    /// Four subgroups, each with this many matrices along the rows and along the tokens.
    Cooperative {
        row_blocks: u32,
        token_blocks: u32,
    },
    Attend {
        workgroup: u32,
        lanes: u32,
        queries: u32,
        depth: u32,
        split: bool,
    },
    AttendCooperative {
        subgroups: u32,
        depth: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Tile {
    pub tile_pairs: u32,
    pub tile_tokens: u32,
    pub pairs: u32,
    pub tokens: u32,
    pub depth: u32,
}

impl Tile {
    pub fn workgroup(&self) -> u32 {
        self.tile_pairs / self.pairs * (self.tile_tokens / self.tokens)
    }
}

const fn tile([tile_pairs, tile_tokens]: [u32; 2], [pairs, tokens]: [u32; 2], depth: u32) -> Tile {
    Tile { tile_pairs, tile_tokens, pairs, tokens, depth }
}

// From wide to narrow. The last of each fits the smallest device that Vulkan allows.
const FLOAT_TILES: [Tile; 3] = [tile([64, 64], [4, 8], 1), tile([32, 32], [2, 4], 1), tile([32, 16], [2, 2], 1)];
const INTEGER_TILES: [Tile; 3] = [tile([64, 64], [4, 8], 2), tile([32, 32], [2, 4], 2), tile([32, 16], [2, 2], 2)];
const MATRIX_BLOCKS: [[u32; 2]; 3] = [[4, 4], [4, 2], [2, 1]];

impl Problem {
    /// Token counts are tuned in classes: 1, 2, 4, 8, 32, 128, and more.
    fn token_class(tokens: usize) -> usize {
        [1, 2, 4, 8, 32, 128].into_iter().find(|&class| tokens <= class).unwrap_or(512)
    }
}

/// Also the key under which a tuned variant is stored.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Product { dtype, rows, columns, tokens } => {
                write!(f, "{dtype} {rows}x{columns}, batch {}", Self::token_class(tokens))
            }
            Self::Attention { heads: Heads { queries, keys, size, .. }, cache_type, tokens } => {
                write!(f, "attention {cache_type:?} {queries}/{keys}x{size}, batch {}", Self::token_class(tokens))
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
            Self::Tiled(tile) => format!("tiled {}x{}", 2 * tile.tile_pairs, tile.tile_tokens),
            Self::Integer(tile) => format!("int8 {}x{}", 2 * tile.tile_pairs, tile.tile_tokens),
            Self::Cooperative { row_blocks, token_blocks } => format!("cooperative {row_blocks}x{token_blocks}"),
            Self::Attend { workgroup, lanes, queries, depth, split } => {
                format!("flash {queries}x{depth}, {lanes} of {workgroup} lanes{}", if split { ", split" } else { "" })
            }
            Self::AttendCooperative { subgroups, depth } => format!("cooperative flash {subgroups}x{depth}"),
        })
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subgroups = self.subgroup.map_or("unused".into(), |size| format!("of {size}"));
        let dots =
            ["no", "emulated", "accelerated"][usize::from(self.integer_dot) * (1 + usize::from(self.fast_integer_dot))];
        let matrices = self.matrices.map_or("no".into(), |MatrixShape { m, n, k }| format!("{m}x{n}x{k}"));
        let (class, shared) = (self.class, self.shared_bytes);
        write!(
            f,
            "{class:?} defaults, subgroups {subgroups}, {shared} shared bytes, {dots} int8 dots, {matrices} matrices"
        )
    }
}

impl Variant {
    /// The relative error that its number formats allow.
    pub fn tolerance(&self) -> f32 {
        match self {
            Self::Integer(_) => 1.5e-2,
            Self::Cooperative { .. } | Self::AttendCooperative { .. } => 3e-3,
            _ => 0.0,
        }
    }
}

impl Hardware {
    /// Every variant that can solve `problem` here. The first is the default.
    pub fn candidates(&self, problem: Problem) -> Vec<Variant> {
        let (mut for_gpus, mut for_software) = match problem {
            Problem::Product { dtype, rows, columns, tokens } if tokens <= MAX_VECTOR_TOKENS => {
                (self.team_products(dtype, rows, columns, tokens), self.lane_products(tokens))
            }
            Problem::Product { dtype, tokens, .. } => (self.tiled_products(dtype, tokens), self.lane_products(tokens)),
            Problem::Attention { heads, tokens, .. } => {
                (self.team_attention(heads, tokens), self.lane_attention(heads, tokens))
            }
        };
        if self.class == Class::Software {
            std::mem::swap(&mut for_gpus, &mut for_software);
        }
        let mut variants = Vec::new();
        for variant in for_gpus.into_iter().chain(for_software) {
            if self.fits(variant, problem) && !variants.contains(&variant) {
                variants.push(variant);
            }
        }
        variants
    }

    /// Invocations that keep the device busy. Work with fewer is split further.
    pub fn busy_invocations(&self) -> usize {
        if self.class == Class::Software { 512 } else { 32_768 }
    }

    /// Among how many teams attention's keys are shared at most. Those that get none still start.
    pub fn most_key_splits(&self) -> usize {
        if self.class == Class::Software { 64 } else { 256 }
    }

    /// How long around the expected end of a step the host polls for it. A software device starts
    /// each dispatch sooner while no core is asleep.
    pub fn polling(&self) -> Duration {
        if self.class == Class::Software { Duration::from_millis(500) } else { Duration::from_micros(300) }
    }

    /// Tokens that fill the widest tile, and make arithmetic outweigh reading the weights.
    pub fn efficient_batch(&self) -> usize {
        if self.class == Class::Software { 16 } else { 128 }
    }

    /// A workgroup of whole subgroups, of about `size`.
    pub fn workgroup(&self, size: u32) -> u32 {
        size.min(self.max_workgroup).max(self.subgroup.unwrap_or(1))
    }

    /// The most lanes that a team can have.
    pub fn widest_team(&self) -> u32 {
        self.subgroup.unwrap_or(32)
    }

    /// Neighbouring lanes read neighbouring units of a row.
    fn team_products(&self, dtype: DType, rows: usize, columns: usize, tokens: usize) -> Vec<Variant> {
        let (units, tokens) = (columns.div_ceil(32) as u32, tokens.next_power_of_two() as u32);
        // The widest team that leaves at most a fifth of its lanes idle.
        let teams = (0..=self.widest_team().ilog2()).rev().map(|bits| 1 << bits);
        let widest = teams.into_iter().find(|&lanes| units.next_multiple_of(lanes) * 4 <= units * 5).unwrap_or(1);
        // More rows a team save loads of the input, but leave fewer teams and take more registers.
        let plenty = rows / 4 * widest as usize >= self.busy_invocations();
        let pairs = if !dtype.is_float() && (plenty || tokens > 1) { 2 } else { 1 };
        // The teams of a subgroup read the same inputs, so narrower ones touch fewer cache lines for
        // them. Eight lanes still read whole lines of weights.
        let busy = |lanes: u32| 4 * rows / (2 * pairs as usize) * lanes as usize >= 3 * self.busy_invocations();
        let lanes = [8, 16].into_iter().find(|&lanes| lanes < widest && busy(lanes)).unwrap_or(widest);
        let vector = |workgroup, lanes: u32, pairs| Variant::Vector {
            workgroup: self.workgroup(workgroup),
            lanes,
            pairs,
            tokens,
            prefetch: false,
        };
        let (half, quarter) = (widest.div_ceil(2), widest.div_ceil(4));
        let others = [
            vector(64, widest, pairs),
            vector(64, widest, 3 - pairs),
            vector(128, half, pairs),
            vector(64, quarter, 1),
        ];
        [vector(64, lanes, pairs)].into_iter().chain(others).collect()
    }

    /// One lane a row, so that all lanes read the same inputs.
    fn lane_products(&self, tokens: usize) -> Vec<Variant> {
        let vector =
            |pairs, tokens| Variant::Vector { workgroup: self.workgroup(8), lanes: 1, pairs, tokens, prefetch: true };
        match tokens.next_power_of_two() as u32 {
            1 => vec![vector(4, 1), vector(2, 1)],
            few @ ..=8 => vec![vector(2, few), vector(1, few)],
            _ => vec![vector(2, 8), vector(2, 16)],
        }
    }

    fn tiled_products(&self, dtype: DType, tokens: usize) -> Vec<Variant> {
        let n = self.matrices.map_or(0, |shape| shape.n);
        let matrices = MATRIX_BLOCKS.map(|[row_blocks, token_blocks]| {
            (Variant::Cooperative { row_blocks, token_blocks }, 2 * token_blocks * n)
        });
        let integers = INTEGER_TILES.map(|tile| (Variant::Integer(tile), tile.tile_tokens));
        let floats = FLOAT_TILES.map(|tile| (Variant::Tiled(tile), tile.tile_tokens));
        // Intel's matrix units gain little from these shapes of tile; `tune` can still choose them.
        let families = match (self.class, self.fast_integer_dot && !dtype.is_float()) {
            (Class::Intel, true) => [integers, matrices, floats],
            (_, true) => [matrices, integers, floats],
            (_, false) => [matrices, floats, integers],
        };
        let by_fit = |mut family: [(Variant, u32); 3]| {
            // The widest tile that the tokens fill to three quarters, or else the narrowest.
            let filled = |width: u32| tokens.next_multiple_of(width.max(1) as usize) * 3 <= tokens * 4;
            // Intel's threads have too few registers for the widest.
            let widest = usize::from(self.class == Class::Intel);
            let best = (widest..3).find(|&index| filled(family[index].1)).unwrap_or(2);
            family.rotate_left(best);
            family.map(|(variant, _)| variant)
        };
        families.into_iter().flat_map(by_fit).collect()
    }

    fn team_attention(&self, heads: Heads, tokens: usize) -> Vec<Variant> {
        let eights = (heads.size as u32 / 8).next_power_of_two();
        let attend = |lanes: u32, queries: u32, split| {
            let lanes = lanes.clamp(1, self.widest_team());
            // A lane holds at most 64 dimensions of queries, and as many of sums. On Intel, a subgroup
            // holds 2 KiB of both.
            let own = if self.class == Class::Intel { 32 / self.widest_team().min(32) } else { 8 };
            let most = (own * lanes / eights).max(1);
            let queries = queries.div_ceil(queries.div_ceil(most));
            Variant::Attend { workgroup: self.workgroup(64), lanes, queries, depth: 4, split }
        };
        if tokens <= MAX_VECTOR_TOKENS {
            let group = (heads.queries / heads.keys) as u32;
            return vec![attend(eights, group, true), attend(eights / 2, group, true), attend(eights, 1, true)];
        }
        let matrices = |subgroups| Variant::AttendCooperative { subgroups, depth: 32 };
        let plain = [attend(eights / 2, 4, false), attend(eights / 4, 2, false)];
        // A short step has too few queries to fill the device, however long its context.
        let short = (tokens <= 32).then(|| attend(eights / 2, 4, true));
        let frugal = (self.class == Class::Intel).then(|| attend(eights, 4, false));
        short.into_iter().chain(frugal).chain([matrices(4), matrices(2)]).chain(plain).collect()
    }

    fn lane_attention(&self, heads: Heads, tokens: usize) -> Vec<Variant> {
        let attend =
            |queries, depth, split| Variant::Attend { workgroup: self.workgroup(8), lanes: 1, queries, depth, split };
        let most = (256 / heads.size as u32).max(1);
        let group = (heads.queries / heads.keys) as u32;
        match tokens {
            ..=MAX_VECTOR_TOKENS => vec![attend(group.div_ceil(group.div_ceil(most)), 2, true)],
            _ => vec![attend(most, 2, false)],
        }
    }

    fn fits(&self, variant: Variant, problem: Problem) -> bool {
        let subgroup = self.subgroup.unwrap_or(1);
        let (workgroup, shared_bytes) = match (variant, problem, self.matrices) {
            (Variant::Vector { workgroup, .. } | Variant::Attend { workgroup, .. }, ..) => (workgroup, 512),
            (Variant::Tiled(tile), ..) => (tile.workgroup(), 128 * (2 * tile.tile_pairs + tile.tile_tokens + 1)),
            (Variant::Integer(tile), Problem::Product { dtype, .. }, _) if self.integer_dot && !dtype.is_float() => {
                (tile.workgroup(), 48 * tile.depth * (2 * tile.tile_pairs + tile.tile_tokens))
            }
            (Variant::Cooperative { row_blocks, token_blocks }, _, Some(MatrixShape { m, n, .. })) => {
                (4 * subgroup, 160 * (row_blocks * m + token_blocks * n) + 16 * m * n)
            }
            (Variant::AttendCooperative { subgroups, depth }, Problem::Attention { heads, .. }, Some(shape)) => {
                let (size, lanes) = (heads.size as u32, subgroup / shape.m);
                // Larger heads would not stay in registers.
                if size % shape.n.max(shape.k) != 0 || size > 128 || !(1..=depth / 8).contains(&lanes) {
                    return false;
                }
                (
                    subgroups * subgroup,
                    2 * depth * size + 16 * depth.max(size) + subgroups * shape.m * (2 * size + 6 * depth + 48),
                )
            }
            _ => return false,
        };
        let table = if let Problem::Product { dtype, .. } = problem { dtype.table_bytes() as u32 } else { 0 };
        workgroup <= self.max_workgroup && shared_bytes + table <= self.shared_bytes
    }
}
