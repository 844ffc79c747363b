//! The seam between start-up and a family of models.

use std::fmt;

use anyhow::Result;
use pypto_kernels::lora::Slots;
use pypto_kernels::{Device, Precision, Share};
use pypto_proto::speculation::Method;
use pypto_proto::{CacheGroup, Dtype, LoadRequest, Module};

use crate::budget::Limits;
use crate::executor::Model;

/// What a load request asks of the model on this rank.
pub struct Order {
    /// Its place among the ranks that have the same sequences, and among those that share the experts.
    pub attention: Share,
    pub experts: Share,
    pub precision: Precision,
    pub cache_precision: Precision,
    /// How many times the model's draft layer is to run in a step.
    pub draft_passes: u32,
    pub adapter_slots: Option<Slots>,
    /// For work on the host while loading.
    pub threads: usize,
}

impl Order {
    pub fn new(request: &LoadRequest) -> Self {
        let precision = |dtype| match dtype {
            Dtype::Bfloat16 => Precision::Bfloat16,
            Dtype::Float32 => Precision::Float32,
        };
        let group = request.group.as_ref();
        let share = group
            .map_or(Share::WHOLE, |group| Share { rank: group.rank as usize, ranks: group.ranks as usize });
        let by_draft_layer = request.speculation.filter(|speculation| speculation.method() == Method::Mtp);
        Self {
            attention: if group.is_some_and(|group| group.lanes) { Share::WHOLE } else { share },
            experts: share,
            precision: if request.quantize { Precision::Int8 } else { precision(request.dtype()) },
            cache_precision: precision(request.cache_dtype()),
            draft_passes: by_draft_layer.map_or(0, |speculation| speculation.drafts),
            adapter_slots: request.adapters.as_ref().map(|limits| Slots {
                count: limits.slots as usize,
                rank: limits.max_rank as usize,
                precision: precision(request.dtype()),
            }),
            threads: request.placement.as_ref().map_or(1, |placement| placement.threads as usize),
        }
    }
}

/// What is known of a model before it meets a device.
#[derive(Clone)]
pub struct Outline {
    pub family: String,
    pub layers: usize,
    pub vocab: usize,
    pub max_positions: usize,
    /// If no other page size will do.
    pub page_tokens: Option<u32>,
    /// On this rank.
    pub weight_bytes: u64,
    /// Of each matrix.
    pub precisions: Vec<Precision>,
    /// Those that an adapter may update.
    pub modules: Vec<Module>,
}

impl fmt::Display for Outline {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let all = [Precision::Int8, Precision::Bfloat16, Precision::Float32].into_iter();
        let used = all.filter(|precision| self.precisions.contains(precision));
        let names: Vec<_> = used.map(|precision| format!("{precision:?}").to_lowercase()).collect();
        write!(out, "{}, {} layers, to run in {}", self.family, self.layers, names.join(" and "))
    }
}

/// The pages of one cache group.
#[derive(Clone, Copy)]
pub struct Pool {
    pub group: CacheGroup,
    pub page_bytes: u64,
}

impl Pool {
    pub fn bytes(&self) -> u64 {
        self.page_bytes.saturating_mul(self.group.pages.into())
    }
}

/// A checkpoint that has passed its checks, and this rank's part of it.
pub trait Blueprint<D: Device> {
    type Scratch;
    type Model: Model<D>;

    fn outline(&self) -> Outline;
    fn scratch(&self, device: &mut D, limits: &Limits) -> Result<Self::Scratch>;
    /// The first pool has the full history, and no pages yet: it gets what memory is left.
    fn pools(&self, device: &D, scratch: &Self::Scratch, limits: &Limits) -> Result<Vec<Pool>>;
    /// `loaded` is told the size of each part of the weights once it is on the device.
    fn load(
        &self,
        device: &mut D,
        limits: &Limits,
        scratch: Self::Scratch,
        loaded: &mut dyn FnMut(u64),
    ) -> Result<Self::Model>;
    /// Gives the model an empty cache, after freeing any that it has. It needs one before it runs.
    fn make_cache(
        &self,
        device: &mut D,
        model: &mut Self::Model,
        limits: &Limits,
        pools: &[Pool],
    ) -> Result<()>;
}
