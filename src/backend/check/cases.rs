//! The table of op cases. Sizes are awkward on purpose: they fill no tile, team or unit evenly.

use super::{
    batches::batches,
    forms::{self, ExpertForm, adjusted_mixture},
};
use crate::{
    DType, Result,
    backend::CacheType,
    graph::{Activation, Builder, Experts, Graph, Heads, Norm, Op, Pairing, Value, Weight},
};

/// One step of a graph.
#[derive(Clone)]
pub(crate) struct Case {
    pub name: String,
    pub graph: Graph,
    pub tokens: usize,
    /// Earlier positions in the caches.
    pub position: usize,
    /// For a batch of sequences, the position and the rows of each span.
    pub spans: Vec<(usize, usize)>,
    /// Cuts a batch's caches into about this many shards, on a device whose bindings have a limit.
    pub cache_shards: usize,
    pub cache_type: CacheType,
    /// The size of the inputs.
    pub magnitude: f32,
    /// Whether weights are so small that the scales of their blocks are subnormal.
    pub subnormal_scales: bool,
    /// Cuts matrices into shards of about this many rows.
    pub shard_rows: usize,
    /// Starts each matrix this many bytes off alignment.
    pub misalignment: usize,
    pub coverage: Coverage,
}

/// Which of the variants that can run a case are tried.
#[derive(Clone, Copy)]
pub(crate) enum Coverage {
    Default,
    /// The smallest of each shader that is meant for this many tokens.
    EveryKernel,
    EveryVariant,
}

impl Case {
    pub fn new(name: impl Into<String>, tokens: usize, build: impl FnOnce(&mut Builder) -> Value) -> Result<Self> {
        let mut builder = Builder::new();
        build(&mut builder);
        Ok(Self {
            name: format!("{}, batch {tokens}", name.into()),
            graph: builder.finish()?,
            tokens,
            position: 0,
            spans: Vec::new(),
            cache_shards: 1,
            cache_type: CacheType::F16,
            magnitude: 1.0,
            subnormal_scales: false,
            shard_rows: usize::MAX,
            misalignment: 0,
            coverage: Coverage::Default,
        })
    }

    /// Attention over queries, keys and values that are looked up, so that nothing else takes time.
    pub fn attention(
        heads: Heads,
        cache_type: CacheType,
        tokens: usize,
        position: usize,
        layers: usize,
    ) -> Result<Self> {
        let Heads { queries, keys, size, .. } = heads;
        let case = Self::new(format!("attention {cache_type:?} {queries}/{keys}x{size} at {position}"), tokens, |g| {
            let [q, k, v] = [queries, keys, keys].map(|count| look_up(g, DType::F32, 29, count * size));
            (0..layers).fold(q, |q, _| g.attention(q, k, v, heads))
        })?;
        Ok(Self { position, cache_type, ..case })
    }

    /// The deviation that rounding can explain, if products are exact.
    pub fn tolerance(&self) -> f32 {
        let of_op = |op: &Op| match op {
            Op::Input { .. } | Op::TopK { .. } => 0.0,
            // A number that falls the other way when it is cached is off by a whole step of the format.
            Op::Attention { .. } | Op::Attend(_) if self.cache_type == CacheType::Q8_0 => 5e-3,
            Op::Attention { .. } | Op::Attend(_) if self.cache_type == CacheType::Q4_0 => 3e-2,
            // Vulkan allows its sine this much.
            Op::Attention { .. } | Op::Attend(_) | Op::Angles { .. } => 1e-3,
            // Its logarithm and exponential are in every token's decay.
            Op::Recur(_) => 1e-4,
            _ => 2e-5,
        };
        self.graph.nodes().iter().map(|node| of_op(&node.op)).fold(0.0, f32::max)
    }

    /// The matrix of each product.
    pub fn factors(&self) -> Vec<Weight> {
        self.graph.values().flat_map(|value| self.graph.factors(value)).collect()
    }

    pub(super) fn in_every_variant(self) -> Self {
        Self { coverage: Coverage::EveryVariant, ..self }
    }

    fn in_every_kernel(self) -> Self {
        Self { coverage: Coverage::EveryKernel, ..self }
    }
}

/// The sizes of a dense decoder layer.
#[derive(Clone, Copy)]
pub(crate) struct Layer {
    pub dtype: DType,
    /// That of the values' matrix, which files often keep more exact.
    pub values_dtype: DType,
    pub width: usize,
    pub hidden: usize,
    pub heads: Heads,
    pub rotated: usize,
    pub pairing: Pairing,
    pub extra: Extra,
    /// How many experts there are, and how many a token uses.
    pub experts: Option<(usize, usize)>,
}

