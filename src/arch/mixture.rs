//! Mixtures of experts: their routers, and experts that every token uses.

use super::{Net, config::MAX_SIZE};
use crate::{
    Result,
    graph::{Activation, Experts, MAX_EXPERTS, Value},
    network::SplitAxis,
};

impl Net<'_> {
    /// A mixture of experts if the settings name any, and else one feed-forward network. `normalise`
    /// is whether the architecture makes the chosen experts' shares add up to one.
    pub fn experts_or_feed_forward(&mut self, x: Value, normalise: bool) -> Result<Value> {
        if self.settings.nonzero("expert_count")?.is_none() {
            return self.feed_forward(x, Activation::Silu);
        }
        let [logits] = self.linear(x, [("ffn_gate_inp", self.expert_count()?)])?;
        let normalise = self.settings.get("expert_weights_norm")?.unwrap_or(normalise);
        let routes = self.graph.route(logits, self.experts_used()?, normalise);
        self.experts(x, routes)
    }

    /// Routes by a sigmoid, with a bias that sways the choice and not the shares.
    pub fn sigmoid_routes(&mut self, x: Value) -> Result<Value> {
        let count = self.expert_count()?;
        let [logits] = self.linear(x, [("ffn_gate_inp", count)])?;
        let bias = self.tensors.matrix(&format!("{}exp_probs_b.bias", self.prefix), 1, count)?;
        let normalise = self.settings.get("expert_weights_norm")?.unwrap_or(false);
        Ok(self.graph.route_sigmoid(logits, bias, self.experts_used()?, normalise))
    }

    pub fn experts(&mut self, x: Value, routes: Value) -> Result<Value> {
        self.expect(Activation::Silu)?;
        let count = self.expert_count()?;
        let hidden = self.expert_width()?;
        let width = self.config.width;
        let gate = self.tensors.stack(&self.prefix, "gate", [width, hidden, count])?;
        let up = self.tensors.stack(&self.prefix, "up", [width, hidden, count])?;
        let down = self.tensors.stack(&self.prefix, "down", [hidden, width, count])?;
        let mixed = self.graph.mixture(x, routes, Experts::new(gate, up, down, count));
        Ok(self.split_along(SplitAxis::Experts, mixed))
    }

    /// `count` experts that every token uses, which files store as one wider network.
    pub fn shared_experts(&mut self, x: Value, count: usize) -> Result<Value> {
        let hidden = count.saturating_mul(self.expert_width()?);
        let [gate, up] = self.linear(x, [("ffn_gate_shexp", hidden), ("ffn_up_shexp", hidden)])?;
        let gated = self.graph.gated(gate, up, Activation::Silu);
        self.project_back(gated, "ffn_down_shexp", SplitAxis::Columns)
    }

    fn expert_count(&self) -> Result<usize> {
        self.settings.size("expert_count", None, MAX_EXPERTS)
    }

    fn experts_used(&self) -> Result<usize> {
        self.settings.size("expert_used_count", None, self.expert_count()?)
    }

    fn expert_width(&self) -> Result<usize> {
        self.settings.size("expert_feed_forward_length", Some(self.config.hidden), MAX_SIZE)
    }
}
