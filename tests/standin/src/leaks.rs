//! Reports what a caller never released.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use crate::aclnn::{executor, objects};
use crate::handles::Sweep;
use crate::runtime::{event, graph, memory, pinned, stream};
use crate::settings::SETTINGS;
use crate::{hccl, journal};

/// Releases and reports what is left of one card, or of all.
pub fn sweep(card: Option<usize>) {
    let tables: [&dyn Sweep; 11] = [
        &executor::EXECUTORS,
        &objects::TENSORS,
        &objects::LISTS,
        &objects::SCALARS,
        &objects::ARRAYS,
        &hccl::COMMUNICATORS,
        &graph::GRAPHS,
        &event::EVENTS,
        &stream::STREAMS,
        &memory::BLOCKS,
        &pinned::BUFFERS,
    ];
    let mut counts = BTreeMap::new();
    for leak in tables.iter().flat_map(|table| table.sweep(card)) {
        *counts.entry(leak).or_insert(0) += 1;
    }
    for ((card, kind), count) in counts {
        let line = format!("card {}: {count} {kind}", journal::card_name(card));
        journal::log("WARNING", &format!("leaked on {line}"));
        if let Some(path) = &SETTINGS.leak_log {
            journal::append(path, &line);
        }
    }
}

pub fn sweep_at_exit() {
    extern "C" fn sweep_all() {
        sweep(None);
    }
    // SAFETY: the handler takes no arguments, and libc runs it before this library is unloaded.
    unsafe { libc::atexit(sweep_all) };
}
