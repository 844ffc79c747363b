//! One layer's paged rows.

use super::lists::StepList;
use super::paging::{Paging, RESERVED_PAGES};
use super::{Pass, Workspace};
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Tensor};
use crate::ascend::runtime::Pages;
use crate::ops::attention::KvFormat;
use crate::ops::deepseek_v4::{Content, HCA_RATIO, StoreShape};
use crate::ops::offload::Paged;
use crate::{Error, Result};

pub struct Store {
    pub(super) paging: Paging,
    /// The rows, `[pages, page_rows, width]`.
    pub(super) pages: Tensor,
    /// The scales of the fused indexer's int8 keys, `[pages, page_rows, 1]` in `f16`.
    pub(super) scales: Option<Tensor>,
}

fn dtype(work: &Workspace, content: Content) -> Dtype {
    match content {
        Content::State { .. } => Dtype::F32,
        Content::Keys if work.is_fused => Dtype::I8,
        _ => Dtype::Bf16,
    }
}

impl Store {
    pub(super) fn page_bytes(work: &Workspace, shape: &StoreShape) -> usize {
        let dtype = dtype(work, shape.content);
        let scale_bytes = if dtype == Dtype::I8 { Dtype::F16.bytes() } else { 0 };
        shape.page_tokens / shape.ratio * (shape.width * dtype.bytes() + scale_bytes)
    }

    pub(super) fn new(
        device: &mut Ascend,
        work: &mut Workspace,
        shape: &StoreShape,
        pages: usize,
    ) -> Result<Self> {
        let paging =
            Paging { group: shape.group, page_rows: shape.page_tokens / shape.ratio, ratio: shape.ratio };
        match shape.content {
            Content::State { .. } => assert!(HCA_RATIO.is_multiple_of(paging.page_rows)),
            _ if shape.format == KvFormat::Bfloat16 => {}
            _ => {
                return Err(Error::Unsupported(
                    "float32 is the CPU's reference; the NPU runs bfloat16 or W8A8".into(),
                ));
            }
        }
        work.lists.add(device, lists(shape.content, paging, work.is_fused));
        if work.is_fused {
            work.metadata.add(device, shape)?;
        }

        // Rows that a token may not see are read with a weight of zero, which a NaN would pass through.
        let zeroed =
            |dtype, width| device.stream.zeros(dtype, &[RESERVED_PAGES + pages, paging.page_rows, width]);
        let dtype = dtype(work, shape.content);
        let scales = (dtype == Dtype::I8).then(|| zeroed(Dtype::F16, 1)).transpose()?;
        Ok(Self { paging, pages: zeroed(dtype, shape.width)?, scales })
    }

    /// Returns the store as `[slots, width]`.
    pub(super) fn rows(&self) -> Tensor {
        by_slot(&self.pages)
    }

    /// Writes `rows`, which has one for each block of the batch.
    pub(super) fn write(&self, pass: Pass, rows: &Tensor) -> Result<()> {
        let slots = pass.list(StepList::Written(self.paging)).reshape(&[rows.shape()[0], 1]);
        let Some(scales) = &self.scales else { return pass.stream.scatter_rows(&self.rows(), &slots, rows) };
        let (keys, key_scales) = pass.work.indexer.quantize(pass.stream, rows)?;
        pass.stream.scatter_rows(&self.rows(), &slots, &keys)?;
        pass.stream.scatter_rows(&by_slot(scales), &slots, &key_scales.reshape(slots.shape()))
    }
}

impl Paged<Ascend> for Store {
    fn pages(&mut self) -> Vec<Pages> {
        let pool = |all: &Tensor| Pages {
            group: self.paging.group,
            tensor: all.narrow(0, RESERVED_PAGES..all.shape()[0]),
        };
        [&self.pages].into_iter().chain(&self.scales).map(pool).collect()
    }
}

fn by_slot(pages: &Tensor) -> Tensor {
    let width = pages.shape()[2];
    pages.reshape(&[pages.elements() / width, width])
}

/// Returns what the operations on a store need with each step.
fn lists(content: Content, paging: Paging, is_fused: bool) -> Vec<StepList> {
    let ratio = paging.ratio;
    let mut lists = match (content, is_fused) {
        (Content::State { .. }, true) => {
            return vec![StepList::StateTable(paging), StepList::RowBounds, StepList::Starts];
        }
        (Content::State { ratio }, false) => {
            vec![StepList::Offsets { ratio }, StepList::Candidates { state: paging, ratio }]
        }
        (Content::Window, false) => vec![StepList::Window(paging), StepList::LastBlock { ratio }],
        (_, false) => vec![StepList::Table(paging), StepList::LastBlock { ratio }],
        (_, true) if paging.suits_fused() => {
            vec![StepList::Table(paging), StepList::RowBounds, StepList::RowEnds, StepList::Ends]
        }
        (_, true) => vec![StepList::Repaged(paging), StepList::RepagedTable(paging)],
    };
    lists.push(StepList::Written(paging));
    match content {
        Content::Window => {
            lists.extend([false, true].map(|has_entries| StepList::Angles { has_entries, ratio }))
        }
        Content::Entries | Content::Keys => lists.push(StepList::Angles { has_entries: true, ratio }),
        Content::State { .. } => {}
    }
    lists
}
