//! The few shapes that decode steps are padded to, so that they can share graphs.

/// Buckets double up to this many spans, and then grow by it.
pub const BUCKET_STEP: usize = 16;
pub const MAX_SPAN_TOKENS: usize = 8;
/// Padding rows have positions below this.
pub const PADDING_TOKENS: usize = BUCKET_STEP * MAX_SPAN_TOKENS;
/// Larger steps keep the card busy for longer than their launches take.
pub const MAX_BUCKET_SPANS: usize = 256;

/// The shape of a padded step.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Bucket {
    pub spans: usize,
    pub span_tokens: usize,
    /// The number of a span's rows that are wanted: all, or one if they are for a draft.
    pub span_wanted: usize,
    pub max_seq_len: usize,
}
