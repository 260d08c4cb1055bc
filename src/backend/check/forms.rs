//! The cases for recurrences, for the forms of attention, and for what else goes beyond a plain decoder.

use super::{
    Case,
    batches::{DECODING, MIXED, in_spans, rows},
    cases::{experts, frequencies, look_up, norm, project},
};
use crate::{
    DType, Result,
    backend::CacheType,
    graph::{
        Activation, Adjustment, AttentionForm, Builder, Experts, Function, Heads, Pairing, Recurrence, RecurrentHeads,
        Rule, Value,
    },
};

const SMALL_HEADS: RecurrentHeads =
    RecurrentHeads { heads: 6, key_heads: 2, key_size: 32, value_size: 40, taps: 4, interleaved: false };

impl Case {
    /// Attention whose values are the first `value_size` dimensions of its keys.
    pub fn latent_attention(
        heads: Heads,
        value_size: usize,
        cache_type: CacheType,
        tokens: usize,
        position: usize,
        layers: usize,
    ) -> Result<Self> {
        let Heads { queries, keys, size, .. } = heads;
        let name = format!("latent attention {cache_type:?} {queries}/{keys}x{size} at {position}");
        let form = AttentionForm { latent: Some(value_size), ..AttentionForm::default() };
        let case = Self::new(name, tokens, |g| {
            let [q, k] = [queries, keys].map(|count| look_up(g, DType::F32, 29, count * size));
            summed(g, layers, |g| g.attend([q, k], None, heads, form))
        })?;
        Ok(Self { position, cache_type, ..case })
    }

    pub fn recurrence(
        shape: RecurrentHeads,
        is_mamba: bool,
        tokens: usize,
        position: usize,
        layers: usize,
    ) -> Result<Self> {
        let RecurrentHeads { heads, key_heads, key_size, value_size, .. } = shape;
        let name = if is_mamba { "Mamba scan" } else { "delta rule" };
        let case =
            Self::new(format!("{name} {heads}/{key_heads}x{value_size}x{key_size} at {position}"), tokens, |g| {
                let recurrence = recurrence(g, shape, is_mamba);
                summed(g, layers, |g| g.recur(recurrence))
            })?;
        Ok(Self { position, ..case })
    }
}

fn recurrence(g: &mut Builder, shape: RecurrentHeads, is_mamba: bool) -> Recurrence {
    let [q, k] = [(); 2].map(|()| g.input(shape.key_heads * shape.key_size));
    let [v, gate] = [(); 2].map(|()| g.input(shape.heads * shape.value_size));
    let step = g.input(shape.heads);
    let rule = if is_mamba { Rule::Mamba } else { Rule::Delta { beta: g.input(shape.heads), epsilon: 0.01 } };
    let activation = if shape.interleaved { Activation::Sigmoid } else { Activation::Silu };
    let parameters = g.weight(DType::F32, 1, shape.heads * shape.parameters_a_head());
    Recurrence { q, k, v, gate, step, rule, activation, shape, parameters, state: 0 }
}

fn summed(g: &mut Builder, count: usize, term: impl Fn(&mut Builder) -> Value) -> Value {
    let first = term(g);
    (1..count).fold(first, |sum, _| {
        let next = term(g);
        g.add(sum, next)
    })
}

pub(super) fn recurrences() -> Result<Vec<Case>> {
    let interleaved = RecurrentHeads { interleaved: true, ..SMALL_HEADS };
    let published = RecurrentHeads { heads: 2, key_heads: 1, key_size: 128, value_size: 128, ..SMALL_HEADS };
    Ok(vec![
        Case::recurrence(published, false, 1, 9, 1)?.in_every_variant(),
        Case::recurrence(SMALL_HEADS, false, 37, 9, 1)?.in_every_variant(),
        Case::recurrence(interleaved, false, 2, 0, 1)?,
        Case::recurrence(SMALL_HEADS, true, 1, 0, 1)?,
        Case::recurrence(SMALL_HEADS, true, 37, 9, 1)?.in_every_variant(),
        in_spans(Case::recurrence(interleaved, false, rows(MIXED), 0, 1)?, MIXED),
    ])
}

pub(super) fn latent_attention() -> Result<Vec<Case>> {
    let small = Heads::new(5, 1, 96);
    Ok(vec![
        Case::latent_attention(small, 64, CacheType::F16, 1, 130, 1)?.in_every_variant(),
        Case::latent_attention(small, 64, CacheType::Q8_0, 35, 20, 1)?.in_every_variant(),
        Case::latent_attention(Heads::new(3, 1, 576), 512, CacheType::F16, 1, 40, 1)?,
        in_spans(Case::latent_attention(small, 64, CacheType::F16, rows(DECODING), 0, 1)?, DECODING),
    ])
}

