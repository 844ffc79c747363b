//! Which `quantization_config` is understood: compressed-tensors W8A8 with symmetric weights.
//!
//! The type of each stored weight says whether it is quantized, so `targets` and `ignore` need no
//! matching. Inputs are always scaled per token at run time, which is at least as exact as the fixed
//! input scales that some checkpoints carry.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

/// Checks the `quantization_config` of a config.json.
pub fn check_quantization(config: &Value) -> Result<()> {
    if config.is_null() {
        return Ok(());
    }
    let expect = |key: &str, actual: &Value, allowed: &[Value]| {
        ensure!(
            allowed.contains(actual),
            "unsupported quantization: quantization_config.{key} is {actual}, but only compressed-tensors W8A8 \
             is read, where it is {}",
            allowed[0]
        );
        Ok(())
    };
    expect(
        "quant_method",
        &config["quant_method"],
        &[json!("compressed-tensors"), json!("compressed_tensors")],
    )?;
    expect("format", &config["format"], &[json!("int-quantized")])?;
    // Transforms rotate the weights, and the same rotation would have to be applied at run time.
    expect("transform_config", &config["transform_config"], &[json!({}), Value::Null])?;
    for (name, group) in config["config_groups"].as_object().into_iter().flatten() {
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
