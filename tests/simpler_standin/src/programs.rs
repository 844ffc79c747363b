//! The three programs: what each takes, what it must be given, and what it asks of the rings.

use std::collections::{HashMap, HashSet};
use std::slice;

use crate::faults;
use crate::model::{Bf16, Model, Row};
use crate::wire::{Program, Rings, Tensor};

pub trait Element {
    const DTYPE: u8;
}
impl Element for f32 {
    const DTYPE: u8 = 0;
}
impl Element for i32 {
    const DTYPE: u8 = 2;
}
impl Element for Bf16 {
    const DTYPE: u8 = 6;
}

/// A run's tensors, by the names that the program gives their positions.
#[derive(Default)]
pub struct Arguments<'a>(HashMap<&'a str, (&'a Tensor, *mut u8)>);

impl<'a> Arguments<'a> {
    /// # Safety
    /// The tensor's bytes are at `start`, aligned, for `'a`.
    pub unsafe fn insert(&mut self, name: &'a str, tensor: &'a Tensor, start: *mut u8) {
        let is_apart = |&(other, at): &(&Tensor, *mut u8)| {
            start.addr() + tensor.bytes <= at.addr() || at.addr() + other.bytes <= start.addr()
        };
        assert!(self.0.values().all(is_apart), "{name} overlaps another argument");
        assert!(tensor.on_device || tensor.bytes < 1 << 20, "{name} is too large to upload for each run");
        self.0.insert(name, (tensor, start));
    }

    pub fn rows(&self, name: &str) -> usize {
        self.0[name].0.shape[0]
    }

    pub fn take<T: Element>(&mut self, name: &str, shape: &[usize]) -> &'a mut [T] {
        let (tensor, start) = self.0.remove(name).unwrap_or_else(|| panic!("there is no {name}"));
        assert_eq!((tensor.dtype, &tensor.shape[..]), (T::DTYPE, shape), "the type and shape of {name}");
        // SAFETY: see `insert`. No other argument overlaps it, and it is taken once.
        unsafe { slice::from_raw_parts_mut(start.cast(), shape.iter().product()) }
    }
}

/// Runs a program. The error is the runtime's code.
pub fn run(program: &Program, arguments: Arguments, rings: Rings) -> Result<(), i32> {
    match program.name.as_str() {
        "prefill_fwd" => prefill(program, arguments, rings),
        "decode_fwd" => decode(program, arguments, rings),
        "topk_select_fwd" => top_k(program, arguments),
        other => panic!("there is no program {other}"),
    }
}

fn prefill(program: &Program, mut arguments: Arguments, rings: Rings) -> Result<(), i32> {
    let count = arguments.rows("input_ids");
    let batch = arguments.rows("seq_lens");
    assert!(batch <= program.size("BATCH_PAD"), "a prefill of {batch} rows");
    let tokens = arguments.take::<i32>("input_ids", &[count]);
    let [lens, offsets] = ["chunk_lens", "chunk_offsets"].map(|name| &*arguments.take::<i32>(name, &[batch]));
    let mut chunks = Vec::new();
    let mut next = 0;
    for (&len, &offset) in lens.iter().zip(offsets) {
        assert_eq!(offset as usize, next, "chunks are packed in order");
        chunks.push(&tokens[next..][..len as usize]);
        next += len as usize;
    }
    assert_eq!(next, count, "the chunks' lengths sum to the tokens");
    forward(program, &mut arguments, &chunks, rings).map(drop)
}

fn decode(program: &Program, mut arguments: Arguments, rings: Rings) -> Result<(), i32> {
    let batch = arguments.rows("seq_lens");
    let width = program.size("SAMPLED_IDS_PAD");
    let [inputs, outputs] =
        ["sampled_ids_in", "sampled_ids_out"].map(|name| arguments.take(name, &[batch, width]));
    assert!(inputs.chunks(width).all(|row| row[1..].iter().all(|&id| id == 0)), "the padding of the ids");
    arguments.take::<Bf16>("next_hidden", &[batch, program.size("HIDDEN")]);
    let chunks: Vec<&[i32]> = inputs.chunks(width).map(|row| &row[..1]).collect();
    let logits = forward(program, &mut arguments, &chunks, rings)?;
    for (row, output) in logits.chunks(program.size("VOCAB")).zip(outputs.chunks_mut(width)) {
        output[0] = ranked(&row[..program.size("REAL_VOCAB")])[0];
    }
    Ok(())
}

