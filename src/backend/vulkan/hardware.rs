//! What the choice of kernels depends on, and the features that kernels can do without.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    Amd,
    Nvidia,
    Intel,
    Other,
    /// Runs on the processor, and likes the opposite of what GPUs do.
    Software,
}

/// What a device's matrix units multiply. All of them take f16 and sum in f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MatrixUnits {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    /// Whether they also sum in f16.
    pub half_sums: bool,
    /// The `k` at which they multiply bytes, if they do.
    pub integer_k: Option<u32>,
    /// Whether attention may use them.
    pub attention: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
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
    pub matrices: Option<MatrixUnits>,
    /// Whether its matrix units sum in f32 at half the rate of f16.
    pub fast_half_sums: bool,
    /// Whether the driver converts subnormal halves. If not, kernels decode such scales themselves.
    pub native_scales: bool,
    /// Whether products may go through tiles in shared memory.
    pub tiles: bool,
}

/// Something that makes kernels faster, and that a driver may get wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Feature {
    NativeScales,
    HalfSums,
    IntegerMatrices,
    MatrixAttention,
    Matrices,
    IntegerDots,
    Subgroups,
    Tiles,
}

impl Feature {
    /// From the one that is missed least to the one that is missed most.
    pub const ALL: [Self; 8] = [
        Self::NativeScales,
        Self::HalfSums,
        Self::IntegerMatrices,
        Self::MatrixAttention,
        Self::Matrices,
        Self::IntegerDots,
        Self::Subgroups,
        Self::Tiles,
    ];

    /// What the safe kernels do without.
    pub const OPTIONAL: [Self; 4] = [Self::NativeScales, Self::Matrices, Self::IntegerDots, Self::Subgroups];
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NativeScales => "the conversion of subnormal scales",
            Self::HalfSums => "sums in f16",
            Self::IntegerMatrices => "int8 matrix units",
            Self::MatrixAttention => "attention on matrix units",
            Self::Matrices => "matrix units",
            Self::IntegerDots => "integer dot products",
            Self::Subgroups => "subgroup operations",
            Self::Tiles => "tiled products",
        })
    }
}

impl Hardware {
    /// The same device, as if it lacked these features and those that need them.
    pub fn without(mut self, features: impl IntoIterator<Item = Feature>) -> Self {
        for feature in features {
            match feature {
                Feature::NativeScales => self.native_scales = false,
                Feature::HalfSums => self.matrices.iter_mut().for_each(|units| units.half_sums = false),
                Feature::IntegerMatrices => self.matrices.iter_mut().for_each(|units| units.integer_k = None),
                Feature::MatrixAttention => self.matrices.iter_mut().for_each(|units| units.attention = false),
                Feature::Matrices => self.matrices = None,
                Feature::IntegerDots => self.integer_dot = false,
                Feature::Subgroups => {
                    self.subgroup = None;
                    self.matrices = None;
                }
                Feature::Tiles => self.tiles = false,
            }
        }
        self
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
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subgroups = self.subgroup.map_or("unused".into(), |size| format!("of {size}"));
        let dots = match (self.integer_dot, self.fast_integer_dot) {
            (false, _) => "no",
            (true, false) => "emulated",
            (true, true) => "accelerated",
        };
        write!(f, "{:?} defaults, subgroups {subgroups}, {} shared bytes, ", self.class, self.shared_bytes)?;
        write!(f, "{dots} int8 dots, {} scales, ", if self.native_scales { "native" } else { "hand-decoded" })?;
        let Some(MatrixUnits { m, n, k, half_sums, integer_k, attention }) = self.matrices else {
            return f.write_str("no matrices");
        };
        let uses =
            [("f32 sums", true), ("f16 sums", half_sums), ("int8", integer_k.is_some()), ("attention", attention)];
        let uses = Vec::from_iter(uses.into_iter().filter_map(|(name, usable)| usable.then_some(name)));
        write!(f, "{m}x{n}x{k} matrices ({})", uses.join(", "))
    }
}
