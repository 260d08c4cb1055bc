//! Attention layers, and which of them see only a window.

use super::{Net, config::MAX_SIZE};
use crate::{
    Result,
    format::Names,
    graph::{Activation, AttentionForm, Heads, Pairing, Value},
    network::SplitAxis,
};

pub(super) const WINDOW_SETTINGS: Names =
    &[("sliding_window", "attention.sliding_window"), ("layer_types", "layer_types")];

/// Qwen names a window, and then turns it off.
pub(super) const QWEN_WINDOW_SETTINGS: Names =
    &[("use_sliding_window", "use_sliding_window"), ("max_window_layers", "first_sliding_layer")];

impl Net<'_> {
    pub fn queries_keys_values(&mut self, x: Value) -> Result<[Value; 3]> {
        let Heads { queries, keys, size, .. } = self.config.heads;
        self.settings.only("attention.value_length", size)?;
        if self.has("attn_qkv") {
            return self.fused_linear(x, "attn_qkv", [queries * size, keys * size, keys * size]);
        }
        self.linear(x, [("attn_q", queries * size), ("attn_k", keys * size), ("attn_v", keys * size)])
    }

    /// Norms each head of the queries and of the keys.
    pub fn norm_heads(&mut self, [q, k, v]: [Value; 3]) -> Result<[Value; 3]> {
        let size = self.config.heads.size;
        Ok([self.norm_runs(q, "attn_q_norm", size)?, self.norm_runs(k, "attn_k_norm", size)?, v])
    }

    /// `pairing` is the one in GGUF files. Hugging Face checkpoints pair halves.
    pub fn rotate(&mut self, x: Value, angles: Value, pairing: Pairing) -> Value {
        let pairing = if self.unconverted { Pairing::Halves } else { pairing };
        self.graph.rope(x, angles, self.config.heads.size, pairing)
    }

    /// RoPE, attention and its output matrix.
    pub fn attend(&mut self, qkv: [Value; 3], angles: Value, pairing: Pairing, heads: Heads) -> Result<Value> {
        let attended = self.attention(qkv, angles, pairing, heads, AttentionForm::default());
        self.attention_output(attended)
    }

    /// RoPE and attention.
    pub fn attention(
        &mut self,
        [q, k, v]: [Value; 3],
        angles: Value,
        pairing: Pairing,
        heads: Heads,
        form: AttentionForm,
    ) -> Value {
        let rotated = [q, k].map(|x| self.rotate(x, angles, pairing));
        self.graph.attend(rotated, Some(v), heads, form)
    }

    pub fn attention_output(&mut self, attended: Value) -> Result<Value> {
        self.project_back(attended, "attn_output", SplitAxis::Heads)
    }

    /// The output matrix, behind the sigmoid of `gate`.
    pub fn gated_attention_output(&mut self, attended: Value, gate: Value) -> Result<Value> {
        let gated = self.graph.gated(gate, attended, Activation::Sigmoid);
        self.attention_output(gated)
    }

    /// How scores grow with the position, if they do.
    pub fn temperature(&self) -> Result<Option<(f32, usize)>> {
        let key = if self.unconverted { "rope.temperature_scale" } else { "attention.temperature_scale" };
        let Some(beta) = self.settings.nonzero(key)? else { return Ok(None) };
        let period = self.settings.size("attention.temperature_length", Some(self.original_context()?), MAX_SIZE)?;
        Ok(Some((beta as f32, period)))
    }

    /// The sliding window, if it is shorter than the context.
    pub fn window(&self) -> Result<Option<usize>> {
        Ok(self.settings.get("attention.sliding_window")?.filter(|window| (1..self.config.context).contains(window)))
    }

    /// Whether each layer is of the sliding kind. Unless the settings say otherwise, all are but the last of each
    /// `period`.
    pub fn sliding_layers(&self, period: usize) -> Result<Vec<bool>> {
        const KEY: &str = "attention.sliding_window_pattern";
        let layers = self.config.layers;
        if let Some(kinds) = self.settings.for_each_layer::<&str>("layer_types", layers)? {
            let known = ["sliding_attention", "full_attention"];
            let odd = kinds.iter().find(|kind| !known.contains(kind));
            odd.map_or(Ok(()), |kind| Err(self.settings.unsupported("layer_types", kind)))?;
            return Ok(kinds.into_iter().map(|kind| kind == known[0]).collect());
        }
        if self.settings.is_list(KEY) {
            return Ok(self.settings.for_each_layer(KEY, layers)?.unwrap_or_default());
        }
        let slides = self.settings.nonzero("attention.sliding_window")?.is_some();
        let period = self.settings.size(KEY, Some(period), usize::MAX)?;
        Ok((1..=layers).map(|number| slides && number % period != 0).collect())
    }

    /// Each layer's window, as [`QWEN_WINDOW_SETTINGS`] have it.
    pub fn qwen_windows(&self) -> Result<Vec<Option<usize>>> {
        let is_used = self.settings.get("use_sliding_window")?.unwrap_or(false);
        let window = self.window()?.filter(|_| is_used);
        let first = self.settings.get("first_sliding_layer")?.unwrap_or(0);
        let sliding = match self.settings.is_list("layer_types") {
            true => self.sliding_layers(1)?,
            false => (0..self.config.layers).map(|layer| layer >= first).collect(),
        };
        Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }
}
