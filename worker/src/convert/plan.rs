//! What a conversion will write, worked out from the headers alone.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pypto_common::files::read_object;
use pypto_common::shards::INDEX_FILE;
use pypto_kernels::WeightFormat;
use serde_json::{Value, json};

use super::shard::{OutputShard, Recipe};
use crate::checkpoint::{Checkpoint, SCALE_NAMES, Weight};
use crate::models::deepseek_v4::{Config, all_matrices};

/// Files of these kinds are copied: the tokenizer, its settings and the licence, but no other weights.
const COPIED_EXTENSIONS: [&str; 7] = ["json", "jinja", "txt", "md", "model", "py", ""];
/// This is several times the largest tokenizer.
const MAX_COPIED_BYTES: u64 = 64 << 20;

pub struct ConversionPlan {
    pub shards: Vec<OutputShard>,
    /// The name and contents of each file that is not a shard.
    pub small_files: Vec<(OsString, Vec<u8>)>,
    pub fingerprint: u64,
}

impl ConversionPlan {
    pub fn new(input: &Path) -> Result<Self> {
        let path = input.join("config.json");
        let mut json = read_object(&path)?;
        ensure!(
            Config::is_named_by(&json),
            "{} is not DeepSeek V4, which is all that is converted; \
            --quantization w8a8 quantizes other models as they load",
            input.display()
        );
        let config = Config::parse(&json).with_context(|| path.display().to_string())?;
        let mut checkpoint = Checkpoint::open(input, || ())?;
        let fingerprint = checkpoint.fingerprint(&json.to_string(), || ())?;
        let all = checkpoint.remaining().clone();
        let matrices = all_matrices(&mut checkpoint, &config)?;
        ensure!(
            !matrices.iter().any(|(weight, _)| weight.is_int8()),
            "{} is W8A8 already, and can be served as it is",
            input.display()
        );

        let changed: HashMap<_, _> = matrices
            .iter()
            .filter(|(weight, format)| *format == WeightFormat::Int8 || weight.is_quantized())
            .map(|(weight, format)| (&*weight.name, (weight, *format)))
            .collect();
        let mut shards: BTreeMap<OsString, Vec<_>> = BTreeMap::new();
        for (name, stored) in all {
            // The scales of a matrix that changes are made anew, or not needed.
            let module = name.rsplit_once('.').filter(|(_, end)| SCALE_NAMES.contains(end));
            if module.is_some_and(|(module, _)| changed.contains_key(&*format!("{module}.weight"))) {
                continue;
            }
            let file = stored.path().file_name().context("a shard has no name")?.to_owned();
            let recipe = match changed.get(&*name) {
                Some(&(weight, WeightFormat::Int8)) => Recipe::Int8(weight.clone()),
                Some(&(weight, _)) => Recipe::Bfloat16(weight.clone()),
                None => Recipe::Copy(stored),
            };
            shards.entry(file).or_default().push((name, recipe));
        }
        let shards: Vec<_> =
            shards.into_iter().map(|(name, tensors)| OutputShard::new(name, tensors)).collect();

        json["quantization_config"] = quantization_config(&matrices);
        let mut small_files = copied_files(input)?;
        for (name, contents) in [(INDEX_FILE, index(&shards)), ("config.json", json)] {
            small_files.push((name.into(), format!("{contents:#}\n").into()));
        }
        Ok(Self { shards, small_files, fingerprint })
    }

    pub fn small_bytes(&self) -> u64 {
        self.small_files.iter().map(|(_, contents)| contents.len() as u64).sum()
    }

    pub fn summary(&self) -> String {
        let count = |is: fn(&Recipe) -> bool| {
            self.shards.iter().flat_map(OutputShard::recipes).filter(|recipe| is(recipe)).count()
        };
        format!(
            "{} matrices become INT8 and {} BF16, and {} tensors are copied",
            count(|recipe| matches!(recipe, Recipe::Int8(_))),
            count(|recipe| matches!(recipe, Recipe::Bfloat16(_))),
            count(|recipe| matches!(recipe, Recipe::Copy(_))),
        )
    }
}

fn copied_files(input: &Path) -> Result<Vec<(OsString, Vec<u8>)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(input).with_context(|| format!("cannot list {}", input.display()))? {
        let entry = entry?;
        let name = entry.file_name();
        let path = entry.path();
        let is_small = COPIED_EXTENSIONS.iter().any(|&kind| path.extension().unwrap_or_default() == kind);
        let is_ours =
            name == INDEX_FILE || name == "config.json" || name.as_encoded_bytes().starts_with(b".");
        let metadata = path.metadata().ok();
        if !is_small || is_ours || metadata.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            continue;
        }
        if metadata.is_some_and(|metadata| metadata.len() > MAX_COPIED_BYTES) {
            tracing::warn!("{name:?} is too large to be a tokenizer or its settings, and is not copied");
        } else {
            files.push((name, fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?));
        }
    }
    Ok(files)
}

fn index(shards: &[OutputShard]) -> Value {
    let places =
        shards.iter().flat_map(|shard| shard.names().map(|name| (name, shard.name.to_string_lossy())));
    let total: u64 = shards.iter().map(OutputShard::data_bytes).sum();
    json!({"metadata": {"total_size": total}, "weight_map": places.collect::<BTreeMap<_, _>>()})
}

/// Returns what the format's other readers expect. Our own goes by each tensor's type.
fn quantization_config(matrices: &[(Weight, WeightFormat)]) -> Value {
    let floats = matrices.iter().filter(|(_, format)| *format == WeightFormat::Bfloat16);
    let modules = floats.filter_map(|(weight, _)| weight.name.strip_suffix(".weight"));
    let ignored: Vec<_> =
        modules.filter(|module| module.contains(".attn.")).chain(["mtp.0.head", "head"]).collect();
    let scheme = |dynamic: bool, observer: &str, strategy: &str| {
        json!({
            "actorder": null, "block_structure": null, "dynamic": dynamic, "group_size": null, "num_bits": 8,
            "observer": observer, "observer_kwargs": {}, "strategy": strategy, "symmetric": true, "type": "int",
        })
    };
    json!({
        "config_groups": {"group_0": {
            "targets": ["Linear"],
            "input_activations": scheme(true, "memoryless", "token"),
            "output_activations": null,
            "weights": scheme(false, "minmax", "channel"),
            "activation_use_clip": false,
        }},
        "format": "int-quantized",
        "global_compression_ratio": 1,
        "ignore": ignored,
        "kv_cache_scheme": null,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "li_cache_scheme": {"type": "int", "num_bits": 8},
    })
}
