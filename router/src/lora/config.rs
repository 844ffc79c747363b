//! `adapter_config.json`, as PEFT writes it. A key that would change the maths is honoured or refused, and so is
//! any key that is set and that this file has never heard of.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pypto_common::files::{from_value, read_json};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::brief;

/// The keys that this file implements.
const HONOURED: [&str; 9] = [
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
];
/// The keys that only describe the adapter, or matter only in training or together with a key that is refused.
const HARMLESS: [&str; 14] = [
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

#[derive(Deserialize)]
struct RawConfig {
    r: Option<usize>,
    lora_alpha: Option<f64>,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    target_modules: Option<OneOrMany<String>>,
    exclude_modules: Option<OneOrMany<String>>,
    layers_to_transform: Option<OneOrMany<usize>>,
    layers_pattern: Option<OneOrMany<String>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one value or a list")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn list(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(many) => many,
        }
    }
}

/// A set of modules, given by a pattern for their full names or by those names' ends.
enum ModuleSet {
    Matching(Regex),
    EndingIn(Vec<String>),
}

impl ModuleSet {
    fn new(key: &str, names: OneOrMany<String>) -> Result<Self> {
        Ok(match names {
            OneOrMany::One(all) if all.eq_ignore_ascii_case("all-linear") => {
                Self::Matching(pattern(key, ".*")?)
            }
            OneOrMany::One(text) => Self::Matching(pattern(key, &text)?),
            OneOrMany::Many(ends) => Self::EndingIn(ends),
        })
    }

    fn contains(&self, module: &str) -> bool {
        let is_end = |end: &String| {
            module.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        match self {
            Self::Matching(regex) => regex.is_match(module),
            Self::EndingIn(ends) => ends.iter().any(is_end),
        }
    }
}

fn pattern(key: &str, text: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{text})$")).ok().with_context(|| {
        format!("{key}: {:?} is not a regular expression that this server reads", brief(text))
    })
}

/// A number for all modules but those that a pattern names. The first pattern that matches wins.
struct PerModule {
    usual: f64,
    exceptions: Vec<(Regex, f64)>,
}

impl PerModule {
    fn new(usual: f64, key: &str, patterns: Option<Map<String, Value>>) -> Result<Self> {
        let exception = |(text, value): (String, Value)| {
            let number =
                value.as_f64().with_context(|| format!("{key}: {:?} needs a number", brief(&text)))?;
            Ok((pattern(key, &format!(r"(?:.*\.)?(?:{text})"))?, number))
        };
        Ok(Self { usual, exceptions: patterns.into_iter().flatten().map(exception).collect::<Result<_>>()? })
    }

    fn of(&self, module: &str) -> f64 {
        self.exceptions
            .iter()
            .find(|(regex, _)| regex.is_match(module))
            .map_or(self.usual, |(_, value)| *value)
    }
}

pub struct AdapterConfig {
    ranks: PerModule,
    alphas: PerModule,
    is_rank_stabilized: bool,
    /// The modules to update. Without `target_modules`, they are all that have tensors.
    targets: Option<ModuleSet>,
    excluded: Option<ModuleSet>,
    /// The layers to update. An empty list means all of them.
    layers: Vec<usize>,
}

