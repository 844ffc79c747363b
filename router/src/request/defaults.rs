//! The operator's defaults for requests, which `--generate-config` gives.

use std::str::FromStr;

use anyhow::{Context, Result};
use pypto_common::files::from_value;
use serde::Deserialize;

use super::options::{Options, Seed, Stop};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GenerateConfig {
    pub max_new_tokens: Option<u64>,
    pub min_tokens: Option<u64>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<i64>,
    pub seed: Option<Seed>,
    pub stop: Option<Stop>,
    pub ignore_eos: Option<bool>,
    /// Whether the text of a `--prompt` is printed as it comes.
    pub stream: Option<bool>,
}

impl FromStr for GenerateConfig {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let value = serde_json::from_str(json).context("expected a JSON object");
        value.and_then(|value| from_value(&value)).map_err(|error| format!("{error:#}"))
    }
}

impl GenerateConfig {
    pub fn options(&self) -> Result<Options> {
        let Self {
            max_new_tokens: max_tokens, min_tokens, temperature, top_p, top_k, seed, ignore_eos, ..
        } = *self;
        let stop = self.stop.clone();
        let options = Options {
            max_tokens,
            min_tokens,
            temperature,
            top_p,
            top_k,
            seed,
            ignore_eos,
            stop,
            ..Options::default()
        };
        anyhow::ensure!(max_tokens != Some(0), "bad generation default: max_new_tokens: expected at least 1");
        options.check().context("bad generation default")?;
        Ok(options)
    }
}
