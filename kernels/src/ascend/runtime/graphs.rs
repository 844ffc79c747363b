//! Decode steps as graphs, whatever the model.
//!
//! A decode step is padded to one of a few shapes. The first step of a shape runs eagerly, which loads
//! its kernels and sizes its scratch memory, and is then recorded. Later ones are replays. If recording
//! fails, the shapes that have no graph go on running eagerly.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use super::batch::Batch;
use super::bucket::{BUCKET_STEP, Bucket, MAX_BUCKET_SPANS, MAX_SPAN_TOKENS, PADDING_TOKENS};
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Card, Graph, Stream, TaskGroup};
use crate::ops::device::Span;
use crate::ops::runtime::{DecodeLimits, PassKind, Runtime};

/// Each graph takes some of the card's streams.
const MAX_GRAPHS: usize = 128;

type Launch = Box<dyn Fn(&Stream, &Batch) -> Result<()>>;

/// What a replay must do on the host.
#[derive(Default)]
struct ReplayEffects {
    updates: Vec<(TaskGroup, Launch)>,
    /// The row counts that the pass sets, and their values after it.
    lengths: Vec<(Rc<Cell<usize>>, usize)>,
}

impl ReplayEffects {
    fn set_lengths(&self) {
        self.lengths.iter().for_each(|(length, value)| length.set(*value));
    }
}

pub struct Graphs {
    /// The graphs, by pass and bucket.
    recorded: HashMap<(PassKind, Bucket), (Graph, ReplayEffects)>,
    recording: Option<ReplayEffects>,
    /// The limits are set when capture starts.
    limits: Option<DecodeLimits>,
    has_failed: bool,
    /// Some operator's cost grows with the `max_seq_len`, so a graph is recorded for each doubling of it.
    pub follow_max_seq_len: bool,
    /// With LoRA, a DP rank whose rows have adapters runs another pass than a rank whose rows have none.
    pub passes_may_differ: bool,
    /// Updates are queued here, while the replay runs on the main stream.
    side: Stream,
}

impl Graphs {
    pub fn new(card: &Rc<Card>) -> Result<Self> {
        Ok(Self {
            recorded: HashMap::new(),
            recording: None,
            limits: None,
            has_failed: false,
            follow_max_seq_len: false,
            passes_may_differ: false,
            side: Stream::new(card)?,
        })
    }

    /// Returns the span counts of the buckets, largest first.
    pub fn start(&mut self, limits: DecodeLimits) -> Vec<usize> {
        let limits =
            *self.limits.insert(DecodeLimits { sequences: limits.sequences.min(MAX_BUCKET_SPANS), ..limits });
        let mut sizes: Vec<_> =
            (1..=limits.sequences).rev().map(|spans| bucket_size(spans, limits)).collect();
        sizes.dedup();
        sizes
    }

    pub fn is_on(&self) -> bool {
        self.limits.is_some() && !(self.has_failed && self.recorded.is_empty())
    }

    /// The shape to pad a step to, if it is a decode step. All ranks come to the same answer.
    pub fn bucket(&self, spans: &[Span], wanted: usize, max_seq_len: usize) -> Option<Bucket> {
        let limits = self.limits.filter(|_| self.is_on())?;
        let size = bucket_size(spans.len(), limits);
        let span_tokens = spans.first()?.tokens.len();
        let is_decode = spans.iter().all(|span| span.tokens.len() == span_tokens)
            && span_tokens <= limits.span_tokens.min(MAX_SPAN_TOKENS)
            && [spans.len(), spans.len() * span_tokens].contains(&wanted);
        let fits = spans.len() <= size
            && size * span_tokens <= limits.step_tokens
            && max_seq_len <= limits.sequence_tokens;
        let max_seq_len = if self.follow_max_seq_len { max_seq_len.next_power_of_two() } else { usize::MAX };
        let max_seq_len = max_seq_len.min(limits.sequence_tokens).max(PADDING_TOKENS);
        (is_decode && fits).then_some(Bucket {
            spans: size,
            span_tokens,
            span_wanted: wanted / spans.len(),
            max_seq_len,
        })
    }

    /// Drops all graphs, because memory that they read has moved. They are recorded again as they are needed.
    pub fn forget(&mut self) {
        self.recorded.clear();
    }

    /// Notes a row count that is about to change. A pass is recorded right after it has run, so the first
    /// value seen is the one that it ends with.
    pub fn note_length(&mut self, length: &Rc<Cell<usize>>) {
        if let Some(ReplayEffects { lengths, .. }) = &mut self.recording
            && !lengths.iter().any(|(known, _)| Rc::ptr_eq(known, length))
        {
            lengths.push((Rc::clone(length), length.get()));
        }
    }
}

fn bucket_size(spans: usize, limits: DecodeLimits) -> usize {
    spans.next_power_of_two().min(spans.next_multiple_of(BUCKET_STEP)).min(limits.sequences)
}

impl Ascend {
    pub fn graph_count(&self) -> usize {
        self.graphs.recorded.len()
    }

    pub(super) fn run_or_replay(
        &mut self,
        pass: PassKind,
        batch: &Batch,
        mut forward: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let Some(bucket) = batch.bucket else { return forward(self) };
        if !self.all_run_pass(pass)? {
            return forward(self);
        }
        if let Some((graph, effects)) = self.graphs.recorded.get(&(pass, bucket)) {
            graph.replay(&self.stream)?;
            effects.set_lengths();
            let side = &self.graphs.side;
            return effects
                .updates
                .iter()
                .try_for_each(|(group, launch)| group.update(side, || launch(side, batch)));
        }
        forward(self)?;
        if self.graphs.has_failed || self.graphs.recorded.len() == MAX_GRAPHS {
            return Ok(());
        }

        self.finish()?;
        self.graphs.recording = Some(ReplayEffects::default());
        let graph = Graph::capture(&Rc::clone(&self.stream), || forward(self));
        let effects = self.graphs.recording.take().expect("it was set above");
        effects.set_lengths();
        // A replayed collective may not pair with an eager one, so all ranks keep a graph or none does.
        let everywhere = self.all_reduce_min(graph.is_ok().into())? == 1;
        match graph {
            Ok(graph) if everywhere => drop(self.graphs.recorded.insert((pass, bucket), (graph, effects))),
            failed => {
                let reason = failed.err().map_or("another rank could not".into(), |error| error.to_string());
                tracing::warn!(
                    "Cannot capture a step of {} sequences, so steps with no graph run eagerly: {reason}",
                    bucket.spans
                );
                self.graphs.has_failed = true;
            }
        }
        Ok(())
    }

    /// Launches one operator whose host arguments come from the batch. A graph calls `launch` again
    /// before each replay, so the temporaries that it holds must be [`crate::ascend::cann::Tensor::unleased`].
    pub(in crate::ascend) fn launch_per_step(
        &mut self,
        batch: &Batch,
        launch: impl Fn(&Stream, &Batch) -> Result<()> + 'static,
    ) -> Result<()> {
        let Some(effects) = &mut self.graphs.recording else { return launch(&self.stream, batch) };
        let group = TaskGroup::capture(&self.stream, || launch(&self.stream, batch))?;
        effects.updates.push((group, Box::new(launch)));
        Ok(())
    }
}
