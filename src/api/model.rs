//! A model: first its checked header, and then its weights on the devices.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    drafter::{self, Block, DraftFile},
    loader::{self, Delivered, Order},
};
use crate::{
    Engine, EngineOptions, LoadOptions, Plan, Result, RopeOptions, Sampling, Session, Source, Speculation, Tokenizer,
    arch,
    backend::Backend,
    error::require,
    exec::{Executor, LoadedModel},
    format::Index,
    graph::WeightUse,
    load,
    network::Network,
    plan::{Sizes, StateLayout},
    sample::Embedder,
    source::Part,
    text::LazyTokenizer,
    threads,
};

/// A model whose header has been read and checked. No device or weight has been touched.
pub struct ModelFile {
    network: Arc<Network>,
    parts: Vec<Part>,
    sampling: Sampling,
    embedder: Embedder,
    tokenizer: LazyTokenizer,
    rope: RopeOptions,
    block: Block,
    draft: Option<DraftFile>,
}

opaque_debug!(ModelFile);

impl ModelFile {
    /// Reads the header, and checks that vkinfer can run what it describes.
    pub fn open(source: impl Into<Source>) -> Result<Self> {
        Self::open_with_rope(source, &RopeOptions::default())
    }

    /// Like [`open`](Self::open), with other settings for the rotary position embeddings.
    pub fn open_with_rope(source: impl Into<Source>, rope: &RopeOptions) -> Result<Self> {
        let _span = tracing::info_span!("read header").entered();
        Self::new(arch::read_index(source.into().open()?)?, rope)
    }

    pub(crate) fn new(index: Index, rope: &RopeOptions) -> Result<Self> {
        let network = Arc::new(arch::build(&index, rope)?);
        let sampling = Sampling::recommended(&index);
        let embedder = Embedder::read(&index, network.architecture)?;
        let block = Block::read(&index, rope);
        let tokenizer = LazyTokenizer::new(index.metadata, index.folder);
        Ok(Self { network, parts: index.parts, sampling, embedder, tokenizer, rope: rope.clone(), block, draft: None })
    }

    /// Has this draft for the model, as far as [`LoadOptions::speculation`] allows: a smaller model with the same
    /// vocabulary, or a file with the model's prediction block. The two are planned and loaded together.
    pub fn set_draft(&mut self, source: impl Into<Source>) -> Result<()> {
        let index = arch::read_index(source.into().open()?)?;
        self.draft = Some(DraftFile::new(index, &self.rope, &self.network, &self.tokenizer)?);
        Ok(())
    }

    /// The same, but only if it has a prediction block for this model, and the model has none. Returns whether so.
    pub(crate) fn adopt_block(&mut self, source: Source) -> bool {
        !self.block.is_usable()
            && self.set_draft(source).is_ok()
            && self.draft.take_if(|it| it.is_whole_model()).is_none()
    }

    /// The sampling that the model's files recommend, and the defaults where they are silent.
    pub fn recommended_sampling(&self) -> Sampling {
        self.sampling.clone()
    }

    /// The model's tokenizer, built on first use.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.get()
    }

    /// Cuts text into words with one of [`Tokenizer::pre_tokenizers`], in place of the one that a
    /// GGUF names. It is for files whose name for it is unknown, wrong or missing.
    pub fn set_pre_tokenizer(&mut self, name: &str) -> Result<()> {
        self.tokenizer.set_pre_tokenizer(name)
    }

    /// Sizes that follow from the header.
    pub fn info(&self) -> ModelInfo {
        ModelInfo::new(&self.network)
    }

    /// What [`load`](Self::load) would do.
    pub fn plan(&self, options: &LoadOptions) -> Result<Plan> {
        loader::predict(&self.order(options)?, &options.open_devices()?, options)
    }

    /// Puts the weights on the devices.
    pub fn load(self, options: &LoadOptions) -> Result<Model> {
        self.load_on(&options.open_devices()?, options)
    }

    pub(crate) fn network(&self) -> &Network {
        &self.network
    }

    fn order(&self, options: &LoadOptions) -> Result<Order<'_>> {
        let drafter = drafter::choose(options.speculation, &self.block, &self.parts, self.draft.as_ref())?;
        Ok(Order { network: &self.network, parts: &self.parts, drafter })
    }

    fn load_on(self, backends: &[Arc<dyn Backend>], options: &LoadOptions) -> Result<Model> {
        let Delivered { model, drafter, plan, first } = loader::load(&self.order(options)?, backends, options)?;
        let Self { tokenizer, embedder, .. } = self;
        let speculation = options.speculation;
        Ok(Model(Arc::new(Loaded { model, drafter, speculation, plan, tokenizer, embedder, first: Mutex::new(first) })))
    }
}

