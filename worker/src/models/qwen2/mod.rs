//! Qwen2, Qwen2.5 and QwQ, which are Llama with biases on the query, key and value projections.

use anyhow::Result;
use serde_json::{Value, json};

use super::decoder::{Config, SlidingWindow, with_defaults};
use super::family::Family;

pub const FAMILY: Family = Family { name: "Qwen2", model_type: "qwen2", architecture: "Qwen2ForCausalLM" };

pub fn parse(json: &Value) -> Result<Config> {
    let defaults = json!({
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    });
    let json = &with_defaults(json, defaults);
    let mut config = Config::parse(FAMILY, json, SlidingWindow::in_upper_layers(json)?)?;
    config.attention.qkv_bias = true;
    Ok(config)
}
