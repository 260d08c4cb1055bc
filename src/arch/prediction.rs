//! A model's prediction block: one more layer, which guesses the token after the next.
//!
//! Its row for a position joins that position's token with the last hidden state of the position before, which
//! is its one input. So its logits are for the token that follows.

use super::{Net, RopeOptions, glm4moe, qwen35};
use crate::{Result, format::Index, graph::Value, network::Network};

/// Builds one of an architecture's layers, from the residual stream and the angles.
type Layer = fn(&mut Net<'_>, Value, Value) -> Result<Value>;

/// Each with whether its folders store norms less one.
const ARCHITECTURES: [(&str, Layer, bool); 4] = [
    ("qwen35", qwen35::layer, true),
    ("qwen35moe", qwen35::layer, true),
    ("qwen3next", qwen35::layer, true),
    ("glm4moe", glm4moe::layer, false),
];
const PROJECTION: &str = "nextn.eh_proj";

/// The first block of a model, or of a file that has nothing else. `None` if there is none that can be run.
pub(crate) fn build(index: &Index, rope: &RopeOptions) -> Result<Option<Network>> {
    let name: &str = index.metadata.required("general.architecture")?;
    let Some((name, layer, gains_less_one)) = ARCHITECTURES.into_iter().find(|(known, ..)| *known == name) else {
        return Ok(None);
    };
    let suffix = format!("{PROJECTION}.weight");
    let prefixes = index.tensors.keys().filter_map(|tensor| tensor.strip_suffix(&suffix));
    let Some(prefix) = prefixes.min_by_key(|prefix| (prefix.len(), *prefix)) else { return Ok(None) };

    let mut net = Net::new(name, index, rope, false)?;
    net.leave_out_prediction_blocks()?;
    net.gains_plus_one = gains_less_one && net.unconverted;
    let angles = net.angles(10_000.0)?;
    net.prefix = prefix.to_owned();
    let x = join_token_and_state(&mut net)?;
    net.begin_layer(net.config.layers)?;
    net.prefix = prefix.to_owned();
    let x = layer(&mut net, x, angles)?;
    logits(&mut net, x, prefix)?;
    net.into_network().map(Some)
}

fn join_token_and_state(net: &mut Net<'_>) -> Result<Value> {
    let width = net.config.width;
    let embedded = match net.has("nextn.embed_tokens") {
        true => net.weight("nextn.embed_tokens", net.vocabulary(), width).map(|table| net.graph.embed(table))?,
        false => net.unsplit(Net::embed)?,
    };
    let state = net.graph.input(width);
    let embedded = net.norm(embedded, "nextn.enorm")?;
    let state = net.norm(state, "nextn.hnorm")?;
    let joined = net.graph.join(embedded, state, 1);
    Ok(net.linear(joined, [(PROJECTION, width)])?[0])
}

/// Where the block has no norm or no output matrix of its own, it takes the model's.
fn logits(net: &mut Net<'_>, x: Value, prefix: &str) -> Result<Value> {
    net.begin_head();
    let [norm, matrix] = ["norm", "head"].map(|part| format!("{prefix}nextn.shared_head_{part}"));
    let x = net.norm(x, if net.has(&norm) { &norm } else { "output_norm" })?;
    if net.has(&matrix) { Ok(net.linear(x, [(&matrix, net.vocabulary())])?[0]) } else { net.output(x) }
}
