//! How the workgroups of each variant cover a product.

use super::Lowering;
use crate::backend::vulkan::{
    hardware::MatrixUnits,
    kernel::{Constant, Kernel, MATRIX_SLOTS},
    variants::{MatrixFormat, Variant},
};

/// A split must have this many units of each row to be worth its partial sums.
const FEWEST_UNITS: usize = 8;

/// A kernel, and the tile that one of its workgroups computes.
pub(super) struct Shape {
    pub kernel: Kernel,
    pub tile_pairs: usize,
    pub tile_tokens: usize,
    /// Whether it can share the length of its rows among workgroups.
    can_split: bool,
}

impl Lowering<'_> {
    pub(super) fn shape(&self, variant: Variant) -> Shape {
        // The kernels for bytes take two units in a step.
        let in_bytes = matches!(variant, Variant::Integer(_) | Variant::Cooperative(MatrixFormat::Integer, _));
        let shape = |kernel: Kernel, [pairs, tokens]: [u32; 2], [tile_pairs, tile_tokens]: [u32; 2]| Shape {
            kernel: kernel
                .with(Constant::Pairs, pairs)
                .with(Constant::Tokens, tokens)
                .with(Constant::Depth, 1 + u32::from(in_bytes)),
            tile_pairs: tile_pairs as usize,
            tile_tokens: tile_tokens as usize,
            can_split: !matches!(variant, Variant::Vector { .. } | Variant::IntegerVector { .. }),
        };
        let in_teams = |workgroup: u32, lanes: u32| {
            Kernel::new(variant.shader(), workgroup).with(Constant::Lanes, lanes).in_subgroups(self.hardware.subgroup)
        };
        match (variant, self.hardware.matrices) {
            (Variant::Vector { workgroup, lanes, pairs, tokens, prefetch }, _) => {
                let kernel = in_teams(workgroup, lanes).with(Constant::Prefetch, prefetch);
                shape(kernel, [pairs, tokens], [workgroup / lanes * pairs, tokens])
            }
            (Variant::IntegerVector { workgroup, lanes, pairs, tokens }, _) => {
                shape(in_teams(workgroup, lanes), [pairs, tokens], [workgroup / lanes * pairs, tokens])
            }
            (Variant::Tiled(tile) | Variant::Integer(tile), _) => {
                let kernel = Kernel::new(variant.shader(), tile.workgroup());
                shape(kernel, [tile.pairs, tile.tokens], [tile.tile_pairs, tile.tile_tokens])
            }
            (Variant::Cooperative(_, tile), Some(units)) => {
                let k = units.integer_k.filter(|_| in_bytes).unwrap_or(units.k);
                let kernel = self.cooperative(variant.shader(), tile.subgroups(), MatrixUnits { k, ..units });
                let own = [tile.row_blocks * units.m / 2, tile.token_blocks * units.n];
                shape(kernel, own, [tile.pairs(units), tile.tokens(units)])
            }
            _ => unreachable!("{variant} is no candidate for a product"),
        }
    }

    pub(super) fn cooperative(&self, shader: &'static str, subgroups: u32, units: MatrixUnits) -> Kernel {
        Kernel::new(shader, subgroups * self.hardware.widest_team())
            .in_subgroups(self.hardware.subgroup)
            .with(Constant::MatrixM, units.m)
            .with(Constant::MatrixN, units.n)
            .with(Constant::MatrixK, units.k)
    }

    /// Into how many parts to cut each row, so that a narrow product still fills the device.
    pub(super) fn splits(&self, shape: &Shape, rows: usize, columns: usize) -> usize {
        if !shape.can_split {
            return 1;
        }
        // Each matrix of a dispatch may end in a part of a tile.
        let tiles = rows.div_ceil(2 * shape.tile_pairs);
        let partial_bytes = 8 * self.tokens * (tiles + MATRIX_SLOTS as usize) * shape.tile_pairs;
        let workgroup = shape.kernel.constants[&Constant::Workgroup] as usize;
        let invocations = tiles * self.tokens.div_ceil(shape.tile_tokens) * workgroup;
        let limits = [
            self.hardware.busy_invocations() / invocations,
            columns / 32 / FEWEST_UNITS,
            self.layout.partials.len() / partial_bytes,
        ];
        limits.into_iter().fold(8, usize::min).max(1)
    }
}
