//! Mistral, which is Llama with a sliding window. Its later releases turn the window off.

use anyhow::Result;
use serde_json::{Value, json};

use super::decoder::{Config, SlidingWindow, with_defaults};
use super::family::Family;

pub const FAMILY: Family =
    Family { name: "Mistral", model_type: "mistral", architecture: "MistralForCausalLM" };

/// transformers saves a Mistral that has `layer_types` under these names.
pub const MINISTRAL: Family =
    Family { model_type: "ministral", architecture: "MinistralForCausalLM", ..FAMILY };

pub fn parse(json: &Value) -> Result<Config> {
    let defaults =
        json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096});
    let json = &with_defaults(json, defaults);
    Config::parse(FAMILY, json, SlidingWindow::always(json)?)
}