/// What some architectures add to a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extra {
    None,
    Biases,
    RowNorms,
    /// Norms of heads and of both results, gains plus one, GELU and scaled results.
    HeadNorms,
}

impl Layer {
    /// A layer of Llama 3 8B.
    pub fn typical(dtype: DType) -> Self {
        let heads = Heads::new(32, 8, 128);
        let (pairing, extra) = (Pairing::Adjacent, Extra::None);
        Self {
            dtype,
            values_dtype: dtype,
            width: 4096,
            hidden: 14336,
            heads,
            rotated: 128,
            pairing,
            extra,
            experts: None,
        }
    }

    pub fn build(&self, g: &mut Builder) -> Value {
        let x = g.input(self.width);
        let x = self.attention(g, x);
        self.feed_forward(g, x)
    }

    fn attention(&self, g: &mut Builder, x: Value) -> Value {
        let Heads { queries, keys, size, .. } = self.heads;
        let h = norm(g, x, DType::F32, self.width);
        let angles = g.angles(&frequencies(self.rotated), None, 1.0);
        let [q, k, v] = [(self.dtype, queries), (self.dtype, keys), (self.values_dtype, keys)]
            .map(|(dtype, count)| project(g, h, dtype, count * size));
        let [q, k, v] = match self.extra {
            Extra::None => [q, k, v],
            Extra::Biases => [q, k, v].map(|it| bias(g, it, DType::F16)),
            Extra::RowNorms => [norm(g, q, DType::F32, queries * size), norm(g, k, DType::F32, keys * size), v],
            Extra::HeadNorms => [norm_plus_one(g, q, size), norm_plus_one(g, k, size), v],
        };
        let [q, k] = [q, k].map(|it| g.rope(it, angles, size, self.pairing));
        let h = g.attention(q, k, v, self.heads);
        let h = project(g, h, self.dtype, self.width);
        let h = if self.extra == Extra::HeadNorms { norm_plus_one(g, h, self.width) } else { h };
        g.add(x, h)
    }

    fn feed_forward(&self, g: &mut Builder, x: Value) -> Value {
        let h = norm(g, x, DType::BF16, self.width);
        let h = if let Some((count, used)) = self.experts {
            let logits = project(g, h, DType::F32, count);
            let routes = g.route(logits, used, true);
            let experts = experts(g, [self.dtype, self.dtype, self.values_dtype], self.width, self.hidden, count);
            g.mixture(h, routes, experts)
        } else {
            let [gate, up] = [(); 2].map(|()| project(g, h, self.dtype, self.hidden));
            let h = g.gated(gate, up, if self.extra == Extra::HeadNorms { Activation::Gelu } else { Activation::Silu });
            project(g, h, self.dtype, self.width)
        };
        let h = if self.extra == Extra::HeadNorms { g.scale(h, 0.3) } else { h };
        g.add(x, h)
    }
}

pub(super) fn frequencies(rotated: usize) -> Vec<f32> {
    (0..rotated / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / rotated as f32)).collect()
}

pub(super) fn look_up(g: &mut Builder, dtype: DType, rows: usize, columns: usize) -> Value {
    let table = g.weight(dtype, rows, columns);
    g.embed(table)
}

pub(super) fn norm(g: &mut Builder, x: Value, dtype: DType, run: usize) -> Value {
    let gain = g.weight(dtype, 1, run);
    g.rms_norm(x, Norm::new(gain, 0.01))
}

fn norm_plus_one(g: &mut Builder, x: Value, run: usize) -> Value {
    let gain = g.weight(DType::BF16, 1, run);
    g.rms_norm(x, Norm { plus_one: true, ..Norm::new(gain, 0.01) })
}

fn bias(g: &mut Builder, x: Value, dtype: DType) -> Value {
    let bias = g.weight(dtype, 1, g.width(x));
    g.bias(x, bias)
}

pub(super) fn experts(
    g: &mut Builder,
    [gate, up, down]: [DType; 3],
    width: usize,
    hidden: usize,
    count: usize,
) -> Experts {
    let [gate, up] = [gate, up].map(|dtype| g.weight(dtype, count * hidden, width));
    Experts::new(gate, up, g.weight(down, count * width, hidden), count)
}

pub(super) fn project(g: &mut Builder, x: Value, dtype: DType, rows: usize) -> Value {
    let weight = g.weight(dtype, rows, g.width(x));
    g.matmul(x, weight)
}

