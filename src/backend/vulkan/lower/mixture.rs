//! Mixtures of experts. However many there are, a layer takes two products and a sum, and for a
//! prompt a sort of its picks.

use super::{
    Lowering,
    pieces::{Piece, paired},
    product::{Job, Operation},
    small::Pointwise,
};
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            scratch::most_slots,
            steps::Outlet,
        },
    },
    graph::{Experts, Norm, Value},
};

// As in product.glsl.
pub(super) const BY_PICK: u32 = 1;
pub(super) const BY_EXPERT: u32 = 2;

/// How the rows of a product find their experts.
#[derive(Clone)]
pub(super) struct Routing {
    pub experts: Experts,
    pub routes: Buffer,
    pub picks: usize,
    /// Consecutive picks that read one row of the input.
    pub picks_per_row: usize,
}

impl Lowering<'_> {
    pub(super) fn mixture(
        &mut self,
        x: Value,
        norm: Option<Norm>,
        routes: Value,
        experts: Experts,
        outlet: Outlet,
    ) -> Result<()> {
        let (used, width) = (self.graph.width(routes) / 2, self.graph.width(outlet.out));
        let (picks, Experts { gate, up, down, activation, .. }) = (self.tokens * used, experts);
        let routing = Routing { experts, routes: self.value(routes)?, picks, picks_per_row: used };
        let hidden = self.scratch(&self.layout.expert_hidden)?.slice(0, 4 * picks * down.columns)?;
        let outputs = self.scratch(&self.layout.expert_outputs)?;
        self.sorted_for = None;

        let first = Job { routing: Some(routing.clone()), ..Job::new(self.value(x)?, norm, Operation::Store) };
        let gates = self.pieces(gate, hidden.clone(), 0);
        if gate.dtype == up.dtype {
            let pieces = paired(&gates, &self.pieces(up, hidden.clone(), 0))?;
            let job = Job { operation: Operation::Gate(activation), ..first };
            self.run(&job, gate, 2 * down.columns, pieces.chunks(2))?;
        } else {
            // One kernel reads one format.
            let ups = self.divide(&self.layout.expert_outputs, hidden.len(), hidden.len())?;
            for (stack, out) in [gate, up].into_iter().zip(&ups) {
                self.run(&first, stack, down.columns, self.pieces(stack, out.clone(), 0).chunks(1))?;
            }
            self.pointwise(Pointwise::Gate(activation), ups, hidden.clone());
        }

        let outputs = outputs.slice(0, 4 * picks * width)?;
        let each_its_own = Routing { picks_per_row: 1, ..routing.clone() };
        let second = Job { routing: Some(each_its_own), ..Job::new(hidden, None, Operation::Store) };
        let downs: Vec<Piece> = self.pieces(down, outputs.clone(), 0);
        self.run(&second, down, width, downs.chunks(1))?;

        let (kernel, groups) = self.per_item("mix_experts", self.tokens * width);
        let kernel = kernel
            .with(Constant::Columns, width)
            .with(Constant::Group, used)
            .with(Constant::Operation, outlet.residual.is_some());
        let parameters = parameters![self.tokens, experts.first, experts.count, outlet.scale];
        let inputs = vec![outputs, self.step()?, self.or_step(outlet.residual)?, self.step()?, routing.routes];
        self.push(Dispatch::new(kernel, groups, parameters, inputs, vec![self.value(outlet.out)?]));
        Ok(())
    }

    /// The picks in tiles of one expert each, and how many slots those can take.
    pub(super) fn sorted_picks(&mut self, routing: &Routing, tile_tokens: usize) -> Result<(Buffer, usize)> {
        let Routing { experts, picks, .. } = *routing;
        let slots = most_slots(picks, experts.count, tile_tokens);
        let sorted = self.scratch(&self.layout.sorted_picks)?.slice(0, 8 * slots)?;
        if self.sorted_for.replace(tile_tokens) != Some(tile_tokens) {
            let kernel =
                Kernel::new("group_picks", self.hardware.workgroup(256)).with(Constant::TileTokens, tile_tokens);
            let parameters = parameters![picks, slots, experts.first, experts.count];
            self.push(Dispatch::new(kernel, 1, parameters, vec![routing.routes.clone()], vec![sorted.clone()]));
        }
        Ok((sorted, slots))
    }
}
