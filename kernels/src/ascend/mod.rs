//! The Ascend device: CANN's stock operators and HCCL, loaded at run time.
//!
//! Activations and the cache are BF16. An operation only queues work. A step's inputs go up in one
//! copy, and the host waits once, when it reads the logits.

mod attention;
mod batch;
mod calibrated;
pub mod cann;
mod deepseek;
mod graphs;
mod linear;
mod logits;
mod lora;
mod norm;
mod offload;
mod options;
mod pace;
mod rotary;
mod rows;
mod timeline;
mod weights;

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub use self::attention::Cache;
use self::batch::Inputs;
pub use self::batch::{Batch, Input, StepShape};
use self::cann::{Card, CardMemory, Communicator, Dtype, Pinned, Reduce, Stream, Tensor};
use self::graphs::Graphs;
pub use self::linear::{Embedding, Linear};
pub use self::norm::Norm;
pub use self::options::{Fusion, Options, WeightFormat};
pub use self::rows::Rows;
use self::timeline::Timeline;
use crate::{
    Attention, CacheShape, Decoding, Device, Logits, Matrix, Precision, Result, Rotary, Share, Span, Want,
};

pub struct Ascend {
    /// First, so that they are dropped before what they refer to.
    graphs: Graphs,
    communicator: Option<Communicator>,
    card: Rc<Card>,
    stream: Rc<Stream>,
    options: Options,
    share: Share,
    /// Among the ranks that it meets in collectives. It differs from the share for a lane.
    group: Share,
    /// The most rows that any lane has in the next pass.
    lane_rows: usize,
    inputs: Inputs,
    readback: Pinned,
    /// Of each `Rows` made so far.
    rows_bytes: Vec<usize>,
    /// 0, 1, 2 and so on in `f32`, as far as has been needed.
    counting: Tensor,
    timeline: Timeline,
}

impl Ascend {
    /// A rank that shares a model can load its part, but must [`Device::join`] before its first step.
    pub fn new(card: &Rc<Card>, share: Share, options: Options) -> Result<Self> {
        Ok(Self {
            graphs: Graphs::new(card)?,
            card: Rc::clone(card),
            stream: Rc::new(Stream::new(card)?),
            options: options.installed(),
            share,
            group: share,
            lane_rows: 0,
            communicator: None,
            inputs: Inputs::new(card)?,
            readback: Pinned::new(card, 0)?,
            rows_bytes: Vec::new(),
            counting: Tensor::new(card, Dtype::F32, &[0])?,
            timeline: Timeline::default(),
        })
    }

    /// The ranks that share the model, unless this one has it alone.
    fn peers(&self) -> Option<&Communicator> {
        (self.share.ranks > 1).then(|| self.communicator.as_ref().expect("a rank joins before it steps"))
    }

    /// `[len]`: the numbers from 0 on, in `f32`.
    fn counting(&mut self, len: usize) -> Result<Tensor> {
        if self.counting.elements() < len {
            let numbers: Vec<_> = (0..len.next_power_of_two()).map(|number| number as f32).collect();
            self.counting = Tensor::from_host(&self.card, Dtype::F32, &[numbers.len()], &numbers)?;
        }
        Ok(self.counting.front(&[len]))
    }
}

/// What the cache may have of a card's memory, if the card is to be no fuller than `utilization`.
fn usable_bytes(CardMemory { free, total }: CardMemory, utilization: f64) -> u64 {
    ((total as f64 * utilization) as u64).saturating_sub(total.saturating_sub(free))
}

impl Device for Ascend {
    type Rows = Rows;
    type Linear = Linear;
    type Embedding = Embedding;
    type Norm = Norm;
    type Rotary = Tensor;
    type Cache = Cache;
    type Batch = Batch;

    const EVERY_RANK_SAMPLES: bool = true;
    /// The largest default batch, so that its step waits once.
    const LOGIT_ROWS: usize = 256;

