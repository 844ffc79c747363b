//! The tensors of one linear layer, or of the part of it that a rank holds.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use pypto_kernels::Matrix;

use super::Tensor;
use super::msmodelslim::Calibrated;

pub struct LinearTensors {
    /// The part that is kept.
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    pub(super) weight: Tensor,
    /// One for each row, or one for all.
    pub(super) scales: Option<Tensor>,
    pub(super) bias: Option<Tensor>,
    /// In place of those two.
    pub(super) calibrated: Option<Calibrated>,
}

impl LinearTensors {
    /// Keeps some outputs.
    pub fn outputs(self, rows: &Range<usize>) -> Self {
        Self { rows: rows.clone(), ..self }
    }

    /// Keeps some inputs. The ranks' results are then summed, so only the first part keeps the bias.
    pub fn inputs(self, columns: &Range<usize>) -> Self {
        Self { columns: columns.clone(), bias: self.bias.filter(|_| columns.start == 0), ..self }
    }

    pub fn is_quantized(&self) -> bool {
        self.scales.is_some() || self.calibrated.is_some()
    }

    pub fn elements(&self) -> u64 {
        self.rows.len() as u64 * self.columns.len() as u64
    }

    /// Reads the small tensors. The device reads the weight itself.
    pub fn matrix(&self) -> Result<Matrix> {
        let per_row = |tensor: &Tensor| {
            tensor.read().map(|values| self.rows.clone().map(|row| values[row % values.len()]).collect())
        };
        let mut matrix = Matrix {
            rows: self.rows.len(),
            columns: self.columns.len(),
            element: self.weight.element,
            storage: Arc::new(self.weight.stored.window(&self.rows, &self.columns)),
            scales: self.scales.as_ref().map(per_row).transpose()?,
            bias: self.bias.as_ref().map(per_row).transpose()?,
            calibration: None,
        };
        if let Some(calibrated) = &self.calibrated {
            matrix.scales = Some(calibrated.scales(self.rows.clone()));
            matrix.calibration = calibrated.calibration();
            if self.columns.start == 0 {
                let bias = calibrated.bias(&self.weight.stored, self.rows.clone())?;
                matrix.bias = bias.iter().any(|&value| value != 0.0).then_some(bias);
            }
        }
        Ok(matrix)
    }
}
