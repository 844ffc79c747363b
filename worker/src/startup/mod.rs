//! From a load request to an executor. Whatever can be refused is refused before weights are read.

mod devices;
mod on_card;
mod on_programs;
mod rehearsal;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pypto_common::OrRefuse;
use pypto_common::log::Bytes;
use pypto_grammar::Vocabulary;
use pypto_kernels::Device;
use pypto_kernels::cpu::Isa;
use pypto_proto::{AdapterLimits, Description, LoadRequest, Progress};

use self::devices::Opened;
pub use self::devices::fusion_names;
use crate::blueprint::{Blueprint, Order, Outline, Pool};
use crate::budget::{Limits, MemoryPlan, size_host_tier};
use crate::checkpoint::refuse_bad_values;
use crate::executor::{Executor, Idle, Model, OnDevice};
use crate::family::{Family, Identity};
use crate::sampler::Sampler;

type Started = (Box<dyn Executor>, Description);
/// Waits for the group's other ranks, and returns the invitation if one of them has brought it.
type Meet<'a> = &'a dyn Fn(Vec<u8>) -> Result<Vec<u8>>;

/// What every step of a start needs.
pub struct Start<'a> {
    pub request: &'a LoadRequest,
    pub report: &'a dyn Fn(Progress),
    pub order: Order,
    pub isa: Isa,
    pub identity: Identity,
    /// It stays empty until a step brings the tokens.
    pub vocabulary: Arc<Vocabulary>,
}

#[derive(Clone)]
pub struct Plan {
    pub outline: Outline,
    pub limits: Limits,
    pub memory: MemoryPlan,
    pub pools: Vec<Pool>,
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "weights {}, scratch up to {}, cache up to {} ({} pages of {} tokens)",
            Bytes(self.memory.weights),
            Bytes(self.memory.scratch),
            Bytes(self.pools.iter().map(Pool::bytes).sum()),
            self.pools[0].group.pages,
            self.limits.page_tokens,
        )
    }
}

pub fn start(
    request: &LoadRequest,
    vocabulary: Arc<Vocabulary>,
    report: &dyn Fn(Progress),
    meet: Meet,
) -> Result<Started> {
    if let Some(ms) = request.idle_step_ms {
        report(Progress { done_bytes: 1, total_bytes: 1 });
        return Idle::new(request, Duration::from_millis(ms.into())).map(boxed);
    }
    let (start, family) = check(request, vocabulary, report)?;
    let digest = start.identity.digest.clone();
    let (executor, description) = match &request.pypto {
        Some(flags) => start.load_programs(flags, &family),
        None => start.on_device(|start, device| match (device, family) {
            (Opened::Cpu(cpu), Family::Dense(blueprint)) => start.load(*cpu, &*blueprint).map(boxed),
            (Opened::Cpu(cpu), Family::Deepseek(blueprint)) => start.load(*cpu, &*blueprint).map(boxed),
            (Opened::Npu(npu), Family::Dense(blueprint)) => start.load_on_card(*npu, &*blueprint, meet),
            (Opened::Npu(npu), Family::Deepseek(blueprint)) => start.load_on_card(*npu, &*blueprint, meet),
        }),
    }?;
    Ok((executor, Description { digest: digest.value(), ..description }))
}

/// Goes as far as a start can without reading weights.
pub fn plan(request: &LoadRequest) -> Result<Plan> {
    let (start, family) = check(request, Arc::default(), &drop)?;
    if let Some(flags) = &request.pypto {
        return start.plan_programs(flags, &family);
    }
    start.on_device(|start, device| {
        Ok(match (device, family) {
            (Opened::Cpu(mut cpu), Family::Dense(blueprint)) => start.plan(&mut *cpu, &*blueprint)?.0,
            (Opened::Cpu(mut cpu), Family::Deepseek(blueprint)) => start.plan(&mut *cpu, &*blueprint)?.0,
            (Opened::Npu(mut npu), Family::Dense(blueprint)) => start.plan(&mut *npu, &*blueprint)?.0,
            (Opened::Npu(mut npu), Family::Deepseek(blueprint)) => start.plan(&mut *npu, &*blueprint)?.0,
        })
    })
}

/// Checks the checkpoint.
fn check<'a>(
    request: &'a LoadRequest,
    vocabulary: Arc<Vocabulary>,
    report: &'a dyn Fn(Progress),
) -> Result<(Start<'a>, Family)> {
    let order = Order::new(request);
    let (family, identity) = Family::check(request, &order, &|| report(Progress::default())).or_refuse()?;
    let isa = request.cpu_kernels.as_deref().map_or(Ok(Isa::best()), Isa::named);
    let isa = isa.context("--cpu-kernels").or_refuse()?;
    Ok((Start { request, report, order, isa, identity, vocabulary }, family))
}