fn product(dtype: DType, rows: usize, columns: usize, tokens: usize, note: &str) -> Result<Case> {
    Case::new(format!("product {dtype} {rows}x{columns}{note}"), tokens, |g| {
        let x = g.input(columns);
        project(g, x, dtype, rows)
    })
}

pub(super) fn awkward_columns(dtype: DType) -> usize {
    match dtype.block_weights() {
        1 => 556,
        32 => 17 * 32,
        block => 3 * block,
    }
}

pub(crate) fn table(dtypes: &[DType], quick: bool) -> Result<Vec<Case>> {
    let plain = [fusions()?, attention()?, mixtures()?, on_their_own()?, batches()?];
    let forms = [forms::recurrences()?, forms::latent_attention()?, forms::named_at_length()?];
    // The formats' cases have every shape of tile, and each takes seconds to compile.
    let shortened = |case: Case| match case.coverage {
        Coverage::EveryVariant if quick && case.tokens > 1 && !case.factors().is_empty() => case.in_every_kernel(),
        _ => case,
    };
    let others = plain.into_iter().chain(forms).flatten().map(shortened);
    Ok(formats(dtypes, quick)?.into_iter().chain(others).collect())
}

/// Each format in every kernel that reads weights.
fn formats(dtypes: &[DType], quick: bool) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for &dtype in dtypes {
        let columns = awkward_columns(dtype);
        let whole = product(dtype, 131, columns, 1, "")?.in_every_variant();
        // Inputs and sums far beyond the 65,504 of half precision.
        let large = Case { magnitude: 1e5, ..product(dtype, 131, columns, 37, ", large sums")?.in_every_variant() };
        let shifted = |misalignment: usize| {
            let note = format!(", in shards, off by {misalignment}");
            product(dtype, 131, columns, 1, &note).map(|case| Case { misalignment, shard_rows: 50, ..case })
        };
        if quick && dtype != DType::Q4_K {
            // Mat-vec and the embedding use all that the other kernels do of a format.
            let large =
                [DType::F16, DType::Q8_0, DType::Q2_K, DType::Q6_K, DType::IQ3_S].contains(&dtype).then_some(large);
            cases.extend([shifted(1)?].into_iter().chain(large).map(Case::in_every_kernel));
        } else {
            cases.extend([whole, large, shifted(1)?, shifted(2)?, shifted(4)?]);
        }
        if dtype.subnormal_size().is_some() {
            // These take the pipelines of the cases above.
            let faint = |tokens| product(dtype, 131, columns, tokens, ", subnormal scales");
            let batches: &[usize] = if quick && dtype != DType::Q4_K { &[] } else { &[1, 37] };
            for &tokens in batches {
                cases.push(Case { subnormal_scales: true, coverage: Coverage::EveryKernel, ..faint(tokens)? });
            }
        }
        let embed = Case::new(format!("embed {dtype}"), 23, |g| look_up(g, dtype, 13, columns))?;
        cases.push(Case { misalignment: 3, shard_rows: 5, ..embed });
    }
    for tokens in [2, 3, 8] {
        cases.push(product(DType::Q4_K, 67, 512, tokens, "")?.in_every_variant());
    }
    cases.push(product(DType::Q8_0, 67, 544, 13, "")?.in_every_kernel());
    let small = product(DType::Q4_0, 3, 32, 130, "")?;
    cases.push(if quick { small.in_every_kernel() } else { small.in_every_variant() });
    cases.push(Case { misalignment: 1, shard_rows: 50, ..product(DType::Q6_K, 131, 512, 9, ", in shards, off by 1")? });
    Ok(cases)
}

