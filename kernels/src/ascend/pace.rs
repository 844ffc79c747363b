//! Lanes: ranks with sequences of their own, which meet in every expert layer. Their collectives must be of
//! one size, and a replayed one may not pair with an eager one. So all pad a step to one shape, or none does.

use super::Ascend;
use super::cann::{Communicator, Dtype, Reduce};
use super::graphs::Bucket;
use crate::{Result, Share};

impl Ascend {
    /// `group` is either the ranks that it shares the model with, or lanes that share only their experts.
    pub fn in_group(self, group: Share) -> Self {
        assert!(self.share == group || self.share == Share::WHOLE);
        Self { group, ..self }
    }

    /// The other lanes, if this is one.
    pub(super) fn lanes(&self) -> Option<&Communicator> {
        (self.group != self.share).then(|| self.communicator.as_ref().expect("a lane joins before it steps"))
    }

    /// The shape that holds every lane's step, if all are decode steps. This waits for the card, once for a pass.
    pub(super) fn agree_on_bucket(&mut self, own: Option<Bucket>, is_idle: bool) -> Result<Option<Bucket>> {
        let Some(lanes) =
            self.communicator.as_ref().filter(|_| self.group != self.share && self.graphs.is_on())
        else {
            return Ok(own);
        };
        // The least of each is taken. Negating asks for the greatest, and two that must be equal go both ways.
        let wishes = match own {
            Some(Bucket { spans, span_tokens, span_wanted, reach }) => {
                let [spans, tokens, wanted, reach] =
                    [spans, span_tokens, span_wanted, reach].map(|size| size as i32);
                [-spans, -reach, tokens, -tokens, wanted, -wanted]
            }
            None if is_idle => [i32::MAX; 6],
            None => [0; 6],
        };
        let shared = self.stream.temp(Dtype::I32, &[wishes.len()])?;
        self.stream.send(&wishes, &mut self.readback, &shared)?;
        lanes.all_reduce(&self.stream, &shared, Reduce::Min)?;
        let least: [i32; 6] = bytemuck::pod_read_unaligned(self.stream.receive(&shared, &mut self.readback)?);
        let [spans, reach, span_tokens, most_tokens, span_wanted, most_wanted] =
            least.map(|size| size.unsigned_abs() as usize);
        let is_alike = least[0] < 0 && (span_tokens, span_wanted) == (most_tokens, most_wanted);
        Ok(is_alike.then_some(Bucket { spans, span_tokens, span_wanted, reach }))
    }
}
