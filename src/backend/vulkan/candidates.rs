//! Which variants can solve a problem, and which to try first on each class of device.

use super::{
    hardware::{Class, Hardware},
    variants::{MATRIX_VALUE_SLICE, MAX_VECTOR_TOKENS, MatrixFormat, MatrixTile, Problem, Tile, Variant},
};
use crate::{
    DType,
    graph::{Heads, RecurrentHeads},
};

const fn tile([tile_pairs, tile_tokens]: [u32; 2], [pairs, tokens]: [u32; 2]) -> Tile {
    Tile { tile_pairs, tile_tokens, pairs, tokens }
}

const fn matrix_tile([row_blocks, token_blocks]: [u32; 2], token_subgroups: u32) -> MatrixTile {
    MatrixTile { row_blocks, token_blocks, token_subgroups }
}

/// A software driver takes seconds to compile a large kernel, which a matrix of so few weights never repays.
const TINY_MATRIX: usize = 32_768;

// From wide to narrow. The last of each fits the smallest device that Vulkan allows.
const TILES: [Tile; 3] = [tile([64, 64], [4, 8]), tile([32, 32], [2, 4]), tile([32, 16], [2, 2])];
const MATRIX_TILES: [MatrixTile; 3] = [matrix_tile([4, 4], 2), matrix_tile([4, 2], 2), matrix_tile([2, 1], 2)];
/// For kernels that hold their sums twice. Sixteen matrices a subgroup would not stay in registers.
const LEAN_MATRIX_TILES: [MatrixTile; 3] = [matrix_tile([4, 2], 4), matrix_tile([4, 2], 2), matrix_tile([2, 1], 2)];

/// The first two mat-vec variants, for an input in bytes.
fn in_bytes(variants: &[Variant]) -> impl Iterator<Item = Variant> {
    let alike = variants.iter().filter_map(|&variant| match variant {
        Variant::Vector { workgroup, lanes, pairs, tokens, .. } => {
            Some(Variant::IntegerVector { workgroup, lanes, pairs, tokens })
        }
        _ => None,
    });
    alike.take(2)
}

