//! The usual executor: a model running on a device, with sampling on the host.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use pypto_kernels::{Device, Error};
use pypto_proto::kernel_timing::Kernel;
use pypto_proto::speculation::Method;
use pypto_proto::{AdapterChanges, Description, Speculation, Step, StepResult, Work, WorkResult, Workload};

use super::Executor;
use super::predict::Prediction;
use super::sequences::Sequences;
use crate::sampler::Sampler;
use crate::stopwatch::Stopwatch;

/// A forward pass has more operations if a row has an adapter. Draft passes are numbered from 1.
const BASE_PASS: usize = 0;
const ADAPTED_PASS: usize = usize::MAX;

/// An architecture, with its weights and cache on a device.
pub trait Model<D: Device> {
    /// Runs a batch, and keeps the final states of its wanted rows. It is a pass of [`Device::run`].
    fn forward(&mut self, device: &mut D, batch: &D::Batch) -> pypto_kernels::Result<()>;
    /// The same for its draft layer, whose rows take the states of the pass before: all those of a forward
    /// pass, or the wanted ones of a draft.
    fn draft(&mut self, _device: &mut D, _batch: &D::Batch) -> pypto_kernels::Result<()> {
        Err(Error::Unsupported("the model has no draft layer".into()))
    }
    /// This rank's part of the logits, for up to [`Device::LOGIT_ROWS`] of the rows that were kept.
    fn logits(&mut self, device: &mut D, rows: Range<usize>) -> pypto_kernels::Result<&D::Rows>;
    /// The same after a draft pass.
    fn draft_logits(&mut self, device: &mut D, rows: Range<usize>) -> pypto_kernels::Result<&D::Rows> {
        self.logits(device, rows)
    }

    /// All the memory of its cache, in an order that does not change.
    fn cache(&mut self) -> Vec<D::Pages<'_>>;

    fn forget_adapters(&mut self) {}
    fn change_adapters(&mut self, _device: &mut D, _changes: AdapterChanges) -> Result<()> {
        bail!("the model takes no adapters")
    }
    /// Before a batch is uploaded: each row's adapter slot, and the rows that are wanted.
    fn assign_adapters(&mut self, _device: &mut D, _slots: &[Option<usize>], _wanted: &[usize]) {}
}

pub struct OnDevice<D: Device, M> {
    pub(super) device: D,
    pub(super) model: M,
    pub(super) limits: Description,
    pub(super) batch: D::Batch,
    pub(super) sequences: Sequences,
    pub(super) sampler: Sampler,
    pub(super) host_pages: Option<D::HostPages>,
    /// It has none while it sleeps.
    pub(super) has_cache: bool,
    speculation: Option<Speculation>,
}

/// A sequence's rows in a step, drafts included.
pub struct Run {
    pub sequence: u64,
    pub positions: Range<usize>,
    drafts: usize,
}

impl<D: Device, M: Model<D>> OnDevice<D, M> {
    pub fn new(
        device: D,
        model: M,
        sampler: Sampler,
        limits: Description,
        speculation: Option<Speculation>,
    ) -> Self {
        let (batch, sequences) = Default::default();
        Self {
            device,
            model,
            limits,
            batch,
            sequences,
            sampler,
            host_pages: None,
            has_cache: true,
            speculation,
        }
    }

    pub fn into_parts(self) -> (D, M) {
        (self.device, self.model)
    }

    pub(super) fn keep_pace(&mut self, busiest: Option<Workload>) {
        if let Some(Workload { tokens, sequences }) = busiest {
            self.device.keep_pace(tokens as usize, sequences as usize);
        }
    }

    fn begin(&mut self, work: &Work) -> Run {
        let (allowed, speculation) = (work.drafts as usize, self.speculation);
        let sequence = &mut self.sequences[work.sequence];
        if let Some(ngram) =
            speculation.filter(|speculation| speculation.method() == Method::Ngram && allowed > 0)
        {
            sequence.look_up(ngram.shortest_match as usize..=ngram.longest_match as usize, allowed);
        }
        let (positions, drafts) = sequence.begin(work.tokens as usize, allowed);
        Run { sequence: work.sequence, positions, drafts }
    }

    fn forward(&mut self, runs: &[Run]) -> Result<Vec<Prediction>> {
        let (mut spans, mut rows, mut predictions) = (Vec::new(), Vec::new(), Vec::new());
        let mut slots = Vec::new();
        for (work, run) in runs.iter().enumerate() {
            let sequence = &self.sequences[run.sequence];
            for (row, position) in (slots.len()..).zip(run.positions.start + 1..=run.positions.end) {
                if sequence.needs(position) {
                    rows.push(row);
                    predictions.push(Prediction { work, position, want: sequence.want(position) });
                }
            }
            slots.extend(run.positions.clone().map(|_| sequence.adapter_slot));
            spans.push(sequence.span(&run.positions));
        }
        self.model.assign_adapters(&mut self.device, &slots, &rows);
        self.device.upload(&spans, &rows, &mut self.batch)?;
        let pass = if slots.iter().any(Option::is_some) { ADAPTED_PASS } else { BASE_PASS };
        self.device.run(pass, &self.batch, |device| self.model.forward(device, &self.batch))?;
        Ok(predictions)
    }

    fn compute(&mut self, step: Step) -> Result<StepResult> {
        let (busiest, timed) = (step.busiest, step.timed());
        let work = self.sequences.apply(step, &self.limits, &mut self.sampler)?;
        let runs: Vec<_> = work.iter().map(|work| self.begin(work)).collect();
        if runs.is_empty() && busiest.is_none_or(|busiest| busiest.tokens == 0) {
            return Ok(StepResult::default());
        }
        self.keep_pace(busiest);
        let mut watch = Stopwatch::start_on(&mut self.device, timed)?;
        let predictions = self.forward(&runs)?;
        watch.lap_on(&mut self.device, Kernel::Forward)?;
        let result = |run: &Run| WorkResult {
            sequence: run.sequence,
            drafted: run.drafts as u32,
            ..WorkResult::default()
        };
        let mut results: Vec<_> = runs.iter().map(result).collect();
        self.predict(&predictions, &mut results)?;
        watch.lap_on(&mut self.device, Kernel::Sample)?;
        if self.speculation.is_some_and(|speculation| speculation.method() == Method::Mtp) {
            self.draft(&runs, busiest)?;
            watch.lap_on(&mut self.device, Kernel::Draft)?;
        }
        self.device.finish()?;
        for result in &mut results {
            result.computed_tokens = self.sequences[result.sequence].computed() as u32;
        }
        let results = if self.device.share().leads() { results } else { Vec::new() };
        Ok(StepResult { results, timing: watch.read_on(&mut self.device)?, has_moved: false })
    }
}

impl<D: Device, M: Model<D>> Executor for OnDevice<D, M> {
    fn step(&mut self, mut step: Step) -> Result<StepResult> {
        self.device.set_deadline(Instant::now() + Duration::from_millis(step.timeout_ms));
        if let Some(residence) = step.residence {
            return self.reside(residence).map(|()| StepResult { has_moved: true, ..StepResult::default() });
        }
        ensure!(self.has_cache, "the worker is asleep");
        if let Some(changes) = step.adapters.take() {
            self.model.change_adapters(&mut self.device, changes)?;
        }
        if let Some(copies) = &step.copies {
            self.begin_copies(copies)?;
        }
        let result = self.compute(step)?;
        self.finish_copies().map(|()| result)
    }
}
