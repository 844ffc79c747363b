//! How ranks divide things among themselves.

use std::ops::Range;

/// One rank's place among the ranks that divide heads, channels, experts or the vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { rank: 0, ranks: 1 };

    /// Returns this rank's part of `len` things. Parts differ in length by one at most.
    pub fn of(self, len: usize) -> Range<usize> {
        len * self.rank / self.ranks..len * (self.rank + 1) / self.ranks
    }

    /// The first rank answers for its group.
    pub fn is_first(self) -> bool {
        self.rank == 0
    }
}
