//! The expert layer between lanes. Every lane's rows go to every rank, padded to one capacity, and the sums of
//! each rank's experts come back. No size depends on the routes, so the host need not wait for them.
//!
//! With six experts to a token on eight ranks, most rows would go to most ranks anyway.

use super::Pass;
use super::experts::Served;
use super::lists::{List, Lists};
use crate::Result;
use crate::ascend::Ascend;
use crate::ascend::cann::{Dtype, Tensor};
use crate::deepseek::Shape;

pub struct Lanes {
    count: usize,
    /// For the rows of all lanes in the current pass.
    tokens: Tensor,
    is_padding: Tensor,
}

impl Lanes {
    pub fn new(device: &mut Ascend, shape: &Shape, tokens: usize, lists: &mut Lists) -> Result<Option<Self>> {
        let count = shape.expert_share.ranks;
        if count == device.share.ranks {
            return Ok(None);
        }
        lists.add(device, [List::IsPadding]);
        let for_all = |dtype| Tensor::new(&device.card, dtype, &[count * tokens]);
        Ok(Some(Self { count, tokens: for_all(Dtype::I32)?, is_padding: for_all(Dtype::Bool)? }))
    }

    pub fn begin(&self, pass: Pass) -> Result<()> {
        let (stream, all) = (pass.stream, self.count * pass.batch.lane_rows);
        let Some(peers) = pass.device.lanes().filter(|_| all > 0) else { return Ok(()) };
        peers.all_gather(stream, &pass.list(List::Tokens), &self.tokens.front(&[all]))?;
        let flags = stream.temp(Dtype::I32, &[all])?;
        peers.all_gather(stream, &pass.list(List::IsPadding), &flags)?;
        stream.cast(&flags, Dtype::Bool, &self.is_padding.front(&[all]))
    }

    /// `serve` sums this rank's experts, for no more rows at a time than a step has.
    pub fn exchange(
        &self,
        pass: Pass,
        input: &Tensor,
        out: &Tensor,
        serve: impl Fn(&Served, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let (stream, capacity, hidden) = (pass.stream, pass.batch.lane_rows, pass.shape.hidden);
        let Some(peers) = pass.device.lanes().filter(|_| capacity > 0) else { return Ok(()) };
        let (all, is_full) = (self.count * capacity, input.shape()[0] == capacity);
        let padded = stream.temp(Dtype::Bf16, &[capacity, hidden])?;
        if !is_full {
            stream.zero(&padded)?;
            stream.copy(input, &padded.front(input.shape()))?;
        }
        let (rows, sums) =
            (stream.temp(Dtype::Bf16, &[all, hidden])?, stream.temp(Dtype::Bf16, &[all, hidden])?);
        peers.all_gather(stream, if is_full { input } else { &padded }, &rows)?;

        let height = pass.work.capacity.step_tokens;
        for first in (0..all).step_by(height) {
            let part = |tensor: &Tensor| tensor.narrow(0, first..all.min(first + height));
            let is_padding = Some(part(&self.is_padding.front(&[all, 1])));
            serve(&Served { rows: part(&rows), tokens: part(&self.tokens), is_padding }, &part(&sums))?;
        }
        if is_full {
            return peers.reduce_scatter(stream, &sums, out);
        }
        peers.reduce_scatter(stream, &sums, &padded)?;
        stream.copy(&padded.front(out.shape()), out)
    }
}
