//! The expert layer. Rows are sorted by expert, and all of a rank's experts run as one stacked product.
//!
//! A row's sum takes each rank's experts in the order of its routes, then the ranks in order, then the
//! shared expert. So it is the same in every lane.

use std::ops::Range;
use std::sync::Arc;

use super::exchange::Exchange;
use super::routing::{Route, Router};
use crate::cpu::isa::{Simd, vectorised, with_simd};
use crate::cpu::math::{add_scaled, silu};
use crate::cpu::pack::Packed;
use crate::cpu::pool::Pool;
use crate::cpu::staging::Input;
use crate::cpu::tile::LANES;
use crate::cpu::{Cpu, Rows};
use crate::deepseek::{ExpertWeights, MixtureWeights, Shape};
use crate::{Device, Precision, Result};

pub struct Mixture {
    router: Router,
    routed: Stack,
    shared: Stack,
}

/// Experts, one after another.
struct Stack {
    gate_up: Arc<Packed>,
    down: Arc<Packed>,
}

pub struct Scratch {
    logits: Rows,
    routes: Vec<Route>,
    sorted: Sorted,
    products: Products,
    /// With lanes: the exchange, and the sums of this rank's experts for the rows of all lanes.
    lanes: Option<(Exchange, Rows)>,
}

/// A row for each route that leads to this rank.
struct Products {
    gate_up: Rows,
    inner: Rows,
    outputs: Rows,
}

impl Scratch {
    pub fn new(cpu: &mut Cpu, shape: &Shape, tokens: usize) -> Result<Self> {
        let lanes = shape.expert_share.ranks / cpu.share().ranks;
        let routes = lanes * tokens * shape.experts_per_token;
        Ok(Self {
            logits: cpu.new_rows(tokens, shape.experts)?,
            routes: Vec::new(),
            sorted: Sorted::default(),
            products: Products {
                gate_up: cpu.new_rows(routes, 2 * shape.expert_width)?,
                inner: cpu.new_rows(routes, shape.expert_width)?,
                outputs: cpu.new_rows(routes, shape.hidden)?,
            },
            lanes: match lanes {
                1 => None,
                _ => Some((Exchange::new(shape), cpu.new_rows(lanes * tokens, shape.hidden)?)),
            },
        })
    }
}

impl Mixture {
    pub(super) fn load(cpu: &mut Cpu, weights: &MixtureWeights) -> Result<Self> {
        Ok(Self {
            router: Router::load(cpu, weights)?,
            routed: Stack::load(cpu, &weights.routed, weights.routed_precision)?,
            shared: Stack::load(cpu, std::slice::from_ref(&weights.shared), weights.shared_precision)?,
        })
    }

    pub(super) fn run(
        &self,
        cpu: &mut Cpu,
        shape: &Shape,
        Scratch { logits, routes, sorted, products, lanes }: &mut Scratch,
        tokens: &[u32],
        input: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        self.router.route(cpu, shape, tokens, input, logits, routes)?;
        let mut run_routed = |cpu: &mut Cpu, routes: &[Route], input: Input, out: &mut Rows| {
            sorted.sort(routes, shape.expert_share.of(shape.experts));
            let count = shape.experts_per_token;
            self.routed.run(
                cpu,
                shape,
                &sorted.counts,
                &|place| input(sorted.order[place] / count),
                products,
            );
            with_simd!(cpu.isa, simd => sorted.sum(simd, &mut cpu.pool, routes, count, &products.outputs, out));
        };
        if let Some((exchange, sums)) = lanes {
            exchange.dispatch(cpu, routes, input)?;
            run_routed(cpu, exchange.routes(), &|row| exchange.row(row), sums);
            exchange.combine(cpu, sums, input.len(), out)?;
        } else {
            run_routed(cpu, routes, &|row| input.row(row), out);
            cpu.all_reduce(out)?;
        }

        self.shared.run(cpu, shape, &[input.len()], &|row| input.row(row), products);
        cpu.pool.run_chunks(out.resize(input.len()), input.blocks(), |row, sums| {
            let terms = products.outputs.values(row);
            sums.as_flattened_mut().iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        });
        Ok(())
    }
}

impl Stack {
    fn load(cpu: &mut Cpu, experts: &[ExpertWeights], precision: Precision) -> Result<Self> {
        let gate_up: Vec<_> = experts.iter().flat_map(|expert| [&expert.gate, &expert.up]).cloned().collect();
        let down: Vec<_> = experts.iter().map(|expert| expert.down.clone()).collect();
        Ok(Self { gate_up: cpu.load_linear(&gate_up, precision)?, down: cpu.load_linear(&down, precision)? })
    }

    /// Expert `i` takes the next `counts[i]` rows of `input`.
    fn run(&self, cpu: &mut Cpu, shape: &Shape, counts: &[usize], input: Input, products: &mut Products) {
        let Products { gate_up, inner, outputs } = products;
        cpu.multiply(&self.gate_up, counts, input, gate_up);
        with_simd!(cpu.isa, simd => clamped_swiglu(simd, &mut cpu.pool, shape.swiglu_limit, gate_up, inner));
        cpu.multiply(&self.down, counts, &|row| inner.row(row), outputs);
    }
}

/// The gate is clamped from above only.
fn clamped_swiglu(simd: impl Simd, pool: &mut Pool, limit: f32, gate_up: &Rows, out: &mut Rows) {
    let blocks = out.blocks();
    pool.run_chunks(out.resize(gate_up.len()), blocks, |row, out| {
        let (gate, up) = gate_up.row(row).split_at(blocks);
        vectorised!(simd, {
            let (low, high) = (simd.splat(-limit), simd.splat(limit));
            for (out, (gate, up)) in out.iter_mut().zip(gate.iter().zip(up)) {
                let up = simd.max(low, simd.min(high, simd.load(up)));
                *out = simd.lanes(simd.mul(silu(simd, simd.min(high, simd.load(gate))), up));
            }
        });
    });
}

/// The routes that lead to this rank, by expert.
#[derive(Default)]
struct Sorted {
    counts: Vec<usize>,
    /// Indices into the routes.
    order: Vec<usize>,
    /// For each route, its place in `order`.
    places: Vec<Option<usize>>,
}

impl Sorted {
    fn sort(&mut self, routes: &[Route], own: Range<usize>) {
        self.order.clear();
        self.order.extend((0..routes.len()).filter(|&index| own.contains(&(routes[index].expert as usize))));
        self.order.sort_unstable_by_key(|&index| (routes[index].expert, index));
        self.counts.clear();
        self.counts.resize(own.len(), 0);
        self.places.clear();
        self.places.resize(routes.len(), None);
        for (place, &index) in self.order.iter().enumerate() {
            self.counts[routes[index].expert as usize - own.start] += 1;
            self.places[index] = Some(place);
        }
    }

    /// Weighs and adds the `outputs` of each row's `count` routes.
    fn sum(
        &self,
        simd: impl Simd,
        pool: &mut Pool,
        routes: &[Route],
        count: usize,
        outputs: &Rows,
        out: &mut Rows,
    ) {
        pool.run_chunks(out.resize(routes.len() / count), outputs.blocks(), |row, sums| {
            sums.fill([0.0; LANES]);
            vectorised!(simd, {
                for index in row * count..(row + 1) * count {
                    if let Some(place) = self.places[index] {
                        add_scaled(simd, sums, routes[index].weight, outputs.row(place));
                    }
                }
            });
        });
    }
}