/// Sizes that follow from a model's header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// As GGUF names it, such as `llama`.
    pub architecture: String,
    /// Decoder layers.
    pub layers: usize,
    /// Logits at each position.
    pub vocabulary: usize,
    /// Positions that it was trained for.
    pub trained_context: usize,
    /// Bytes of all weights.
    pub weight_bytes: usize,
    /// Bytes of the matrices that decoding one token reads.
    pub(crate) decode_bytes: usize,
    /// Multiplications and additions in the layers' matrices, for one token of a prompt.
    pub(crate) prefill_flops: usize,
}

impl ModelInfo {
    fn new(network: &Network) -> Self {
        let matrices = |sections| {
            let piece = network.piece(sections);
            Vec::from_iter(piece.descriptions().flat_map(|description| match description.weights {
                WeightUse::Matrix(weight) => vec![weight],
                WeightUse::Experts { routes, experts, .. } => experts.resized(0, piece.picks(routes)).stacks(),
                WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable => vec![],
            }))
        };
        Self {
            architecture: network.architecture.to_owned(),
            layers: network.layers(),
            vocabulary: network.vocabulary(),
            trained_context: network.trained_context,
            weight_bytes: network.weight_bytes(),
            decode_bytes: matrices(0..network.sections()).iter().map(|weight| weight.bytes()).sum(),
            prefill_flops: matrices(0..network.sections() - 1).iter().map(|it| 2 * it.rows * it.columns).sum(),
        }
    }
}

/// A model on its devices. Clones share the weights, between threads too.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    model: LoadedModel,
    drafter: Option<LoadedModel>,
    speculation: Speculation,
    plan: Plan,
    tokenizer: LazyTokenizer,
    embedder: Embedder,
    /// What the load prepared for the first session or engine.
    first: Mutex<Option<Executor>>,
}

impl Model {
    /// Opens `source` and loads it. The devices start while the header is read.
    pub fn load(source: impl Into<Source>, options: &LoadOptions) -> Result<Self> {
        let (file, backends) = threads::both(|| ModelFile::open(source), || options.open_devices())?;
        file.load_on(&backends, options)
    }

    /// Starts a sequence. Each has its own KV cache and scratch, and the plan has room for
    /// [`LoadOptions::sessions`] at a time.
    pub fn session(&self) -> Result<Session> {
        Ok(Session::new(self.clone(), self.executor(Sizes::for_session)?))
    }

    /// Starts an engine, which runs up to [`LoadOptions::parallel`] sequences at once. In the plan it takes the
    /// place of one session.
    pub fn engine(&self, options: &EngineOptions) -> Result<Engine> {
        let executor = self.executor(Sizes::for_engine)?;
        Ok(Engine::new(self.clone(), executor, self.draft_executor()?, options))
    }

    pub(super) fn speculation(&self) -> Speculation {
        self.0.speculation
    }

    pub(super) fn draft_executor(&self) -> Result<Option<Executor>> {
        self.0.drafter.as_ref().map(|drafter| Executor::new(drafter, drafter.placement.sizes.for_engine())).transpose()
    }

    pub(super) fn executor(&self, layout: fn(Sizes) -> StateLayout) -> Result<Executor> {
        let layout = layout(self.0.model.placement.sizes);
        let suits = |first: &Executor| (first.layout.is_paged, first.layout.slots) == (layout.is_paged, layout.slots);
        // One that does not suit is dropped here, which makes room for the new one.
        let first = self.0.first.lock().take().filter(suits);
        first.map_or_else(|| Executor::new(&self.0.model, layout), Ok)
    }

    /// The model's tokenizer, built on first use.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.get()
    }

    /// Sizes that follow from the header.
    pub fn info(&self) -> ModelInfo {
        ModelInfo::new(&self.0.model.network)
    }

    /// The tokens of a text for [`Request::embedding`](crate::Request::embedding), with those that the model
    /// expects before and after it.
    pub fn encode_for_embedding(&self, text: &str) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer()?;
        let tokens = tokenizer.begin_token().into_iter().chain(tokenizer.encode(text)?);
        Ok(tokens.chain(self.0.embedder.end_token).collect())
    }

    pub(super) fn embedder(&self) -> Embedder {
        self.0.embedder
    }

    /// Where the model went.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// Reads every weight back from the devices, and compares it with `source`. That must be able
    /// to seek, and have the parts that were loaded, in the same order.
    pub(crate) fn verify(&self, source: impl Into<Source>) -> Result<()> {
        let file = ModelFile::open(source)?;
        let model = &self.0.model;
        let same = file.network.graph == model.network.graph && file.network.origins == model.network.origins;
        require!(same, "this source holds another model than was loaded, or has other parts");
        let mut devices = model.placement.devices.iter().zip(&model.weights);
        devices.try_for_each(|(placed, weights)| load::verify(placed, weights, &file.parts))
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("plan", self.plan()).finish_non_exhaustive()
    }
}
