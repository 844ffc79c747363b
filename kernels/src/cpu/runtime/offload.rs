//! The CPU's host tier is more memory of the same kind, and its weights are on the host already.

use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::memory::Memory;
use crate::ops::offload::{Offload, PageCopy};

/// A task copies this much, which is enough that taking the task costs nothing beside it.
const TASK_BYTES: usize = 128 << 10;

pub struct Pages<'a> {
    pub(in crate::cpu) group: usize,
    pub(in crate::cpu) page_bytes: usize,
    pub(in crate::cpu) memory: &'a mut Memory,
}

fn page_bytes(cache: &[Pages], group: usize) -> usize {
    cache.iter().filter(|pages| pages.group == group).map(|pages| pages.page_bytes).sum()
}

impl Offload for Cpu {
    type Pages<'a> = Pages<'a>;
    /// Each cache group has one buffer.
    type HostPages = Vec<Memory>;

    fn new_host_pages(&mut self, cache: &[Pages], counts: &[usize]) -> Result<Vec<Memory>> {
        counts
            .iter()
            .enumerate()
            .map(|(group, count)| Memory::new(count * page_bytes(cache, group)))
            .collect()
    }

    fn copy_pages(
        &mut self,
        cache: &mut [Pages],
        host: &mut Vec<Memory>,
        urgent: &[PageCopy],
        others: &[PageCopy],
    ) -> Result<()> {
        for &PageCopy { group, page, host_page, to_host } in urgent.iter().chain(others) {
            let mut start = host_page * page_bytes(cache, group);
            for Pages { page_bytes, memory, .. } in cache.iter_mut().filter(|pages| pages.group == group) {
                let own = &mut memory.view_mut::<u8>()[page * *page_bytes..][..*page_bytes];
                let hosted = &mut host[group].view_mut::<u8>()[start..][..*page_bytes];
                let (from, to) = if to_host { (&*own, hosted) } else { (&*hosted, own) };
                self.pool.run_chunks(to, TASK_BYTES, |task, to| {
                    to.copy_from_slice(&from[task * TASK_BYTES..][..to.len()]);
                });
                start += *page_bytes;
            }
        }
        Ok(())
    }

    /// Fresh memory costs nothing until it is touched.
    fn free_cache(&mut self, cache: &mut [Pages]) -> Result<()> {
        for Pages { memory, .. } in cache {
            **memory = Memory::new(memory.bytes())?;
        }
        Ok(())
    }
}
