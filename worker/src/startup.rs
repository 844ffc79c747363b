//! From a load request to a warm executor. Whatever can be refused is refused before weights are read.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use pypto_common::OrRefuse;
use pypto_common::log::Bytes;
use pypto_kernels::cpu::{Cpu, Isa};
use pypto_kernels::{CacheShape, Device, Precision};
use pypto_proto::load_event::Event;
use pypto_proto::{
    Admission, CacheGroup, Description, Dtype, LoadRequest, NewPages, Progress, Sampling, Step, Work,
};

use crate::budget::{Limits, Memory};
use crate::checkpoint::Checkpoint;
use crate::dense::{Config, Dense, Scratch, Tensors, Weights};
use crate::executor::{Executor, OnDevice};
use crate::sampler::Sampler;

type Report<'a> = &'a dyn Fn(Event);

pub fn start(request: &LoadRequest, report: Report) -> Result<(Box<dyn Executor>, Description)> {
    let (config, tensors) = check(request, report).or_refuse()?;
    let isa = request
        .cpu_kernels
        .as_deref()
        .map_or(Ok(Isa::best()), Isa::named)
        .context("--cpu-kernels")
        .or_refuse()?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut device = Cpu::new(isa, request.threads.map_or(cores, |threads| threads as usize))?;
    report(Event::Note(format!("Back end: {}; executor: device", device.describe())));

    let (model, description) = load(&mut device, request, &config, &tensors, report)?;
    let mut executor = OnDevice::new(device, model, Sampler::new(isa, config.vocab), description.clone());
    let began = Instant::now();
    warm_up(&mut executor).context("the warm-up step failed")?;
    report(Event::Note(format!("Warmed up in {:.2} s", began.elapsed().as_secs_f64())));
    Ok((Box::new(executor), description))
}

fn precision(dtype: Dtype) -> Precision {
    match dtype {
        Dtype::Bfloat16 => Precision::Bfloat16,
        Dtype::Float32 => Precision::Float32,
    }
}

fn check(request: &LoadRequest, report: Report) -> Result<(Config, Tensors)> {
    let (began, dir) = (Instant::now(), Path::new(&request.model_dir));
    let config = Config::read(dir)?;
    let mut checkpoint = Checkpoint::open(dir)?;
    let wanted = if request.quantize { Precision::Int8 } else { precision(request.dtype()) };
    let tensors = Tensors::take(&mut checkpoint, &config, wanted)?;

    let precisions: BTreeSet<_> =
        tensors.linears().map(|fused| format!("{:?}", fused.precision).to_lowercase()).collect();
    report(Event::Note(format!(
        "Checked the checkpoint in {:.2} s: {:?}, {} layers, to run in {}",
        began.elapsed().as_secs_f64(),
        config.family,
        config.layers,
        Vec::from_iter(precisions).join(" and "),
    )));
    let unused: Vec<_> = checkpoint.leftovers().filter(|name| !Tensors::is_redundant(name)).collect();
    if let Some(first) = unused.first() {
        report(Event::Note(format!(
            "config.json has no use for {} stored tensors, such as {first:?}",
            unused.len()
        )));
    }
    Ok((config, tensors))
}

fn load<D: Device>(
    device: &mut D,
    request: &LoadRequest,
    config: &Config,
    tensors: &Tensors,
    report: Report,
) -> Result<(Dense<D>, Description)> {
    let mut limits = Limits::new(request, config.max_positions as u32).or_refuse()?;
    let scratch = Scratch::new(device, config, limits.step_tokens as usize).or_refuse()?;
    let shape = CacheShape {
        group: 0,
        layers: config.layers,
        heads: config.heads,
        page_tokens: limits.page_tokens as usize,
        precision: precision(request.cache_dtype()),
    };
    let memory = Memory {
        free: device.free_bytes(),
        weights: tensors.linears().map(|fused| fused.bytes()).sum(),
        scratch: device.scratch_bytes(),
        page: device.page_bytes(&shape).or_refuse()?,
    };
    let pages = limits.size_cache(request, &memory).or_refuse()?;
    let cache = device.new_cache(&shape, pages as usize).or_refuse()?;
    report(Event::Note(format!(
        "Memory: weights {}, scratch up to {}, cache up to {} ({pages} pages of {} tokens)",
        Bytes(memory.weights),
        Bytes(memory.scratch),
        Bytes(memory.page * u64::from(pages)),
        limits.page_tokens,
    )));
    if request.max_sequence_tokens.is_none() && (limits.sequence_tokens as usize) < config.max_positions {
        let (from, to) = (config.max_positions, limits.sequence_tokens);
        report(Event::Note(format!("Lowered --max-model-len from {from} to {to}, which is what fits")));
    }

    let began = Instant::now();
    let mut progress = Progress { done_bytes: 0, total_bytes: memory.weights };
    let weights = Weights::load(device, config, tensors, &mut |bytes| {
        progress.done_bytes += bytes;
        report(Event::Progress(progress));
    })?;
    report(Event::Note(format!("Loaded the weights in {:.2} s", began.elapsed().as_secs_f64())));

    let description = Description {
        vocab_size: config.vocab as u32,
        max_sequence_tokens: limits.sequence_tokens,
        max_sequences: limits.sequences,
        max_step_tokens: limits.step_tokens,
        cache_groups: vec![CacheGroup { page_tokens: limits.page_tokens, pages, ..CacheGroup::default() }],
    };
    Ok((Dense { weights, scratch, cache }, description))
}

/// Runs one token through everything that a request will use.
fn warm_up(executor: &mut dyn Executor) -> Result<()> {
    let sampling = Some(Sampling::greedy());
    executor.step(Step {
        admitted: vec![Admission { tokens: vec![0], prompt_tokens: 1, sampling, ..Admission::default() }],
        work: vec![Work {
            sequence: 0,
            tokens: 1,
            pages: vec![NewPages { pages: vec![0], ..NewPages::default() }],
        }],
        ..Step::default()
    })?;
    executor.step(Step { released: vec![0], ..Step::default() })?;
    Ok(())
}