impl AdapterConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_json(path)?).with_context(|| path.display().to_string())
    }

    fn parse(json: &Value) -> Result<Self> {
        let keys: RawConfig = from_value(json)?;
        for (key, value) in json.as_object().into_iter().flatten() {
            check_key(key, value)?;
        }
        let lists = keys.layers_pattern.map_or(Vec::new(), OneOrMany::list);
        ensure!(
            lists.iter().all(String::is_empty) || lists.iter().any(|list| list == "layers"),
            "layers_pattern: this model calls them \"layers\""
        );
        // The defaults are PEFT's.
        Ok(Self {
            ranks: PerModule::new(keys.r.unwrap_or(8) as f64, "rank_pattern", keys.rank_pattern)?,
            alphas: PerModule::new(keys.lora_alpha.unwrap_or(8.0), "alpha_pattern", keys.alpha_pattern)?,
            is_rank_stabilized: keys.use_rslora == Some(true),
            targets: keys.target_modules.map(|names| ModuleSet::new("target_modules", names)).transpose()?,
            excluded: keys
                .exclude_modules
                .map(|names| ModuleSet::new("exclude_modules", names))
                .transpose()?,
            layers: keys.layers_to_transform.map_or(Vec::new(), OneOrMany::list),
        })
    }

    pub fn targets(&self, module: &str) -> bool {
        let layer = module.split('.').find_map(|word| word.parse().ok());
        // A module that is named in full counts in any layer.
        let is_named =
            matches!(&self.targets, Some(ModuleSet::EndingIn(ends)) if ends.iter().any(|end| end == module));
        self.targets.as_ref().is_none_or(|names| names.contains(module))
            && self.excluded.as_ref().is_none_or(|names| !names.contains(module))
            && (is_named || self.layers.is_empty() || layer.is_some_and(|layer| self.layers.contains(&layer)))
    }

    pub fn rank(&self, module: &str) -> usize {
        self.ranks.of(module) as usize
    }

    /// Returns what the product of a module's two matrices is multiplied by.
    pub fn scale(&self, module: &str) -> f32 {
        let rank = self.ranks.of(module);
        let divisor = if self.is_rank_stabilized { rank.sqrt() } else { rank };
        (self.alphas.of(module) / divisor) as f32
    }
}

fn check_key(key: &str, value: &Value) -> Result<()> {
    let is_supported = match key {
        "peft_type" => value.as_str().is_none_or(|kind| kind.eq_ignore_ascii_case("lora")),
        "bias" => value.is_null() || value == "none",
        // Other initialisations, such as PiSSA, also change the base model's weights.
        "init_lora_weights" => {
            value.as_str().is_none_or(|way| ["gaussian", "eva", "orthogonal"].contains(&way))
        }
        _ if HONOURED.contains(&key) || HARMLESS.contains(&key) => true,
        _ => [json!(null), json!(false), json!([]), json!({})].contains(value),
    };
    if !is_supported {
        bail!("{} is {}, which this server does not support", brief(key), brief(&value.to_string()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &str = "model.layers.1.self_attn.q_proj";

    fn config(json: Value) -> AdapterConfig {
        AdapterConfig::parse(&json).unwrap()
    }

    #[test]
    fn the_first_pattern_that_matches_whole_words_sets_a_modules_rank_and_alpha() {
        let patterns = config(json!({
            "r": 8, "lora_alpha": 16,
            "rank_pattern": {"_proj": 1, "layers.1.self_attn.q_proj": 4, "q_proj": 2},
            "alpha_pattern": {r"^model\.layers\.[01]\..*": 6},
        }));
        assert_eq!((patterns.rank(QUERY), patterns.scale(QUERY)), (4, 1.5));
        assert_eq!(patterns.scale("model.layers.11.self_attn.q_proj"), 8.0);
        assert_eq!(patterns.scale("model.layers.2.mlp.up_proj"), 2.0);
        assert_eq!(config(json!({"r": 16, "lora_alpha": 8, "use_rslora": true})).scale(QUERY), 2.0);
    }

    #[test]
    fn targets_are_ends_or_a_pattern_less_what_is_left_out() {
        let targets = |json| config(json).targets(QUERY);
        assert!(targets(json!({"target_modules": ["q_proj"], "layers_to_transform": 1})));
        assert!(targets(json!({"target_modules": r".*\.(q|v)_proj"})));
        assert!(targets(json!({"target_modules": "all-linear"})));
        assert!(!targets(json!({"target_modules": "q_proj"})));
        assert!(!targets(json!({"target_modules": ["proj"]})));
        assert!(!targets(json!({"target_modules": ["q_proj"], "layers_to_transform": [0, 2]})));
        assert!(!targets(json!({"target_modules": ["q_proj"], "exclude_modules": ["1.self_attn.q_proj"]})));
    }
}
