//! What an architecture builds with: the parts of a decoder, whose weights are named by tensor.

use super::{
    Network, RopeOptions,
    config::{Config, MAX_SIZE},
    settings::Settings,
    tensors::Tensors,
};
use crate::{
    Error, Result,
    format::Index,
    graph::{Activation, Builder, Experts, Heads, MAX_EXPERTS, Norm, Pairing, Value, Weight},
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
    prefix: String,
    cuts: Vec<usize>,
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
            cuts: vec![0],
        })
    }

    pub fn begin_layer(&mut self, layer: usize) {
        self.cuts.push(self.graph.node_count());
        self.prefix = format!("blk.{layer}.");
    }

    pub fn embed(&mut self) -> Result<Value> {
        let table = self.tensors.matrix("token_embd.weight", self.vocabulary(), self.config.width)?;
        Ok(self.graph.embed(table))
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
        for (value, (name, rows)) in values.iter_mut().zip(parts) {
            let bias = format!("{}{name}.bias", self.prefix);
            if self.tensors.has(&bias) {
                *value = self.graph.bias(*value, self.tensors.matrix(&bias, 1, rows)?);
            }
        }
        Ok(values)
    }

    /// Products of `x` with each of the matrices that one tensor holds.
    pub fn fused_linear<const N: usize>(&mut self, x: Value, name: &str, rows: [usize; N]) -> Result<[Value; N]> {
        let weights = self.tensors.fused(&format!("{}{name}.weight", self.prefix), rows, self.graph.width(x))?;
        let (products, biases) =
            (weights.map(|weight| self.graph.matmul(x, weight)), format!("{}{name}.bias", self.prefix));
        if !self.tensors.has(&biases) {
            return Ok(products);
        }
        let biases = self.tensors.fused_vectors(&biases, rows)?;
        Ok(std::array::from_fn(|index| self.graph.bias(products[index], biases[index])))
    }

    pub fn queries_keys_values(&mut self, x: Value) -> Result<[Value; 3]> {
        let Heads { queries, keys, size, .. } = self.config.heads;
        if self.tensors.has(&format!("{}attn_qkv.weight", self.prefix)) {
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
        Ok(self.linear(attended, [("attn_output", self.config.width)])?[0])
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
        Ok(self.linear(gated, [("ffn_down", self.config.width)])?[0])
    }

    /// A mixture of experts if the settings name any, and else one feed-forward network. `normalise`
    /// is whether the architecture makes the chosen experts' shares add up to one.
    pub fn experts_or_feed_forward(&mut self, x: Value, normalise: bool) -> Result<Value> {
        if self.settings.nonzero("expert_count")?.is_none() {
            return self.feed_forward(x, Activation::Silu);
        }
        self.expect(Activation::Silu)?;
        let count = self.settings.size("expert_count", None, MAX_EXPERTS)?;
        let used = self.settings.size("expert_used_count", None, count)?;
        let hidden = self.settings.size("expert_feed_forward_length", Some(self.config.hidden), MAX_SIZE)?;
        let [logits] = self.linear(x, [("ffn_gate_inp", count)])?;
        let routes = self.graph.route(logits, used, self.settings.get("expert_weights_norm")?.unwrap_or(normalise));
        let (width, layer) = (self.config.width, &self.prefix);
        let gate = self.tensors.stack(layer, "gate", [width, hidden, count])?;
        let up = self.tensors.stack(layer, "up", [width, hidden, count])?;
        let down = self.tensors.stack(layer, "down", [hidden, width, count])?;
        Ok(self.graph.mixture(x, routes, Experts::new(gate, up, down, count)))
    }

    /// The last norm and the output matrix, which is the embedding table in a model without its own.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        self.cuts.push(self.graph.node_count());
        self.prefix.clear();
        let untied = self.tensors.has("output.weight") || self.settings.get("tied_output")? == Some(false);
        let x = self.norm(x, "output_norm")?;
        Ok(self.linear(x, [(if untied { "output" } else { "token_embd" }, self.vocabulary())])?[0])
    }

    pub fn finish(mut self) -> Result<Network> {
        let Settings { architecture, metadata, .. } = self.settings;
        self.settings.refuse_unread()?;
        self.tensors.refuse_unused(architecture)?;
        self.cuts.push(self.graph.node_count());
        let graph = self.graph.finish().map_err(|mistake| Error::unsupported(&metadata.file, mistake))?;
        let (grains, cuts, origins) = (graph.grains(), self.cuts, self.tensors.origins);
        let trained_context = self.config.context.max(self.stretched_context);
        Ok(Network { architecture, graph, grains, cuts, origins, trained_context, long: None })
    }

    /// Refuses settings that name another activation than the architecture's.
    fn expect(&self, activation: Activation) -> Result<()> {
        self.settings
            .only("hidden_activation", if activation == Activation::Gelu { "gelu_pytorch_tanh" } else { "silu" })
    }

    fn vocabulary(&self) -> usize {
        self.tensors.shape("token_embd.weight").and_then(|shape| shape.get(1)).copied().unwrap_or(1)
    }

    fn weight(&mut self, name: &str, rows: usize, columns: usize) -> Result<Weight> {
        self.tensors.matrix(&format!("{}{name}.weight", self.prefix), rows, columns)
    }
}