/// Whole halves of a layer, which the Vulkan backend fuses.
fn fusions() -> Result<Vec<Case>> {
    let (heads, dtype) = (Heads::new(6, 2, 32), DType::Q8_0);
    let plain = Layer { width: 544, hidden: 96, heads, rotated: 32, ..Layer::typical(dtype) };
    // For the cases that are about what surrounds the products.
    let narrow = Layer { width: 96, ..plain };
    let mixed = Layer { values_dtype: DType::F16, rotated: 24, pairing: Pairing::Halves, ..narrow };
    let mut cases = Vec::new();
    for tokens in [1, 21] {
        cases.push(Case { position: 11, ..Case::new("layer", tokens, |g| plain.build(g))?.in_every_variant() });
    }
    for tokens in [1, 21] {
        cases.push(Case { shard_rows: 40, ..forms::adjusted_products(tokens)?.in_every_variant() });
    }
    for tokens in [1, 5, 21] {
        let case = Case::new("layer of mixed formats, in shards", tokens, |g| mixed.build(g))?;
        cases.push(Case { position: 40, shard_rows: 40, ..case });
        let case = Case::new("layer with a byte cache", tokens, |g| narrow.build(g))?;
        cases.push(Case { position: 7, cache_type: CacheType::Q8_0, ..case });
    }
    let windowed = Heads { window: Some(13), ..heads };
    for (extra, heads, tokens, cache_type) in [
        (Extra::Biases, heads, 1, CacheType::F16),
        (Extra::Biases, windowed, 5, CacheType::Q8_0),
        (Extra::RowNorms, heads, 5, CacheType::F16),
        (Extra::HeadNorms, windowed, 1, CacheType::F16),
        (Extra::HeadNorms, windowed, 21, CacheType::F16),
    ] {
        let layer = Layer { extra, heads, rotated: 24, pairing: Pairing::Halves, ..narrow };
        let case = Case::new(format!("layer with {extra:?}"), tokens, |g| layer.build(g))?;
        cases.push(Case { position: 50, cache_type, ..case });
    }
    // Attention norms and rotates a single token's heads itself.
    for (pairing, size, position) in [(Pairing::Halves, 128, 70), (Pairing::Adjacent, 40, 0)] {
        let heads = Heads::new(4, 2, size);
        let layer = Layer { extra: Extra::HeadNorms, heads, rotated: size, pairing, ..plain };
        let case = Case::new(format!("new heads of {size}, {pairing:?}"), 1, |g| {
            let x = g.input(layer.width);
            layer.attention(g, x)
        })?;
        cases.push(Case { position, ..case.in_every_variant() });
    }
    Ok(cases)
}

/// Seven experts from `first` on, of `total`. The routes come from inputs of their own, so that rounding
/// cannot change them.
pub(super) fn mixture(note: &str, tokens: usize, dtypes: [DType; 3], total: usize, first: usize) -> Result<Case> {
    Case::new(format!("experts{note}"), tokens, |g| {
        let (x, logits) = (g.input(96), g.input(total));
        let routes = g.route(logits, 3, first == 0);
        let (h, held) = (norm(g, x, DType::F32, 96), experts(g, dtypes, 96, 160, 7));
        let h = g.mixture(h, routes, Experts { first, total, ..held });
        let h = g.scale(h, 3.0);
        g.add(x, h)
    })
}

fn mixtures() -> Result<Vec<Case>> {
    let (alike, mixed) = ([DType::Q8_0, DType::Q8_0, DType::Q4_0], [DType::Q8_0, DType::F16, DType::Q4_0]);
    Ok(vec![
        mixture("", 1, alike, 7, 0)?.in_every_variant(),
        mixture("", 2, alike, 7, 0)?,
        mixture(", 7 of 11", 3, alike, 11, 4)?,
        mixture("", 7, alike, 7, 0)?,
        mixture("", 90, alike, 7, 0)?.in_every_variant(),
        Case { shard_rows: 330, ..mixture(", 7 of 70, in shards", 1, alike, 70, 60)? },
        Case { shard_rows: 330, misalignment: 2, ..mixture(", 7 of 11, of mixed formats", 45, mixed, 11, 2)? },
        adjusted_mixture(ExpertForm::Biases, alike, 1)?,
        adjusted_mixture(ExpertForm::Gains, alike, 1)?,
        adjusted_mixture(ExpertForm::NoGates, alike, 1)?,
        Case { shard_rows: 330, ..adjusted_mixture(ExpertForm::Biases, mixed, 45)? },
        Case { shard_rows: 330, ..adjusted_mixture(ExpertForm::Gains, alike, 45)? },
    ])
}