fn top_k(program: &Program, mut arguments: Arguments) -> Result<(), i32> {
    let [batch, vocab, real_vocab, width] =
        ["BATCH_PAD", "VOCAB", "REAL_VOCAB", "TOPK"].map(|c| program.size(c));
    let logits = arguments.take::<f32>("logits", &[batch, vocab]);
    let &mut [active, k] = arguments.take::<i32>("sampling_control", &[2]) else { unreachable!() };
    let values = arguments.take::<f32>("topk_values", &[batch, width]);
    let indices = arguments.take::<i32>("topk_indices", &[batch, width]);
    assert!((1..=batch).contains(&(active as usize)) && (1..=width).contains(&(k as usize)));
    faults::record(&program.name, &format!(r#""rows": {active}, "k": {k}"#));
    if let Some(code) = faults::due(&program.name, &[]) {
        return Err(code);
    }

    values.fill(f32::MIN);
    indices.fill(0);
    for (row, logits) in logits.chunks(vocab).take(active as usize).enumerate() {
        let best = ranked(&logits[..real_vocab]).into_iter().take(if k == 1 { 1 } else { width });
        for (at, id) in (row * width..).zip(best) {
            // A card may sort NaN after the padding, and then returns the padding.
            if !logits[id as usize].is_nan() {
                (values[at], indices[at]) = (logits[id as usize], id);
            }
        }
    }
    Ok(())
}

/// Returns the token ids, best first. The lowest wins a tie.
fn ranked(logits: &[f32]) -> Vec<i32> {
    let mut ids: Vec<_> = (0..logits.len() as i32).collect();
    ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    ids
}

/// Does what prefill and decode share, and returns the logits.
fn forward<'a>(
    program: &Program,
    arguments: &mut Arguments<'a>,
    chunks: &[&[i32]],
    rings: Rings,
) -> Result<&'a [f32], i32> {
    let batch = chunks.len();
    let tokens = chunks.concat();
    let page = program.size("BLOCK_SIZE");
    let lens = arguments.take::<i32>("seq_lens", &[batch]);
    let stride = arguments.rows("block_table") / batch;
    let tables = arguments.take::<i32>("block_table", &[batch * stride]);
    let mut slots = arguments.take::<i32>("slot_mapping", &[tokens.len()]).iter();
    let out = arguments.take::<f32>("out", &[batch, program.size("VOCAB")]);
    let mut model = Model::new(program, arguments);

    let counts: Vec<_> = chunks.iter().map(|chunk| chunk.len()).collect();
    faults::record(&program.name, &format!(r#""seq_lens": {lens:?}, "chunk_lens": {counts:?}"#));
    assert!(
        tokens.iter().all(|&id| (id as usize) < program.size("REAL_VOCAB")),
        "a token id is out of range"
    );
    assert!(tables.iter().all(|&page| (page as usize) < model.pages), "a page is outside the pool");
    claim_rings(program, &counts, rings)?;
    if let Some(code) = faults::due(&program.name, &tokens) {
        return Err(code);
    }

    let mut written = HashSet::new();
    let rows = chunks.iter().zip(lens).zip(tables.chunks(stride)).zip(out.chunks_mut(program.size("VOCAB")));
    for (((&chunk, &mut len), table), out) in rows.filter(|(((chunk, _), _), _)| !chunk.is_empty()) {
        let len = len as usize;
        assert!((chunk.len()..=program.size("MAX_SEQ")).contains(&len), "a sequence of {len} tokens");
        for position in len - chunk.len()..len {
            let slot = table[position / page] * page as i32 + (position % page) as i32;
            assert_eq!(slots.next(), Some(&slot), "the slot of position {position}");
        }
        // A page that is in a row twice, or that two rows write, leaves the result undefined. A warm-up may
        // do that, so save it the time.
        let pages = &table[..len.div_ceil(page)];
        let is_undefined =
            HashSet::<_>::from_iter(pages).len() < pages.len() || !written.insert(pages.last());
        let (tokens, first_position) =
            if is_undefined { (&chunk[..1], 0) } else { (chunk, len - chunk.len()) };
        model.run(&Row { tokens, first_position, pages }, out);
    }
    Ok(out)
}

/// The amounts are made up, but grow as the real programs' do: with the rows, and with the 128-token
/// windows of the longest chunk. Only the third ring is used.
fn claim_rings(program: &Program, chunk_lens: &[usize], rings: Rings) -> Result<(), i32> {
    let windows = chunk_lens.len() * chunk_lens.iter().max().map_or(0, |len| len.div_ceil(128));
    let tasks = windows * program.size("NUM_LAYERS");
    let needs = [
        (-2, "heap", windows * program.size("HIDDEN") * 64, rings.heap[2]),
        (-3, "task window", tasks, rings.task_window[2]),
        (-4, "dependency pool", tasks, rings.dep_pool[2]),
    ];
    needs.into_iter().find(|&(.., needed, size)| needed as u64 > size).map_or(
        Ok(()),
        |(code, ring, needed, size)| {
            eprintln!("error detail: the {ring} of {size} is exhausted; {needed} is needed");
            Err(code)
        },
    )
}
