//! What an architecture builds with: the parts of a decoder, whose weights are named by tensor.

use super::{RopeOptions, config::Config, settings::Settings, tensors::Tensors};
use crate::{
    Error, Result,
    format::Index,
    graph::{Activation, Builder, Heads, Norm, Pairing, Value, Weight},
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
            long,
            short_context: None,
            prefix: String::new(),
            sections: Vec::new(),
            blocks: Vec::new(),
            block: DeclaredBlock::default(),
        })
    }

    pub fn begin_layer(&mut self, layer: usize) {
        self.end_section();
        self.prefix = format!("blk.{layer}.");
    }

    /// Adds `branch` to the residual stream `x`, which ends a block.
    pub fn residual(&mut self, x: Value, branch: Value) -> Value {
        let stream = self.graph.add(x, branch);
        self.block.branch = Some(branch);
        self.end_block();
        stream
    }

    /// Declares that devices may share out the terms of `sum`.
    pub fn split_along(&mut self, axis: SplitAxis, sum: Value) -> Value {
        self.block.sums.push((sum, axis));
        sum
    }

    /// A product that takes a block's heads or columns back to the model's width.
    pub fn project_back(&mut self, x: Value, name: &str, axis: SplitAxis) -> Result<Value> {
        let weight = self.weight(name, self.config.width, self.graph.width(x))?;
        let product = self.graph.matmul(x, weight);
        let product = self.split_along(axis, product);
        self.add_any_bias(product, name)
    }

    /// Whether the current section has this weight.
    pub fn has(&self, name: &str) -> bool {
        self.tensors.has(&format!("{}{name}.weight", self.prefix))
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

    pub fn norm(&mut self, x: Value, name: &str) -> Result<Value> {
        self.norm_runs(x, name, self.graph.width(x))
    }

    /// Norms each `run` of columns on its own, such as each head.
    pub fn norm_runs(&mut self, x: Value, name: &str, run: usize) -> Result<Value> {
        let gain = self.weight(name, 1, run)?;
        Ok(self.graph.rms_norm(x, Norm { gain, epsilon: self.config.epsilon, plus_one: self.gains_plus_one }))
    }

    /// Products of `x` with each named matrix, and its bias if it has one.
    pub fn linear<const N: usize>(&mut self, x: Value, parts: [(&str, usize); N]) -> Result<[Value; N]> {
        let mut values = [x; N];
        for (value, (name, rows)) in values.iter_mut().zip(parts) {
            let weight = self.weight(name, rows, self.graph.width(x))?;
            *value = self.graph.matmul(x, weight);
        }
        for (value, (name, _)) in values.iter_mut().zip(parts) {
            *value = self.add_any_bias(*value, name)?;
        }
        Ok(values)
    }

    /// Products of `x` with each of the matrices that one tensor holds.
    pub fn fused_linear<const N: usize>(&mut self, x: Value, name: &str, rows: [usize; N]) -> Result<[Value; N]> {
        let weights = self.tensors.fused(&format!("{}{name}.weight", self.prefix), rows, self.graph.width(x))?;
        let products = weights.map(|weight| self.graph.matmul(x, weight));
        let biases = format!("{}{name}.bias", self.prefix);
        if !self.tensors.has(&biases) {
            return Ok(products);
        }
        let biases = self.tensors.fused_vectors(&biases, rows)?;
        Ok(std::array::from_fn(|index| self.graph.bias(products[index], biases[index])))
    }

    pub fn queries_keys_values(&mut self, x: Value) -> Result<[Value; 3]> {
        let Heads { queries, keys, size, .. } = self.config.heads;
        if self.has("attn_qkv") {
            return self.fused_linear(x, "attn_qkv", [queries * size, keys * size, keys * size]);
        }
        self.linear(x, [("attn_q", queries * size), ("attn_k", keys * size), ("attn_v", keys * size)])
    }

    /// RoPE, attention and its output matrix. `pairing` is the one in GGUF files; Hugging Face
    /// checkpoints always pair halves.
    pub fn attend(&mut self, [q, k, v]: [Value; 3], angles: Value, pairing: Pairing, heads: Heads) -> Result<Value> {
        let pairing = if self.unconverted { Pairing::Halves } else { pairing };
        let [q, k] = [q, k].map(|x| self.graph.rope(x, angles, heads.size, pairing));
        let attended = self.graph.attention(q, k, v, heads);
        self.project_back(attended, "attn_output", SplitAxis::Heads)
    }

    /// The sliding window, if it is shorter than the context.
    pub fn window(&self) -> Result<Option<usize>> {
        Ok(self.settings.get("attention.sliding_window")?.filter(|window| (1..self.config.context).contains(window)))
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

    /// The last norm and the output matrix, which is the embedding table in a model without its own.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        self.logits_through(x, "output_norm")
    }

    /// The same, for a last norm of another name.
    pub fn logits_through(&mut self, x: Value, norm: &str) -> Result<Value> {
        self.end_section();
        self.prefix.clear();
        let untied = self.tensors.has("output.weight") || self.settings.get("tied_output")? == Some(false);
        let x = self.norm(x, norm)?;
        Ok(self.linear(x, [(if untied { "output" } else { "token_embd" }, self.vocabulary())])?[0])
    }

    pub fn finish(mut self) -> Result<Network> {
        let Settings { architecture, metadata, .. } = self.settings;
        self.settings.refuse_unread()?;
        self.tensors.refuse_unused(architecture)?;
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

    fn end_block(&mut self) {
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
        self.end_block();
        self.sections.push(std::mem::take(&mut self.blocks));
    }

    fn add_any_bias(&mut self, x: Value, name: &str) -> Result<Value> {
        let bias = format!("{}{name}.bias", self.prefix);
        if !self.tensors.has(&bias) {
            return Ok(x);
        }
        let bias = self.tensors.matrix(&bias, 1, self.graph.width(x))?;
        Ok(self.graph.bias(x, bias))
    }

    fn vocabulary(&self) -> usize {
        self.tensors.shape("token_embd.weight").and_then(|shape| shape.get(1)).copied().unwrap_or(1)
    }

    fn weight(&mut self, name: &str, rows: usize, columns: usize) -> Result<Weight> {
        self.tensors.matrix(&format!("{}{name}.weight", self.prefix), rows, columns)
    }
}
