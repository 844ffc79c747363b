//! How a span's page table leads to the rows of a store.

use crate::ops::device::Span;

/// A store has two pages of its own before the pool's: one for padding to write, and one of zeros.
pub const RESERVED_PAGES: usize = 2;
/// The fused attention takes pages of a multiple of this many rows.
pub const FUSED_PAGE_ROWS: usize = 16;

/// How a sequence's rows are found in a store.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Paging {
    pub group: usize,
    pub page_rows: usize,
    /// A row stands for this many tokens.
    pub ratio: usize,
}

impl Paging {
    /// The page that padding writes to, and also that page's first slot.
    pub const DISCARDED: i32 = 0;
    pub const ZEROS: i32 = 1;

    pub fn zero_slot(self) -> i32 {
        Self::ZEROS * self.page_rows as i32
    }

    /// A padding span has no pages.
    pub fn page(self, span: &Span, index: usize) -> Option<i32> {
        Some(span.pages.get(self.group)?.get(index)?.cast_signed().wrapping_add(RESERVED_PAGES as i32))
    }

    pub fn slot(self, span: &Span, row: usize) -> Option<i32> {
        let page = self.page(span, row / self.page_rows)?;
        Some(page.wrapping_mul(self.page_rows as i32) + (row % self.page_rows) as i32)
    }

    /// Returns whether the fused attention can read the pages where they are.
    pub fn suits_fused(self) -> bool {
        self.page_rows.is_multiple_of(FUSED_PAGE_ROWS)
    }
}
