//! Mixtures of experts. However many there are, a layer takes two products. A prompt also routes, sorts its
//! picks and mixes the results in dispatches of their own.

use super::{
    Lowering,
    convert::Input,
    pieces::paired,
    product::{Job, Operation, Table},
    router::UNGROUPED,
};
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            scratch::{gates_in_product, most_slots},
            steps::{Mixture, Outlet, Router},
            variants::{MAX_VECTOR_TOKENS, Problem},
        },
    },
    graph::{Experts, Value, Weight},
};

// As in product.glsl.
const BY_PICK: u32 = 1;
const BY_EXPERT: u32 = 2;
const BY_LOGITS: u32 = 3;
const ALL_PICKS: u32 = 4;
const BY_HEAD: u32 = 5;

/// How the rows of a product find their experts.
#[derive(Clone)]
pub(super) struct Routing {
    pub experts: Experts,
    routes: Buffer,
    tokens: usize,
    /// Picks a token.
    used: usize,
    role: Role,
}

/// What a product of a mixture does.
#[derive(Clone, Copy)]
enum Role {
    /// From a row for each token to one for each pick.
    Spread,
    /// The same, and it computes the routes.
    RouteAndSpread(Router),
    /// From a row for each pick to another.
    EachPick,
    /// From a row for each pick to their sum for each token.
    Mix,
    /// Like `EachPick`, but the picks are the heads, and need no routes.
    EachHead,
}

impl Routing {
    pub fn picks(&self) -> usize {
        self.tokens * self.used
    }

    /// The picks that an expert gets, if they are spread evenly.
    pub fn together(&self) -> usize {
        self.picks().div_ceil(self.experts.total).min(self.tokens)
    }

    /// The dense product that is most like this one, whose experts have `rows` rows each.
    pub fn problem(&self, Weight { dtype, columns, .. }: Weight, rows: usize) -> Problem {
        let tokens = self.together();
        match self.role {
            Role::Mix => Problem::Product { dtype, rows: rows * self.tokens, columns: columns * self.used, tokens },
            _ => Problem::Product { dtype, rows: rows * self.picks().min(self.experts.total), columns, tokens },
        }
    }

    pub fn routes_to_write(&self) -> Option<Buffer> {
        matches!(self.role, Role::RouteAndSpread(_)).then(|| self.routes.clone())
    }

    /// Whether the mat-vec kernel takes the picks one by one.
    fn decodes(&self) -> bool {
        self.tokens <= MAX_VECTOR_TOKENS && self.together() == 1
    }

    fn in_role(&self, role: Role) -> Option<Self> {
        Some(Self { role, ..self.clone() })
    }
}

/// A product's kernel once it knows how to find its experts.
pub(super) struct Routed {
    pub kernel: Kernel,
    /// What it finds them in.
    pub input: Buffer,
    /// The rows that its tiles cover.
    pub slots: usize,
}

