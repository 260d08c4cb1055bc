//! The output head. It is a stage of its own, so that it runs only for the rows that are asked for.

use std::ops::Range;

use super::{
    lane::Lane,
    stage::{Shape, Stage},
};
use crate::{HostRegion, Result, backend::Step, graph::MAX_TOP_K, plan::Sizes, threads};

pub(super) struct Head {
    /// One, or in a tensor split one for each device, in the order of their tokens.
    parts: Vec<Part>,
    context: usize,
}

struct Part {
    stage: Stage,
    results: HostRegion,
}

impl Part {
    fn shape(&self, rows: &Range<usize>, top_k: Option<usize>, context: usize) -> Shape {
        let top_k = top_k.map(|count| count.min(self.stage.graph.output_width()));
        Shape { tokens: rows.len(), context, first_row: rows.start, top_k, ..Shape::default() }
    }
}

impl Head {
    pub fn new(lanes: &[Lane<'_>], sizes: Sizes) -> Result<Self> {
        let lanes = lanes.iter().filter(|lane| lane.share.sections.end == lane.share.network.sections());
        let parts = lanes.map(|lane| {
            let graph = lane.share.network.piece(lane.share.sections.end - 1..lane.share.sections.end);
            let output =
                lane.share.backend().allocate_host(4 * (sizes.logit_rows * graph.output_width()).max(2 * MAX_TOP_K))?;
            Ok(Part {
                results: output.host()?.clone(),
                stage: lane.stage(graph, [(vec![lane.hidden.clone()], vec![output])]),
            })
        });
        Ok(Self { parts: parts.collect::<Result<_>>()?, context: sizes.context })
    }

    pub fn warm_up(&mut self) -> Result<()> {
        self.parts
            .iter_mut()
            .try_for_each(|part| part.stage.program(part.shape(&(0..1), Some(1), self.context)).map(drop))
    }

    /// Starts on some rows of the last batch.
    pub fn start(&mut self, rows: &Range<usize>, top_k: Option<usize>) -> Result<()> {
        let start =
            |part: &mut Part| part.stage.program(part.shape(rows, top_k, self.context))?.submit(Step::new(0, &[]));
        match &mut self.parts[..] {
            [only] => start(only),
            parts => threads::each(parts, start).map(drop),
        }
    }

    /// Fills `out` with the logits of the rows or, for one row, with candidates that include its
    /// `top_k`, each as its logit and then its token.
    pub fn collect(&mut self, rows: &Range<usize>, top_k: Option<usize>, out: &mut Vec<f32>) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.stage.wait())?;
        out.clear();
        for row in 0..rows.len() {
            let mut first_token = 0;
            for Part { stage, results } in &self.parts {
                let (tokens, start) = (stage.graph.output_width(), out.len());
                let bytes = 4 * top_k.map_or(tokens, |count| 2 * count.min(tokens));
                let numbers = results.slice(row * bytes, bytes)?.read()?;
                out.extend(numbers.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)));
                if top_k.is_some() {
                    out[start..].chunks_mut(2).for_each(|candidate| candidate[1] += first_token as f32);
                }
                first_token += tokens;
            }
        }
        super::check_finite(out)
    }
}
