//! Which `quantization_config` is understood: compressed-tensors W8A8 with symmetric weights, and FP8 in blocks.
//!
//! The type of each stored weight says whether it is quantized, so the lists of targets and exceptions need no
//! matching. Inputs are scaled per token at run time or not quantized at all, which is at least as exact as the
//! fixed input scales that some checkpoints carry.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{fp8, msmodelslim};

/// Refuses a `config` that declares a format which cannot be read. `dir` is the checkpoint's folder.
pub fn check_declared_format(dir: &Path, config: &Value) -> Result<()> {
    let declared = config.get("quantization_config").unwrap_or(&config["compression_config"]);
    // msModelSlim has a description of its own, whatever the config holds.
    if declared.is_null() || msmodelslim::description_path(dir).is_some() {
        return Ok(());
    }
    let methods = [json!("compressed-tensors"), json!("compressed_tensors"), json!("fp8")];
    expect("quant_method", &declared["quant_method"], &methods)?;
    if declared["quant_method"] == "fp8" {
        return expect(
            "weight_block_size",
            &declared["weight_block_size"],
            &[json!([fp8::BLOCK, fp8::BLOCK])],
        );
    }
    check_compressed_tensors(declared)
}

fn check_compressed_tensors(declared: &Value) -> Result<()> {
    expect("format", &declared["format"], &[json!("int-quantized")])?;
    // Transforms rotate the weights, and the same rotation would have to be applied at run time.
    expect("transform_config", &declared["transform_config"], &[json!({}), Value::Null])?;
    for (name, group) in declared["config_groups"].as_object().into_iter().flatten() {
        let expect = |part: &str, key: &str, allowed: &[Value]| {
            expect(&format!("config_groups.{name}.{part}.{key}"), &group[part][key], allowed)
        };
        for part in ["weights", "input_activations"] {
            expect(part, "num_bits", &[json!(8)])?;
            expect(part, "type", &[json!("int"), Value::Null])?;
        }
        expect("weights", "symmetric", &[json!(true), Value::Null])?;
        expect("weights", "strategy", &[json!("channel"), json!("tensor"), Value::Null])?;
    }
    Ok(())
}

/// The first of the `allowed` values is the usual one.
fn expect(key: &str, actual: &Value, allowed: &[Value]) -> Result<()> {
    ensure!(
        allowed.contains(actual),
        "unsupported quantization: quantization_config.{key} is {actual}, not {}; only compressed-tensors W8A8 and \
         FP8 in blocks are read",
        allowed[0]
    );
    Ok(())
}
