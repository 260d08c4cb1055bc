//! Qwen 2 and 2.5: Llama with biases on queries, keys and values.

use super::Net;
use crate::{
    Result,
    graph::{Activation, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, angles, Pairing::Halves, net.config.heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}
