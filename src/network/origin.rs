//! Where the bytes of a weight lie in the source.

use std::{ops::Range, sync::Arc};

use crate::{Result, graph::Weight};

#[derive(Clone, PartialEq)]
pub(crate) struct Origin {
    pub name: String,
    /// Set if the bytes are computed. The runs then point into what it makes.
    pub recipe: Option<Arc<Recipe>>,
    /// The weight's rows, in order. Experts that are stored apart have a run each.
    pub runs: Vec<Run>,
    /// Bytes from one row to the next. More than a row has, if it is some columns of a tensor.
    pub stride: usize,
}

/// Rows of a weight that follow each other in the source.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Run {
    pub rows: Range<usize>,
    pub part: usize,
    pub offset: usize,
}

/// Makes a weight that the source holds in another form, or not at all.
pub(crate) struct Recipe {
    /// What it is made of.
    pub sources: Vec<Extent>,
    /// It makes this many bytes at a time, or a multiple.
    pub grain: usize,
    pub make: Box<Make>,
}

/// Gives these bytes of the weight.
pub(crate) type Make = dyn Fn(&ReadSource<'_>, Range<usize>) -> Result<Vec<u8>> + Send + Sync;
/// Gives these bytes of one of a recipe's sources.
pub(crate) type ReadSource<'a> = dyn Fn(usize, Range<usize>) -> Result<Vec<u8>> + 'a;

#[derive(Clone, PartialEq)]
pub(crate) struct Extent {
    pub part: usize,
    pub bytes: Range<usize>,
}

/// Within equal graphs, recipes that read the same bytes make the same.
impl PartialEq for Recipe {
    fn eq(&self, other: &Self) -> bool {
        self.sources == other.sources
    }
}

impl Recipe {
    /// Any range of the weight's bytes.
    pub fn bytes(&self, read: &ReadSource<'_>, wanted: Range<usize>) -> Result<Vec<u8>> {
        let skipped = wanted.start % self.grain;
        let mut made = (self.make)(read, wanted.start - skipped..wanted.end.next_multiple_of(self.grain))?;
        made.truncate(skipped + wanted.len());
        made.drain(..skipped);
        Ok(made)
    }
}

impl Origin {
    /// Whether the source has the rows of `weight` just as they are needed, so that they can stay there.
    pub fn is_in_source(&self, weight: Weight) -> bool {
        self.recipe.is_none() && self.stride == weight.row_bytes()
    }

    /// As much of each run as lies in `rows`.
    pub fn runs_in(&self, rows: Range<usize>) -> impl Iterator<Item = Run> {
        self.runs.iter().filter_map(move |run| {
            let rows = run.rows.start.max(rows.start)..run.rows.end.min(rows.end);
            let offset = run.offset + (rows.start - run.rows.start) * self.stride;
            (!rows.is_empty()).then_some(Run { rows, part: run.part, offset })
        })
    }

    /// The origin of some rows, each without its first `skipped` bytes.
    pub fn slice(&self, rows: Range<usize>, skipped: usize) -> Self {
        let runs = self.runs_in(rows.clone()).map(|run| Run {
            rows: run.rows.start - rows.start..run.rows.end - rows.start,
            offset: run.offset + skipped,
            ..run
        });
        Self { runs: runs.collect(), ..self.clone() }
    }
}