fn attention() -> Result<Vec<Case>> {
    let (halves, bytes) = (CacheType::F16, CacheType::Q8_0);
    let varied = [
        (Heads::new(6, 2, 64), halves, 1, 1301),
        (Heads::new(6, 2, 64), halves, 3, 0),
        (Heads::new(6, 2, 64), halves, 45, 67),
        (Heads::new(7, 1, 80), halves, 1, 37),
        (Heads::new(2, 2, 80), halves, 19, 0),
        (Heads::new(2, 1, 256), halves, 33, 9),
        (Heads::new(4, 2, 32), bytes, 1, 100),
        (Heads::new(4, 2, 32), bytes, 35, 30),
        (Heads::new(6, 3, 32), CacheType::Q4_0, 35, 30),
        (Heads { window: Some(37), ..Heads::new(4, 2, 32) }, halves, 1, 200),
        (Heads { window: Some(37), ..Heads::new(4, 2, 32) }, halves, 70, 25),
    ];
    let plain = [
        (Heads::new(6, 2, 64), halves, 1, 0),
        (Heads::new(4, 2, 64), CacheType::Q4_0, 1, 100),
        (Heads::new(3, 3, 8), halves, 2, 9),
        (Heads::new(4, 1, 128), halves, 40, 3),
        (Heads::new(2, 1, 256), halves, 1, 70),
    ];
    let case = |(heads, cache_type, tokens, position)| Case::attention(heads, cache_type, tokens, position, 1);
    varied.map(|it| case(it).map(Case::in_every_variant)).into_iter().chain(plain.map(case)).collect()
}

/// With three taps it is gated on both sides, as in LFM2.
pub(super) fn convolution(note: &str, taps: usize, tokens: usize) -> Result<Case> {
    Case::new(format!("convolution of {taps} taps{note}"), tokens, |g| {
        let x = g.input(132);
        let weight = g.weight(if taps == 3 { DType::F32 } else { DType::BF16 }, 1, taps * 132);
        if taps != 3 {
            return g.convolve(x, weight);
        }
        let [before, after] = [(); 2].map(|()| g.input(132));
        let h = g.multiply(before, x);
        let h = g.convolve(h, weight);
        g.multiply(after, h)
    })
}

/// The kernels for nodes that are not fused.
pub(super) fn on_their_own() -> Result<Vec<Case>> {
    let mut cases = forms::named()?;
    for (dtype, run, runs) in [(DType::F32, 556, 1), (DType::F16, 12, 5), (DType::BF16, 4100, 1)] {
        cases.push(Case::new(format!("norm {dtype} {runs}x{run}"), 11, |g| {
            let x = g.input(run * runs);
            norm(g, x, dtype, run)
        })?);
    }
    for (pairing, rotated, position) in
        [(Pairing::Adjacent, 20, 0), (Pairing::Halves, 20, 3000), (Pairing::Halves, 14, 9)]
    {
        let case = Case::new(format!("rope {pairing:?} {rotated} of 20 at {position}"), 7, |g| {
            let (x, divisors) = (g.input(60), g.weight(DType::F32, 1, rotated / 2));
            let angles = g.angles(&frequencies(rotated), Some(divisors), 1.25);
            g.rope(x, angles, 20, pairing)
        })?;
        cases.push(Case { position, ..case });
    }
    let pointwise = Case::new("sum, bias, scale and gates", 5, |g| {
        let (a, b) = (g.input(132), look_up(g, DType::F32, 3, 132));
        let sum = g.add(a, b);
        let sum = bias(g, sum, DType::BF16);
        let h = g.gated(sum, b, Activation::Silu);
        let h = g.scale(h, 0.01);
        g.gated(h, b, Activation::Gelu)
    })?;
    cases.push(Case { magnitude: 200.0, ..pointwise });
    for (experts, count, normalise) in [(128, 8, true), (1000, 64, false), (5, 5, true)] {
        cases.push(Case::new(format!("route to {count} of {experts}"), 9, |g| {
            let logits = g.input(experts);
            g.route(logits, count, normalise)
        })?);
    }
    for (experts, count, normalise) in [(160, 8, true), (6, 2, false)] {
        cases.push(Case::new(format!("sigmoid route to {count} of {experts}"), 9, |g| {
            let logits = g.input(experts);
            let bias = g.weight(DType::F32, 1, experts);
            g.route_sigmoid(logits, bias, count, normalise)
        })?);
    }
    cases.push(Case::new("multiply", 5, |g| {
        let [a, b] = [(); 2].map(|()| g.input(132));
        g.multiply(a, b)
    })?);
    for (taps, tokens, position) in [(3, 1, 0), (3, 1, 9), (3, 21, 0), (4, 2, 9), (4, 21, 9)] {
        cases.push(Case { position, ..convolution(&format!(" at {position}"), taps, tokens)? });
    }
    for (width, count) in [(5003, 1), (5003, 40), (70, 64), (3, 3)] {
        cases.push(Case::new(format!("top {count} of {width}"), 2, |g| {
            let x = g.input(width);
            g.top_k(x, count)
        })?);
    }
    Ok(cases)
}
