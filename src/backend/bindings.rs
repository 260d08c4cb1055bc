//! The buffers and the step that a graph runs on, and the checks that make running it safe.

use std::{collections::BTreeMap, ops::Range};

use super::{BUFFER_ALIGNMENT, Buffer, Capabilities};
use crate::{
    Result,
    error::require,
    graph::{Graph, Op, Weight, WeightUse},
};

/// Consecutive rows of a weight. A matrix may start at any byte.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shard {
    /// Which rows.
    pub rows: Range<usize>,
    /// Their bytes, as in the file.
    pub buffer: Buffer,
}

impl Shard {
    /// `rows` of a weight, held by `buffer`.
    pub fn new(rows: Range<usize>, buffer: Buffer) -> Self {
        Self { rows, buffer }
    }
}

/// Cuts `rows` at multiples of `grain`, into runs of at most `limit` bytes. The planner has checked
/// that a grain fits.
pub(crate) fn cut_rows(
    weight: Weight,
    rows: Range<usize>,
    grain: usize,
    limit: usize,
) -> impl Iterator<Item = Range<usize>> {
    let run = (limit / weight.row_bytes() / grain).max(1) * grain;
    rows.clone().step_by(run).map(move |start| start..rows.end.min(start.saturating_add(run)))
}

/// How keys and values are stored.
///
/// A row has the numbers of all heads, in order. In a quantised row they are signed, and are followed by an
/// `f32` scale for every 32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(non_camel_case_types, reason = "named like the weight format")]
#[non_exhaustive]
pub enum CacheType {
    /// Half precision.
    #[default]
    F16,
    /// A byte each and a scale for every 32: 56% of the size. Needs heads of a multiple of 32.
    Q8_0,
    /// Four bits each and a scale for every 32: 31% of the size, and a loss that small models show.
    /// Needs heads of a multiple of 32, and a backend that [supports](super::Backend::supports_cache) it.
    /// Four bytes hold eight numbers: the first four in their low halves.
    Q4_0,
}

impl CacheType {
    /// Bytes for one position's `width` keys, or values.
    pub fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::F16 => 2 * width,
            Self::Q8_0 | Self::Q4_0 => (width * self.bits() / 8 + width / 32 * 4).next_multiple_of(16),
        }
    }

    /// Of a number, without its share of a scale.
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    pub(crate) fn check(self, graph: &Graph) -> Result<()> {
        for (_, heads) in graph.caches() {
            let size = heads.size;
            require!(
                self == Self::F16 || size % 32 == 0,
                "heads of {size} cannot be cached as {self:?}; choose the cache type f16"
            );
        }
        Ok(())
    }
}

/// One attention layer's memory of earlier positions.
///
/// With a window it is a ring: a position's row is its remainder by the number of rows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cache {
    /// A row for each position.
    pub keys: Buffer,
    /// A row for each position.
    pub values: Buffer,
}

impl Cache {
    /// A cache in these buffers.
    pub fn new(keys: Buffer, values: Buffer) -> Self {
        Self { keys, values }
    }

    pub(crate) fn rows(&self, row_bytes: usize) -> usize {
        self.keys.len().min(self.values.len()) / row_bytes
    }
}

/// What a graph is compiled for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bindings {
    /// Tokens in each step.
    pub tokens: usize,
    /// No step goes beyond this many positions.
    pub context: usize,
    /// The shards of each weight, by id, in the order of their rows.
    pub weights: BTreeMap<usize, Vec<Shard>>,
    /// By number.
    pub caches: BTreeMap<usize, Cache>,
    /// What each [`Op::Convolve`] and [`Op::Recur`] remembers, by number.
    pub states: BTreeMap<usize, Buffer>,
    /// The format of all caches.
    pub cache_type: CacheType,
    /// At least [`scratch_bytes`](super::Backend::scratch_bytes). Programs of one device may share it.
    pub scratch: Buffer,
    /// By slot, a row of `f32` for each token.
    pub inputs: Vec<Buffer>,
    /// Each receives a row of `f32` for each token, after all inputs have been read.
    pub outputs: Vec<Buffer>,
}

/// One run of a program.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step<'a> {
    /// The position of the first token.
    pub position: usize,
    /// The tokens. Only an embedding reads them.
    pub tokens: &'a [u32],
}

impl<'a> Step<'a> {
    /// `tokens`, starting at `position`.
    pub fn new(position: usize, tokens: &'a [u32]) -> Self {
        Self { position, tokens }
    }
}

/// What the steps of one program must keep to.
#[derive(Clone, Copy)]
pub(crate) struct StepLimits {
    tokens: usize,
    context: Option<usize>,
    vocabulary: Option<usize>,
}

impl StepLimits {
    pub fn check(&self, Step { position, tokens }: Step<'_>) -> Result<()> {
        if let Some(context) = self.context {
            let end = position.saturating_add(self.tokens);
            require!(end <= context, "a step that ends at position {end} overruns a cache of {context}");
        }
        if let Some(vocabulary) = self.vocabulary {
            require!(tokens.len() == self.tokens, "this program takes {} tokens, not {}", self.tokens, tokens.len());
            check_tokens(tokens, vocabulary)?;
        }
        Ok(())
    }
}

pub(crate) fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<()> {
    for &token in tokens {
        require!((token as usize) < vocabulary, "token {token} is outside the vocabulary of {vocabulary}");
    }
    Ok(())
}

