//! What DeepSeek V4 needs of a device besides MoE: hyper-connections, the compressor, the indexer and sparse attention.
//!
//! A token's state is a few parallel residual *streams*. Attention reads a window of recent rows, and compressed
//! *entries* that each stand for a block of earlier tokens. Everything cached is addressed by position, and what a
//! token may see follows from its position. So rejected drafts need no undoing: their rows are written
//! again before anything reads them.
//!
//! A DP rank with nothing to do still runs every operation, on no rows.

use super::attention::{KvFormat, Rotary};
use super::offload::Paged;
use super::{Moe, Offload};
use crate::{Matrix, Result, WeightFormat};

/// An entry stands for this many tokens in compressed sparse attention (CSA), where blocks overlap and an indexer
/// chooses among the entries.
pub const CSA_RATIO: usize = 4;
/// An entry stands for this many tokens in heavily compressed attention (HCA), which reads every entry.
pub const HCA_RATIO: usize = 128;

/// A model's sizes and constants, as one rank sees them.
#[derive(Clone, Debug)]
pub struct Shape {
    pub hidden: usize,
    pub streams: usize,
    pub sinkhorn_rounds: usize,
    pub stream_epsilon: f32,
    pub norm_epsilon: f32,

    /// This rank's own heads. All heads share one row per token as both key and value.
    pub heads: usize,
    pub head_dim: usize,
    /// This rank's runs of consecutive heads, each of which is projected to `group_width` values.
    pub groups: usize,
    pub group_width: usize,
    /// A token sees this many rows, its own included.
    pub window: usize,
    /// The RoPE of layers without entries. Here a rotation turns neighbouring pairs, at the end of a head.
    pub window_rotary: Rotary,
    /// The RoPE of everything in a layer with entries.
    pub entry_rotary: Rotary,

    /// Every rank has the whole indexer.
    pub index_heads: usize,
    pub index_dim: usize,
    pub index_top: usize,
}

impl Shape {
    /// Returns how many values at the end of a head are rotated.
    pub fn rotated(&self) -> usize {
        2 * self.window_rotary.frequencies.len()
    }
}

/// The most that a pass can hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub step_tokens: usize,
    pub sequences: usize,
    pub sequence_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Window,
    Entries,
    /// The indexer's entries. A device may rotate and quantize them.
    Keys,
    /// A compressor's value and score rows, side by side, until their blocks of `ratio` tokens are pooled.
    State {
        ratio: usize,
    },
}

/// One layer's paged rows of one kind.
#[derive(Clone, Copy, Debug)]
pub struct StoreShape {
    pub content: Content,
    /// The index of the page table, in each span, that addresses the store.
    pub group: usize,
    pub page_tokens: usize,
    /// A row stands for this many tokens.
    pub ratio: usize,
    pub width: usize,
    pub format: KvFormat,
}

/// `mix` has a row for each stream, which says how much of it is read. Around a sublayer it goes on with a row for
/// each stream that is written, and one for each pair of streams.
pub struct HyperConnectionWeights {
    pub mix: Matrix,
    pub base: Vec<f32>,
    /// There is one scale for each of those parts.
    pub scales: Vec<f32>,
}

pub struct CompressorWeights {
    /// A compressor makes [`Content::Entries`] or [`Content::Keys`].
    pub content: Content,
    pub ratio: usize,
    /// At [`CSA_RATIO`] these are twice as wide as an entry: one half for the next block, one for their own.
    pub values: Matrix,
    pub scores: Matrix,
    pub format: WeightFormat,
    /// This `[ratio, scores.rows]` table is added to the scores, by position within the block.
    pub position_bias: Vec<f32>,
    pub norm: Vec<f32>,
}

pub struct IndexerWeights {
    pub query: (Matrix, WeightFormat),
    pub head_weights: (Matrix, WeightFormat),
}

/// The inputs of [`DeepseekV4::index`].
pub struct Index<'a, D: DeepseekV4 + ?Sized> {
    pub indexer: &'a D::Indexer,
    /// The sublayer's input, from which each head's weight comes.
    pub input: &'a D::Rows,
    /// The low-rank query.
    pub query: &'a D::Rows,
    pub keys: &'a D::Store,
}

