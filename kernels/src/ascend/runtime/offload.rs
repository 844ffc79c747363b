//! The host tier and sleep, on a card.
//!
//! Operators want each layer's cache in a tensor of its own, so a page has many pieces. They are gathered on the
//! card, and cross to pinned memory in one copy. Copies that the pass need not wait for have their own stream.

use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Event, Pinned, Stream, Tensor};
use crate::ops::Runtime;
use crate::ops::offload::{Offload, PageCopy};

/// Copies between addresses that are multiples of this take no kernel.
const ALIGNMENT: usize = 64;

pub struct Pages {
    pub(in crate::ascend) group: usize,
    /// The `[pages, ..]` array, from the pool's first page on.
    pub(in crate::ascend) tensor: Tensor,
}

impl Pages {
    fn aligned_bytes(&self) -> usize {
        self.tensor.select(0, 0).bytes().next_multiple_of(ALIGNMENT)
    }
}

pub struct HostPages {
    groups: Vec<HostGroup>,
    side: Stream,
    /// This event is recorded when the urgent copies have ended.
    urgent_done: Event,
}

/// The host pages of one cache group.
struct HostGroup {
    pinned: Pinned,
    /// A buffer on the card, in which one page's pieces are gathered.
    gathered: Tensor,
}

impl HostPages {
    fn copy(&self, stream: &Stream, cache: &[Pages], copy: &PageCopy) -> Result<()> {
        let HostGroup { pinned, gathered } = &self.groups[copy.group];
        let host_offset = copy.host_page * gathered.bytes();
        let mut start = 0;
        if !copy.to_host {
            stream.copy_from_host(pinned, host_offset, gathered)?;
        }
        for pages in cache.iter().filter(|pages| pages.group == copy.group) {
            let own = pages.tensor.select(0, copy.page);
            let piece = gathered.piece(start, own.dtype(), own.shape());
            if copy.to_host { stream.copy(&own, &piece) } else { stream.copy(&piece, &own) }?;
            start += pages.aligned_bytes();
        }
        if copy.to_host { stream.copy_to_host(gathered, pinned, host_offset) } else { Ok(()) }
    }
}

impl Offload for Ascend {
    type Pages<'a> = Pages;
    type HostPages = HostPages;

    fn new_host_pages(&mut self, cache: &[Pages], counts: &[usize]) -> Result<HostPages> {
        let host_group = |(group, count): (usize, &usize)| {
            let bytes = cache.iter().filter(|pages| pages.group == group).map(Pages::aligned_bytes).sum();
            let gathered = Tensor::new(&self.card, Dtype::I8, &[bytes])?;
            Ok(HostGroup { pinned: Pinned::new(&self.card, count * bytes)?, gathered })
        };
        let groups = counts.iter().enumerate().map(host_group).collect::<Result<_>>()?;
        Ok(HostPages { groups, side: Stream::new(&self.card)?, urgent_done: Event::new(&self.card)? })
    }

    fn copy_pages(
        &mut self,
        cache: &mut [Pages],
        host: &mut HostPages,
        urgent: &[PageCopy],
        others: &[PageCopy],
    ) -> Result<()> {
        urgent.iter().try_for_each(|copy| host.copy(&self.stream, cache, copy))?;
        if !others.is_empty() {
            self.stream.record(&host.urgent_done)?;
            host.side.wait(&host.urgent_done)?;
        }
        others.iter().try_for_each(|copy| host.copy(&host.side, cache, copy))
    }

    fn finish_copies(&mut self, host: &mut HostPages) -> Result<()> {
        host.side.synchronize()
    }

    /// Graphs hold addresses, so they are recorded again as they are needed.
    fn free_cache(&mut self, cache: &mut [Pages]) -> Result<()> {
        self.finish()?;
        self.graphs.forget();
        cache.iter().for_each(|pages| pages.tensor.vacate());
        self.finish()
    }

    /// The regained cache is zeroed, as a new one is.
    fn regain_cache(&mut self, cache: &mut [Pages]) -> Result<()> {
        cache.iter().try_for_each(|pages| self.stream.zero(&pages.tensor.reoccupy()?))
    }

    fn offload_weights(&mut self) -> Result<()> {
        self.card.move_to_host()?;
        self.finish()
    }

    fn restore_weights(&mut self) -> Result<()> {
        self.card.move_back()
    }
}
