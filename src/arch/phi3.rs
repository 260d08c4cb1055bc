//! Phi-3 and Phi-4: Llama with its matrices fused.

use super::Net;
use crate::{
    Result,
    graph::{Activation, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let heads = Heads { window: net.window()?, ..net.config.heads };
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, angles, Pairing::Halves, heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let gate_and_up = net.fused_linear(h, "ffn_up", [net.config.hidden; 2])?;
        let h = net.gate_and_down(gate_and_up, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}
