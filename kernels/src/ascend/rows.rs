//! Activations: dense rows at a fixed address, so that a graph can refer to them.

use std::cell::Cell;
use std::rc::Rc;

use super::Ascend;
use super::cann::{Dtype, Tensor};
use crate::Result;

pub struct Rows {
    /// `[capacity, width]`.
    all: Tensor,
    /// Shared with the graphs that set it, since their replay skips the host's code.
    len: Rc<Cell<usize>>,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.len.get()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// `[len, width]`.
    pub fn tensor(&self) -> Tensor {
        self.all.narrow(0, 0..self.len())
    }
}

impl Ascend {
    pub fn rows_of(&mut self, dtype: Dtype, capacity: usize, width: usize) -> Result<Rows> {
        let all = Tensor::new(&self.card, dtype, &[capacity, width])?;
        self.rows_bytes.push(all.bytes());
        Ok(Rows { all, len: Rc::default() })
    }

    /// Sets the row count, keeping what the rows held, and returns them.
    pub fn resize(&mut self, rows: &mut Rows, len: usize) -> Tensor {
        self.graphs.note_length(&rows.len);
        rows.len.set(len);
        rows.tensor()
    }
}
