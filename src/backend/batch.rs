//! Several sequences in one step, with their caches in shared pools.
//!
//! A backend need not know of any of this. One that does not is given a batch's sequences in turn.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
};

use super::{BUFFER_ALIGNMENT, Bindings, Buffer, Cache, Capabilities, Pending, Program, Step, StepLimits};
use crate::{Result, error::require, graph::Graph};

/// The tokens of one step: those of each span, one span after another.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Batch {
    /// Only an embedding reads them.
    pub tokens: Vec<u32>,
    /// No two are of one sequence.
    pub spans: Vec<Span>,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Span {
    /// The position of the first.
    pub position: usize,
    /// How many there are.
    pub rows: usize,
    /// The pages that hold the sequence's keys and values, in order, up to the end of the span at least.
    pub pages: Vec<u32>,
    /// Which of each ring and each recurrent state is the sequence's.
    pub slot: usize,
}

impl Span {
    /// The position after its last token.
    pub(crate) fn end(&self) -> usize {
        self.position.saturating_add(self.rows)
    }
}

/// What a [`BatchProgram`] is compiled for, beside its [`Bindings`].
///
/// [`Bindings::caches`] is then empty, and each of [`Bindings::states`] has a state for every slot, one after another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pools {
    /// The rows of each span in every batch.
    pub span_rows: Vec<usize>,
    /// Positions in a page. It is a power of two.
    pub page_rows: usize,
    /// How many pages there are.
    pub pages: usize,
    /// How many slots there are.
    pub slots: usize,
    /// By number.
    pub caches: BTreeMap<usize, CachePool>,
    /// Device memory with room for a batch: 16 bytes a token, 4 for each page that a span can have within
    /// [`Bindings::context`], and 4 more. Programs of one device may share it.
    pub workspace: Buffer,
}

/// One attention layer's keys and values, for all sequences.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachePool {
    /// Its rows, in order. There is more than one shard only where a binding could not hold them.
    pub shards: Vec<Cache>,
    /// The rows in each shard but the last. They are whole pages, or whole rings.
    pub shard_rows: usize,
    /// With a window, each slot has a ring of so many rows, and pages are not used.
    pub ring_rows: Option<usize>,
}

/// A graph that is compiled for batches. It runs in order with the device's other programs.
pub trait BatchProgram: Pending {
    /// Starts one step, once this program's last step is done.
    fn submit(&mut self, batch: &Batch) -> Result<()>;

    /// See [`Program::for_timeline`].
    #[doc(hidden)]
    fn for_timeline(&mut self, _batch: &Batch) -> Result<Option<&mut dyn Any>> {
        Ok(None)
    }
}

/// A plain program, for batches of one span, or for a graph in which positions do not matter.
pub(crate) struct OneSequence(pub Box<dyn Program>);

impl Pending for OneSequence {
    fn wait(&mut self) -> Result<()> {
        self.0.wait()
    }
}

impl BatchProgram for OneSequence {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.0.submit(batch.as_step())
    }

    fn for_timeline(&mut self, batch: &Batch) -> Result<Option<&mut dyn Any>> {
        self.0.for_timeline(batch.as_step())
    }
}

impl Batch {
    fn as_step(&self) -> Step<'_> {
        Step::new(self.spans.first().map_or(0, |span| span.position), &self.tokens)
    }
}

/// Where a sequence's positions are in a cache.
#[derive(Clone, Copy)]
pub(crate) enum CacheRows<'a> {
    /// Also a cache of one sequence without a window, which never wraps around.
    Ring {
        first: usize,
        rows: usize,
    },
    Pages {
        pages: &'a [u32],
        shift: u32,
    },
}

impl<'a> CacheRows<'a> {
    pub fn of_span(span: &'a Span, page_rows: usize, ring_rows: Option<usize>) -> Self {
        match ring_rows {
            Some(rows) => Self::Ring { first: span.slot * rows, rows },
            None => Self::Pages { pages: &span.pages, shift: page_rows.ilog2() },
        }
    }

    #[inline(always)]
    pub fn row(self, position: usize) -> usize {
        match self {
            Self::Ring { first, rows } => first + position % rows,
            Self::Pages { pages, shift } => {
                (pages[position >> shift] as usize) << shift | position & ((1 << shift) - 1)
            }
        }
    }
}