/// With sinks, a soft cap and a temperature, and then again over the same cache.
fn scores(tokens: usize, position: usize) -> Result<Case> {
    let heads = Heads { window: Some(37), ..Heads::new(6, 2, 32) };
    let case = Case::new(format!("scores with sinks, a cap and a temperature at {position}"), tokens, |g| {
        let [q, k, v] = [6, 2, 2].map(|count| look_up(g, DType::F32, 29, count * 32));
        let sinks = Some(g.weight(DType::F32, 1, 6));
        let form = AttentionForm { sinks, soft_cap: Some(1.5), temperature: Some((0.3, 7)), ..Default::default() };
        let first = g.attend([q, k], Some(v), heads, form);
        g.attend_again(first, heads, first)
    })?;
    Ok(Case { position, ..case })
}

/// As in Gemma 4, whose keys may be its values too.
fn normed_values(g: &mut Builder, heads: Heads) -> Value {
    let [q, k] = [heads.queries, heads.keys].map(|count| g.input(count * heads.size));
    let angles = g.angles(&frequencies(heads.size), None, 1.0);
    let [q, k, v] = [q, k, k].map(|x| norm(g, x, DType::F32, heads.size));
    let [q, k] = [q, k].map(|x| g.rope(x, angles, heads.size, Pairing::Halves));
    g.attention(q, k, v, heads)
}

fn sparse_attention(tokens: usize, position: usize) -> Result<Case> {
    let case = Case::new(format!("sparse attention at {position}"), tokens, |g| {
        let [q, k, v, index_q, index_k] = [6, 2, 2, 3, 1].map(|count| g.input(count * 32));
        let blocks = g.select_blocks([index_q, index_k], Heads::new(3, 1, 32), 3, 5);
        g.attend_to_blocks([q, k, v], Heads::new(6, 2, 32), blocks)
    })?;
    Ok(Case { position, ..case })
}

/// What surrounds attention in DeepSeek's layers.
fn latent_heads(tokens: usize) -> Result<Case> {
    Case::new("latent heads", tokens, |g| {
        let [x, unturned] = [5 * 64, 5 * 12].map(|width| g.input(width));
        let weight = g.weight(DType::Q8_0, 5 * 44, 64);
        let absorbed = g.matmul_heads(x, weight, 5);
        let normed = norm(g, absorbed, DType::F32, 44);
        let angles = g.angles(&frequencies(12), None, 1.0);
        let turned = g.rope(unturned, angles, 12, Pairing::Halves);
        let joined = g.join(normed, turned, 5);
        g.join(x, joined, 5)
    })
}

/// Three residual streams, which are normed apart, mixed, compared and added to.
fn streams() -> Result<Case> {
    Case::new("streams", 5, |g| {
        let x = g.input(3 * 44);
        let normed = norm(g, x, DType::F32, 44);
        let gain = g.weight(DType::F32, 1, 3 * 44);
        let normed = g.gain(normed, gain);
        let mixed = g.reduce(normed, 1, 3);
        let mixed = g.map(mixed, Function::Silu);
        let mixed = g.map(mixed, Function::ReluSquared);
        let sums = g.reduce(normed, 44, 1);
        let sums = g.map(sums, Function::SignedRoot);
        let sums = g.scale(sums, 0.25);
        let gates = g.broadcast(sums, 44, 1);
        let copies = g.broadcast(mixed, 1, 3);
        let injected = g.gated(gates, copies, Activation::Sigmoid);
        let injected = g.scale(injected, 2.0);
        let x = g.add(x, injected);
        let gain = g.weight(DType::BF16, 1, 3 * 44);
        let x = g.gain(x, gain);
        g.map(x, Function::SoftCap(6.0))
    })
}

/// The cases that probes find by name.
pub(super) fn named() -> Result<Vec<Case>> {
    let mut cases = vec![scores(1, 90)?, scores(21, 30)?, sparse_attention(1, 700)?, sparse_attention(30, 0)?];
    cases.extend([latent_heads(1)?, latent_heads(21)?, streams()?]);
    for (tokens, position) in [(1, 0), (1, 50), (5, 9)] {
        let case =
            Case::new(format!("normed values at {position}"), tokens, |g| normed_values(g, Heads::new(4, 2, 32)))?;
        cases.push(Case { position, ..case });
    }
    for is_sigmoid in [true, false] {
        cases.push(Case::new(format!("grouped route, {}", if is_sigmoid { "sigmoid" } else { "softmax" }), 9, |g| {
            let logits = g.input(160);
            let bias = is_sigmoid.then(|| g.weight(DType::F32, 1, 160));
            g.route_groups(logits, bias, 6, is_sigmoid, [3, 8])
        })?);
    }
    cases.push(Case::new("reroute", 23, |g| {
        let logits = g.input(37);
        let routes = g.route(logits, 3, true);
        let table = g.weight(DType::F32, 1, 37);
        g.reroute(routes, table)
    })?);
    Ok(cases)
}

/// Those again, in every variant and in batches.
pub(super) fn named_at_length() -> Result<Vec<Case>> {
    let in_shards = |case: Case| Case { name: format!("{}, in shards", case.name), cache_shards: 3, ..case };
    Ok(vec![
        scores(35, 20)?.in_every_variant(),
        in_shards(in_spans(scores(rows(DECODING), 0)?, DECODING)),
        in_spans(sparse_attention(rows(MIXED), 0)?, MIXED),
        Case { cache_type: CacheType::Q8_0, ..in_shards(in_spans(sparse_attention(rows(DECODING), 0)?, DECODING)) },
        Case { shard_rows: 90, ..latent_heads(37)?.in_every_variant() },
    ])
}

