//! Which `quantization_config` is understood, and what it says that the tensors do not.
//!
//! The tensors of each layer say whether it is quantized, and their shapes say by which of the declared schemes. So the
//! lists of targets and exceptions need no matching. Inputs are scaled per token at run time or not quantized at all,
//! which is at least as exact as the fixed input scales that some checkpoints carry.

use std::path::Path;

use anyhow::{Context, Result, bail};
use pypto_common::files::{is_present, read_object};
use pypto_common::shards::QUANTIZATION_FILES;
use serde_json::{Value, json};

use super::msmodelslim;
use crate::checkpoint::coded::Packing;
use crate::checkpoint::scales::Block;

const WHOLE: usize = usize::MAX;
const BY_CHANNEL: Block = [1, WHOLE];
const BY_TENSOR: Block = [WHOLE, WHOLE];

#[derive(Clone, Debug)]
pub struct Declared {
    pub(super) packing: Option<Packing>,
    /// A packed integer has one of these widths.
    pub(super) bits: Vec<usize>,
    /// A packed or FP8 matrix has one of these blocks.
    pub(super) blocks: Vec<Block>,
    /// Whether every packed matrix must have zero points.
    pub(super) has_zero_points: bool,
    /// Whether every packed matrix must list the group of each input.
    pub(super) is_reordered: bool,
}

impl Default for Declared {
    /// A checkpoint that declares nothing may still have FP8 matrices, with the usual blocks.
    fn default() -> Self {
        Self::unpacked(vec![[128, 128], BY_CHANNEL, BY_TENSOR])
    }
}

impl Declared {
    /// Refuses a format that cannot be read. `config` is that of the checkpoint in `dir`.
    pub fn read(dir: &Path, config: &Value) -> Result<Self> {
        // msModelSlim has a description of its own, whatever the config holds.
        if msmodelslim::description_path(dir).is_some() {
            return Ok(Self::default());
        }
        for name in ["quantization_config", "compression_config"] {
            if !config[name].is_null() {
                return Self::of_method(&Keys { path: format!("{name}."), json: &config[name] });
            }
        }
        let nested = &config["text_config"]["quantization_config"];
        if !nested.is_null() {
            return Self::of_method(&Keys { path: "text_config.quantization_config.".into(), json: nested });
        }
        for name in QUANTIZATION_FILES.into_iter().filter(|name| is_present(&dir.join(name))) {
            let keys = Keys { path: format!("{name}'s "), json: &read_object(&dir.join(name))? };
            // The older of these files name no method, but each library has its own key for the width.
            match ["quant_method", "w_bit", "bits"].map(|key| keys.has(key)) {
                [true, ..] => return Self::of_method(&keys),
                [_, true, _] => return Self::awq(&keys),
                [_, _, true] => return Self::gptq(&keys),
                _ => {}
            }
        }
        Ok(Self::default())
    }

    fn unpacked(blocks: Vec<Block>) -> Self {
        Self { packing: None, bits: Vec::new(), blocks, has_zero_points: false, is_reordered: false }
    }

    fn of_method(keys: &Keys) -> Result<Self> {
        match keys.get("quant_method").as_str() {
            Some("awq") => Self::awq(keys),
            Some("gptq") => Self::gptq(keys),
            Some("compressed-tensors" | "compressed_tensors") => Self::compressed_tensors(keys),
            Some("fp8" | "fbgemm_fp8") => Self::fp8(keys),
            _ => bail!(keys.complaint("quant_method", "awq, gptq, compressed-tensors, fp8 or fbgemm_fp8")),
        }
    }

    fn awq(keys: &Keys) -> Result<Self> {
        for key in ["version", "format", "checkpoint_format"] {
            keys.expect(key, json!(["gemm", null]))?;
        }
        if keys.get("backend") == "llm-awq" {
            bail!(keys.complaint("backend", "autoawq"));
        }
        keys.expect("zero_point", json!([true, null]))?;
        let older = keys.has("w_bit");
        let [bits, size] = if older { ["w_bit", "q_group_size"] } else { ["bits", "group_size"] };
        Self::with_overrides(keys, Packing::Awq, [bits, size], &[4])
    }

    fn gptq(keys: &Keys) -> Result<Self> {
        let names = ["checkpoint_format", "format"];
        let is_v2 = names.iter().any(|name| keys.get(name) == "gptq_v2");
        for name in names {
            keys.expect(
                name,
                if is_v2 { json!(["gptq_v2", null]) } else { json!(["gptq", "gptq_v2", null]) },
            )?;
        }
        keys.expect("is_marlin_format", json!([false, null]))?;
        let packing = if is_v2 { Packing::GptqV2 } else { Packing::GptqV1 };
        let declared = Self::with_overrides(keys, packing, ["bits", "group_size"], &[4, 8])?;
        Ok(Self { is_reordered: keys.get("desc_act") == true, ..declared })
    }

    /// Reads what AWQ and GPTQ have in common. GPTQModel's `dynamic` gives some layers other widths or groups.
    fn with_overrides(
        keys: &Keys,
        packing: Packing,
        [bits, size]: [&str; 2],
        widths: &[usize],
    ) -> Result<Self> {
        keys.expect("pack_dtype", json!(["int32", null]))?;
        // Each of these settings needs more arithmetic at run time.
        for key in ["rotation", "adapter", "activation"] {
            keys.expect(key, json!([null]))?;
        }
        let mut declared = Self {
            packing: Some(packing),
            bits: vec![keys.bits(bits, widths)?],
            blocks: vec![keys.group(size)?],
            has_zero_points: true,
            is_reordered: false,
        };
        for layers in keys.child("dynamic").children() {
            declared.bits.extend(layers.has("bits").then(|| layers.bits("bits", widths)).transpose()?);
            declared.blocks.extend(layers.has("group_size").then(|| layers.group("group_size")).transpose()?);
        }
        Ok(declared)
    }

