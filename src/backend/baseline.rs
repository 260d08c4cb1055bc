//! What every backend is taken to support: all that there was in version 0.1.0.
//!
//! A backend written then ignores whatever came later, and would give wrong results in silence. So no match
//! here has a catch-all arm, and every new variant belongs with `false`.

use super::CacheType;
use crate::{
    DType,
    graph::{Activation, Op, Pairing},
};

pub(super) fn has_op(op: &Op) -> bool {
    let has_arithmetic = match *op {
        Op::Input { .. }
        | Op::Embed { .. }
        | Op::RmsNorm { .. }
        | Op::MatMul { .. }
        | Op::Bias { .. }
        | Op::Scale { .. }
        | Op::Angles { .. }
        | Op::Attention { .. }
        | Op::Add { .. }
        | Op::TopK { .. }
        | Op::Route { .. } => true,
        Op::Multiply { .. }
        | Op::Convolve { .. }
        | Op::RouteSigmoid { .. }
        | Op::RouteGroups { .. }
        | Op::Reroute { .. }
        | Op::AdjustedMixture { .. }
        | Op::Gain { .. }
        | Op::Map { .. }
        | Op::Broadcast { .. }
        | Op::Reduce { .. }
        | Op::Join { .. }
        | Op::MatMulHeads { .. }
        | Op::Attend(_)
        | Op::SelectBlocks(_)
        | Op::Recur(_)
        | Op::EmbedNgrams { .. } => false,
        Op::Rope { pairing, .. } => has_pairing(pairing),
        Op::Gated { activation, .. } => has_activation(activation),
        Op::Mixture { experts, .. } => has_activation(experts.activation),
    };
    has_arithmetic && op.weights().iter().all(|weight| has_format(weight.dtype))
}

pub(super) fn has_cache(cache_type: CacheType) -> bool {
    match cache_type {
        CacheType::F16 | CacheType::Q8_0 => true,
        CacheType::Q4_0 => false,
    }
}

fn has_pairing(pairing: Pairing) -> bool {
    match pairing {
        Pairing::Adjacent | Pairing::Halves => true,
    }
}

fn has_activation(activation: Activation) -> bool {
    match activation {
        Activation::Silu | Activation::Gelu => true,
        Activation::Sigmoid | Activation::Relu | Activation::ClampedSilu => false,
    }
}

fn has_format(dtype: DType) -> bool {
    use DType::*;
    match dtype {
        F32 | F16 | BF16 | MXFP4 => true,
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 => true,
        Q2_K | Q3_K | Q4_K | Q5_K | Q6_K => true,
        IQ4_NL | IQ4_XS | IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_S | IQ1_M => true,
        NVFP4 | TQ1_0 | TQ2_0 | Q1_0 | Q2_0 | F8_E4M3 => false,
    }
}
