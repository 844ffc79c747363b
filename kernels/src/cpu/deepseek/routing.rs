//! Which experts a token goes to, and what each counts for.

use std::sync::Arc;

use crate::cpu::pack::Packed;
use crate::cpu::{Cpu, Rows};
use crate::deepseek::{MixtureWeights, Routing, Shape};
use crate::{Device, Precision, Result};

const TASK_ROWS: usize = 8;

#[derive(Clone, Copy, Default)]
pub struct Route {
    pub expert: u32,
    pub weight: f32,
}

pub struct Router {
    scores: Arc<Packed>,
    routing: Routing,
}

impl Router {
    pub fn load(cpu: &mut Cpu, weights: &MixtureWeights) -> Result<Self> {
        // In float32, because a rounded input would often swap two experts.
        let scores = cpu.load_linear(std::slice::from_ref(&weights.router), Precision::Float32)?;
        Ok(Self { scores, routing: weights.routing.clone() })
    }

    /// Gives each row of `input` its `experts_per_token` of `routes`.
    pub fn route(
        &self,
        cpu: &mut Cpu,
        shape: &Shape,
        tokens: &[u32],
        input: &Rows,
        logits: &mut Rows,
        routes: &mut Vec<Route>,
    ) -> Result<()> {
        let count = shape.experts_per_token;
        cpu.linear(&self.scores, input, logits)?;
        routes.resize(input.len() * count, Route::default());
        cpu.pool.run_chunks(routes, TASK_ROWS * count, |task, rows| {
            let mut ranked = Vec::new();
            for (row, routes) in (task * TASK_ROWS..).zip(rows.chunks_exact_mut(count)) {
                let score = |expert: u32| softplus(logits.values(row)[expert as usize]).sqrt();
                ranked.clear();
                match &self.routing {
                    Routing::ByToken(table) => {
                        ranked.extend(
                            table[tokens[row] as usize * count..][..count]
                                .iter()
                                .map(|&expert| (0.0, expert)),
                        );
                    }
                    Routing::ByScore(bias) => {
                        ranked.extend((0..).zip(bias).map(|(expert, bias)| (score(expert) + bias, expert)));
                        ranked.select_nth_unstable_by(count - 1, |a, b| {
                            b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
                        });
                    }
                }
                for (route, &(_, expert)) in routes.iter_mut().zip(&ranked) {
                    *route = Route { expert, weight: score(expert) };
                }
                let total = routes.iter().map(|route| route.weight).sum::<f32>() + f32::MIN_POSITIVE;
                routes.iter_mut().for_each(|route| route.weight = route.weight / total * shape.routing_scale);
            }
        });
        Ok(())
    }
}

/// `ln(1 + e^x)`, without overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
