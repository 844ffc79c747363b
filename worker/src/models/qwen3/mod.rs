//! Qwen3, which is Llama with an RMS norm over each query head and key head.

use anyhow::Result;
use serde_json::{Value, json};

use super::decoder::{Config, SlidingWindow, with_defaults};
use super::family::Family;

pub const FAMILY: Family = Family { name: "Qwen3", model_type: "qwen3", architecture: "Qwen3ForCausalLM" };

pub fn parse(json: &Value) -> Result<Config> {
    let defaults = json!({"head_dim": 128, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28});
    let json = &with_defaults(json, defaults);
    let mut config = Config::parse(FAMILY, json, SlidingWindow::in_upper_layers(json)?)?;
    config.attention.qk_norm = Some(config.epsilon);
    config.read_attention_bias(json)?;
    Ok(config)
}
