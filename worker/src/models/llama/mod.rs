//! Llama, and the many models that share its architecture.

use anyhow::Result;
use serde_json::{Value, json};

use super::decoder::{Config, SlidingWindow, flag, with_defaults};
use super::family::Family;

pub const FAMILY: Family = Family { name: "Llama", model_type: "llama", architecture: "LlamaForCausalLM" };

pub fn parse(json: &Value) -> Result<Config> {
    let json = &with_defaults(json, json!({"max_position_embeddings": 2048}));
    let mut config = Config::parse(FAMILY, json, SlidingWindow::NONE)?;
    config.read_attention_bias(json)?;
    config.mlp.bias = flag(json, "mlp_bias")?;
    Ok(config)
}