impl Hardware {
    /// Every variant that can solve `problem` here. The first is the default.
    pub fn candidates(&self, problem: Problem) -> Vec<Variant> {
        let (mut for_gpus, mut for_software) = match problem {
            Problem::Product { dtype, rows, columns, tokens } if tokens <= MAX_VECTOR_TOKENS => {
                (self.team_products(dtype, rows, columns, tokens), self.lane_products(rows * columns, tokens))
            }
            Problem::Product { dtype, rows, columns, tokens } => {
                let mut for_gpus = self.tiled_products(dtype, tokens);
                // Two tiles of the mat-vec kernel run side by side, and may beat one that is staged.
                if tokens <= 2 * MAX_VECTOR_TOKENS {
                    for_gpus.extend(in_bytes(&self.team_products(dtype, rows, columns, MAX_VECTOR_TOKENS)).take(1));
                }
                (for_gpus, self.lane_products(rows * columns, tokens))
            }
            Problem::Attention { heads, tokens, .. } => {
                (self.team_attention(heads, tokens), self.lane_attention(heads, tokens))
            }
            Problem::Recurrence { shape, tokens, .. } => (self.team_scans(shape, tokens), self.lane_scans(tokens)),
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
        let floats = Vec::from_iter([vector(64, lanes, pairs)].into_iter().chain(others));
        let bytes = Vec::from_iter(in_bytes(&floats).filter(|_| tokens > 1));
        // Converting the input takes a dispatch, which two tokens do not repay.
        if self.fast_integer_dot && tokens > 2 { [bytes, floats].concat() } else { [floats, bytes].concat() }
    }

    /// One lane a row, so that all lanes read the same inputs.
    fn lane_products(&self, weights: usize, tokens: usize) -> Vec<Variant> {
        let vector =
            |pairs, tokens| Variant::Vector { workgroup: self.workgroup(8), lanes: 1, pairs, tokens, prefetch: true };
        let usual = match tokens.next_power_of_two() as u32 {
            1 => [vector(4, 1), vector(2, 1)],
            few @ ..=4 => [vector(2, few), vector(1, few)],
            8 => [vector(4, 8), vector(2, 8)],
            _ => [vector(2, 8), vector(2, 16)],
        };
        let smallest = (weights <= TINY_MATRIX).then(|| vector(1, tokens.min(2) as u32));
        smallest.into_iter().chain(usual).collect()
    }

    fn tiled_products(&self, dtype: DType, tokens: usize) -> Vec<Variant> {
        let on_matrices = |format, tiles: [MatrixTile; 3]| {
            tiles.map(|tile| (Variant::Cooperative(format, tile), self.matrices.map_or(0, |units| tile.tokens(units))))
        };
        let singles = on_matrices(MatrixFormat::Single, MATRIX_TILES);
        let halves = on_matrices(MatrixFormat::Half, LEAN_MATRIX_TILES);
        let bytes = on_matrices(MatrixFormat::Integer, LEAN_MATRIX_TILES);
        let dots = TILES.map(|tile| (Variant::Integer(tile), tile.tile_tokens));
        let floats = TILES.map(|tile| (Variant::Tiled(tile), tile.tile_tokens));
        let quantised = !dtype.is_float();
        // Bytes on matrix units pay for their scales after every 32 columns, so they are never the default.
        let families = match (self.class, self.fast_integer_dot && quantised) {
            // Intel's matrix units gain little from these shapes of tile.
            (Class::Intel, true) => [dots, singles, floats, halves, bytes],
            // Sums in f16 err far less than quantisation does, but more than unquantised weights or a router should.
            _ if self.fast_half_sums && quantised && self.matrices.is_some_and(|units| units.half_sums) => {
                [halves, singles, dots, floats, bytes]
            }
            (_, true) => [singles, dots, floats, halves, bytes],
            (_, false) => [singles, floats, dots, halves, bytes],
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
        // More would only make the kernel slower to compile.
        let most = (256 / heads.size as u32).clamp(1, 4);
        let group = (heads.queries / heads.keys) as u32;
        match tokens {
            // With so many dimensions in one lane, a software driver compiles for a minute. Teams share them out.
            _ if heads.size > 256 => Vec::new(),
            ..=MAX_VECTOR_TOKENS => vec![attend(group.div_ceil(group.div_ceil(most)), 2, true)],
            _ => vec![attend(most, 2, false)],
        }
    }

    /// A workgroup that holds a whole matrix in registers, at up to 64 numbers an invocation.
    fn team_scans(&self, shape: RecurrentHeads, tokens: usize) -> Vec<Variant> {
        let quads = shape.key_size as u32 / 4;
        let scan = |workgroup: u32, lanes: u32, depth: u32| {
            // Sums through shared memory have room for this many invocations.
            let workgroup = self.workgroup(if self.subgroup.is_some() { workgroup } else { 128 });
            let lanes = lanes.min(1 << quads.trailing_zeros()).min(self.widest_team());
            let rows = (shape.value_size as u32).div_ceil(workgroup / lanes).min(16 * lanes / quads).max(1);
            Variant::Scan { workgroup, lanes, rows, depth: if tokens == 1 { 1 } else { depth } }
        };
        // Intel's threads have few registers, so it takes more of them.
        let wide = (self.class == Class::Intel).then(|| scan(512, 8, 8));
        wide.into_iter().chain([scan(256, 8, 8), scan(256, 4, 16), scan(512, 8, 8), scan(256, 8, 4)]).collect()
    }

    /// One lane a row, so that all lanes read the same keys.
    fn lane_scans(&self, tokens: usize) -> Vec<Variant> {
        let depth = if tokens == 1 { 1 } else { 16 };
        vec![Variant::Scan { workgroup: self.workgroup(8), lanes: 1, rows: 1, depth }]
    }

    fn fits(&self, variant: Variant, problem: Problem) -> bool {
        let subgroup = self.subgroup.unwrap_or(1);
        let (workgroup, shared_bytes) = match (variant, problem, self.matrices) {
            (Variant::Vector { workgroup, .. } | Variant::Attend { workgroup, .. }, ..) => (workgroup, 512),
            (Variant::IntegerVector { workgroup, .. }, Problem::Product { dtype, .. }, _)
                if self.integer_dot && !dtype.is_float() =>
            {
                (workgroup, 512)
            }
            (Variant::Tiled(tile), ..) if self.tiles => {
                (tile.workgroup(), 128 * (2 * tile.tile_pairs + tile.tile_tokens + 1))
            }
            (Variant::Integer(tile), Problem::Product { dtype, .. }, _) if self.integer_dot && !dtype.is_float() => {
                (tile.workgroup(), 96 * (2 * tile.tile_pairs + tile.tile_tokens))
            }
            (Variant::Cooperative(format, tile), Problem::Product { dtype, .. }, Some(units)) => {
                let (usable, row_bytes) = match format {
                    MatrixFormat::Single => (true, 80),
                    MatrixFormat::Half => (units.half_sums, 80),
                    MatrixFormat::Integer => {
                        (units.integer_k.is_some() && !dtype.is_float() && !dtype.has_fine_scales(), 96)
                    }
                };
                // A subgroup loads rows of one matrix only.
                if !usable || tile.pairs(units) % subgroup != 0 {
                    return false;
                }
                let staged = row_bytes * (2 * tile.pairs(units) + tile.tokens(units));
                (tile.subgroups() * subgroup, staged + 4 * tile.subgroups() * units.m * units.n)
            }
            (
                Variant::AttendCooperative { subgroups, depth },
                Problem::Attention { heads, latent, .. },
                Some(shape),
            ) if shape.attention => {
                let (size, lanes) = (heads.size as u32, subgroup / shape.m);
                let values = latent.unwrap_or(heads.size) as u32;
                let slice = values.min(MATRIX_VALUE_SLICE as u32);
                let is_whole =
                    [size, slice].iter().all(|it| it % shape.n.max(shape.k) == 0) && values.is_multiple_of(slice);
                if !is_whole || !(1..=depth / 8).contains(&lanes) {
                    return false;
                }
                (
                    subgroups * subgroup,
                    2 * depth * size + 16 * depth.max(slice) + subgroups * shape.m * (2 * size + 6 * depth + 48),
                )
            }
            (Variant::Scan { workgroup, depth, .. }, Problem::Recurrence { shape, .. }, _) => {
                (workgroup, 512 + depth * (4 * shape.channels() as u32 + 16))
            }
            _ => return false,
        };
        let table = if let Problem::Product { dtype, .. } = problem { dtype.table_bytes() as u32 } else { 0 };
        workgroup <= self.max_workgroup && shared_bytes + table <= self.shared_bytes
    }
}
