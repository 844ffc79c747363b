//! `--enable-lora`, and the flags that go with it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::value_parser;
use pypto_common::files::from_value;
use pypto_common::refuse;
use pypto_proto::AdapterLimits;
use pypto_router::LoraSettings;
use serde::Deserialize;

const DEFAULT_SLOTS: u32 = 8;
const DEFAULT_MAX_RANK: u32 = 16;

#[derive(clap::Args)]
#[command(next_help_heading = "LoRA")]
pub struct LoraFlags {
    /// Serve PEFT LoRA adapters on the model's dense projections. A request picks one by `model`
    #[arg(long)]
    enable_lora: bool,
    /// Adapters to load at start-up
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., value_parser = parse, requires = "enable_lora")]
    lora_modules: Vec<NamedAdapter>,
    /// Let clients load and unload adapters, from inside this folder only
    #[arg(long, value_name = "DIR", requires = "enable_lora")]
    lora_dir: Option<PathBuf>,
    /// Adapters that can run at once [default: 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=256), requires = "enable_lora")]
    max_loras: Option<u32>,
    /// The highest rank that an adapter may have [default: 16]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=512), requires = "enable_lora")]
    max_lora_rank: Option<u32>,
}

#[derive(Clone, Deserialize)]
struct NamedAdapter {
    name: String,
    path: String,
}

/// Reads `NAME=PATH`, or the JSON object that vLLM also takes.
fn parse(text: &str) -> Result<NamedAdapter, String> {
    if text.starts_with('{') {
        let json = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        return from_value(&json).map_err(|error| format!("{error:#}"));
    }
    let (name, path) = text.split_once('=').ok_or("expected NAME=PATH")?;
    Ok(NamedAdapter { name: name.into(), path: path.into() })
}

impl LoraFlags {
    pub fn limits(&self) -> Option<AdapterLimits> {
        let slots = self.max_loras.unwrap_or(DEFAULT_SLOTS);
        let max_rank = self.max_lora_rank.unwrap_or(DEFAULT_MAX_RANK);
        self.enable_lora.then(|| AdapterLimits { slots, max_rank, ..AdapterLimits::default() })
    }

    pub fn settings(&self) -> Result<LoraSettings> {
        for (index, NamedAdapter { name, path }) in self.lora_modules.iter().enumerate() {
            if !Path::new(path).is_dir() {
                refuse!("--lora-modules {name}: there is no folder {path:?}");
            }
            if self.lora_modules[..index].iter().any(|earlier| earlier.name == *name) {
                refuse!("--lora-modules has the name {name:?} twice");
            }
        }
        let dir = match self.lora_dir.as_ref().map(|dir| (dir, dir.canonicalize())) {
            Some((_, Ok(real))) if real.is_dir() => Some(real),
            Some((dir, _)) => refuse!("--lora-dir: there is no folder {}", dir.display()),
            None => None,
        };
        let modules = self.lora_modules.iter().map(|module| (module.name.clone(), module.path.clone()));
        Ok(LoraSettings { modules: modules.collect(), dir, base_names: None })
    }
}
