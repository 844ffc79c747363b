//! A dense model's weights on a device.

use anyhow::Result;
use pypto_kernels::Device;

use super::config::Config;
use super::tensors::{Fused, LayerTensors, Tensors};
use crate::checkpoint::NormTensors;

pub struct Layer<D: Device> {
    pub attention_norm: D::Norm,
    pub qkv: D::Linear,
    pub head_norms: Option<(D::Norm, D::Norm)>,
    pub output: D::Linear,
    pub mlp_norm: D::Norm,
    pub gate_up: D::Linear,
    pub down: D::Linear,
}

pub struct Weights<D: Device> {
    pub embedding: D::Embedding,
    pub rotary: D::Rotary,
    pub layers: Vec<Layer<D>>,
    pub norm: D::Norm,
    pub head: D::Linear,
}

impl<D: Device> Weights<D> {
    /// No sequence will be longer than `positions`. `loaded` is told the size of each matrix once it is
    /// on the device. Without `fuses_gate`, `gate_up` is a plain layer with twice the outputs.
    pub fn load(
        device: &mut D,
        config: &Config,
        tensors: &Tensors,
        positions: usize,
        fuses_gate: bool,
        loaded: &mut dyn FnMut(u64),
    ) -> Result<Self> {
        let first_token = device.share().of(config.vocab).start;
        let embedding = device.load_embedding(
            &tensors.embedding.matrices()?[0],
            first_token,
            tensors.embedding.precision,
        )?;
        loaded(tensors.embedding.bytes());
        let mut loader = Loader { device, epsilon: config.epsilon, fuses_gate, loaded };
        Ok(Self {
            rotary: loader.device.load_rotary(&config.rotary, positions)?,
            layers: tensors.layers.iter().map(|layer| loader.layer(layer)).collect::<Result<_>>()?,
            norm: loader.norm(&tensors.norm)?,
            head: match &tensors.head {
                Some(head) => loader.linear(head)?,
                None => loader.device.tied_head(&embedding)?,
            },
            embedding,
        })
    }
}

struct Loader<'a, D> {
    device: &'a mut D,
    epsilon: f32,
    fuses_gate: bool,
    loaded: &'a mut dyn FnMut(u64),
}

impl<D: Device> Loader<'_, D> {
    fn layer(&mut self, tensors: &LayerTensors) -> Result<Layer<D>> {
        Ok(Layer {
            attention_norm: self.norm(&tensors.attention_norm)?,
            qkv: self.linear(&tensors.qkv)?,
            head_norms: match &tensors.head_norms {
                Some((query, key)) => Some((self.norm(query)?, self.norm(key)?)),
                None => None,
            },
            output: self.linear(&tensors.output)?,
            mlp_norm: self.norm(&tensors.mlp_norm)?,
            gate_up: if self.fuses_gate {
                self.gated(&tensors.gate_up)
            } else {
                self.linear(&tensors.gate_up)
            }?,
            down: self.linear(&tensors.down)?,
        })
    }

    fn norm(&mut self, NormTensors { weights, bias }: &NormTensors) -> Result<D::Norm> {
        let mut norm = self.device.load_norm(&weights.read()?, self.epsilon)?;
        if let Some(bias) = bias {
            self.device.shift_norm(&mut norm, &bias.read()?)?;
        }
        Ok(norm)
    }

    fn linear(&mut self, fused: &Fused) -> Result<D::Linear> {
        let layer = self.device.load_linear(&fused.matrices()?, fused.precision)?;
        (self.loaded)(fused.bytes());
        Ok(layer)
    }

    fn gated(&mut self, fused: &Fused) -> Result<D::Linear> {
        let matrices = fused.matrices()?;
        let layer = self.device.load_gated(&matrices[0], &matrices[1], fused.precision)?;
        (self.loaded)(fused.bytes());
        Ok(layer)
    }
}
