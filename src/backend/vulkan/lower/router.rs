//! Routing in a dispatch of its own.

use super::Lowering;
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            steps::Router,
        },
    },
    graph::{Value, Weight},
};

/// One of one, as `route` takes groups.
pub(super) const UNGROUPED: [usize; 2] = [1, 1];

impl Lowering<'_> {
    /// By a sigmoid if there is a `bias`, and else by softmax.
    pub(super) fn route(
        &mut self,
        router: Router,
        bias: Option<Weight>,
        [kept_groups, groups]: [usize; 2],
        routes: Buffer,
    ) -> Result<()> {
        let (vector, format) = self.vector(bias)?;
        let (kernel, workgroups) = self.per_row(if bias.is_some() { "route_sigmoid" } else { "route" }, self.tokens, 0);
        let kernel = self
            .routing_by(kernel, router)
            .with(Constant::Group, routes.len() / (8 * self.tokens))
            .with(Constant::VectorFormat, format)
            .with(Constant::Groups, groups)
            .with(Constant::KeptGroups, kept_groups);
        let inputs = vec![self.value(router.logits)?, vector];
        self.push(Dispatch::new(kernel, workgroups, parameters![self.tokens], inputs, vec![routes]));
        Ok(())
    }

    pub(super) fn reroute(&mut self, routes: Value, table: Weight, out: Buffer) -> Result<()> {
        let picks = self.tokens * self.graph.picks(routes);
        let (kernel, groups) = self.per_item("reroute", picks);
        let inputs = vec![self.value(routes)?, self.vector(Some(table))?.0];
        self.push(Dispatch::new(kernel, groups, parameters![picks, table.columns], inputs, vec![out]));
        Ok(())
    }

    /// Sets what router.glsl needs.
    pub(super) fn routing_by(&self, kernel: Kernel, router: Router) -> Kernel {
        kernel.with(Constant::Experts, self.graph.width(router.logits)).with(Constant::Normalise, router.normalise)
    }
}
