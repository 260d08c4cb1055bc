//! Kernels and their dispatches, as plain data.

use std::{collections::BTreeMap, fmt};

use crate::{DType, backend::Buffer, graph::Activation};

pub(super) const MATRIX_SLOTS: u32 = 3;
pub(super) const OUTPUT_SLOTS: u32 = 4;
pub(super) const INPUT_SLOTS: u32 = 7;
pub(super) const STORAGE_BUFFERS: u32 = MATRIX_SLOTS + OUTPUT_SLOTS + INPUT_SLOTS;

/// The shader's name, its weight format, whether it uses subgroups, and its SPIR-V.
type Module = (&'static str, Option<&'static str>, bool, &'static [u8]);
include!(concat!(env!("OUT_DIR"), "/shaders.rs"));

/// Changes whenever a shader does.
pub(super) const SHADER_VERSION: u64 = VERSION;

/// The specialisation constants, in the order of their ids in `common.glsl`, which explains them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Constant {
    Workgroup,
    Columns,
    Alignment,
    Lanes,
    Pairs,
    Tokens,
    TilePairs,
    TileTokens,
    Depth,
    Operation,
    VectorFormat,
    HeadSize,
    Rotated,
    Halves,
    Group,
    Queries,
    Split,
    CacheBits,
    Subgroup,
    MatrixM,
    MatrixN,
    MatrixK,
    Prefetch,
    Window,
    Ring,
    Activation,
    Routing,
    Experts,
    Normalise,
    NativeScales,
    Page,
    ShardRows,
    Extras,
    ValueSize,
    BlockRows,
    SeenBlocks,
    Taps,
    Interleaved,
    Groups,
    KeptGroups,
}

/// A shader with its constants chosen: what becomes one pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Kernel {
    pub shader: &'static str,
    pub format: Option<DType>,
    pub constants: BTreeMap<Constant, u32>,
}

impl Kernel {
    pub fn new(shader: &'static str, workgroup: u32) -> Self {
        Self { shader, format: None, constants: [(Constant::Workgroup, workgroup)].into() }
    }

    pub fn with(mut self, constant: Constant, value: impl Word) -> Self {
        self.constants.insert(constant, value.word());
        self
    }

    /// Uses subgroup operations, at this size, on a device that has them.
    pub fn in_subgroups(self, size: Option<u32>) -> Self {
        size.into_iter().fold(self, |kernel, size| kernel.with(Constant::Subgroup, size))
    }

    /// Sets what `gated` in common.glsl applies.
    pub fn activating(self, activation: Activation) -> Self {
        let number: u32 = match activation {
            Activation::Silu => 0,
            Activation::Gelu => 1,
            Activation::Sigmoid => 2,
            Activation::Relu => 3,
            Activation::ClampedSilu => 4,
        };
        self.with(Constant::Activation, number)
    }

    /// Sets the flags of `EXTRAS`, from the lowest bit up.
    pub fn with_extras<const N: usize>(self, flags: [bool; N]) -> Self {
        self.with(Constant::Extras, flags.iter().rfold(0, |bits, &flag| 2 * bits + u32::from(flag)))
    }

    pub fn subgroup(&self) -> Option<u32> {
        self.constants.get(&Constant::Subgroup).copied()
    }

    pub fn spirv(&self) -> Option<Vec<u32>> {
        let wanted = (self.shader, self.format.map(DType::name), self.subgroup().is_some());
        let module = MODULES.iter().find(|module| (module.0, module.1, module.2) == wanted)?;
        Some(bytemuck::pod_collect_to_vec(module.3))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.shader)?;
        self.format.iter().try_for_each(|format| write!(f, " {format}"))
    }
}

/// What fits a push constant or a specialisation constant.
pub(super) trait Word {
    fn word(self) -> u32;
}

impl Word for u32 {
    fn word(self) -> u32 {
        self
    }
}

/// Every count is bounded by a binding's size, and so fits.
impl Word for usize {
    fn word(self) -> u32 {
        self as u32
    }
}

impl Word for bool {
    fn word(self) -> u32 {
        self.into()
    }
}

impl Word for f32 {
    fn word(self) -> u32 {
        self.to_bits()
    }
}

/// Push constants, in the order of the shader's `PARAMETERS`.
macro_rules! parameters {
    ($($value:expr),*) => {
        vec![$($crate::backend::vulkan::kernel::Word::word($value)),*]
    };
}
pub(super) use parameters;

/// One run of a kernel. It has an input and an output; slots left empty repeat the first.
#[derive(Clone)]
pub(super) struct Dispatch {
    pub kernel: Kernel,
    /// Tells this use of the kernel from others in a profile.
    pub label: String,
    pub parameters: Vec<u32>,
    pub groups: usize,
    pub matrices: Vec<Buffer>,
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
    /// How much of the matrices it is expected to read.
    pub weight_bytes: f64,
    /// An upper estimate of its multiply-adds, which paces submissions.
    pub cost: f64,
}

impl Dispatch {
    /// A dispatch that is too cheap to count.
    pub fn new(kernel: Kernel, groups: usize, parameters: Vec<u32>, inputs: Vec<Buffer>, outputs: Vec<Buffer>) -> Self {
        Self {
            label: kernel.to_string(),
            kernel,
            parameters,
            groups,
            matrices: Vec::new(),
            inputs,
            outputs,
            weight_bytes: 0.0,
            cost: 0.0,
        }
    }

    pub fn reads(&self) -> impl Iterator<Item = &Buffer> {
        self.matrices.iter().chain(&self.inputs)
    }
}
