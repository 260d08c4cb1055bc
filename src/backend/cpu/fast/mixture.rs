//! Mixtures of experts. Tokens are grouped by expert, so that each is read once for many.

use super::{Context, product::Products, small, spares::Spares};
use crate::{backend::cpu::matrix::Matrix, graph::Experts};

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
        [gate, up, down]: &[Matrix; 3],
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
        products.multiply(cx, up, hidden, &mut ups);
        cx.team.each_row(&mut ups, hidden, |visit, up| {
            small::gate(cx, experts.activation, &gates[visit * hidden..][..hidden], up);
        });
        products.fill(cx, down.weight, |visit| &ups[visit * hidden..][..hidden]);
        products.multiply(cx, down, width, &mut results);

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