fn boxed((executor, description): (impl Executor + 'static, Description)) -> Started {
    (Box::new(executor), description)
}

impl Start<'_> {
    /// Opens the device, whose defaults then stand in the request.
    fn on_device<T>(self, go_on: impl FnOnce(Start, Opened) -> Result<T>) -> Result<T> {
        let mut request = self.request.clone();
        let device = devices::open(&mut request, self.isa, &self.order)?;
        go_on(Start { request: &request, ..self }, device)
    }

    pub fn load<D: Device, B: Blueprint<D>>(
        &self,
        mut device: D,
        blueprint: &B,
    ) -> Result<(OnDevice<D, B::Model>, Description)> {
        let (plan, mut model) = self.load_weights(&mut device, blueprint)?;
        blueprint.make_cache(&mut device, &mut model, &plan.limits, &plan.pools).or_refuse()?;
        self.note_lowered_length(&plan);
        let (mut executor, description) = self.executor(device, model, &plan);
        executor.open_host_tier().or_refuse()?;
        Ok((executor, description))
    }

    /// Settles the limits and shares out the memory, without reading any weights.
    fn plan<D: Device, B: Blueprint<D>>(&self, device: &mut D, blueprint: &B) -> Result<(Plan, B::Scratch)> {
        let outline = blueprint.outline();
        tracing::info!("Model: {outline}");
        let mut limits =
            Limits::new(self.request, outline.max_positions as u32, outline.page_tokens).or_refuse()?;
        // On a card, this falls as scratch memory is taken.
        let free = device.free_bytes()?;
        let scratch = blueprint.scratch(device, &limits).or_refuse()?;
        let mut pools = blueprint.pools(device, &scratch, &limits).or_refuse()?;
        size_host_tier(self.request, &mut pools).or_refuse()?;
        let memory = MemoryPlan {
            free: if self.request.npu.is_some() { free } else { free - self.request.host_cache_bytes },
            weights: outline.weight_bytes,
            scratch: device.scratch_bytes(),
            windows: pools[1..].iter().map(Pool::bytes).sum(),
            page: pools[0].page_bytes.max(1),
        };
        pools[0].group.pages = limits.size_cache(self.request, &memory).or_refuse()?;
        Ok((Plan { outline, limits, memory, pools }, scratch))
    }

    fn load_weights<D: Device, B: Blueprint<D>>(
        &self,
        device: &mut D,
        blueprint: &B,
    ) -> Result<(Plan, B::Model)> {
        tracing::info!("Back end: {}; executor: device", device.describe());
        let (plan, scratch) = self.plan(device, blueprint)?;
        tracing::info!("Memory: {plan}");

        let began = Instant::now();
        let mut progress = Progress { done_bytes: 0, total_bytes: plan.memory.weights };
        (self.report)(progress);
        let mut loaded = |bytes| {
            progress.done_bytes += bytes;
            (self.report)(progress);
        };
        let model = blueprint.load(device, &plan.limits, scratch, &mut loaded).map_err(refuse_bad_values)?;
        tracing::info!("Loaded the weights in {:.2} s", began.elapsed().as_secs_f64());
        Ok((plan, model))
    }

    fn note_lowered_length(&self, plan: &Plan) {
        let (from, to) = (plan.outline.max_positions, plan.limits.sequence_tokens);
        if self.request.max_sequence_tokens.is_none() && (to as usize) < from {
            tracing::info!("Lowered --max-model-len from {from} to {to}, which is what fits");
        }
    }

    fn executor<D: Device, M: Model<D>>(
        &self,
        device: D,
        model: M,
        plan: &Plan,
    ) -> (OnDevice<D, M>, Description) {
        let (sampler, description) = (self.sampler(plan, device.share().leads()), self.describe(plan));
        (OnDevice::new(device, model, sampler, description.clone(), self.request.speculation), description)
    }

    fn sampler(&self, plan: &Plan, follows_grammars: bool) -> Sampler {
        let vocabulary = follows_grammars.then(|| Arc::clone(&self.vocabulary));
        Sampler::new(self.isa, plan.outline.vocab).with_grammars(vocabulary)
    }

    fn describe(&self, Plan { outline, limits, pools, .. }: &Plan) -> Description {
        let lanes = self.request.group.as_ref().filter(|group| group.lanes);
        Description {
            fingerprint: self.identity.fingerprint,
            vocab_size: outline.vocab as u32,
            max_sequence_tokens: limits.sequence_tokens,
            max_sequences: limits.sequences,
            max_step_tokens: limits.step_tokens,
            cache_groups: pools.iter().map(|pool| pool.group).collect(),
            max_drafts: self.request.speculation.map_or(0, |speculation| speculation.drafts),
            caches_next_token: self.order.draft_passes > 0,
            lanes: lanes.map_or(0, |group| group.ranks),
            adapters: self.request.adapters.clone().map(|asked| AdapterLimits {
                dtype: self.request.dtype,
                modules: outline.modules.clone(),
                ..asked
            }),
            ..Description::default()
        }
    }
}
