//! The seam between a model and the hardware.
//!
//! A model is written once against [`Device`]. The operations are whole ones, as an accelerator's
//! operator library has them, and they write into buffers that the caller made at start-up.
//! Every type behind the seam is opaque, so each device chooses its own layouts and number formats.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::Matrix;
use crate::offload::{Offload, Paged};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model or a setting asks for something that this device cannot do.
    #[error("{0}")]
    Unsupported(String),
    #[error("cannot reserve {bytes} bytes of memory")]
    OutOfMemory { bytes: usize, source: std::io::Error },
    /// `rank` is counted within the group.
    #[error("another rank did not join a collective before the step's deadline")]
    Absent { rank: Option<usize> },
    #[error(transparent)]
    Ascend(#[from] crate::ascend::cann::Failure),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// The number format in which weights or cached keys and values are held and multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Float32,
    Bfloat16,
    /// W8A8: a scale for each output channel of the weights, and one for each token of the input.
    Int8,
}

impl Precision {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Bfloat16 => 2,
            Self::Int8 => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`. Consecutive query heads share one key-value head.
    pub key_value: usize,
    pub dim: usize,
}

/// One rank's place among those that share a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub rank: usize,
    pub ranks: usize,
}

impl Share {
    pub const WHOLE: Self = Self { rank: 0, ranks: 1 };

    /// This rank's part of `len` things. Parts differ in length by one at most.
    pub fn of(self, len: usize) -> Range<usize> {
        len * self.rank / self.ranks..len * (self.rank + 1) / self.ranks
    }

    /// The first rank answers for the group.
    pub fn leads(self) -> bool {
        self.rank == 0
    }
}

/// One group of the paged key-value cache.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    /// Which of a span's page tables addresses this cache.
    pub group: usize,
    pub layers: usize,
    pub heads: Heads,
    pub page_tokens: usize,
    pub precision: Precision,
}

/// Rotary position embedding. Channel `i` of a head pairs with channel `i + dim / 2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Radians per position, for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub scale: f32,
}

/// One sequence's consecutive rows in a step.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub tokens: &'a [u32],
    /// The position of the first token. The cache holds everything before it.
    pub position: usize,
    /// A page table for each cache group.
    pub pages: &'a [Vec<u32>],
}

/// The inputs of [`Device::attention`] for one layer.
pub struct Attention<'a, Rows, Norm, Batch> {
    pub layer: usize,
    /// `[rows, (query + 2 * key_value) * dim]`: queries, then keys, then values.
    pub qkv: &'a Rows,
    /// Norms over each query head and each key head, applied before the rotation.
    pub head_norms: Option<(&'a Norm, &'a Norm)>,
    /// From [`Device::angles`].
    pub angles: &'a Rows,
    pub batch: &'a Batch,
    /// Only the batch's wanted rows of the output will be read, so a device may leave out the others.
    pub wanted_only: bool,
}

/// What sampling needs of one row of logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// This many of the largest, and at least one.
    Best(usize),
    All,
}

impl Want {
    /// Asking for more brings back the whole row.
    pub const MAX_BEST: usize = 256;
}

/// What came back of one row.
pub struct Logits<'a> {
    /// Tokens and their logits, largest first: as many as were wanted, or one if `all` is there.
    pub best: &'a [(u32, f32)],
    /// A device may give this even if it was not wanted.
    pub all: Option<&'a [f32]>,
}

/// The limits of the decode steps to come: those whose spans are equally long, with every row wanted.
#[derive(Clone, Copy, Debug)]
pub struct Decoding {
    pub sequences: usize,
    /// More than 1 when drafts are verified.
    pub span_tokens: usize,
    pub step_tokens: usize,
    pub sequence_tokens: usize,
}

/// Loads weights and runs operations on them. One thread drives a device.
///
/// An operation sets its output's row count from its input's. It may only queue its work, and then a
/// fault shows when something is read back, or in [`Self::finish`].
pub trait Device: Offload {
    /// Activations: a row for each token.
    type Rows;
    type Linear;
    type Embedding;
    type Norm;
    type Rotary;
    type Cache: Paged<Self>;
    /// A step's tokens, positions and page tables, where the device can read them.
    type Batch: Default;

    /// Whether [`Self::read_logits`] serves every rank alike, so that they can draw the same tokens with
    /// no [`Self::broadcast`]. If not, it serves the first alone.
    const EVERY_RANK_SAMPLES: bool = false;
    /// Logits are made and read this many rows at a time, since a row can be 600 KB.
    const LOGIT_ROWS: usize;

    /// A few words for the log.
    fn describe(&self) -> String;
    /// Among the ranks that have the same rows. A lane is alone in that.
    fn share(&self) -> Share;
    /// Memory that this rank may take.
    fn free_bytes(&mut self) -> Result<u64>;
    /// Memory behind the `Rows` made so far, with the device's own workspace for them.
    fn scratch_bytes(&self) -> u64;
    fn page_bytes(&self, shape: &CacheShape) -> Result<u64>;

    fn new_rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows>;
    /// Rows for [`Self::angles`], for heads of `dim` channels.
    fn new_angles(&mut self, capacity: usize, dim: usize) -> Result<Self::Rows> {
        self.new_rows(capacity, dim)
    }
    fn new_cache(&mut self, shape: &CacheShape, pages: usize) -> Result<Self::Cache>;

