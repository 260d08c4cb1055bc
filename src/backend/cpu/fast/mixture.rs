//! Mixtures of experts. Tokens are grouped by expert, so that each is read once for many.

use super::{Context, product::Products, small, spares::Spares};
use crate::{
    backend::cpu::{
        matrix::{Matrix, Stacks},
        reference::adjust,
    },
    graph::Experts,
};

/// The routes of a step, sorted by expert.
#[derive(Default)]
pub(super) struct Mixer {
    /// Each route to an expert that is here: the expert's index, and the route's.
    visits: Vec<(usize, usize)>,
    /// For each route, its place among the visits.
    places: Vec<Option<usize>>,
    products: Products,
}

impl Mixer {
    pub fn mix(
        &mut self,
        cx: Context,
        [x, routes]: [&[f32]; 2],
        Stacks { gate, up, down, inner, outer }: &Stacks,
        experts: Experts,
        spares: &mut Spares,
        out: &mut [f32],
    ) {
        let (columns, hidden, width) = (gate.weight.columns, down.weight.columns, down.weight.rows / experts.count);
        let routes = routes.as_chunks::<2>().0;
        let used = routes.len() / (x.len() / columns);
        self.sort(routes, experts);
        let Self { visits, places, products } = self;

        let [mut gates, mut ups, mut results] = [hidden, hidden, width].map(|width| spares.take(visits.len() * width));
        let input = |visit: usize| &x[visits[visit].1 / used * columns..][..columns];
        products.fill(cx, gate.weight, input);
        products.multiply(cx, gate, hidden, &mut gates);
        if up.weight.dtype.is_float() != gate.weight.dtype.is_float() {
            products.fill(cx, up.weight, input);
        }
        match up.weight == gate.weight {
            true => ups.copy_from_slice(&gates),
            false => products.multiply(cx, up, hidden, &mut ups),
        }
        if let Some((adjustment, table)) = inner {
            for ((gate, up), (expert, _)) in gates.chunks_mut(hidden).zip(ups.chunks_mut(hidden)).zip(&*visits) {
                let row = table.singles(*expert);
                adjust(gate, *adjustment, &row);
                adjust(up, *adjustment, &row[hidden..]);
            }
        }
        cx.team.each_row(&mut ups, hidden, |visit, up| {
            small::gate(cx, experts.activation, &gates[visit * hidden..][..hidden], up);
        });
        products.fill(cx, down.weight, |visit| &ups[visit * hidden..][..hidden]);
        products.multiply(cx, down, width, &mut results);
        if let Some((adjustment, table)) = outer {
            cx.team.each_row(&mut results, width, |visit, it| adjust(it, *adjustment, &table.singles(visits[visit].0)));
        }

        cx.team.each_row(out, width, |token, sums| {
            sums.fill(0.0);
            for route in token * used..(token + 1) * used {
                let Some(place) = places[route] else { continue };
                let share = routes[route][0];
                sums.iter_mut().zip(&results[place * width..]).for_each(|(sum, result)| *sum += share * result);
            }
        });
        [gates, ups, results].into_iter().for_each(|buffer| spares.give(buffer));
    }

    /// A product for each head is a mixture in which every token visits them all.
    pub fn multiply_heads(
        &mut self,
        cx: Context,
        x: &[f32],
        stack: &Matrix,
        heads: usize,
        spares: &mut Spares,
        out: &mut [f32],
    ) {
        let columns = stack.weight.columns;
        let size = stack.weight.rows / heads;
        let tokens = x.len() / (heads * columns);
        let mut by_head = spares.take(out.len());
        self.products.arrange((0..heads).map(|head| (head, tokens)));
        self.products.fill(cx, stack.weight, |row| &x[(row % tokens * heads + row / tokens) * columns..][..columns]);
        self.products.multiply(cx, stack, size, &mut by_head);
        cx.team.each_row(out, size, |row, out| {
            out.copy_from_slice(&by_head[(row % heads * tokens + row / heads) * size..][..size]);
        });
        spares.give(by_head);
    }

    fn sort(&mut self, routes: &[[f32; 2]], experts: Experts) {
        let index = |number: f32| (number as usize).checked_sub(experts.first).filter(|&it| it < experts.count);
        self.visits.clear();
        self.visits.extend(routes.iter().enumerate().filter_map(|(route, &[_, number])| Some((index(number)?, route))));
        self.visits.sort_unstable();
        self.places.clear();
        self.places.resize(routes.len(), None);
        for (place, &(_, route)) in self.visits.iter().enumerate() {
            self.places[route] = Some(place);
        }
        self.products.arrange(self.visits.chunk_by(|a, b| a.0 == b.0).map(|visits| (visits[0].0, visits.len())));
    }
}
