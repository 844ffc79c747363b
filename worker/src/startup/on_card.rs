//! The start of a rank on a card, where a step's needs cannot be worked out and have to be measured.
//!
//! The ranks load apart, meet, and from then on do everything alike.

use std::time::{Duration, Instant};

use anyhow::Result;
use pypto_common::{OrRefuse, Refusal};
use pypto_kernels::{Decoding, Device, Error, Want};
use pypto_proto::{CacheGroup, Progress};

use super::rehearsal::{self, Rehearsal};
use super::{Meet, Plan, Start, Started, boxed};
use crate::blueprint::{Blueprint, Pool};

impl Start<'_> {
    pub fn load_on_card<D, B>(&self, device: D, blueprint: &B, meet: Meet) -> Result<Started>
    where
        D: Device + 'static,
        B: Blueprint<D, Model: 'static>,
    {
        self.load_and_measure(device, blueprint, meet).map_err(|error| match error.downcast_ref() {
            Some(Error::Ascend(failure)) if failure.is_out_of_memory() => Refusal(format!(
                "{error:#}; a lower --max-num-batched-tokens, --max-num-seqs or --npu-memory-utilization needs less"
            ))
            .into(),
            _ => error,
        })
    }

    fn load_and_measure<D, B>(&self, mut device: D, blueprint: &B, meet: Meet) -> Result<Started>
    where
        D: Device + 'static,
        B: Blueprint<D, Model: 'static>,
    {
        let (mut plan, mut model) = self.load_weights(&mut device, blueprint)?;
        let loaded = Progress { done_bytes: plan.memory.weights, total_bytes: plan.memory.weights };
        let advanced = &|| (self.report)(loaded);
        if self.order.experts.ranks > 1 {
            // HCCL gives up two minutes after the invitation, so it waits for the slowest rank's weights.
            meet(Vec::new())?;
            let invitation = if self.order.experts.leads() { device.invite()? } else { Vec::new() };
            device.join(&meet(invitation)?)?;
            advanced();
        }
        let timeout_ms = self.request.npu.as_ref().map_or(0, |npu| npu.patience_ms);
        device.set_deadline(Instant::now() + Duration::from_millis(timeout_ms));
        plan.agree(&mut device)?;

        let began = Instant::now();
        let mut trial = plan.clone();
        trial.pools[0].group.pages = plan.pools[0].group.pages.min(rehearsal::pages(&plan.limits));
        blueprint.make_cache(&mut device, &mut model, &trial.limits, &trial.pools)?;
        let (mut executor, limits) = self.executor(device, model, &trial);
        let mut rehearsal = Rehearsal { executor: &mut executor, limits: &limits, timeout_ms, advanced };
        rehearsal.worst_cases(D::LOGIT_ROWS as u32, Want::MAX_BEST as u32)?;
        let (mut device, mut model) = executor.into_parts();

        if self.request.earlier_pages.is_none() {
            let one_page = |pool: &Pool| Pool { group: CacheGroup { pages: 1, ..pool.group }, ..*pool };
            let least: Vec<_> = plan.pools.iter().map(one_page).collect();
            blueprint.make_cache(&mut device, &mut model, &plan.limits, &least)?;
            let memory = &mut plan.memory;
            memory.scratch = memory.free.saturating_sub(device.free_bytes()? + memory.weights);
            plan.pools[0].group.pages = plan.limits.size_cache(self.request, &plan.memory).or_refuse()?;
            plan.agree(&mut device)?;
            tracing::info!("Measured the largest steps in {:.2} s: {plan}", began.elapsed().as_secs_f64());
        }
        blueprint.make_cache(&mut device, &mut model, &plan.limits, &plan.pools)?;
        device.finish()?;

        let began = Instant::now();
        let sizes = device.start_capturing(Decoding {
            sequences: plan.limits.sequences as usize,
            span_tokens: 1 + limits.max_drafts as usize,
            step_tokens: plan.limits.step_tokens as usize,
            sequence_tokens: plan.limits.sequence_tokens as usize,
        });
        let (mut executor, limits) = self.executor(device, model, &plan);
        let mut rehearsal = Rehearsal { executor: &mut executor, limits: &limits, timeout_ms, advanced };
        // Once to record, and once to replay, which has needs of its own.
        sizes
            .iter()
            .flat_map(|&size| [size as u32; 2])
            .try_for_each(|sequences| rehearsal.decode(sequences))?;
        if !sizes.is_empty() {
            tracing::info!(
                "Prepared decode steps of {sizes:?} sequences in {:.2} s",
                began.elapsed().as_secs_f64()
            );
        }
        executor.open_host_tier().or_refuse()?;
        self.note_lowered_length(&plan);
        Ok(boxed((executor, limits)))
    }
}

impl Plan {
    /// Cards differ in what they have free. The least holds for all.
    fn agree(&mut self, device: &mut impl Device) -> Result<()> {
        let group = &mut self.pools[0].group;
        group.pages = device.least(group.pages)?;
        let held = group.pages.saturating_mul(group.page_tokens);
        self.limits.sequence_tokens = self.limits.sequence_tokens.min(held);
        Ok(())
    }
}
