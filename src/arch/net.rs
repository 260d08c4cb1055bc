//! What an architecture builds with: the parts of a decoder, whose weights are named by tensor.

use super::{RopeOptions, config::Config, settings::Settings, tensors::Tensors};
use crate::{
    Error, Result,
    format::Index,
    graph::{Activation, Builder, Function, Value},
    network::{DeclaredBlock, Network, SplitAxis},
};

pub(super) struct Net<'a> {
    pub config: Config,
    pub graph: Builder,
    pub settings: Settings<'a>,
    pub tensors: Tensors<'a>,
    /// Whether the tensors are as Hugging Face keeps them, and not converted to GGUF.
    pub unconverted: bool,
    pub gains_plus_one: bool,
    pub rope: &'a RopeOptions,
    /// The context that `rope` stretches the model to, or zero.
    pub stretched_context: usize,
    /// Whether YaRN rounds the ends of its ramp, where the settings do not say.
    pub truncates_yarn: bool,
    /// What YaRN asks to have queries and keys multiplied by, beside the magnitude of the angles.
    pub yarn_gain: f64,
    /// Whether to build for a context beyond `short_context`.
    pub long: bool,
    /// The context beyond which the model needs other angles, if there is one.
    pub short_context: Option<usize>,
    /// What tensor names start with in the current section.
    pub prefix: String,
    /// The finished sections, the finished blocks of the current one, and the current block.
    sections: Vec<Vec<DeclaredBlock>>,
    blocks: Vec<DeclaredBlock>,
    block: DeclaredBlock,
}

impl<'a> Net<'a> {
    pub fn new(architecture: &'static str, index: &'a Index, rope: &'a RopeOptions, long: bool) -> Result<Self> {
        let settings = Settings::new(architecture, &index.metadata);
        Ok(Self {
            config: Config::read(&settings)?,
            graph: Builder::new(),
            settings,
            tensors: Tensors::new(index),
            unconverted: index.folder.is_some(),
            gains_plus_one: false,
            rope,
            stretched_context: 0,
            truncates_yarn: true,
            yarn_gain: 1.0,
            long,
            short_context: None,
            prefix: String::new(),
            sections: Vec::new(),
            blocks: Vec::new(),
            block: DeclaredBlock::default(),
        })
    }

    /// The sizes in `config` become that layer's.
    pub fn begin_layer(&mut self, layer: usize) -> Result<()> {
        self.end_section();
        self.prefix = format!("blk.{layer}.");
        self.settings.layer = layer;
        self.config = Config { layers: self.config.layers, ..Config::read(&self.settings)? };
        Ok(())
    }

    /// Adds `branch` to the residual stream `x`, which ends a block.
    pub fn residual(&mut self, x: Value, branch: Value) -> Value {
        let stream = self.graph.add(x, branch);
        self.end_block(branch, stream)
    }

    /// Ends a block that has made the new `stream`, its last value, with its `branch`.
    pub fn end_block(&mut self, branch: Value, stream: Value) -> Value {
        self.block.branch = Some(branch);
        self.close_block();
        stream
    }

    /// Declares that devices may share out the terms of `sum`.
    pub fn split_along(&mut self, axis: SplitAxis, sum: Value) -> Value {
        self.block.sums.push((sum, axis));
        sum
    }

    /// Builds something that every device computes whole.
    pub fn unsplit(&mut self, build: impl FnOnce(&mut Self) -> Result<Value>) -> Result<Value> {
        let sums = self.block.sums.len();
        let value = build(self)?;
        self.block.sums.truncate(sums);
        Ok(value)
    }

    /// The whole name of a tensor of the current section.
    pub fn named(&self, tensor: &str) -> String {
        format!("{}{tensor}", self.prefix)
    }

    /// Whether the current section has this weight.
    pub fn has(&self, name: &str) -> bool {
        self.tensors.has(&self.named(&format!("{name}.weight")))
    }

