//! What a model's working memory is sized for, and how its states are laid out.

use crate::{
    backend::{BUFFER_ALIGNMENT, CacheType, Pools},
    graph::State,
};

/// Sequences share whole pages, so a page is small. A list of pages still takes a thousandth of what it lists.
pub(crate) const PAGE_ROWS: usize = 16;
/// A pass with drafts has at most so many rows. Beyond that, products take longer with each.
pub(crate) const MOST_CHECKED_ROWS: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub context: usize,
    pub batch: usize,
    /// Positions whose logits are computed at once.
    pub logit_rows: usize,
    pub cache_type: CacheType,
    /// That an engine runs at once.
    pub sequences: usize,
    /// Whether the plan is for an engine, and whether that checks drafts.
    pub is_for_engine: bool,
    pub has_drafts: bool,
    /// The most positions whose keys fit one binding on every device.
    pub bindable_context: usize,
}

/// How the states of one executor are cut into pages and slots.
#[derive(Clone, Copy)]
pub(crate) struct StateLayout {
    pub sizes: Sizes,
    /// If not, there is one sequence, whose one page is the whole context.
    pub is_paged: bool,
    pub slots: usize,
}

/// One state's memory: so many buffers, each of so many pages or slots.
#[derive(Clone, Copy)]
pub(crate) struct StateShape {
    /// Two for keys and values.
    pub buffers: usize,
    /// Whether it has another buffer, for what it was before a draft.
    pub has_checkpoints: bool,
    pub is_by_page: bool,
    pub units: usize,
    pub unit_rows: usize,
    pub row_bytes: usize,
}

impl Sizes {
    /// Bytes of a batch of rows of this width, aligned.
    pub fn batch_bytes(&self, width: usize) -> usize {
        (4 * self.batch * width).next_multiple_of(BUFFER_ALIGNMENT)
    }

    /// A session looks up no pages, unless its cache takes several bindings.
    pub fn for_session(self) -> StateLayout {
        StateLayout { sizes: self, is_paged: self.context > self.bindable_context, slots: 1 }
    }

    pub fn for_engine(self) -> StateLayout {
        StateLayout { sizes: self, is_paged: true, slots: self.sequences }
    }

    /// The layout that the plan leaves room for.
    pub fn planned(self) -> StateLayout {
        if self.is_for_engine { self.for_engine() } else { self.for_session() }
    }
}

impl StateLayout {
    pub fn page_rows(&self) -> usize {
        if self.is_paged { PAGE_ROWS } else { self.sizes.context }
    }

    pub fn pages(&self) -> usize {
        self.sizes.context.div_ceil(self.page_rows())
    }

    /// Room for one whole sequence, into which a backend without batches gets each copied.
    pub fn staging(self) -> Self {
        Self { slots: 1, ..self }
    }

    /// See [`Pools::workspace`].
    pub fn workspace_bytes(&self) -> usize {
        let bytes = Pools::workspace_bytes(self.sizes.batch, self.slots, self.pages());
        if self.is_paged { bytes.next_multiple_of(BUFFER_ALIGNMENT) } else { 0 }
    }

    pub fn shape(&self, state: State) -> StateShape {
        let in_slots = |buffers, unit_rows, row_bytes| StateShape {
            buffers,
            has_checkpoints: false,
            is_by_page: false,
            units: self.slots,
            unit_rows,
            row_bytes,
        };
        let row_bytes = |width: usize| self.sizes.cache_type.row_bytes(width);
        match state {
            State::Paged { width } => {
                StateShape { is_by_page: true, units: self.pages(), ..in_slots(2, self.page_rows(), row_bytes(width)) }
            }
            State::Keys { width } => StateShape { buffers: 1, ..self.shape(State::Paged { width }) },
            State::Ring { width, window } => in_slots(2, self.ring_rows(window), row_bytes(width)),
            State::Recurrent { floats } => {
                StateShape { has_checkpoints: self.sizes.has_drafts && self.is_paged, ..in_slots(1, 1, 4 * floats) }
            }
        }
    }

    /// What a state takes of a device's memory.
    pub fn bytes(&self, state: State) -> usize {
        let shape = self.shape(state);
        shape.all_buffers() * (shape.units * shape.unit_bytes()).next_multiple_of(BUFFER_ALIGNMENT)
    }

    /// Whether `state` still has what a step at `position` looks back on, after positions up to `written`
    /// have gone through it.
    pub fn can_resume(&self, state: State, position: usize, written: usize) -> bool {
        match state {
            State::Paged { .. } | State::Keys { .. } => true,
            State::Ring { window, .. } => written <= self.ring_rows(window) || position + self.sizes.batch >= written,
            State::Recurrent { .. } => position == written,
        }
    }

    /// The window, and room for a step.
    fn ring_rows(&self, window: usize) -> usize {
        self.sizes.context.min(window + self.sizes.batch - 1)
    }
}

impl StateShape {
    pub fn all_buffers(&self) -> usize {
        self.buffers + usize::from(self.has_checkpoints)
    }

    pub fn unit_bytes(&self) -> usize {
        self.unit_rows * self.row_bytes
    }
}
