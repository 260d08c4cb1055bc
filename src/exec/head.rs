//! The output head. It has programs of its own, so that it runs only for the rows that are asked for.

use std::{ops::Range, sync::Arc};

use super::{
    device::{DeviceState, Ends},
    programs::{ProgramCache, Shape},
};
use crate::{
    HostRegion, Result,
    backend::{Batch, BatchProgram},
    graph::{Graph, MAX_TOP_K},
    plan::Sizes,
    threads::Crew,
};

pub(super) struct Head {
    /// One, or in a tensor split one for each device, in the order of their tokens.
    parts: Vec<Part>,
    crew: Arc<Crew>,
}

struct Part {
    programs: ProgramCache,
    /// Up to the output matrix, for embeddings.
    hidden_states: ProgramCache,
    results: HostRegion,
}

impl Part {
    fn shape(&self, rows: &Range<usize>, top_k: Option<usize>) -> Shape {
        let top_k = top_k.map(|count| count.min(self.programs.graph.output_width()));
        Shape { top_k, ..Shape::of_rows(rows.start, rows.len()) }
    }
}

fn before_last_matrix(head: &Graph) -> Graph {
    let product = head.values().rfind(|&value| !head.factors(value).is_empty());
    product.map_or_else(|| head.clone(), |product| head.extract(&head.node(product).op.inputs()[..1], |_| 0).0)
}

impl Head {
    pub fn new(devices: &[DeviceState<'_>], sizes: Sizes, crew: Arc<Crew>) -> Result<Self> {
        let with_head = devices.iter().filter(|device| device.placed.sections.contains(&device.placed.network.head()));
        let parts = with_head.map(|device| {
            let network = &device.placed.network;
            let graph = network.piece(network.head()..network.sections());
            let row_numbers = graph.output_width().max(2 * MAX_TOP_K).max(network.width());
            // A prediction block takes the hidden states of a whole batch.
            let for_drafts = if sizes.has_drafts { sizes.batch_bytes(network.width()) } else { 0 };
            let output = device.placed.backend().allocate_host(for_drafts.max(4 * sizes.logit_rows * row_numbers))?;
            let results = output.host()?.clone();
            let ends = || [Ends { inputs: vec![device.hidden.clone()], outputs: vec![output.clone()] }];
            let hidden_states = device.programs(before_last_matrix(&graph), ends());
            Ok(Part { programs: device.programs(graph, ends()), hidden_states, results })
        });
        Ok(Self { parts: parts.collect::<Result<_>>()?, crew })
    }

    pub fn warm_up(&mut self) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.programs.program(part.shape(&(0..1), Some(1))).map(drop))
    }

    /// Starts on some rows of the last batch.
    pub fn start(&mut self, rows: &Range<usize>, top_k: Option<usize>) -> Result<()> {
        self.crew
            .each(&mut self.parts, |part| part.programs.program(part.shape(rows, top_k))?.submit(&Batch::default()))
    }

    /// What the output matrix would be given for these rows. In a tensor split every device has all of it.
    pub fn hidden_states(&mut self, rows: Range<usize>) -> Result<Vec<f32>> {
        let Part { hidden_states, results, .. } = &mut self.parts[0];
        hidden_states.program(Shape::of_rows(rows.start, rows.len()))?.submit(&Batch::default())?;
        hidden_states.wait()?;
        let numbers = results.slice(0, 4 * rows.len() * hidden_states.graph.output_width())?.read()?;
        Ok(bytemuck::pod_collect_to_vec(&numbers))
    }

    /// Fills `out` with as many numbers for each row: its logits, or else candidates that include its `top_k`,
    /// each as its logit and then its token.
    pub fn collect(&mut self, rows: &Range<usize>, top_k: Option<usize>, out: &mut Vec<f32>) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.programs.wait())?;
        out.clear();
        for row in 0..rows.len() {
            let mut first_token = 0;
            for Part { programs, results, .. } in &self.parts {
                let tokens = programs.graph.output_width();
                let start = out.len();
                let bytes = 4 * top_k.map_or(tokens, |count| 2 * count.min(tokens));
                let numbers = results.slice(row * bytes, bytes)?.read()?;
                out.extend(numbers.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)));
                if top_k.is_some() {
                    out[start..].chunks_mut(2).for_each(|candidate| candidate[1] += first_token as f32);
                }
                first_token += tokens;
            }
        }
        Ok(())
    }
}