    /// One layer whose outputs are those of `parts`, side by side.
    fn load_linear(&mut self, parts: &[Matrix], precision: Precision) -> Result<Self::Linear>;
    /// One layer that computes `silu(gate · x) ⊙ (up · x)`.
    fn load_gated(&mut self, gate: &Matrix, up: &Matrix, precision: Precision) -> Result<Self::Linear>;
    /// `table` has the rows from token `first` on. Any other token embeds as zeros.
    fn load_embedding(
        &mut self,
        table: &Matrix,
        first: usize,
        precision: Precision,
    ) -> Result<Self::Embedding>;
    /// The output head that shares the weights of `table`.
    fn tied_head(&mut self, table: &Self::Embedding) -> Result<Self::Linear>;
    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Self::Norm>;
    /// Has a norm add `bias` to its result. Smoothed checkpoints need that.
    fn shift_norm(&mut self, norm: &mut Self::Norm, bias: &[f32]) -> Result<()>;
    /// No span will go past `positions`.
    fn load_rotary(&mut self, rotary: &Rotary, positions: usize) -> Result<Self::Rotary>;

    /// On a group's first rank: what all its ranks need to [`Self::join`], if anything.
    fn invite(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
    /// Meets the group's other ranks, once all have loaded.
    fn join(&mut self, _invitation: &[u8]) -> Result<()> {
        Ok(())
    }
    /// The least `value` among the ranks that have joined, for a device that runs steps of its own at
    /// start-up, since they must be the same on all.
    fn least(&mut self, value: u32) -> Result<u32> {
        Ok(value)
    }
    /// From now on, [`Self::run`] may record decode steps. Returns the numbers of sequences to try it
    /// with at start-up, so that no request waits for that.
    fn start_capturing(&mut self, _decoding: Decoding) -> Vec<usize> {
        Vec::new()
    }

    /// Among lanes, this comes before each upload, with the most that any of them has. A lane with nothing
    /// to do uploads no spans.
    fn keep_pace(&mut self, _tokens: usize, _sequences: usize) {}
    /// Starts a step. Its rows are the tokens of `spans`, in order, and perhaps some padding after them.
    /// No two spans write to one page. The `wanted` rows, strictly increasing, will be needed for logits.
    fn upload(&mut self, spans: &[Span], wanted: &[usize], batch: &mut Self::Batch) -> Result<()>;
    /// Does the operations that `forward` calls. A device may record them, by calling it a second time,
    /// and later replay them without calling it. So for one `pass`, which tells a step's passes apart,
    /// they must be the same for all batches, and read nothing back.
    fn run(
        &mut self,
        _pass: usize,
        _batch: &Self::Batch,
        mut forward: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        forward(self)
    }
    /// Waits for any work that is still queued.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
    /// Has the device note the time at which it gets here in its queue.
    fn mark_time(&mut self) -> Result<()> {
        Ok(())
    }
    /// After [`Self::finish`]: the time from each mark to the next. A device with no queue gives none, since
    /// its times are the host's.
    fn take_intervals(&mut self) -> Result<Vec<Duration>> {
        Ok(Vec::new())
    }

    fn embed(&mut self, table: &Self::Embedding, batch: &Self::Batch, out: &mut Self::Rows) -> Result<()>;
    /// The cosines, then the sines, for each row's position.
    fn angles(&mut self, rotary: &Self::Rotary, batch: &Self::Batch, out: &mut Self::Rows) -> Result<()>;
    /// `residual += delta`, then `out = rms_norm(residual)`.
    fn add_norm(
        &mut self,
        norm: &Self::Norm,
        residual: &mut Self::Rows,
        delta: Option<&Self::Rows>,
        out: &mut Self::Rows,
    ) -> Result<()>;
    fn linear(&mut self, layer: &Self::Linear, input: &Self::Rows, out: &mut Self::Rows) -> Result<()>;
    /// Rotates queries and keys, adds the step's keys and values to the cache, and attends causally.
    fn attention(
        &mut self,
        op: Attention<Self::Rows, Self::Norm, Self::Batch>,
        cache: &mut Self::Cache,
        out: &mut Self::Rows,
    ) -> Result<()>;
    /// Drops every row but the batch's wanted ones.
    fn keep_wanted(&mut self, rows: &mut Self::Rows, batch: &Self::Batch) -> Result<()>;
    fn copy_rows(&mut self, from: &Self::Rows, range: Range<usize>, out: &mut Self::Rows) -> Result<()>;

    /// A wait for the device or for other ranks fails at `deadline`, or as much later as the process is paused.
    /// All ranks call the same collectives in the same order. A rank alone is a group of one.
    fn set_deadline(&mut self, deadline: Instant);
    /// Replaces `rows` with their sum over the ranks.
    fn all_reduce(&mut self, rows: &mut Self::Rows) -> Result<()>;
    /// Gives every rank the first rank's `values`.
    fn broadcast(&mut self, values: &mut [u32]) -> Result<()>;

    /// Calls `read` with each row's number and logits, in order. `part` has this rank's [`Share::of`] the
    /// vocabulary, in a row for each of `wants`. All ranks call this alike.
    fn read_logits(
        &mut self,
        part: &Self::Rows,
        vocab: usize,
        wants: &[Want],
        read: impl FnMut(usize, Logits),
    ) -> Result<()>;
    /// Brings one row to the host, to check it.
    fn read_row(&mut self, rows: &Self::Rows, row: usize, out: &mut [f32]) -> Result<()>;
}
