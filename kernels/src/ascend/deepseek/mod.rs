//! DeepSeek V4 on the Ascend device, in two ways: with the vendor's package of fused operators, or composed
//! of stock ones. Both keep streams and cached rows in BF16.
//!
//! Whatever depends on a step's positions or pages comes up in its [`lists`]. So no operation waits for the
//! card, and all can be captured.

mod attention;
mod compressor;
mod experts;
mod fused_attention;
mod indexer;
mod lanes;
mod lists;
mod rotation;
mod routing;
mod store;
mod streams;
mod tiles;

use self::compressor::Compressor;
use self::experts::Mixture;
use self::fused_attention::Schedules;
use self::indexer::Indexer;
use self::lanes::Lanes;
use self::lists::{List, Lists};
use self::store::Store;
use self::streams::{Connection, Streams};
use super::cann::{Dtype, Stream, Tensor, deepseek_operators, package};
use super::graphs::PADDING_TOKENS;
use super::weights::{fill, weight_type};
use super::{Ascend, Batch, Fusion, Linear, Norm, Rows};
use crate::deepseek::{
    Attend, Capacity, CompressorWeights, ConnectionWeights, Deepseek, FINE_RATIO, Index, IndexerWeights,
    MixtureWeights, Shape, StoreShape,
};
use crate::{Device, Error, Matrix, Precision, Result};

pub struct Workspace {
    shape: Shape,
    capacity: Capacity,
    is_fused: bool,
    lists: Lists,
    streams: Streams,
    indexer: indexer::Scratch,
    schedules: Schedules,
    lanes: Option<Lanes>,
    /// Without weights, over one head.
    head_norm: Norm,
    /// 0, 1, 2 and so on in `f32`, for as many rows as a token can see.
    counting: Tensor,
}

/// What the operations on one batch share.
#[derive(Clone, Copy)]
struct Pass<'a> {
    device: &'a Ascend,
    stream: &'a Stream,
    work: &'a Workspace,
    shape: &'a Shape,
    batch: &'a Batch,
}

impl Workspace {
    fn pass<'a>(&'a self, device: &'a Ascend, batch: &'a Batch) -> Pass<'a> {
        Pass { device, stream: &device.stream, work: self, shape: &self.shape, batch }
    }
}

impl Pass<'_> {
    fn list(&self, list: List) -> Tensor {
        self.work.lists.get(self.batch, list)
    }
}

/// Why the fused operators cannot be used, if they cannot.
fn slow_path_reason(device: &Ascend, shape: &Shape) -> Option<String> {
    let Shape { hidden, streams, head_dim, window, index_heads, index_dim, index_top, .. } = *shape;
    let sizes = [hidden, streams, head_dim, shape.rotated(), window, index_heads, index_dim, index_top];
    if sizes != [4096, 4, 512, 64, 128, 64, 128, 512] || !shape.heads.is_multiple_of(4) {
        return Some("the fused operators take only the sizes of DeepSeek V4 Flash".into());
    }
    if !device.options.fuses(Fusion::Deepseek) {
        return Some("the fused operators are switched off".into());
    }
    package::open().err()
}

/// One row-major BF16 matrix with the rows of all `parts`.
fn plain_weights(device: &Ascend, parts: &[Matrix], precision: Precision) -> Result<Tensor> {
    weight_type(precision)?;
    let shape = [parts.iter().map(|part| part.rows).sum(), parts[0].columns];
    let weights = Tensor::new(&device.card, Dtype::Bf16, &shape)?;
    fill(&weights, parts, 0, false).map(|_| weights)
}

fn floats(device: &Ascend, shape: &[usize], values: &[f32]) -> Result<Tensor> {
    Tensor::from_host(&device.card, Dtype::F32, shape, values)
}

fn float_matrix(device: &Ascend, matrix: &Matrix) -> Result<Tensor> {
    let mut values = vec![0.0; matrix.rows * matrix.columns];
    matrix.read_floats(0, &mut values)?;
    floats(device, &[matrix.rows, matrix.columns], &values)
}

impl Deepseek for Ascend {
    type Workspace = Workspace;
    type Store = Store;
    type Connection = Connection;
    type Compressor = Compressor;
    type Indexer = Indexer;
    type Sinks = Tensor;
    /// `[groups, inputs, outputs]`.
    type Grouped = Tensor;
    type Mixture = Mixture;

    fn new_workspace(&mut self, shape: &Shape, capacity: Capacity) -> Result<Workspace> {
        deepseek_operators::check_present()?;
        if shape.expert_share.of(shape.experts).len() < 2 {
            return Err(Error::Unsupported("the NPU needs at least two routed experts on each rank".into()));
        }
        let slow = slow_path_reason(self, shape);
        match &slow {
            Some(reason) => tracing::warn!(
                "DeepSeek V4 takes the slow path, of stock operators and about 15,000 launches a step: {reason}"
            ),
            None => tracing::info!("DeepSeek V4 runs on the fused operators"),
        }
        self.graphs.follow_reach = true;
        let most_rows = (capacity.sequence_tokens / FINE_RATIO).max(shape.window).max(PADDING_TOKENS);
        let mut lists = Lists::new(shape);
        lists.add(self, [List::Tokens]);
        Ok(Workspace {
            streams: Streams::new(self, shape, capacity.step_tokens)?,
            indexer: indexer::Scratch::new(self, shape, capacity.step_tokens, slow.is_none())?,
            schedules: Schedules::default(),
            lanes: Lanes::new(self, shape, capacity.step_tokens, &mut lists)?,
            head_norm: Norm::load(&self.card, &vec![1.0; shape.head_dim], shape.norm_epsilon)?,
            counting: self.counting(most_rows)?,
            shape: shape.clone(),
            capacity,
            is_fused: slow.is_none(),
            lists,
        })
    }

