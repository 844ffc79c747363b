//! One layer's paged cache. Its rows lie whole and not in tiles, because every token gathers a selection of its own.

use half::bf16;

use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::isa::tile::{LANES, Lanes, Weight};
use crate::cpu::memory::Memory;
use crate::cpu::runtime::offload::Pages;
use crate::ops::attention::KvFormat;
use crate::ops::deepseek_v4::StoreShape;
use crate::ops::offload::Paged;

pub struct Store {
    pub(super) shape: StoreShape,
    memory: Memory,
}

impl Store {
    pub(super) fn page_bytes(shape: &StoreShape) -> usize {
        shape.page_tokens / shape.ratio * shape.width * shape.format.bytes()
    }

    pub(super) fn new(shape: &StoreShape, pages: usize) -> Result<Self> {
        Ok(Self { shape: *shape, memory: Memory::new(pages.saturating_mul(Self::page_bytes(shape)))? })
    }

    /// Returns where row `index` of a sequence lies, in vectors.
    #[inline(always)]
    fn locate(&self, pages: &[u32], index: usize) -> std::ops::Range<usize> {
        let page_rows = self.shape.page_tokens / self.shape.ratio;
        let blocks = self.shape.width / LANES;
        let row = pages[index / page_rows] as usize * page_rows + index % page_rows;
        row * blocks..(row + 1) * blocks
    }

    pub(super) fn write(&mut self, pages: &[u32], index: usize, values: &[Lanes]) {
        let place = self.locate(pages, index);
        if self.shape.format == KvFormat::Float32 {
            return self.memory.view_mut()[place].copy_from_slice(values);
        }
        let stored = self.memory.view_mut::<[bf16; LANES]>()[place].as_flattened_mut();
        for (to, &from) in stored.iter_mut().zip(values.as_flattened()) {
            *to = Weight::from_f32(from);
        }
    }

    #[inline(always)]
    pub(super) fn read(&self, pages: &[u32], index: usize, out: &mut [Lanes]) {
        let place = self.locate(pages, index);
        if self.shape.format == KvFormat::Float32 {
            return out.copy_from_slice(&self.memory.view()[place]);
        }
        let stored = self.memory.view::<[bf16; LANES]>()[place].as_flattened();
        for (to, &from) in out.as_flattened_mut().iter_mut().zip(stored) {
            *to = Weight::to_f32(from);
        }
    }

    /// Returns a row of a float32 store, as it lies.
    #[inline(always)]
    pub(super) fn floats(&self, pages: &[u32], index: usize) -> &[Lanes] {
        assert_eq!(self.shape.format, KvFormat::Float32);
        &self.memory.view()[self.locate(pages, index)]
    }
}

impl Paged<Cpu> for Store {
    fn pages(&mut self) -> Vec<Pages<'_>> {
        vec![Pages {
            group: self.shape.group,
            page_bytes: Self::page_bytes(&self.shape),
            memory: &mut self.memory,
        }]
    }
}