    fn describe(&self) -> String {
        format!("npu, card {} ({}), {}", self.card.index, self.card.soc, self.options)
    }

    fn share(&self) -> Share {
        self.share
    }

    fn free_bytes(&mut self) -> Result<u64> {
        self.finish()?;
        Ok(usable_bytes(self.card.memory()?, self.options.memory_utilization))
    }

    /// A gated layer holds twice its output in a temporary, and as much again is allowed for workspace.
    fn scratch_bytes(&self) -> u64 {
        let rows = self.rows_bytes.iter().sum::<usize>() + 3 * self.rows_bytes.iter().max().unwrap_or(&0);
        rows as u64 + if self.group.ranks > 1 { Communicator::bytes() } else { 0 }
    }

    fn page_bytes(&self, shape: &CacheShape) -> Result<u64> {
        attention::page_bytes(shape)
    }

    fn new_rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        self.rows_of(Dtype::Bf16, capacity, width)
    }

    fn new_angles(&mut self, capacity: usize, dim: usize) -> Result<Rows> {
        self.new_rows(2 * capacity, dim)
    }

    fn new_cache(&mut self, shape: &CacheShape, pages: usize) -> Result<Cache> {
        Cache::new(self, shape, pages)
    }

    fn load_linear(&mut self, parts: &[Matrix], precision: Precision) -> Result<Linear> {
        Linear::load(self, parts, precision)
    }

    fn load_gated(&mut self, gate: &Matrix, up: &Matrix, precision: Precision) -> Result<Linear> {
        Linear::load(self, &[gate.clone(), up.clone()], precision).map(Linear::gated)
    }

    fn load_embedding(&mut self, table: &Matrix, first: usize, precision: Precision) -> Result<Embedding> {
        Embedding::load(self, table, first, precision)
    }

    fn tied_head(&mut self, table: &Embedding) -> Result<Linear> {
        table.head(self)
    }

    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Norm> {
        Norm::load(&self.card, weights, epsilon)
    }

    fn shift_norm(&mut self, norm: &mut Norm, bias: &[f32]) -> Result<()> {
        norm.shift(&self.card, bias)
    }

    fn load_rotary(&mut self, rotary: &Rotary, positions: usize) -> Result<Tensor> {
        rotary::table(&self.card, rotary, positions.max(graphs::PADDING_TOKENS))
    }

    fn invite(&mut self) -> Result<Vec<u8>> {
        Communicator::root_info(&self.card)
    }

    fn join(&mut self, invitation: &[u8]) -> Result<()> {
        self.communicator = Some(Communicator::join(&self.card, self.group, invitation)?);
        Ok(())
    }

    fn least(&mut self, value: u32) -> Result<u32> {
        let Some(communicator) = &self.communicator else { return Ok(value) };
        let value = Tensor::from_host(&self.card, Dtype::I32, &[1], &[value.min(i32::MAX as u32)])?;
        communicator.all_reduce(&self.stream, &value, Reduce::Min)?;
        Ok(self.stream.read(&value)?[0])
    }

    fn start_capturing(&mut self, decoding: Decoding) -> Vec<usize> {
        if self.options.graphs { self.graphs.start(decoding) } else { Vec::new() }
    }

    fn keep_pace(&mut self, tokens: usize, _: usize) {
        self.lane_rows = tokens;
    }

    fn upload(&mut self, spans: &[Span], wanted: &[usize], batch: &mut Batch) -> Result<()> {
        self.upload_step(spans, wanted, batch)
    }

    fn run(
        &mut self,
        pass: usize,
        batch: &Batch,
        forward: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.run_or_replay(pass, batch, forward).inspect_err(|_| self.card.abandon())
    }

    fn finish(&mut self) -> Result<()> {
        self.stream.synchronize().and_then(|()| self.card.reclaim())
    }

    fn mark_time(&mut self) -> Result<()> {
        self.timeline.mark(&self.card, &self.stream)
    }

    fn take_intervals(&mut self) -> Result<Vec<Duration>> {
        self.timeline.take_intervals()
    }

    fn embed(&mut self, table: &Embedding, batch: &Batch, out: &mut Rows) -> Result<()> {
        let out = self.resize(out, batch.rows());
        if out.elements() == 0 { Ok(()) } else { table.look_up(&self.stream, batch, &out) }
    }

    fn angles(&mut self, table: &Tensor, batch: &Batch, out: &mut Rows) -> Result<()> {
        let out = self.resize(out, 2 * batch.rows()).split(0, &[2, batch.rows()]);
        self.stream.index_select(table, 1, &batch.positions(), &out)
    }

    fn add_norm(
        &mut self,
        norm: &Norm,
        residual: &mut Rows,
        delta: Option<&Rows>,
        out: &mut Rows,
    ) -> Result<()> {
        let (residual, out) = (residual.tensor(), self.resize(out, residual.len()));
        match delta {
            _ if out.elements() == 0 => Ok(()),
            Some(delta) => norm.add_and_apply(self, &delta.tensor(), &residual, &out),
            None => norm.apply(&self.stream, &residual, &out),
        }
    }

    fn linear(&mut self, layer: &Linear, input: &Rows, out: &mut Rows) -> Result<()> {
        let out = self.resize(out, input.len());
        if out.elements() == 0 { Ok(()) } else { layer.apply(self, &input.tensor(), &out) }
    }

    fn attention(
        &mut self,
        op: Attention<Rows, Norm, Batch>,
        cache: &mut Cache,
        out: &mut Rows,
    ) -> Result<()> {
        let out = self.resize(out, op.qkv.len());
        cache.attention(self, &op, &out)
    }

    fn keep_wanted(&mut self, rows: &mut Rows, batch: &Batch) -> Result<()> {
        let (wanted, all) = (batch.wanted(), rows.tensor());
        let kept = self.resize(rows, wanted.elements());
        if kept.elements() == 0 || kept.elements() == all.elements() {
            return Ok(());
        }
        let picked = self.stream.temp_like(&kept)?;
        self.stream.index_select(&all, 0, &wanted, &picked)?;
        self.stream.copy(&picked, &kept)
    }

    fn copy_rows(&mut self, from: &Rows, range: Range<usize>, out: &mut Rows) -> Result<()> {
        let out = self.resize(out, range.len());
        self.stream.copy(&from.tensor().narrow(0, range), &out)
    }

    fn set_deadline(&mut self, deadline: Instant) {
        self.card.set_deadline(deadline);
    }

    fn all_reduce(&mut self, rows: &mut Rows) -> Result<()> {
        let peers = self.peers().filter(|_| !rows.is_empty());
        peers.map_or(Ok(()), |peers| peers.all_reduce(&self.stream, &rows.tensor(), Reduce::Sum))
    }

    fn broadcast(&mut self, values: &mut [u32]) -> Result<()> {
        let Some(peers) = self.peers().filter(|_| !values.is_empty()) else { return Ok(()) };
        let shared = self.stream.temp(Dtype::I32, &[values.len()])?;
        self.stream.synchronize().and_then(|()| shared.write(values))?;
        peers.broadcast(&self.stream, &shared)?;
        values.copy_from_slice(bytemuck::cast_slice(self.stream.receive(&shared, &mut self.readback)?));
        Ok(())
    }

    fn read_logits(
        &mut self,
        part: &Rows,
        vocab: usize,
        wants: &[Want],
        read: impl FnMut(usize, Logits),
    ) -> Result<()> {
        logits::read(self, &part.tensor(), vocab, wants, read)
    }

    fn read_row(&mut self, rows: &Rows, row: usize, out: &mut [f32]) -> Result<()> {
        let row = self.stream.converted(&rows.tensor().select(0, row), Dtype::F32)?;
        out.copy_from_slice(&self.stream.read(&row)?);
        Ok(())
    }
}
