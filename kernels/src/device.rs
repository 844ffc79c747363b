//! The seam between a model and the hardware.
//!
//! A model is written once against [`Device`]. The operations are whole ones, as an accelerator's
//! operator library has them, and they write into buffers that the caller made at start-up.
//! Every type behind the seam is opaque, so each device chooses its own layouts and number formats.

use std::ops::Range;
use std::time::Instant;

use crate::Matrix;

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

    /// The first rank gathers the logits and samples.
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
}

/// Loads weights and runs operations on them. One thread drives a device.
///
/// An operation sets its output's row count from its input's.
pub trait Device {
    /// Activations: a row for each token.
    type Rows;
    type Linear;
    type Embedding;
    type Norm;
    type Rotary;
    type Cache;
    /// A step's tokens, positions and page tables, where the device can read them.
    type Batch: Default;

    /// A few words for the log.
    fn describe(&self) -> String;
    fn share(&self) -> Share;
    /// Memory for this rank, before it has loaded anything.
    fn free_bytes(&self) -> u64;
    /// Memory behind all `Rows` made so far, with the device's own workspace for them.
    fn scratch_bytes(&self) -> u64;
    fn page_bytes(&self, shape: &CacheShape) -> Result<u64>;

    fn new_rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows>;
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
    fn load_rotary(&mut self, rotary: &Rotary) -> Result<Self::Rotary>;

    /// Starts a step. Its rows are the tokens of `spans`, in order. No two spans write to one page.
    fn upload(&mut self, spans: &[Span], batch: &mut Self::Batch) -> Result<()>;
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
    /// Drops every row but those in `keep`, which is strictly increasing.
    fn keep_rows(&mut self, rows: &mut Self::Rows, keep: &[usize]) -> Result<()>;
    fn copy_rows(&mut self, from: &Self::Rows, range: Range<usize>, out: &mut Self::Rows) -> Result<()>;

    /// Collectives fail with [`Error::Absent`] when they have waited until `deadline`.
    /// All ranks call the same ones in the same order. A rank alone is a group of one.
    fn set_deadline(&mut self, deadline: Instant);
    /// Replaces `rows` with their sum over the ranks.
    fn all_reduce(&mut self, rows: &mut Self::Rows) -> Result<()>;
    /// Puts each rank's [`Share::of`] the columns side by side, on the first rank.
    fn gather(&mut self, part: &Self::Rows, whole: &mut Self::Rows) -> Result<()>;
    /// Gives every rank the first rank's `values`.
    fn broadcast(&mut self, values: &mut [u32]) -> Result<()>;

    /// The column and value of each row's largest entry. The first wins a tie.
    fn greedy(&mut self, logits: &Self::Rows, out: &mut Vec<(u32, f32)>) -> Result<()>;
    /// Brings one whole row to the host.
    fn read_row(&mut self, rows: &Self::Rows, row: usize, out: &mut [f32]) -> Result<()>;
}
