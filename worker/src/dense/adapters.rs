//! LoRA adapters over a dense model's linear layers.
//!
//! A rank keeps its part of each adapter that it has been sent in host memory, and the router says which slot
//! holds which. Where a layer's outputs are shared out, so are those of `up`. Where its inputs are, so are those of
//! `down`, and the all-reduce that follows sums the updates too.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use pypto_kernels::lora::{Adapt, Among, LowRank, Slots};
use pypto_kernels::{Element, Precision};
use pypto_proto::{AdapterChanges, AdapterWeights, Module, ModuleUpdate};

use super::{Config, Shard};

/// One of a layer's products, and the modules that are its parts.
#[derive(Clone, Copy)]
pub enum Site {
    Qkv,
    Output,
    GateUp,
    Down,
}

/// Indices into [`parts`], by [`Site`].
const SITE_PARTS: [Range<usize>; 4] = [0..3, 3..4, 4..6, 6..7];
const LAYER_PARTS: usize = 7;

/// A module's matrix, and this rank's rectangle of it.
struct Part {
    name: &'static str,
    shape: [usize; 2],
    outputs: Range<usize>,
    inputs: Range<usize>,
}

fn parts(config: &Config, shard: &Shard) -> [Part; LAYER_PARTS] {
    let Config { hidden, inner, heads, .. } = *config;
    let (queries, keys) = (heads.query * heads.dim, heads.key_value * heads.dim);
    let by_output = |name, len, own: &Range<usize>| Part {
        name,
        shape: [len, hidden],
        outputs: own.clone(),
        inputs: 0..hidden,
    };
    let by_input = |name, len, own: &Range<usize>| Part {
        name,
        shape: [hidden, len],
        outputs: 0..hidden,
        inputs: own.clone(),
    };
    [
        by_output("self_attn.q_proj", queries, &shard.queries),
        by_output("self_attn.k_proj", keys, &shard.keys),
        by_output("self_attn.v_proj", keys, &shard.keys),
        by_input("self_attn.o_proj", queries, &shard.queries),
        by_output("mlp.gate_proj", inner, &shard.inner),
        by_output("mlp.up_proj", inner, &shard.inner),
        by_input("mlp.down_proj", inner, &shard.inner),
    ]
}

/// What an adapter may update, layer after layer.
pub fn modules(config: &Config, shard: &Shard) -> Vec<Module> {
    let module = |layer, Part { name, shape: [outputs, inputs], .. }| Module {
        name: format!("model.layers.{layer}.{name}"),
        outputs: outputs as u32,
        inputs: inputs as u32,
    };
    (0..config.layers).flat_map(|layer| parts(config, shard).map(|part| module(layer, part))).collect()
}

impl Part {
    fn cut(&self, update: ModuleUpdate, slots: Slots) -> Result<LowRank> {
        let ([outputs, inputs], rank) = (self.shape, update.rank as usize);
        let element = if slots.precision == Precision::Float32 { Element::F32 } else { Element::Bf16 };
        let sizes = [update.down.len(), update.up.len()];
        ensure!((1..=slots.rank).contains(&rank), "its rank is {rank}");
        ensure!(
            sizes == [inputs, outputs].map(|len| len * rank * element.bytes()),
            "its sizes are {sizes:?}"
        );

        let (mut down, mut up) = (vec![0.0; rank * self.inputs.len()], vec![0.0; self.outputs.len() * rank]);
        let stored = Vec::from(update.down);
        for (k, row) in down.chunks_exact_mut(self.inputs.len()).enumerate() {
            element.read_floats(&stored, k * inputs + self.inputs.start, row)?;
        }
        element.read_floats(&Vec::from(update.up), self.outputs.start * rank, &mut up)?;
        Ok(LowRank { rank, down, up })
    }
}

/// Without `--enable-lora` it holds nothing, and a product is the base model's.
pub struct Adapters<D: Adapt>(Option<Enabled<D>>);

struct Enabled<D: Adapt> {
    slots: Slots,
    parts: [Part; LAYER_PARTS],
    /// By id, then module.
    known: HashMap<u64, Vec<Option<D::Update>>>,
    /// By layer, then site.
    layers: Vec<Vec<D::Updates>>,
    selection: D::Selection,
    /// Whether any row of the step has an adapter.
    is_needed: bool,
    /// The gate's outputs, then those that it gates.
    both: D::Rows,
}

