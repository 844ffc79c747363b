//! Puts the routes that lead to this rank in order of expert, and sums the experts' outputs back into rows.

use super::routing::Route;
use crate::cpu::Rows;
use crate::cpu::isa::math::add_scaled;
use crate::cpu::isa::tile::LANES;
use crate::cpu::isa::{Simd, vectorised};
use crate::cpu::runtime::thread_pool::ThreadPool;
use crate::ops::moe::MoeSpec;

/// A *place* is an index into the sorted routes.
#[derive(Default)]
pub struct Permutation {
    /// The number of routes to each of this rank's experts.
    counts: Vec<usize>,
    /// The next free place of each expert, while the routes are sorted.
    cursors: Vec<usize>,
    /// The input row at each place.
    rows: Vec<usize>,
    /// The place of each route, unless its expert is on another rank.
    places: Vec<Option<usize>>,
}

impl Permutation {
    /// Does a counting sort of `routes`, which has `top_k` routes for each row.
    pub fn sort(&mut self, spec: &MoeSpec, routes: &[Route]) {
        let own = spec.ep_shard.of(spec.experts);
        let local_expert = |route: &Route| {
            let expert = route.expert as usize;
            own.contains(&expert).then(|| expert - own.start)
        };
        self.counts.clear();
        self.counts.resize(own.len(), 0);
        for expert in routes.iter().filter_map(local_expert) {
            self.counts[expert] += 1;
        }

        self.cursors.clear();
        let mut total = 0;
        for count in &self.counts {
            self.cursors.push(total);
            total += count;
        }

        self.rows.resize(total, 0);
        self.places.clear();
        self.places.resize(routes.len(), None);
        for (index, route) in routes.iter().enumerate() {
            if let Some(expert) = local_expert(route) {
                let place = self.cursors[expert];
                self.cursors[expert] += 1;
                self.rows[place] = index / spec.top_k;
                self.places[index] = Some(place);
            }
        }
    }

    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    pub fn row(&self, place: usize) -> usize {
        self.rows[place]
    }

    /// Weighs and adds the `outputs` of each row's routes. `outputs` has a row for each place.
    pub fn sum(
        &self,
        simd: impl Simd,
        pool: &mut ThreadPool,
        spec: &MoeSpec,
        routes: &[Route],
        outputs: &Rows,
        out: &mut Rows,
    ) {
        let top_k = spec.top_k;
        pool.run_chunks(out.resize(routes.len() / top_k), outputs.blocks(), |row, sums| {
            sums.fill([0.0; LANES]);
            vectorised!(simd, {
                for index in row * top_k..(row + 1) * top_k {
                    if let Some(place) = self.places[index] {
                        add_scaled(simd, sums, routes[index].weight, outputs.row(place));
                    }
                }
            });
        });
    }
}
