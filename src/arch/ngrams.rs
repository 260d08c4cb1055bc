//! Qwen 4's n-gram layer: rows of a vast table, found by hashing the last few tokens, are gated into each stream.

use super::{Net, config::MAX_SIZE};
use crate::{
    Result,
    format::Names,
    graph::{Activation, Function, MAX_TAPS, NgramHash, Value, Weight},
};

const MOST_HEADS: usize = 256;
/// A folder has the table in each layer, whole or in shards, under this name.
const OWN_TABLE: &str = "ple.ple_embedding.ngram_embedding";

/// What the layer adds to the streams `x`.
pub(super) fn layer(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let width = net.config.width;
    let streams = net.graph.width(x) / width;
    let longest = net.settings.size("ple.ngram_size", None, MAX_TAPS)?;
    let embedded = embed(net, longest)?;
    let [key, value] = net.linear(embedded, [("ple_key", streams * width), ("ple_value", width)])?;

    let key = net.norm_in_groups(key, "ple_norm_key", width)?;
    let query = net.norm_in_groups(x, "ple_norm_query", width)?;
    let scores = net.graph.multiply(key, query);
    let scores = net.graph.reduce(scores, width, 1);
    let scores = net.graph.scale(scores, (width as f32).sqrt().recip());
    let gates = net.graph.map(scores, Function::SignedRoot);
    let gates = net.graph.broadcast(gates, width, 1);
    let copies = net.graph.broadcast(value, 1, streams);
    let gated = net.graph.gated(gates, copies, Activation::Sigmoid);

    let h = net.norm_in_groups(gated, "ple_norm_conv", width)?;
    let taps = dilated_taps(net, streams * width, longest)?;
    let h = net.graph.convolve(h, taps);
    let h = net.graph.map(h, Function::Silu);
    Ok(net.graph.add(gated, h))
}

fn embed(net: &mut Net<'_>, longest: usize) -> Result<Value> {
    let heads = (longest - 1) * net.settings.size("ple.heads_per_ngram", None, MOST_HEADS)?;
    let multipliers = constants(net, "layer_multipliers", longest)?.into_iter().map(|it| it as u64).collect();
    let offsets = constants(net, "head_offsets", heads)?;
    let sizes = constants(net, "head_vocab_sizes", heads)?;
    let heads = offsets.into_iter().zip(sizes).map(|(first, size)| first..first.saturating_add(size)).collect();
    let end_token = match net.settings.is_list("ple.eos_token_id") {
        true => net.settings.list::<usize>("ple.eos_token_id")?.and_then(|tokens| tokens.first().copied()),
        false => net.settings.get("ple.eos_token_id")?,
    };
    let end_token = end_token.ok_or_else(|| net.settings.invalid("ple.eos_token_id", "is missing"))? as u32;

    // The tokens as numbers, so that a sequence's state can remember the last few like any other input.
    let columns = longest.next_multiple_of(4);
    let vocabulary = net.vocabulary();
    let count = move |_: &[Vec<f32>]| (0..vocabulary * columns).map(|at| (at / columns + 1) as f32).collect();
    let numbers = net.tensors.computed("the tokens' numbers", [vocabulary, columns], &[], count)?;
    let tokens = net.graph.embed(numbers);
    let tokens = net.delayed(tokens, longest, move |column| column.min(longest - 1))?;
    let table = table(net)?;
    Ok(net.graph.embed_ngrams(tokens, table, NgramHash { multipliers, heads, end_token }))
}

fn constants(net: &Net<'_>, name: &str, count: usize) -> Result<Vec<usize>> {
    let key = format!("ple.{name}");
    if net.unconverted {
        return net.tensors.integers(&net.named(&key), count);
    }
    let listed = net.settings.list(&key)?.filter(|numbers| numbers.len() == count);
    listed.ok_or_else(|| net.settings.invalid(&key, format!("needs {count} numbers")))
}

fn table(net: &mut Net<'_>) -> Result<Weight> {
    let shards = (0..).map(|shard| net.named(&format!("{OWN_TABLE}.shard_{shard}.weight")));
    let mut names = Vec::from_iter(shards.take_while(|name| net.tensors.has(name)));
    if names.is_empty() {
        names.push(if net.unconverted {
            net.named(&format!("{OWN_TABLE}.weight"))
        } else {
            "per_layer_token_embd.weight".into()
        });
    }
    let columns = net.tensors.shape(&names[0]).and_then(|shape| shape.first()).copied().unwrap_or(1);
    net.tensors.concatenated(&names, columns)
}

/// The taps lie `dilation` tokens apart, so zeros go between them.
fn dilated_taps(net: &mut Net<'_>, width: usize, dilation: usize) -> Result<Weight> {
    let stored = net.settings.size("ple.conv_kernel", None, MAX_SIZE)?;
    let length = (stored - 1) * dilation + 1;
    let spread = move |sources: &[Vec<f32>]| {
        let tap = |taps: &[f32], at: usize| if at.is_multiple_of(dilation) { taps[at / dilation] } else { 0.0 };
        sources[0].chunks(stored).flat_map(|taps| (0..length).map(move |at| tap(taps, at))).collect()
    };
    let name = net.named("ple_conv1d.weight");
    net.tensors.computed(&name, [1, length * width], &[(name.clone(), stored * width)], spread)
}

pub(super) const SETTINGS: Names = &[
    ("ngram_size", "ple.ngram_size"),
    ("heads_per_ngram", "ple.heads_per_ngram"),
    ("ple_conv_kernel_size", "ple.conv_kernel"),
    ("eos_token_id", "ple.eos_token_id"),
];

pub(super) const TENSORS: Names = &[
    ("ple.key_proj", "ple_key"),
    ("ple.value_proj", "ple_value"),
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
    ("ple.conv1d", "ple_conv1d"),
    ("ple.ple_embedding.layer_multipliers", "ple.layer_multipliers"),
    ("ple.ple_embedding.ngram_heads_offsets", "ple.head_offsets"),
    ("ple.ple_embedding.ngram_heads_vocab_sizes", "ple.head_vocab_sizes"),
];