/// What the batches of one program must keep to. Nothing on a device checks a page or a slot.
#[derive(Clone)]
pub(crate) struct BatchLimits {
    tokens: StepLimits,
    span_rows: Vec<usize>,
    context: usize,
    pub page_rows: usize,
    pages: usize,
    slots: usize,
}

impl Pools {
    pub(crate) fn workspace_bytes(tokens: usize, spans: usize, pages_a_span: usize) -> usize {
        4 * (1 + 4 * tokens + spans * pages_a_span)
    }

    /// What this program takes of the workspace.
    pub(crate) fn used_workspace(&self, bindings: &Bindings) -> Result<Buffer> {
        let pages_a_span = bindings.context.div_ceil(self.page_rows);
        self.workspace.slice(0, Self::workspace_bytes(bindings.tokens, self.span_rows.len(), pages_a_span))
    }

    /// Like [`Bindings::check`].
    pub(crate) fn check(
        &self,
        graph: &Graph,
        bindings: &Bindings,
        device: &Capabilities,
        scratch: usize,
    ) -> Result<BatchLimits> {
        let tokens = bindings.check_all_but_caches(graph, device, scratch, self.slots)?;
        let Self { span_rows, page_rows, pages, slots, .. } = self.clone();
        let is_whole = !span_rows.contains(&0) && span_rows.iter().sum::<usize>() == bindings.tokens;
        require!(is_whole, "spans of {span_rows:?} rows do not make {} tokens", bindings.tokens);
        require!(page_rows.is_power_of_two(), "a page cannot have {page_rows} rows");
        let is_bindable = |buffer: &Buffer, bytes: usize| {
            let is_aligned = buffer.offset().is_multiple_of(BUFFER_ALIGNMENT);
            is_aligned && buffer.is_writable() && (bytes..=device.max_binding).contains(&buffer.len())
        };
        require!(is_bindable(&self.used_workspace(bindings)?, 0), "{} cannot bind the workspace", device.name);

        let longest = span_rows.iter().copied().max().unwrap_or(0);
        for (number, heads) in graph.caches() {
            let row_bytes = bindings.cache_type.row_bytes(heads.cache_width());
            let fits = |pool: &CachePool| {
                let rows = pool.ring_rows.map_or(pages.saturating_mul(page_rows), |ring| slots.saturating_mul(ring));
                let is_ring = heads.window.is_some();
                let holds_window =
                    pool.ring_rows.is_none_or(|ring| ring >= heads.cache_rows(bindings.context, longest));
                let holds_rows = |(index, Cache { keys, values }): (usize, &Cache)| {
                    let bytes = (rows - index * pool.shard_rows).min(pool.shard_rows).saturating_mul(row_bytes);
                    is_bindable(keys, bytes) && is_bindable(values, bytes)
                };
                pool.ring_rows.is_some() == is_ring
                    && holds_window
                    && pool.shard_rows > 0
                    && pool.shards.len() == rows.div_ceil(pool.shard_rows)
                    && pool.shards.iter().enumerate().all(holds_rows)
            };
            require!(
                self.caches.get(&number).is_some_and(fits),
                "cache {number} needs aligned shards with all its rows, which {} can bind",
                device.name
            );
        }
        Ok(BatchLimits { tokens, span_rows, context: bindings.context, page_rows, pages, slots })
    }
}

impl BatchLimits {
    pub fn check(&self, Batch { tokens, spans }: &Batch) -> Result<()> {
        self.tokens.check(Step::new(0, tokens))?;
        let rows = || spans.iter().map(|span| span.rows);
        require!(rows().eq(self.span_rows.iter().copied()), "this program takes spans of {:?} rows", self.span_rows);
        let mut taken = BTreeSet::new();
        for span in spans {
            let end = span.end();
            require!(end <= self.context, "a span that ends at position {end} overruns a cache of {}", self.context);
            require!(span.slot < self.slots && taken.insert(span.slot), "slot {} is missing, or used twice", span.slot);
            let pages = span.pages.get(..end.div_ceil(self.page_rows));
            require!(
                pages.is_some_and(|pages| pages.iter().all(|&page| (page as usize) < self.pages)),
                "a span that ends at position {end} has too few pages, or one outside the pool"
            );
        }
        Ok(())
    }
}
