//! Mixtures of experts: their routers, and experts that every token uses.

use super::{Net, config::MAX_SIZE};
use crate::{
    Result,
    format::Names,
    graph::{Activation, Adjustment, Experts, MAX_EXPERTS, Value, Weight},
    network::SplitAxis,
};

pub(super) const EXPERT_SETTINGS: Names = &[
    ("num_local_experts", "expert_count"),
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
];

pub(super) const NORMALISE_SETTING: Names = &[("norm_topk_prob", "expert_weights_norm")];

/// DeepSeek's, which many have taken over.
pub(super) const GROUPED_SETTINGS: Names = &[
    ("n_routed_experts", "expert_count"),
    ("n_shared_experts", "expert_shared_count"),
    ("n_group", "expert_group_count"),
    ("topk_group", "expert_group_used_count"),
    ("routed_scaling_factor", "expert_weights_scale"),
    ("num_nextn_predict_layers", "nextn_predict_layers"),
    ("num_mtp_layers", "nextn_predict_layers"),
];

pub(super) const GROUPED_TENSORS: Names = &[
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];

/// How a router makes scores of its logits, as `expert_gating_func` numbers it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scoring {
    Softmax = 1,
    /// With a bias that sways the choice and not the shares.
    Sigmoid = 2,
}

impl Net<'_> {
    /// A mixture of experts if this layer has one, and else one feed-forward network. `normalise`
    /// is whether the architecture makes the chosen experts' shares add up to one.
    pub fn experts_or_feed_forward(&mut self, x: Value, normalise: bool) -> Result<Value> {
        if !self.has_experts()? {
            return self.feed_forward(x, Activation::Silu);
        }
        let logits = self.router_logits(x)?;
        let routes = self.routes(logits, Scoring::Softmax, normalise)?;
        self.gated_experts(x, routes, Activation::Silu)
    }

    pub fn has_experts(&self) -> Result<bool> {
        Ok(self.settings.nonzero("expert_count")?.is_some() && (self.has("ffn_gate_inp") || !self.has("ffn_up")))
    }

    pub fn router_logits(&mut self, x: Value) -> Result<Value> {
        Ok(self.linear(x, [("ffn_gate_inp", self.expert_count()?)])?[0])
    }

    /// `scoring` and `normalise` hold where the settings are silent.
    pub fn routes(&mut self, logits: Value, scoring: Scoring, normalise: bool) -> Result<Value> {
        let count = self.expert_count()?;
        let used = self.settings.size("expert_used_count", None, count)?;
        let normalise = self.settings.get("expert_weights_norm")?.unwrap_or(normalise);
        let scoring = match self.settings.get::<usize>("expert_gating_func")? {
            None | Some(0) => scoring,
            Some(1) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            Some(other) => return Err(self.settings.unsupported("expert_gating_func", other)),
        };
        let name = self.named("exp_probs_b.bias");
        let bias = match scoring {
            Scoring::Softmax => None,
            // Where `transformers` finds no bias, it keeps the zeros that it starts with.
            Scoring::Sigmoid if !self.tensors.has(&name) => Some(self.tensors.constant(0.0, count)?),
            Scoring::Sigmoid => Some(self.tensors.matrix(&name, 1, count)?),
        };
        let groups = self.settings.get("expert_group_count")?.unwrap_or(1);
        let kept_groups = self.settings.get("expert_group_used_count")?.unwrap_or(groups);
        Ok(match bias {
            _ if groups > 1 && kept_groups != groups => {
                self.graph.route_groups(logits, bias, used, normalise, [kept_groups, groups])
            }
            Some(bias) => self.graph.route_sigmoid(logits, bias, used, normalise),
            None => self.graph.route(logits, used, normalise),
        })
    }

    /// DeepSeek's layer: routed experts, scaled, beside some that every token uses.
    pub fn routed_and_shared_experts(&mut self, x: Value, scoring: Scoring) -> Result<Value> {
        let logits = self.router_logits(x)?;
        let routes = self.routes(logits, scoring, false)?;
        let count: usize = self.settings.get("expert_shared_count")?.unwrap_or(0);
        let shared = (count > 0).then(|| {
            let hidden = self.shared_hidden(x, count.saturating_mul(self.expert_width()?))?;
            self.project_back(hidden, "ffn_down_shexp", SplitAxis::Columns)
        });
        let shared = shared.transpose()?;
        let routed = self.gated_experts(x, routes, Activation::Silu)?;
        let routed = self.scale_routed(routed)?;
        Ok(shared.map_or(routed, |shared| self.graph.add(shared, routed)))
    }

    pub fn scale_routed(&mut self, routed: Value) -> Result<Value> {
        Ok(self.graph.scale(routed, self.settings.nonzero("expert_weights_scale")?.unwrap_or(1.0) as f32))
    }

    /// The first half of the experts that every token uses, which files store as one wider network.
    pub fn shared_hidden(&mut self, x: Value, hidden: usize) -> Result<Value> {
        let [gate, up] = self.linear(x, [("ffn_gate_shexp", hidden), ("ffn_up_shexp", hidden)])?;
        Ok(self.graph.gated(gate, up, Activation::Silu))
    }

    pub fn gated_experts(&mut self, x: Value, routes: Value, activation: Activation) -> Result<Value> {
        self.expect(activation)?;
        let gate = self.expert_stack("gate", x)?;
        let up = self.expert_stack("up", x)?;
        let down = self.expert_stack("down", x)?;
        self.mix(x, routes, Experts { activation, ..Experts::new(gate, up, down, self.expert_count()?) })
    }

    /// The `part` of all experts that take `x`.
    pub fn expert_stack(&mut self, part: &str, x: Value) -> Result<Weight> {
        let width = self.graph.width(x);
        let hidden = self.expert_width()?;
        let [columns, rows] = if part == "down" { [hidden, width] } else { [width, hidden] };
        self.tensors.stack(&self.prefix, part, [columns, rows, self.expert_count()?])
    }

    /// `x` through the `experts`, with any scales that the file has for each.
    pub fn mix(&mut self, x: Value, routes: Value, mut experts: Experts) -> Result<Value> {
        let gate = if experts.gate == experts.up { "up" } else { "gate" };
        if experts.tables().next().is_none() {
            experts.inner = self.expert_scales(&[gate, "up"], experts.down.columns)?;
            experts.outer = self.expert_scales(&["down"], self.graph.width(x))?;
        }
        let mixed = self.graph.mixture(x, routes, experts);
        Ok(self.split_along(SplitAxis::Experts, mixed))
    }

    /// A table in which each of the `parts` has `columns` copies of an expert's scale.
    fn expert_scales(&mut self, parts: &[&str], columns: usize) -> Result<Option<Adjustment>> {
        let count = self.expert_count()?;
        parts.iter().for_each(|part| self.tensors.pass_over(&self.named(&format!("ffn_{part}_exps.input_scale"))));
        let sources = Vec::from_iter(parts.iter().map(|part| (self.named(&format!("ffn_{part}_exps.scale")), count)));
        if !sources.iter().any(|(name, _)| self.tensors.has(name)) {
            return Ok(None);
        }
        let spread = move |scales: &[Vec<f32>]| {
            (0..count).flat_map(|expert| scales.iter().flat_map(move |part| vec![part[expert]; columns])).collect()
        };
        let table = self.tensors.computed(&sources[0].0, [count, parts.len() * columns], &sources, spread)?;
        Ok(Some(Adjustment::Gain(table)))
    }

    pub fn expert_count(&self) -> Result<usize> {
        self.settings.size("expert_count", None, MAX_EXPERTS)
    }

    pub fn expert_width(&self) -> Result<usize> {
        self.settings.size("expert_feed_forward_length", Some(self.config.hidden), MAX_SIZE)
    }
}
