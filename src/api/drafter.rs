//! What drafts for a model: which of its files' offers is taken, and how that is loaded beside it.

use std::sync::Arc;

use super::Model;
use crate::{
    Error, LoadOptions, Result, RopeOptions, Speculation, arch,
    backend::{Batch, Span},
    error::require,
    exec::{Executor, LoadedModel, Pass, Wanted},
    format::Index,
    load::{self, Homes, Routes},
    network::Network,
    plan::{Drafter, PAGE_ROWS, Sizes},
    source::Part,
    text::LazyTokenizer,
};

/// Vocabularies are padded to different sizes, by up to about this many tokens.
const MOST_PADDING: usize = 1024;

/// A file's prediction block, or why it cannot be used.
pub(super) struct Block(Result<Arc<Network>, String>);

impl Block {
    pub fn read(index: &Index, rope: &RopeOptions) -> Self {
        let lacking = || format!("{} has no prediction block that vkinfer runs", index.metadata.file);
        match arch::build_prediction_block(index, rope) {
            Ok(network) => Self(network.map(Arc::new).ok_or_else(lacking)),
            Err(error) => Self(Err(error.to_string())),
        }
    }

    pub fn is_usable(&self) -> bool {
        self.0.is_ok()
    }

    fn suiting(self, model: &Network, file: &str) -> Self {
        let sizes = |network: &Network| (network.architecture, network.width(), network.vocabulary());
        Self(self.0.and_then(|block| match sizes(&block) == sizes(model) {
            true => Ok(block),
            false => Err(format!("the prediction block of {file} is for another model")),
        }))
    }
}

/// A second file, which is only there to draft.
pub(super) struct DraftFile {
    /// `None` if it has only a prediction block.
    model: Option<Arc<Network>>,
    block: Block,
    parts: Vec<Part>,
}

impl DraftFile {
    pub fn new(index: Index, rope: &RopeOptions, main: &Network, main_tokenizer: &LazyTokenizer) -> Result<Self> {
        let file = index.metadata.file.clone();
        let block = Block::read(&index, rope);
        if block.0.is_ok() && !index.tensors.keys().any(|name| name.starts_with("blk.0.")) {
            let block = block.suiting(main, &file);
            block
                .0
                .as_ref()
                .map_err(|problem| Error::invalid_input(format!("{problem}; choose another draft model")))?;
            return Ok(Self { model: None, block, parts: index.parts });
        }
        let model = arch::build(&index, &RopeOptions::default())?;
        let gap = model.vocabulary().abs_diff(main.vocabulary());
        let is_alike = match (LazyTokenizer::new(index.metadata, index.folder).get(), main_tokenizer.get()) {
            (Ok(ours), Ok(theirs)) => gap <= MOST_PADDING && ours.spells_like(theirs),
            _ => gap == 0,
        };
        require!(
            is_alike,
            "{file} has another vocabulary than the model that it is to draft for; choose another draft model"
        );
        Ok(Self { model: Some(Arc::new(model)), block: block.suiting(main, &file), parts: index.parts })
    }

    pub fn is_whole_model(&self) -> bool {
        self.model.is_some()
    }
}

/// What `speculation` comes to, with the parts that it is read from. `own` is the model's block, in its `parts`.
pub(super) fn choose<'a>(
    speculation: Speculation,
    own: &Block,
    parts: &'a [Part],
    file: Option<&'a DraftFile>,
) -> Result<Option<(Drafter, &'a [Part])>> {
    let drafter = |network: &Arc<Network>, is_block: bool| Drafter {
        network: network.clone(),
        is_block,
        is_optional: is_block && speculation == Speculation::Auto,
    };
    let block = match (file, &own.0) {
        (Some(file), _) => file.block.0.as_ref().map(|block| (block, &file.parts[..])).map_err(String::clone),
        // A stream is read only once.
        (None, Ok(_)) if parts.iter().any(Part::is_stream) => {
            Err("a prediction block cannot be read from a stream".to_owned())
        }
        (None, own) => own.as_ref().map(|block| (block, parts)).map_err(String::clone),
    };
    match (speculation, file, block) {
        (Speculation::None | Speculation::Ngram, ..) => Ok(None),
        (Speculation::Auto, Some(DraftFile { model: Some(model), parts, .. }), _) => {
            Ok(Some((drafter(model, false), parts)))
        }
        (_, _, Ok((block, parts))) => Ok(Some((drafter(block, true), parts))),
        (Speculation::Auto, _, Err(_)) => Ok(None),
        (Speculation::Mtp, _, Err(problem)) => Err(Error::invalid_input(format!(
            "{problem}; give its file as the draft model, or choose another kind of draft"
        ))),
    }
}

pub(super) struct AllocatedDrafter<'a> {
    model: LoadedModel,
    cargo: load::Cargo,
    routes: Routes<'a>,
}

impl<'a> AllocatedDrafter<'a> {
    /// `None` if the plan of `main` has left it out.
    pub fn new(main: &LoadedModel, parts: &'a [Part], options: &LoadOptions) -> Result<Option<Self>> {
        let Some((device, mut placement)) = main.placement.of_draft() else { return Ok(None) };
        let mut routes = Routes::find(parts, &[placement.devices[0].backend()], options)?;
        let Homes { mut weights, cargo, .. } = Homes::find(&placement, &mut routes, options.pin)?;
        let placed = &mut placement.devices[0];
        for &(ours, theirs) in &placed.borrowed {
            weights[0].insert(ours.id, main.weights[device][&theirs.id].clone());
            placed.on_host.extend(main.placement.devices[device].hosts(theirs).then_some(ours));
        }
        placed.on_host.sort();
        let model = LoadedModel {
            network: placed.network.clone(),
            placement,
            weights,
            imports: vec![main.imports[device]],
            host_choices: vec![main.host_choices[device]],
            cpu: main.cpu.clone(),
        };
        Ok(Some(Self { model, cargo, routes }))
    }

    pub fn deliver(mut self) -> Result<LoadedModel> {
        load::deliver(&self.cargo, &[self.model.placement.devices[0].backend()], &mut self.routes, None)?;
        Ok(self.model)
    }
}

impl Model {
    /// The logits of the prediction block at each of `tokens`, which must fit one batch.
    pub(crate) fn prediction_logits(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut main = self.executor(Sizes::for_engine)?;
        let mut block = self.draft_executor()?.ok_or_else(|| Error::invalid_input("no prediction block is loaded"))?;
        let rows = tokens.len();
        let run = |executor: &mut Executor, input: Vec<f32>| {
            let span = Span { rows, pages: (0..rows.div_ceil(PAGE_ROWS) as u32).collect(), ..Span::default() };
            let batch = Batch { tokens: tokens.to_vec(), spans: vec![span] };
            executor.submit(Pass { input, ..Pass::new(Vec::new(), batch, Wanted::AllRows) })?;
            executor.finish()
        };
        run(&mut main, Vec::new())?;
        let mut states = main.hidden_states(0..rows)?;
        let width = states.len() / rows;
        states.rotate_right(width);
        states[..width].fill(0.0);
        run(&mut block, states)?;
        let mut logits = Vec::new();
        block.logits(0..rows, None, &mut logits).map(|()| logits)
    }
}