impl Lowering<'_> {
    pub(super) fn mixture(&mut self, mixture: &Mixture) -> Result<()> {
        let Mixture { routes, experts, outlet, .. } = *mixture;
        let used = self.graph.width(routes) / 2;
        let routing = Routing { experts, routes: self.value(routes)?, tokens: self.tokens, used, role: Role::Spread };
        let hidden = self.scratch(&self.layout.expert_hidden)?.slice(0, 4 * routing.picks() * experts.down.columns)?;
        self.sorted_for = None;
        self.gate_and_up(mixture, &routing, &hidden)?;
        self.down(Input { rows: hidden, value: None, norm: None }, &routing, outlet)
    }

    fn gate_and_up(&mut self, mixture: &Mixture, routing: &Routing, hidden: &Buffer) -> Result<()> {
        let Experts { gate, up, down, activation, inner, .. } = mixture.experts;
        let fused = gates_in_product(&mixture.experts);
        let role = match mixture.router {
            Some(router) if fused && routing.decodes() && self.hardware.subgroup.is_some() => {
                Role::RouteAndSpread(router)
            }
            Some(router) => self.route(router, None, UNGROUPED, routing.routes.clone()).map(|()| Role::Spread)?,
            None => Role::Spread,
        };
        let x = self.input(mixture.x, mixture.norm)?;
        let job = |operation, first_column| Job {
            routing: routing.in_role(role),
            table: inner.map(|adjustment| Table { adjustment, first_column }),
            ..Job::new(x.clone(), operation)
        };
        if fused {
            let pieces = paired(&self.pieces(gate, hidden.clone(), 0), &self.pieces(up, hidden.clone(), 0))?;
            return self.run(&job(Operation::Gate(activation), 0), gate, 2 * down.columns, pieces.chunks(2));
        }
        let mut apart = self.divide(&self.layout.expert_outputs, hidden.len(), hidden.len())?;
        // An empty slot repeats the first, so the gates then gate themselves.
        apart.truncate(if gate == up { 1 } else { 2 });
        for ((stack, first_column), out) in [(gate, 0), (up, down.columns)].into_iter().zip(&apart) {
            let pieces = self.pieces(stack, out.clone(), 0);
            self.run(&job(Operation::Store, first_column), stack, down.columns, pieces.chunks(1))?;
        }
        self.gate(activation, apart, hidden.clone());
        Ok(())
    }

    fn down(&mut self, hidden: Input, routing: &Routing, outlet: Outlet) -> Result<()> {
        let Experts { down, first, count, outer, .. } = routing.experts;
        let table = outer.map(Table::whole);
        let width = self.graph.width(outlet.out);
        let out = self.value(outlet.out)?;
        // A dispatch reads one shard, so it can mix only if that has every expert.
        if routing.decodes() && self.bindings.weights[&down.id].len() == 1 {
            let job = Job { routing: routing.in_role(Role::Mix), table, ..Job::draining(hidden, outlet) };
            return self.run(&job, down, width, self.pieces(down, out, 0).chunks(1));
        }
        let outputs = self.scratch(&self.layout.expert_outputs)?.slice(0, 4 * routing.picks() * width)?;
        let job = Job { routing: routing.in_role(Role::EachPick), table, ..Job::new(hidden, Operation::Store) };
        self.run(&job, down, width, self.pieces(down, outputs.clone(), 0).chunks(1))?;

        let (kernel, groups) = self.per_item("mix_experts", self.tokens * width);
        let kernel = kernel
            .with(Constant::Columns, width)
            .with(Constant::Group, routing.used)
            .with(Constant::Operation, outlet.residual.is_some());
        let parameters = parameters![self.tokens, first, count, outlet.scale];
        let inputs = vec![outputs, self.step()?, self.or_step(outlet.residual)?, self.step()?, routing.routes.clone()];
        self.push(Dispatch::new(kernel, groups, parameters, inputs, vec![out]));
        Ok(())
    }

    /// A product for each head is a mixture in which every token picks them all.
    pub(super) fn product_by_head(&mut self, x: Value, weight: Weight, heads: usize, out: Buffer) -> Result<()> {
        let experts = Experts::new(weight, weight, weight, heads);
        let routing = Routing { experts, routes: self.step()?, tokens: self.tokens, used: heads, role: Role::EachHead };
        let input = Input { rows: self.value(x)?, value: None, norm: None };
        let job = Job { routing: Some(routing), ..Job::new(input, Operation::Store) };
        self.run(&job, weight, weight.rows / heads, self.pieces(weight, out, 0).chunks(1))
    }

    pub(super) fn routed(&mut self, kernel: Kernel, routing: &Routing, tile_tokens: usize) -> Result<Routed> {
        let picks_a_row = if matches!(routing.role, Role::EachPick | Role::EachHead) { 1 } else { routing.used };
        let kernel = kernel.with(Constant::Group, picks_a_row);
        let routed = |kernel: Kernel, mode: u32, input, slots| Routed {
            kernel: kernel.with(Constant::Routing, mode),
            input,
            slots,
        };
        Ok(match routing.role {
            Role::RouteAndSpread(router) => {
                routed(self.routing_by(kernel, router), BY_LOGITS, self.value(router.logits)?, routing.picks())
            }
            Role::EachHead => {
                let slots = routing.used * routing.tokens.next_multiple_of(tile_tokens);
                routed(kernel.with(Constant::Experts, routing.used), BY_HEAD, routing.routes.clone(), slots)
            }
            Role::Mix => routed(kernel, ALL_PICKS, routing.routes.clone(), routing.tokens),
            Role::Spread | Role::EachPick if tile_tokens == 1 => {
                routed(kernel, BY_PICK, routing.routes.clone(), routing.picks())
            }
            Role::Spread | Role::EachPick => {
                let slots = most_slots(routing.picks(), routing.experts.count, tile_tokens);
                routed(kernel, BY_EXPERT, self.sorted_picks(routing, tile_tokens, slots)?, slots)
            }
        })
    }

    /// The picks, in tiles of one expert each.
    fn sorted_picks(&mut self, routing: &Routing, tile_tokens: usize, slots: usize) -> Result<Buffer> {
        let sorted = self.scratch(&self.layout.sorted_picks)?.slice(0, 8 * slots)?;
        if self.sorted_for.replace(tile_tokens) != Some(tile_tokens) {
            let kernel =
                Kernel::new("group_picks", self.hardware.workgroup(256)).with(Constant::TileTokens, tile_tokens);
            let parameters = parameters![routing.picks(), slots, routing.experts.first, routing.experts.count];
            self.push(Dispatch::new(kernel, 1, parameters, vec![routing.routes.clone()], vec![sorted.clone()]));
        }
        Ok(sorted)
    }
}