    fn fp8(keys: &Keys) -> Result<Self> {
        // GPTQModel's FP8 has the usual names, but its weights are divided by their scales.
        keys.expect("weight_scale_semantics", json!([null]))?;
        Ok(Self::unpacked(match keys.has("weight_block_size") {
            true => vec![keys.block("weight_block_size")?],
            false => vec![BY_CHANNEL, BY_TENSOR],
        }))
    }

    fn compressed_tensors(keys: &Keys) -> Result<Self> {
        let formats = ["pack-quantized", "float-quantized", "int-quantized", "naive-quantized"];
        keys.expect("format", json!([&formats[..], &["mixed-precision"]].concat()))?;
        keys.child("sparsity_config").expect("format", json!(["dense", null]))?;
        // Transforms rotate the weights, and the same rotation would have to be applied at run time.
        keys.expect("transform_config", json!([{}, null]))?;

        let mut declared = Self { has_zero_points: true, is_reordered: true, ..Self::unpacked(Vec::new()) };
        for group in keys.child("config_groups").children() {
            let formatted = if group.has("format") { &group } else { keys };
            formatted.expect("format", json!(formats))?;
            let weights = group.child("weights");
            let inputs = group.child("input_activations");
            if formatted.get("format") == "pack-quantized" {
                weights.expect("type", json!(["int", null]))?;
                weights.expect("strategy", json!(["group", "channel", null]))?;
                inputs.expect("num_bits", json!([8, null]))?;
                declared.packing = Some(Packing::CompressedTensors);
                declared.bits.push(weights.bits("num_bits", &[4, 8])?);
                declared.blocks.push(weights.strategy()?);
                declared.has_zero_points &= weights.get("symmetric") == false;
                declared.is_reordered &=
                    [json!("group"), json!("dynamic"), json!(true)].contains(&weights.get("actorder"));
                continue;
            }
            weights.expect("num_bits", json!([8]))?;
            weights.expect("symmetric", json!([true, null]))?;
            if weights.get("type") == "float" {
                inputs.expect("num_bits", json!([8, null]))?;
                declared.blocks.push(weights.strategy()?);
            } else {
                weights.expect("type", json!(["int", null]))?;
                weights.expect("strategy", json!(["channel", "tensor", null]))?;
                inputs.expect("num_bits", json!([8]))?;
                inputs.expect("type", json!(["int", null]))?;
            }
        }
        Ok(if declared.blocks.is_empty() { Self::default() } else { declared })
    }
}

/// An object within a quantization config.
struct Keys<'a> {
    /// Messages put this before the name of a key.
    path: String,
    json: &'a Value,
}

impl<'a> Keys<'a> {
    fn has(&self, key: &str) -> bool {
        !self.json[key].is_null()
    }

    /// Returns a key's value, with text in lower case, as the libraries read it.
    fn get(&self, key: &str) -> Value {
        self.json[key].as_str().map_or_else(|| self.json[key].clone(), |text| text.to_lowercase().into())
    }

    fn child(&self, key: &str) -> Self {
        Self { path: format!("{}{key}.", self.path), json: &self.json[key] }
    }

    fn children(&self) -> Vec<Self> {
        self.json.as_object().into_iter().flatten().map(|(key, _)| self.child(key)).collect()
    }

    fn complaint(&self, key: &str, expected: &str) -> String {
        format!("unsupported quantization: {}{key} is {}; expected {expected}", self.path, self.json[key])
    }

    /// `allowed` is a list, in which null lets the key be left out.
    fn expect(&self, key: &str, allowed: Value) -> Result<()> {
        let allowed = allowed.as_array().expect("the values are a list");
        if !allowed.contains(&self.get(key)) {
            let named: Vec<_> = allowed.iter().map(Value::to_string).collect();
            bail!(self.complaint(key, &named.join(" or ")));
        }
        Ok(())
    }

    fn bits(&self, key: &str, widths: &[usize]) -> Result<usize> {
        self.expect(key, json!(widths))?;
        Ok(self.json[key].as_u64().expect("it is one of the widths") as usize)
    }

    fn group(&self, key: &str) -> Result<Block> {
        match self.json[key].as_i64() {
            Some(-1) => Ok(BY_CHANNEL),
            Some(size @ 1..) => Ok([1, size as usize]),
            _ => bail!(self.complaint(key, "a positive number or -1")),
        }
    }

    fn block(&self, key: &str) -> Result<Block> {
        let block = serde_json::from_value::<Block>(self.json[key].clone()).ok();
        block.filter(|block| !block.contains(&0)).with_context(|| self.complaint(key, "two positive numbers"))
    }

    /// Reads how compressed-tensors divides a matrix.
    fn strategy(&self) -> Result<Block> {
        match self.get("strategy").as_str() {
            Some("group") => self.group("group_size"),
            None if self.has("group_size") => self.group("group_size"),
            Some("channel") => Ok(BY_CHANNEL),
            Some("tensor") | None => Ok(BY_TENSOR),
            Some("block") => self.block("block_structure"),
            _ => bail!(self.complaint("strategy", "group, channel, block or tensor")),
        }
    }
}