impl<D: Adapt> Adapters<D> {
    pub fn new(
        device: &mut D,
        config: &Config,
        shard: &Shard,
        slots: Option<Slots>,
        rows: usize,
    ) -> Result<Self> {
        let Some(slots) = slots else { return Ok(Self(None)) };
        let parts = parts(config, shard);
        let mut site = |parts: &[Part]| {
            let outputs: Vec<_> = parts.iter().map(|part| part.outputs.len()).collect();
            device.new_updates(slots, parts[0].inputs.len(), &outputs)
        };
        let layers =
            (0..config.layers).map(|_| SITE_PARTS.into_iter().map(|range| site(&parts[range])).collect());
        Ok(Self(Some(Enabled {
            layers: layers.collect::<Result<_, _>>()?,
            selection: device.new_selection(slots, rows)?,
            both: device.new_rows(rows, 2 * shard.inner.len())?,
            known: HashMap::new(),
            is_needed: false,
            slots,
            parts,
        })))
    }

    pub fn change(&mut self, device: &mut D, changes: AdapterChanges) -> Result<()> {
        let enabled = self.0.as_mut().context("the worker has no adapter slots")?;
        changes.forgotten.iter().for_each(|id| _ = enabled.known.remove(id));
        if let Some(weights) = changes.sent {
            enabled.learn(device, weights)?;
        }
        for seating in changes.seated {
            let (slot, id) = (seating.slot as usize, seating.adapter);
            let modules = enabled.known.get(&id).with_context(|| format!("adapter {id} is unknown"))?;
            ensure!(slot < enabled.slots.count, "there is no adapter slot {slot}");
            for (sites, modules) in enabled.layers.iter_mut().zip(modules.chunks(LAYER_PARTS)) {
                for (updates, parts) in sites.iter_mut().zip(SITE_PARTS) {
                    device.seat(updates, slot, &modules[parts])?;
                }
            }
        }
        Ok(())
    }

    pub fn forget(&mut self) {
        self.0.iter_mut().for_each(|enabled| enabled.known.clear());
    }

    pub fn assign(&mut self, device: &mut D, slots: &[Option<usize>], wanted: &[usize]) {
        if let Some(enabled) = &mut self.0 {
            enabled.is_needed = slots.iter().any(Option::is_some);
            device.assign(&mut enabled.selection, slots, wanted);
        }
    }

    pub fn select(&mut self, device: &mut D, batch: &D::Batch, among: Among) -> pypto_kernels::Result<()> {
        let needed = self.0.as_mut().filter(|enabled| enabled.is_needed);
        needed.map_or(Ok(()), |enabled| device.select(&mut enabled.selection, batch, among))
    }

    /// [`pypto_kernels::Device::linear`], with each row's update for that site of that layer.
    pub fn linear(
        &mut self,
        device: &mut D,
        (layer, site): (usize, Site),
        base: &D::Linear,
        input: &D::Rows,
        out: &mut D::Rows,
    ) -> pypto_kernels::Result<()> {
        let Some(Enabled { layers, selection, is_needed, both, .. }) = &mut self.0 else {
            return device.linear(base, input, out);
        };
        let (product, gated) = if matches!(site, Site::GateUp) { (both, Some(out)) } else { (out, None) };
        device.linear(base, input, product)?;
        if *is_needed {
            device.add_updates(&layers[layer][site as usize], selection, input, product)?;
        }
        gated.map_or(Ok(()), |out| device.gate(product, out))
    }
}

impl<D: Adapt> Enabled<D> {
    fn learn(&mut self, device: &mut D, AdapterWeights { id, updates }: AdapterWeights) -> Result<()> {
        let mut modules: Vec<_> = (0..self.layers.len() * LAYER_PARTS).map(|_| None).collect();
        for update in updates {
            let index = update.module as usize;
            let name = || format!("module {index} of adapter {id}");
            let low_rank = self.parts[index % LAYER_PARTS].cut(update, self.slots).with_context(name)?;
            *modules.get_mut(index).with_context(name)? = Some(device.pack_update(self.slots, &low_rank));
        }
        self.known.insert(id, modules);
        Ok(())
    }
}