    /// Blocks that predict further tokens follow the layers. The next token does not need them.
    pub fn leave_out_prediction_blocks(&mut self) -> Result<()> {
        const KEY: &str = "nextn_predict_layers";
        let count: usize = self.settings.get(KEY)?.unwrap_or(0);
        // Only a GGUF counts them among the layers.
        if !self.unconverted {
            let layers = self.config.layers.checked_sub(count).filter(|&layers| layers > 0);
            self.config.layers = layers.ok_or_else(|| self.settings.invalid(KEY, "leaves no other layer"))?;
        }
        self.tensors.pass_over_layers(self.config.layers..self.config.layers.saturating_add(count));
        Ok(())
    }

    pub fn embed(&mut self) -> Result<Value> {
        let table = self.tensors.matrix("token_embd.weight", self.vocabulary(), self.config.width)?;
        let embedded = self.graph.embed(table);
        Ok(self.split_along(SplitAxis::Tokens, embedded))
    }

    /// Each column of `x` as it was so many tokens ago as `delay` says of it, which is less than `taps`.
    pub fn delayed(
        &mut self,
        x: Value,
        taps: usize,
        delay: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Result<Value> {
        let length = taps * self.graph.width(x);
        let pick =
            move |_: &[Vec<f32>]| (0..length).map(|at| f32::from(taps - 1 - at % taps == delay(at / taps))).collect();
        let taps = self.tensors.computed("a delay", [1, length], &[], pick)?;
        Ok(self.graph.convolve(x, taps))
    }

    pub fn feed_forward(&mut self, x: Value, activation: Activation) -> Result<Value> {
        let gate_and_up = self.linear(x, [("ffn_gate", self.config.hidden), ("ffn_up", self.config.hidden)])?;
        self.gate_and_down(gate_and_up, activation)
    }

    pub fn gate_and_down(&mut self, [gate, up]: [Value; 2], activation: Activation) -> Result<Value> {
        self.expect(activation)?;
        let gated = self.graph.gated(gate, up, activation);
        self.project_back(gated, "ffn_down", SplitAxis::Columns)
    }

    /// The last norm and the output matrix.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        self.begin_head();
        let x = self.norm(x, "output_norm")?;
        self.output(x)
    }

    pub fn begin_head(&mut self) {
        self.end_section();
        self.prefix.clear();
    }

    /// The output matrix, which is the embedding table in a model without its own.
    pub fn output(&mut self, x: Value) -> Result<Value> {
        let untied = self.tensors.has("output.weight") || self.settings.get("tied_output")? == Some(false);
        Ok(self.linear(x, [(if untied { "output" } else { "token_embd" }, self.vocabulary())])?[0])
    }

    /// Caps the logits, if the settings say so.
    pub fn soft_cap(&mut self, logits: Value) -> Result<Value> {
        let cap = self.settings.nonzero("final_logit_softcapping")?;
        Ok(cap.map_or(logits, |cap| self.graph.map(logits, Function::SoftCap(cap as f32))))
    }

    pub fn finish(self) -> Result<Network> {
        self.settings.refuse_unread()?;
        self.tensors.report_unused(self.settings.architecture)?;
        self.into_network()
    }

    /// For what is only a part of its file.
    pub fn into_network(mut self) -> Result<Network> {
        let Settings { architecture, metadata, .. } = self.settings;
        self.end_section();
        let trained_context = self.config.context.max(self.stretched_context);
        let build = |graph| Network::new(architecture, graph, self.sections, self.tensors.origins, trained_context);
        self.graph.finish().and_then(build).map_err(|mistake| Error::unsupported(&metadata.file, mistake))
    }

    /// Refuses settings that name another activation than the architecture's.
    pub fn expect(&self, activation: Activation) -> Result<()> {
        self.settings
            .only("hidden_activation", if activation == Activation::Gelu { "gelu_pytorch_tanh" } else { "silu" })
    }

    fn close_block(&mut self) {
        let end = self.graph.node_count();
        let next = DeclaredBlock { nodes: end..end, ..DeclaredBlock::default() };
        let mut ended = std::mem::replace(&mut self.block, next);
        ended.nodes.end = end;
        if !ended.nodes.is_empty() {
            self.blocks.push(ended);
            self.graph.next_block();
        }
    }

    fn end_section(&mut self) {
        self.close_block();
        self.sections.push(std::mem::take(&mut self.blocks));
    }

    pub fn vocabulary(&self) -> usize {
        self.tensors.shape("token_embd.weight").and_then(|shape| shape.get(1)).copied().unwrap_or(1)
    }
}
