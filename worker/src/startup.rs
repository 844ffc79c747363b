//! From a load request to an executor. Whatever can be refused is refused before weights are read.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use pypto_common::OrRefuse;
use pypto_common::log::Bytes;
use pypto_grammar::Vocabulary;
use pypto_kernels::cpu::{Cpu, Isa, Peers, Setup, confine_to_node};
use pypto_kernels::{Device, Share};
use pypto_proto::{Description, LoadRequest, Placement, Progress};

use crate::blueprint::{Blueprint, Order, Outline, Pool};
use crate::budget::{Limits, MemoryPlan};
use crate::checkpoint::refuse_bad_values;
use crate::executor::{Executor, OnDevice};
use crate::family::Family;
use crate::sampler::Sampler;

type Started = (Box<dyn Executor>, Description);

/// What every step of a start needs.
pub struct Start<'a> {
    pub request: &'a LoadRequest,
    pub report: &'a dyn Fn(Progress),
    pub order: Order,
    pub isa: Isa,
    pub fingerprint: u64,
}

pub struct Plan {
    pub outline: Outline,
    pub limits: Limits,
    pub pools: Vec<Pool>,
}

pub fn start(request: &LoadRequest, report: &dyn Fn(Progress)) -> Result<Started> {
    let order = Order::new(request);
    let (family, fingerprint) =
        Family::check(request, &order, &|| report(Progress::default())).or_refuse()?;
    let isa = request.cpu_kernels.as_deref().map_or(Ok(Isa::best()), Isa::named);
    let start = Start { request, report, order, isa: isa.context("--cpu-kernels").or_refuse()?, fingerprint };
    let device = open_cpu(request, start.isa, start.order.experts)?;
    match family {
        Family::Dense(blueprint) => start.load(device, &*blueprint).map(boxed),
        Family::Deepseek(blueprint) => start.load(device, &*blueprint).map(boxed),
    }
}

fn boxed((executor, description): (impl Executor + 'static, Description)) -> Started {
    (Box::new(executor), description)
}

fn open_cpu(request: &LoadRequest, isa: Isa, share: Share) -> Result<Cpu> {
    let Placement { threads, crowded, memory_bytes, node, ref cpus } =
        *request.placement.as_ref().context("the rank has no placement")?;
    if let Some(node) = node {
        match confine_to_node(node, cpus) {
            Ok(()) => tracing::info!("Staying on NUMA node {node}"),
            Err(error) => tracing::warn!("Cannot bind to NUMA node {node}: {error}"),
        }
    }
    let peers = request.group.as_ref().map(|group| {
        let memory = File::options().read(true).write(true).open(&group.shared_memory);
        memory.map(|memory| Peers { memory, share, lanes: group.lanes })
    });
    let group = peers.transpose().context("cannot open the group's shared memory")?;
    Ok(Cpu::open(Setup { isa, threads: threads as usize, crowded, memory_bytes, group })?)
}

impl Start<'_> {
    pub fn load<D: Device, B: Blueprint<D>>(
        &self,
        mut device: D,
        blueprint: &B,
    ) -> Result<(OnDevice<D, B::Model>, Description)> {
        tracing::info!("Back end: {}; executor: device", device.describe());
        let (plan, scratch) = self.plan(&mut device, blueprint)?;
        let Plan { outline, limits, pools } = plan;

        let began = Instant::now();
        let mut progress = Progress { done_bytes: 0, total_bytes: outline.weight_bytes };
        (self.report)(progress);
        let mut loaded = |bytes| {
            progress.done_bytes += bytes;
            (self.report)(progress);
        };
        let mut model =
            blueprint.load(&mut device, &limits, scratch, &mut loaded).map_err(refuse_bad_values)?;
        tracing::info!("Loaded the weights in {:.2} s", began.elapsed().as_secs_f64());
        blueprint.make_cache(&mut device, &mut model, &limits, &pools).or_refuse()?;

        let (request, description) = (self.request, self.describe(&outline, &limits, pools));
        let vocabulary = Vocabulary::new(Path::new(&request.model_dir), description.vocab_size);
        let sampler =
            Sampler::new(self.isa, outline.vocab).with_grammars(device.share().leads().then_some(vocabulary));
        Ok((OnDevice::new(device, model, sampler, description.clone(), request.speculation), description))
    }

    /// Settles the limits and shares out the memory, without reading any weights.
    pub fn plan<D: Device, B: Blueprint<D>>(
        &self,
        device: &mut D,
        blueprint: &B,
    ) -> Result<(Plan, B::Scratch)> {
        let outline = blueprint.outline();
        tracing::info!("Model: {outline}");
        let mut limits =
            Limits::new(self.request, outline.max_positions as u32, outline.page_tokens).or_refuse()?;
        let scratch = blueprint.scratch(device, &limits).or_refuse()?;
        let mut pools = blueprint.pools(device, &scratch, &limits).or_refuse()?;
        pools[0].group.pages = self.plan_memory(device, &outline, &pools, &mut limits)?;
        Ok((Plan { outline, limits, pools }, scratch))
    }

    /// Returns how many pages the first pool gets.
    fn plan_memory(
        &self,
        device: &mut impl Device,
        outline: &Outline,
        pools: &[Pool],
        limits: &mut Limits,
    ) -> Result<u32> {
        let memory = MemoryPlan {
            free: device.free_bytes()?,
            weights: outline.weight_bytes,
            scratch: device.scratch_bytes(),
            windows: pools[1..].iter().map(Pool::bytes).sum(),
            page: pools[0].page_bytes.max(1),
        };
        let pages = limits.size_cache(self.request, &memory).or_refuse()?;
        tracing::info!(
            "Memory: weights {}, scratch up to {}, cache up to {} ({pages} pages of {} tokens)",
            Bytes(memory.weights),
            Bytes(memory.scratch),
            Bytes(memory.windows + memory.page * u64::from(pages)),
            limits.page_tokens,
        );
        let (from, to) = (outline.max_positions, limits.sequence_tokens);
        if self.request.max_sequence_tokens.is_none() && (to as usize) < from {
            tracing::info!("Lowered --max-model-len from {from} to {to}, which is what fits");
        }
        Ok(pages)
    }

    fn describe(&self, outline: &Outline, limits: &Limits, pools: Vec<Pool>) -> Description {
        let lanes = self.request.group.as_ref().filter(|group| group.lanes);
        Description {
            fingerprint: self.fingerprint,
            vocab_size: outline.vocab as u32,
            max_sequence_tokens: limits.sequence_tokens,
            max_sequences: limits.sequences,
            max_step_tokens: limits.step_tokens,
            cache_groups: pools.into_iter().map(|pool| pool.group).collect(),
            max_drafts: self.request.speculation.map_or(0, |speculation| speculation.drafts),
            caches_next_token: self.order.draft_passes > 0,
            lanes: lanes.map_or(0, |group| group.ranks),
        }
    }
}