/// The inputs of [`DeepseekV4::attend`].
pub struct Attend<'a, D: DeepseekV4 + ?Sized> {
    /// The queries are `[rows, heads * head_dim]`, and neither normed nor rotated yet.
    pub queries: &'a mut D::Rows,
    /// The latent rows are `[rows, head_dim]`, and normed but not rotated yet.
    pub latent: &'a mut D::Rows,
    pub sinks: &'a D::Sinks,
    pub window: &'a mut D::Store,
    /// At [`CSA_RATIO`], a row sees only the entries that [`DeepseekV4::index`] has just chosen.
    pub entries: Option<&'a D::Store>,
}

/// Operations may overwrite the rows that they borrow mutably.
pub trait DeepseekV4: Moe + Offload {
    /// The streams, and whatever the operations keep or need for themselves. It counts as scratch.
    type Workspace;
    type Store: Paged<Self>;
    type HyperConnection;
    type Compressor;
    type Indexer;
    type Sinks;
    type Grouped;

    fn new_workspace(&mut self, shape: &Shape, capacity: Capacity) -> Result<Self::Workspace>;
    fn store_page_bytes(&self, work: &Self::Workspace, shape: &StoreShape) -> u64;
    fn new_store(
        &mut self,
        work: &mut Self::Workspace,
        shape: &StoreShape,
        pages: usize,
    ) -> Result<Self::Store>;

    fn load_hyper_connection(
        &mut self,
        shape: &Shape,
        weights: &HyperConnectionWeights,
    ) -> Result<Self::HyperConnection>;
    fn load_compressor(&mut self, shape: &Shape, weights: &CompressorWeights) -> Result<Self::Compressor>;
    fn load_indexer(&mut self, shape: &Shape, weights: &IndexerWeights) -> Result<Self::Indexer>;
    fn load_sinks(&mut self, sinks: &[f32]) -> Result<Self::Sinks>;
    /// `weights` is `[groups * group_width, heads * head_dim / groups]`.
    fn load_grouped(
        &mut self,
        shape: &Shape,
        weights: &Matrix,
        format: WeightFormat,
    ) -> Result<Self::Grouped>;

    /// Works out what all layers of a pass share, such as the angles of its positions.
    fn begin(&mut self, work: &mut Self::Workspace, batch: &Self::Batch) -> Result<()>;

    /// Makes every stream a copy of `rows`.
    fn fill_streams(&mut self, work: &mut Self::Workspace, rows: &Self::Rows) -> Result<()>;
    /// Drops the streams of every token but the batch's wanted ones.
    fn keep_streams(&mut self, work: &mut Self::Workspace, batch: &Self::Batch) -> Result<()>;
    /// Replaces each stream with `linear · norm(stream) + added`.
    fn project_streams(
        &mut self,
        work: &mut Self::Workspace,
        norm: &Self::Norm,
        linear: &Self::Linear,
        added: &Self::Rows,
    ) -> Result<()>;
    /// Mixes the streams into one row for each token, and settles how the next write will mix them.
    fn read_streams(
        &mut self,
        work: &mut Self::Workspace,
        connection: &Self::HyperConnection,
        out: &mut Self::Rows,
    ) -> Result<()>;
    /// Mixes the streams with one another, and adds a sublayer's output to each.
    fn write_streams(&mut self, work: &mut Self::Workspace, output: &Self::Rows) -> Result<()>;

    /// Adds the rows of `input` to `state`, and an entry to `entries` for each block that they complete.
    fn compress(
        &mut self,
        work: &mut Self::Workspace,
        batch: &Self::Batch,
        compressor: &Self::Compressor,
        input: &Self::Rows,
        state: &mut Self::Store,
        entries: &mut Self::Store,
    ) -> Result<()>;
    /// Chooses the entries that each row will see.
    fn index(&mut self, work: &mut Self::Workspace, batch: &Self::Batch, op: Index<Self>) -> Result<()>;
    /// Norms each query head, rotates, adds the latent rows to the window, attends, and rotates back.
    fn attend(
        &mut self,
        work: &mut Self::Workspace,
        batch: &Self::Batch,
        op: Attend<Self>,
        out: &mut Self::Rows,
    ) -> Result<()>;
    /// Projects each group of heads with its own weights.
    fn project_groups(
        &mut self,
        work: &mut Self::Workspace,
        layer: &Self::Grouped,
        input: &Self::Rows,
        out: &mut Self::Rows,
    ) -> Result<()>;
}
