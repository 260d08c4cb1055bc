//! Where the bytes of a weight lie in the source.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Origin {
    pub name: String,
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

impl Origin {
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
