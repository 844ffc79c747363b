//! The config.json of a Qwen3 or Llama model, in the older or the newer spelling.
//! A key that would change the maths is either honoured or refused.

use anyhow::{Result, bail, ensure};
use pypto_common::files::from_value;
use pypto_kernels::{Heads, Rotary};
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::bounds::{MAX_SIZE, epsilon, size};
use crate::checkpoint::check_quantization;
use crate::rope::Rope;

const MAX_HEAD_SIZE: usize = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    /// Llama with a norm over each query and key head.
    Qwen3,
    Llama,
}

const ARCHITECTURES: [(Architecture, &str, &str); 2] =
    [(Architecture::Qwen3, "qwen3", "Qwen3ForCausalLM"), (Architecture::Llama, "llama", "LlamaForCausalLM")];

#[derive(Clone, Debug)]
pub struct Config {
    pub architecture: Architecture,
    pub vocab: usize,
    pub hidden: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: Heads,
    pub epsilon: f32,
    /// Whether the embedding may serve as the output head.
    pub tied: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub rotary: Rotary,
    pub max_positions: usize,
}

#[derive(Deserialize)]
struct Identity {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Keys {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    use_sliding_window: Option<bool>,
    /// Only null turns the window off. Without the key, it has its default width.
    #[serde(default = "default_window")]
    sliding_window: Option<usize>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
}

fn default_window() -> Option<usize> {
    Some(4096)
}

impl Config {
    pub fn parse(json: &Value, is_msmodelslim: bool) -> Result<Self> {
        let architecture = from_value::<Identity>(json)?.architecture()?;
        if !is_msmodelslim {
            check_quantization(json.get("quantization_config").unwrap_or(&json["compression_config"]))?;
        }
        let keys: Keys = from_value(json)?;
        keys.check_supported()?;

        let hidden = size("hidden_size", keys.hidden_size, MAX_SIZE)?;
        let query = size("num_attention_heads", keys.num_attention_heads, MAX_HEAD_SIZE)?;
        let key_value =
            size("num_key_value_heads", keys.num_key_value_heads.unwrap_or(query), MAX_HEAD_SIZE)?;
        ensure!(
            query.is_multiple_of(key_value),
            "num_attention_heads ({query}) is not a multiple of num_key_value_heads ({key_value})"
        );
        // Absent keys mean what they mean to transformers.
        let (default_dim, default_positions) = match architecture {
            Architecture::Qwen3 => (128, 32768),
            Architecture::Llama => (hidden / query, 2048),
        };
        let dim = size("head_dim", keys.head_dim.unwrap_or(default_dim), MAX_HEAD_SIZE)?;
        ensure!(dim.is_multiple_of(2), "head_dim is {dim}; RoPE needs an even number");
        let positions = keys.max_position_embeddings.unwrap_or(default_positions);
        let rope = Rope::parse(json, dim, size("max_position_embeddings", positions, MAX_SIZE)?)?;

        Ok(Self {
            architecture,
            vocab: size("vocab_size", keys.vocab_size, MAX_SIZE)?,
            hidden,
            inner: size("intermediate_size", keys.intermediate_size, MAX_SIZE)?,
            layers: size("num_hidden_layers", keys.num_hidden_layers, MAX_SIZE)?,
            heads: Heads { query, key_value, dim },
            epsilon: epsilon("rms_norm_eps", keys.rms_norm_eps)?,
            tied: keys.tie_word_embeddings.unwrap_or(false),
            attention_bias: keys.attention_bias.unwrap_or(false),
            mlp_bias: architecture == Architecture::Llama && keys.mlp_bias.unwrap_or(false),
            rotary: rope.rotary,
            max_positions: rope.max_positions.min(MAX_SIZE),
        })
    }
}

impl Identity {
    fn architecture(&self) -> Result<Architecture> {
        let class = self.architectures.iter().flatten().next().map(String::as_str);
        let model_type = self.model_type.as_deref();
        let named: Vec<_> = class.into_iter().chain(model_type).collect();
        ensure!(!named.is_empty(), "it names no architecture: model_type and architectures are both absent");
        let known = ARCHITECTURES.iter().find(|(_, known_type, known_class)| {
            model_type.is_none_or(|name| name == *known_type) && class.is_none_or(|name| name == *known_class)
        });
        match known {
            Some(&(architecture, ..)) => Ok(architecture),
            None => bail!(
                "unsupported architecture {named:?}; the supported ones are {} and {}",
                ARCHITECTURES.map(|(_, _, class)| class).join(", "),
                crate::deepseek::ARCHITECTURE
            ),
        }
    }
}

impl Keys {
    fn check_supported(&self) -> Result<()> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            ["silu", "swish"].contains(&activation),
            "hidden_act is {activation:?}; only \"silu\" is supported"
        );
        match &self.layer_types {
            Some(kinds) => {
                if let Some(kind) = kinds.iter().find(|kind| *kind != "full_attention") {
                    bail!("layer_types has {kind:?}; only \"full_attention\" is supported");
                }
            }
            None => ensure!(
                self.use_sliding_window != Some(true)
                    || self.sliding_window.is_none()
                    || self.max_window_layers.unwrap_or(28) >= self.num_hidden_layers,
                "use_sliding_window is true; sliding-window attention is not supported"
            ),
        }
        Ok(())
    }
}