    fn store_page_bytes(&self, work: &Workspace, shape: &StoreShape) -> u64 {
        Store::page_bytes(work, shape) as u64
    }

    fn new_store(&mut self, work: &mut Workspace, shape: &StoreShape, pages: usize) -> Result<Store> {
        Store::new(self, work, shape, pages)
    }

    fn load_connection(&mut self, shape: &Shape, weights: &ConnectionWeights) -> Result<Connection> {
        Connection::load(self, shape, weights)
    }

    fn load_compressor(&mut self, _: &Shape, weights: &CompressorWeights) -> Result<Compressor> {
        Compressor::load(self, weights)
    }

    fn load_indexer(&mut self, _: &Shape, weights: &IndexerWeights) -> Result<Indexer> {
        Indexer::load(self, weights)
    }

    fn load_sinks(&mut self, sinks: &[f32]) -> Result<Tensor> {
        floats(self, &[sinks.len()], sinks)
    }

    fn load_grouped(&mut self, shape: &Shape, weights: &Matrix, precision: Precision) -> Result<Tensor> {
        let weights = plain_weights(self, std::slice::from_ref(weights), precision)?;
        Ok(weights.split(0, &[shape.groups, shape.group_width]).transpose())
    }

    fn load_mixture(&mut self, shape: &Shape, weights: &MixtureWeights) -> Result<Mixture> {
        Mixture::load(self, shape, weights)
    }

    fn begin(&mut self, work: &mut Workspace, batch: &Batch) -> Result<()> {
        let pass = work.pass(self, batch);
        work.lanes.iter().try_for_each(|lanes| lanes.begin(pass))?;
        work.schedules.make(pass)
    }

    fn fill_streams(&mut self, work: &mut Workspace, rows: &Rows) -> Result<()> {
        work.streams.fill(self, rows)
    }

    fn keep_streams(&mut self, work: &mut Workspace, batch: &Batch) -> Result<()> {
        self.keep_wanted(&mut work.streams.rows, batch)
    }

    fn project_streams(
        &mut self,
        work: &mut Workspace,
        norm: &Norm,
        linear: &Linear,
        added: &Rows,
    ) -> Result<()> {
        work.streams.project(self, norm, linear, added)
    }

    fn read_streams(&mut self, work: &mut Workspace, connection: &Connection, out: &mut Rows) -> Result<()> {
        let out = self.resize(out, work.streams.tokens());
        match out.elements() {
            0 => Ok(()),
            _ if work.is_fused && connection.writes() => {
                work.streams.read_fused(&self.stream, &work.shape, connection, &out)
            }
            _ => work.streams.read(&self.stream, &work.shape, connection, &out),
        }
    }

    fn write_streams(&mut self, work: &mut Workspace, output: &Rows) -> Result<()> {
        match output.len() {
            0 => Ok(()),
            _ if work.is_fused => work.streams.write_fused(&self.stream, &output.tensor()),
            _ => work.streams.write(&self.stream, &output.tensor()),
        }
    }

    fn compress(
        &mut self,
        work: &mut Workspace,
        batch: &Batch,
        compressor: &Compressor,
        input: &Rows,
        state: &mut Store,
        entries: &mut Store,
    ) -> Result<()> {
        if input.is_empty() {
            return Ok(());
        }
        compressor.run(work.pass(self, batch), &input.tensor(), state, entries)
    }

    fn index(&mut self, work: &mut Workspace, batch: &Batch, op: Index<Self>) -> Result<()> {
        if op.input.is_empty() { Ok(()) } else { indexer::index(work.pass(self, batch), &op) }
    }

    fn attend(
        &mut self,
        work: &mut Workspace,
        batch: &Batch,
        op: Attend<Self>,
        out: &mut Rows,
    ) -> Result<()> {
        let out = self.resize(out, op.queries.len());
        if out.elements() == 0 { Ok(()) } else { attention::attend(work.pass(self, batch), &op, &out) }
    }

    fn project_groups(
        &mut self,
        _: &mut Workspace,
        layer: &Tensor,
        input: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let (out, groups) = (self.resize(out, input.len()), layer.shape()[0]);
        let by_group = |rows: &Tensor| rows.split(1, &[groups, rows.shape()[1] / groups]).permute(&[1, 0, 2]);
        if input.is_empty() {
            return Ok(());
        }
        self.stream.batch_matmul(&by_group(&input.tensor()), layer, &by_group(&out), 0)
    }

    fn mixture(
        &mut self,
        work: &mut Workspace,
        batch: &Batch,
        layer: &Mixture,
        input: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let out = self.resize(out, input.len());
        layer.run(work.pass(self, batch), &input.tensor(), &out)
    }
}
