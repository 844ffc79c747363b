//! Reads a matrix that is stored with a column for each output, as AWQ and GPTQ store theirs.
//!
//! A few outputs are spread over the whole of each tensor. So the kept part is held in memory, still packed, from the
//! first read until every output has been read. Devices go through matrices in turn, so few are held at a time.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pypto_kernels::CodedRows;

use super::number::IN_ORDER;
use super::rectangle::Rectangle;
use super::{Coded, Packing};
use crate::checkpoint::Stored;

/// AWQ puts the even outputs in the low half of a word, and the odd ones in the high half.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub struct ColumnReader {
    coded: Arc<Coded>,
    packing: Packing,
    zeros: Stored,
    outputs: Range<usize>,
    inputs: Range<usize>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    tensors: Option<Arc<Tensors>>,
    outputs_read: usize,
}

struct Tensors {
    codes: Rectangle,
    scales: Rectangle,
    zeros: Rectangle,
}

impl ColumnReader {
    /// `outputs` and `inputs` are those that are kept.
    pub fn new(
        coded: Arc<Coded>,
        packing: Packing,
        zeros: Stored,
        outputs: Range<usize>,
        inputs: Range<usize>,
    ) -> Self {
        Self { coded, packing, zeros, outputs, inputs, held: Mutex::default() }
    }

    pub fn read(&self, outputs: Range<usize>) -> io::Result<CodedRows> {
        let number = self.coded.number;
        let tensors = self.hold(outputs.len());
        let words = number.words(&outputs);
        let (codes, places) = if self.packing == Packing::Awq {
            let bytes = tensors.codes.read_columns(words.clone())?;
            (number.unpack_across_rows(&bytes, outputs.clone(), AWQ_PLACES), AWQ_PLACES)
        } else {
            let bytes = tensors.codes.read_columns(outputs.clone())?;
            let first = self.inputs.start % number.per_word();
            let kept = first..first + self.inputs.len();
            (number.unpack_within_rows(&bytes, bytes.len() / outputs.len(), kept), IN_ORDER)
        };

        let mut zeros = tensors.zeros.read_columns(words)?;
        if self.packing == Packing::GptqV1 {
            // GPTQModel subtracts the ones from a whole word, so a zero point of 0 borrows from its neighbour.
            let ones = u32::MAX / ((1 << number.bits()) - 1);
            for word in zeros.as_chunks_mut().0 {
                *word = u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes();
            }
        }
        Ok(CodedRows {
            codes,
            scales: self.coded.scales.decode(tensors.scales.read_columns(outputs.clone())?)?,
            zeros: number.unpack_across_rows(&zeros, outputs, places),
        })
    }

    /// Returns the tensors for a read of this many `outputs`. The read that completes a pass is their last holder.
    fn hold(&self, outputs: usize) -> Arc<Tensors> {
        let mut held = self.held.lock().expect("nothing panics with the lock");
        let tensors = held.tensors.take().unwrap_or_else(|| self.tensors().into());
        held.outputs_read += outputs;
        if held.outputs_read < self.outputs.len() {
            held.tensors = Some(Arc::clone(&tensors));
        }
        held.outputs_read %= self.outputs.len();
        tensors
    }

    fn tensors(&self) -> Tensors {
        let Coded { number, groups, codes, scales, .. } = &*self.coded;
        let words = number.words(&self.outputs);
        Tensors {
            codes: match self.packing {
                Packing::Awq => Rectangle::new(codes, self.inputs.clone(), words.clone()),
                _ => Rectangle::new(codes, number.words(&self.inputs), self.outputs.clone()),
            },
            scales: Rectangle::new(&scales.stored, 0..*groups, self.outputs.clone()),
            zeros: Rectangle::new(&self.zeros, 0..*groups, words),
        }
    }
}