impl Bindings {
    /// Bindings with no weights, caches or inputs yet, for steps of `tokens` tokens at position zero.
    pub fn new(tokens: usize, scratch: Buffer, output: Buffer) -> Self {
        Self {
            tokens,
            context: tokens,
            weights: BTreeMap::new(),
            caches: BTreeMap::new(),
            states: BTreeMap::new(),
            cache_type: CacheType::default(),
            scratch,
            inputs: Vec::new(),
            outputs: vec![output],
        }
    }

    /// Checks that running `graph` stays inside every buffer. Backends then trust the sizes.
    pub(crate) fn check(&self, graph: &Graph, device: &Capabilities, scratch: usize) -> Result<StepLimits> {
        let limits = self.check_all_but_caches(graph, device, scratch, 1)?;
        for (number, heads) in graph.caches() {
            let row_bytes = self.cache_type.row_bytes(heads.cache_width());
            let bytes = heads.cache_rows(self.context, self.tokens).saturating_mul(row_bytes);
            let fits = |cache: &Cache| {
                let reached = cache.rows(row_bytes).min(self.context) * row_bytes;
                is_bindable(&cache.keys, bytes) && is_bindable(&cache.values, bytes) && reached <= device.max_binding
            };
            require!(
                self.caches.get(&number).is_some_and(fits),
                "cache {number} needs two aligned buffers of {bytes} that {} can bind",
                device.name
            );
        }
        Ok(StepLimits { context: graph.caches().next().map(|_| self.context), ..limits })
    }

    /// The limits that it returns allow any position.
    pub(super) fn check_all_but_caches(
        &self,
        graph: &Graph,
        device: &Capabilities,
        scratch: usize,
        slots: usize,
    ) -> Result<StepLimits> {
        let Capabilities { name, max_binding, .. } = device;
        let tokens = self.tokens;
        let rows = |width: usize| tokens.saturating_mul(4 * width);
        require!(tokens > 0, "a step needs at least one token");
        require!(
            rows(graph.widest()) <= *max_binding,
            "{tokens} rows of {} exceed what {name} can bind",
            graph.widest()
        );
        require!(is_bindable(&self.scratch, scratch), "the scratch must be {scratch} aligned, writable bytes");
        require!(self.outputs.len() == graph.outputs().len(), "the graph has {} outputs", graph.outputs().len());
        for (buffer, &value) in self.outputs.iter().zip(graph.outputs()) {
            require!(holds(buffer, rows(graph.width(value))), "the output is too small, or read-only");
        }
        for (slot, width) in graph.input_widths().enumerate() {
            let fits = self.inputs.get(slot).is_some_and(|input| input.len() >= rows(width));
            require!(fits, "input {slot} must be {tokens} rows of {width}");
        }
        self.cache_type.check(graph)?;
        for (number, bytes) in graph.recurrent_states() {
            let bytes = bytes.saturating_mul(slots);
            let fits = |state: &Buffer| is_bindable(state, bytes) && state.len() <= *max_binding;
            require!(
                self.states.get(&number).is_some_and(fits),
                "state {number} needs {bytes} aligned bytes that {name} can bind"
            );
        }
        let grains = graph.grains();
        let mut vocabulary = None::<usize>;
        for value in graph.values() {
            let op = &graph.node(value).op;
            let is_matrix = !matches!(graph.describe(value).weights, WeightUse::Vectors);
            for weight in op.weights() {
                self.check_shards(weight, is_matrix.then(|| grains.of(weight)), device)?;
            }
            if let Op::Embed { vocabulary: size, .. } = *op {
                vocabulary = Some(size.min(vocabulary.unwrap_or(size)));
            }
        }
        Ok(StepLimits { tokens, context: None, vocabulary })
    }

    /// A matrix has a `grain`, the rows between which it may be cut. A vector has none.
    fn check_shards(&self, weight: Weight, grain: Option<usize>, device: &Capabilities) -> Result<()> {
        let mut next = 0;
        for Shard { rows, buffer } in self.weights.get(&weight.id).into_iter().flatten() {
            let bytes = rows.len().saturating_mul(weight.row_bytes());
            require!(
                rows.start == next && bytes > 0 && buffer.len() == bytes && bytes <= device.max_shard(),
                "rows {rows:?} of weight {} are out of order, of the wrong size, or more than {} can bind",
                weight.id,
                device.name
            );
            let id = weight.id;
            match grain {
                Some(grain) => {
                    require!(rows.start % grain == 0, "weight {id} must be cut at multiples of {grain} rows")
                }
                None => require!(
                    buffer.offset().is_multiple_of(BUFFER_ALIGNMENT),
                    "vector {id} must start at a multiple of {BUFFER_ALIGNMENT}"
                ),
            }
            next = rows.end;
        }
        require!(next == weight.rows, "the shards of weight {} hold {next} of its {} rows", weight.id, weight.rows);
        Ok(())
    }
}

fn holds(buffer: &Buffer, bytes: usize) -> bool {
    buffer.len() >= bytes && buffer.is_writable()
}

fn is_bindable(buffer: &Buffer, bytes: usize) -> bool {
    holds(buffer, bytes) && buffer.offset().is_multiple_of(BUFFER_ALIGNMENT)
}

impl Capabilities {
    /// The largest shard that can be bound wherever it starts.
    pub(crate) fn max_shard(&self) -> usize {
        self.max_binding.min(self.max_buffer).saturating_sub(2 * BUFFER_ALIGNMENT)
    }
}
