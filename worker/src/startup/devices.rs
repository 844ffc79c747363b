//! Opens the device that a load request names.

use std::fs::File;

use anyhow::{Context, Result};
use pypto_common::refuse;
use pypto_kernels::ascend::cann::Installation;
use pypto_kernels::ascend::{Ascend, Fusion, Options, WeightFormat};
use pypto_kernels::cpu::{Cpu, Isa, Peers, Setup, confine_to_node};
use pypto_kernels::{Error, Share};
use pypto_proto::{LoadRequest, Npu, Placement};

use crate::blueprint::Order;

const SMALL_CARD_BYTES: u64 = 32 << 30;
/// What fused attention is most used with.
const CARD_PAGE_TOKENS: u32 = 128;

pub enum Opened {
    Cpu(Box<Cpu>),
    Npu(Box<Ascend>),
}

/// What `--npu-unfused` can name.
pub fn fusion_names() -> impl Iterator<Item = &'static str> {
    Fusion::ALL.into_iter().map(Fusion::name)
}

/// Also fills in the limits of `request` that follow the card.
pub fn open(request: &mut LoadRequest, isa: Isa, order: &Order) -> Result<Opened> {
    let placement = request.placement.as_ref().context("the rank has no placement")?;
    let Some((index, npu)) = placement.card.zip(request.npu.as_ref()) else {
        return Ok(Opened::Cpu(open_cpu(request, placement, isa, order.experts)?.into()));
    };
    let card = Installation::open(order.experts.ranks > 1).and_then(|cann| cann.card(index));
    let card = match card {
        Err(Error::Unsupported(reason)) => refuse!("{reason}"),
        card => card?,
    };
    if !["Ascend910B", "Ascend910_93"].iter().any(|family| card.soc.starts_with(family)) {
        tracing::warn!("Card {index} is {}, but this back end is written for Atlas A2 and A3", card.soc);
    }
    let device = Ascend::new(&card, order.attention, options(npu))?.in_group(order.experts);
    follow_card(request, card.memory()?.total, order.attention.ranks);
    Ok(Opened::Npu(device.into()))
}

fn open_cpu(request: &LoadRequest, placement: &Placement, isa: Isa, share: Share) -> Result<Cpu> {
    let Placement { threads, crowded, memory_bytes, node, ref cpus, .. } = *placement;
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

fn options(npu: &Npu) -> Options {
    let is_named = |fusion: &Fusion| npu.unfused.iter().any(|name| name == "all" || name == fusion.name());
    Options {
        unfused: Fusion::ALL.into_iter().filter(is_named).collect(),
        weight_format: match &*npu.weight_format {
            "nz" => WeightFormat::Nz,
            "nd" => WeightFormat::Nd,
            _ => WeightFormat::Auto,
        },
        graphs: npu.graphs,
        memory_utilization: npu.memory_utilization,
    }
}

fn follow_card(request: &mut LoadRequest, card_bytes: u64, ranks: usize) {
    let (step_tokens, sequences) = if card_bytes <= SMALL_CARD_BYTES { (4096, 16) } else { (8192, 64) };
    let whole_prompt = request.max_sequence_tokens.filter(|_| request.whole_prompts).unwrap_or(0);
    request.page_tokens.get_or_insert(CARD_PAGE_TOKENS);
    request.max_step_tokens.get_or_insert(whole_prompt.max(step_tokens));
    request.max_sequences.get_or_insert(if ranks < 4 { sequences } else { 4 * sequences });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_the_card_and_flags_win() {
        let limits = |mut request: LoadRequest, gigabytes: u64, ranks| {
            follow_card(&mut request, gigabytes << 30, ranks);
            [request.page_tokens, request.max_step_tokens, request.max_sequences].map(Option::unwrap)
        };
        let none = LoadRequest::default;
        assert_eq!(limits(none(), 32, 2), [128, 4096, 16]);
        assert_eq!(limits(none(), 29, 4), [128, 4096, 64]);
        assert_eq!(limits(none(), 61, 1), [128, 8192, 64]);
        assert_eq!(limits(none(), 64, 8), [128, 8192, 256]);
        let (page_tokens, max_step_tokens, max_sequences) = (Some(16), Some(9), Some(3));
        assert_eq!(
            limits(LoadRequest { page_tokens, max_step_tokens, max_sequences, ..none() }, 64, 8),
            [16, 9, 3]
        );
        let whole = LoadRequest { whole_prompts: true, max_sequence_tokens: Some(9000), ..none() };
        assert_eq!(limits(whole, 32, 1)[1], 9000);
    }
}