/// Products of one input: some gathered into one dispatch, and some with a bias or a gain.
pub(super) fn adjusted_products(tokens: usize) -> Result<Case> {
    Case::new("products with biases and gains", tokens, |g| {
        let x = g.input(544);
        let [a, b, c, one] = [67, 67, 67, 1].map(|rows| project(g, x, DType::Q8_0, rows));
        let gate = g.broadcast(one, 67, 1);
        let [bias, gain] = [(); 2].map(|()| g.weight(DType::F32, 1, 67));
        let gained = g.gain(a, gain);
        let gated = g.gated(gate, b, Activation::Sigmoid);
        let biased = g.bias(c, bias);
        let both = g.add(biased, gated);
        g.add(gained, both)
    })
}

/// How experts differ from the plain ones.
#[derive(Clone, Copy, Debug)]
pub(super) enum ExpertForm {
    Biases,
    Gains,
    NoGates,
}

pub(super) fn adjusted_mixture(form: ExpertForm, dtypes: [DType; 3], tokens: usize) -> Result<Case> {
    Case::new(format!("experts with {form:?}"), tokens, |g| {
        let [x, logits] = [96, 9].map(|width| g.input(width));
        let routes = g.route(logits, 3, true);
        let plain = Experts { first: 1, total: 9, ..experts(g, dtypes, 96, 160, 7) };
        let [inner, outer] = [320, 96].map(|columns| g.weight(DType::F32, 7, columns));
        let adjusted =
            |kind: fn(_) -> Adjustment| Experts { inner: Some(kind(inner)), outer: Some(kind(outer)), ..plain };
        let experts = match form {
            ExpertForm::Biases => Experts { activation: Activation::ClampedSilu, ..adjusted(Adjustment::Bias) },
            ExpertForm::Gains => adjusted(Adjustment::Gain),
            ExpertForm::NoGates => Experts { up: plain.gate, activation: Activation::Relu, ..plain },
        };
        let mixed = g.mixture(x, routes, experts);
        g.add(x, mixed)
    })
    // Large enough to reach the clamp.
    .map(|case| Case { magnitude: 4.0, ..case })
}

/// The kernels of published models beyond a plain decoder's, at their sizes. Its result is their outputs joined.
pub(crate) fn published_forms(g: &mut Builder, dtype: DType) -> Value {
    let mut outputs = Vec::new();
    // Qwen 3.5, and Nemotron 3.
    let delta = RecurrentHeads { heads: 48, key_heads: 16, key_size: 128, value_size: 128, taps: 4, interleaved: true };
    let mamba = RecurrentHeads { heads: 64, key_heads: 8, value_size: 64, interleaved: false, ..delta };
    outputs.extend([(delta, false), (mamba, true)].map(|(shape, is_mamba)| {
        let op = recurrence(g, shape, is_mamba);
        g.recur(op)
    }));
    // Gemma 4.
    outputs.push(normed_values(g, Heads { window: Some(1024), ..Heads::new(32, 16, 256) }));
    outputs.push(normed_values(g, Heads::new(32, 4, 512)));
    // Qwen 4.
    let [q, k, v, index_q, index_k] = [24 * 256, 512, 512, 4 * 128, 128].map(|width| g.input(width));
    let blocks = g.select_blocks([index_q, index_k], Heads::new(4, 1, 128), 4, 512);
    outputs.push(g.attend_to_blocks([q, k, v], Heads::new(24, 2, 256), blocks));
    // DeepSeek V3.
    let [q, k, logits] = [128 * 576, 576, 256].map(|width| g.input(width));
    let form = AttentionForm { latent: Some(512), ..AttentionForm::default() };
    let attended = g.attend([q, k], None, Heads::new(128, 1, 576), form);
    let to_values = g.weight(dtype, 128 * 128, 512);
    let bias = g.weight(DType::F32, 1, 256);
    outputs.extend([g.matmul_heads(attended, to_values, 128), g.route_groups(logits, Some(bias), 8, true, [4, 8])]);
    // gpt-oss, but for a width that every format can have.
    let [q, k, v, logits] = [64 * 64, 512, 512, 32].map(|width| g.input(width));
    let sinks = Some(g.weight(DType::F32, 1, 64));
    let attended = g.attend([q, k], Some(v), Heads::new(64, 8, 64), AttentionForm { sinks, ..Default::default() });
    let routes = g.route(logits, 4, true);
    let [inner, outer] = [2 * 2816, 4096].map(|columns| Some(Adjustment::Bias(g.weight(DType::F32, 32, columns))));
    let experts =
        Experts { inner, outer, activation: Activation::ClampedSilu, ..experts(g, [dtype; 3], 4096, 2816, 32) };
    let mixed = g.mixture(attended, routes, experts);
    let sums = g.reduce(mixed, 1024, 1);
    outputs.into_iter().fold(sums, |all, output| g.join(all, output, 1))
}
