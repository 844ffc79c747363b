//! From a load request to an executor. Whatever can be refused is refused before weights are read.

use std::collections::BTreeSet;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use pypto_common::OrRefuse;
use pypto_common::log::Bytes;
use pypto_grammar::Vocabulary;
use pypto_kernels::cpu::{Cpu, Isa, Setup, confine_to_node};
use pypto_kernels::{CacheShape, Device, Precision, Share};
use pypto_proto::{CacheGroup, Description, Dtype, LoadRequest, Placement, Progress};

use crate::budget::{Limits, MemoryPlan};
use crate::checkpoint::Checkpoint;
use crate::dense::{Config, Dense, Scratch, Shard, Tensors, Weights};
use crate::executor::{Executor, OnDevice};
use crate::sampler::Sampler;

type Report<'a> = &'a dyn Fn(Progress);

/// A checkpoint that has passed its checks, and this rank's part of it.
struct Checked {
    config: Config,
    shard: Shard,
    tensors: Tensors,
    fingerprint: u64,
}

pub fn start(request: &LoadRequest, report: Report) -> Result<(Box<dyn Executor>, Description)> {
    let group = request.group.as_ref();
    let share =
        group.map_or(Share::WHOLE, |group| Share { rank: group.rank as usize, ranks: group.ranks as usize });
    let checked = check(request, share, report).or_refuse()?;
    let isa = request.cpu_kernels.as_deref().map_or(Ok(Isa::best()), Isa::named);
    let isa = isa.context("--cpu-kernels").or_refuse()?;
    let mut device = open_cpu(request, isa, share)?;
    tracing::info!("Back end: {}; executor: device", device.describe());

    let (model, description) = load(&mut device, request, &checked, report)?;

    let vocabulary = Vocabulary::new(Path::new(&request.model_dir), description.vocab_size);
    let sampler = Sampler::new(isa, checked.config.vocab).with_grammars(share.leads().then_some(vocabulary));
    Ok((Box::new(OnDevice::new(device, model, sampler, description.clone())), description))
}

/// Refuses a model by its config alone.
pub fn check_config(dir: &Path) -> Result<()> {
    Config::read(dir).map(drop).or_refuse()
}

fn precision(dtype: Dtype) -> Precision {
    match dtype {
        Dtype::Bfloat16 => Precision::Bfloat16,
        Dtype::Float32 => Precision::Float32,
    }
}

fn check(request: &LoadRequest, share: Share, report: Report) -> Result<Checked> {
    let (began, dir) = (Instant::now(), Path::new(&request.model_dir));
    let config = Config::read(dir)?;
    let shard = Shard::new(&config, share)?;
    let mut checkpoint = Checkpoint::open(dir, || report(Progress::default()))?;
    let mut hasher = DefaultHasher::new();
    format!("{config:?}").hash(&mut hasher);
    checkpoint.fingerprint(&mut hasher, || report(Progress::default()))?;
    let wanted = if request.quantize { Precision::Int8 } else { precision(request.dtype()) };
    let tensors = Tensors::take(&mut checkpoint, &config, &shard, wanted)?;

    let precisions: BTreeSet<_> =
        tensors.linears().map(|fused| format!("{:?}", fused.precision).to_lowercase()).collect();
    tracing::info!(
        "Checked the checkpoint in {:.2} s: {:?}, {} layers, to run in {}",
        began.elapsed().as_secs_f64(),
        config.family,
        config.layers,
        Vec::from_iter(precisions).join(" and "),
    );
    let unused: Vec<_> = checkpoint.leftovers().filter(|name| !Tensors::is_redundant(name)).collect();
    if let Some(first) = unused.first() {
        tracing::warn!("config.json has no use for {} stored tensors, such as {first:?}", unused.len());
    }
    Ok(Checked { config, shard, tensors, fingerprint: hasher.finish() })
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
    let memory =
        request.group.as_ref().map(|group| File::options().read(true).write(true).open(&group.shared_memory));
    let group =
        memory.transpose().context("cannot open the group's shared memory")?.map(|memory| (memory, share));
    Ok(Cpu::open(Setup { isa, threads: threads as usize, crowded, memory_bytes, group })?)
}

fn load<D: Device>(
    device: &mut D,
    request: &LoadRequest,
    Checked { config, shard, tensors, fingerprint }: &Checked,
    report: Report,
) -> Result<(Dense<D>, Description)> {
    let mut limits = Limits::new(request, config.max_positions as u32).or_refuse()?;
    let scratch = Scratch::new(device, config, shard, limits.step_tokens as usize).or_refuse()?;
    let shape = CacheShape {
        group: 0,
        layers: config.layers,
        heads: shard.heads,
        page_tokens: limits.page_tokens as usize,
        precision: precision(request.cache_dtype()),
    };
    let memory = MemoryPlan {
        free: device.free_bytes()?,
        weights: tensors.linears().map(|fused| fused.bytes()).sum(),
        scratch: device.scratch_bytes(),
        page: device.page_bytes(&shape).or_refuse()?,
    };
    let pages = limits.size_cache(request, &memory).or_refuse()?;
    let cache = device.new_cache(&shape, pages as usize).or_refuse()?;
    tracing::info!(
        "Memory: weights {}, scratch up to {}, cache up to {} ({pages} pages of {} tokens)",
        Bytes(memory.weights),
        Bytes(memory.scratch),
        Bytes(memory.page * u64::from(pages)),
        limits.page_tokens,
    );
    if request.max_sequence_tokens.is_none() && (limits.sequence_tokens as usize) < config.max_positions {
        let (from, to) = (config.max_positions, limits.sequence_tokens);
        tracing::info!("Lowered --max-model-len from {from} to {to}, which is what fits");
    }

    let began = Instant::now();
    let mut progress = Progress { done_bytes: 0, total_bytes: memory.weights };
    report(progress);
    let weights = Weights::load(device, config, tensors, limits.sequence_tokens as usize, &mut |bytes| {
        progress.done_bytes += bytes;
        report(progress);
    })?;
    tracing::info!("Loaded the weights in {:.2} s", began.elapsed().as_secs_f64());

    let description = Description {
        fingerprint: *fingerprint,
        vocab_size: config.vocab as u32,
        max_sequence_tokens: limits.sequence_tokens,
        max_sequences: limits.sequences,
        max_step_tokens: limits.step_tokens,
        cache_groups: vec![CacheGroup { page_tokens: limits.page_tokens, pages, ..CacheGroup::default() }],
    };
    Ok((Dense { weights, scratch, cache }, description))
}
