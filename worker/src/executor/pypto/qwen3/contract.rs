//! Holds a bundle against the model, the settings and itself, and lists everything that differs at once.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use pypto_kernels::WeightFormat;
use pypto_kernels::simpler::{Callable, Direction, Dtype, FLAVOUR, RuntimeFiles};
use pypto_proto::{self as proto, LoadRequest, PyptoPrograms};

use super::signature::{DECODE, Dimensions, PREFILL, Place, Signature, TOP_K};
use crate::executor::pypto::runtime::bundle::{Bundle, Listing};
use crate::executor::pypto::runtime::mismatches::Mismatches;
use crate::models::decoder::{Config, DecoderLoader};
use crate::models::qwen3;

/// This is far above any real constant, and low enough that a tensor's size cannot overflow.
const MAX_CONSTANT: f64 = (1 << 20) as f64;

/// Each constant, and the programs that must state it.
const CONSTANTS: [(&str, &[&str]); 15] = [
    ("NUM_LAYERS", &[DECODE, PREFILL]),
    ("HIDDEN", &[DECODE, PREFILL]),
    ("INTERMEDIATE", &[DECODE, PREFILL]),
    ("NUM_HEADS", &[DECODE, PREFILL]),
    ("NUM_KV_HEADS", &[DECODE, PREFILL]),
    ("HEAD_DIM", &[DECODE, PREFILL]),
    ("EPS", &[DECODE, PREFILL]),
    ("BLOCK_SIZE", &[DECODE, PREFILL]),
    ("MAX_SEQ", &[DECODE, PREFILL]),
    ("BATCH_PAD", &[DECODE, PREFILL, TOP_K]),
    ("VOCAB", &[DECODE, PREFILL, TOP_K]),
    ("REAL_VOCAB", &[DECODE, TOP_K]),
    ("SAMPLED_IDS_PAD", &[DECODE]),
    ("VOCAB_CHUNK", &[TOP_K]),
    ("TOPK", &[TOP_K]),
];

/// A bundle that fits, read into memory.
pub struct Fitted {
    pub dimensions: Dimensions,
    pub runtime: RuntimeFiles,
    /// The prefill, decode and top-k programs.
    pub callables: [Callable; 3],
}

pub fn check(
    bundle: &Bundle,
    model: &DecoderLoader,
    request: &LoadRequest,
    flags: &PyptoPrograms,
) -> Result<Fitted> {
    let mut mismatches = Mismatches::default();
    check_kind(bundle, flags, &mut mismatches);
    let constants = Constants::read(bundle, &mut mismatches);
    // Where the programs' constants disagree, their shapes would only say so again.
    let dimensions = constants.dimensions().filter(|_| constants.agree);
    constants.check_model(&model.config, &mut mismatches);
    if !request.quantize && model.inventory.formats().contains(&WeightFormat::Int8) {
        mismatches.add("the model's weights are quantized, but the programs use bfloat16".into());
    }
    constants.check_limits(request, &mut mismatches);
    check_settings(request, &mut mismatches);

    let runtime = bundle.runtime_files(&mut mismatches);
    let signature = dimensions.as_ref().map(Signature::new);
    let callables = [PREFILL, DECODE, TOP_K].map(|name| {
        if let Some((listing, signature)) = bundle.programs.get(name).zip(signature.as_ref()) {
            check_parameters(name, listing, signature, &mut mismatches);
        }
        mismatches.note(bundle.callable(name))
    });
    match (dimensions, callables) {
        (Some(dimensions), [Some(prefill), Some(decode), Some(top_k)]) if mismatches.count() == 0 => {
            Ok(Fitted { dimensions, runtime, callables: [prefill, decode, top_k] })
        }
        _ => bail!("the PyPTO bundle {} does not fit: {mismatches}", bundle.dir.display()),
    }
}

fn check_kind(bundle: &Bundle, flags: &PyptoPrograms, mismatches: &mut Mismatches) {
    let Bundle { family, ranks, platform, runtime, .. } = bundle;
    for (key, actual, expected) in [
        ("family", family, "qwen3"),
        ("ranks", &ranks.to_string(), "1"),
        ("runtime.flavour", &runtime.flavour, FLAVOUR),
    ] {
        if actual != expected {
            mismatches.add(format!("{key} is {actual}, but only {expected} is supported"));
        }
    }
    let wanted = flags.platform.as_deref().unwrap_or("a2a3");
    if wanted != platform.as_str() {
        mismatches.add(format!("--platform is {wanted}, but the programs were compiled for {platform}"));
    }
}

fn check_settings(request: &LoadRequest, mismatches: &mut Mismatches) {
    let ranks = request.group.as_ref().map_or(1, |group| group.ranks);
    let is_float32 = |dtype| dtype == proto::Dtype::Float32;
    for (is_given, mismatch) in [
        (ranks > 1, format!("--tp is {ranks}, but the programs run on 1 card (--dp uses more)")),
        (is_float32(request.dtype()), "--dtype is float32, but the programs use bfloat16".into()),
        (
            is_float32(request.cache_dtype()) && !is_float32(request.dtype()),
            "--kv-cache-dtype is float32, but the programs use bfloat16".into(),
        ),
        (request.quantize, "--quantization is w8a8, but the programs use bfloat16".into()),
        (
            request.speculation.is_some(),
            "speculative decoding is on, but the programs verify no drafts".into(),
        ),
    ] {
        if is_given {
            mismatches.add(mismatch);
        }
    }
}

/// Each constant has the value of the first program that states it.
struct Constants {
    values: BTreeMap<&'static str, f64>,
    agree: bool,
}

impl Constants {
    fn read(bundle: &Bundle, mismatches: &mut Mismatches) -> Self {
        let mut values = BTreeMap::new();
        let before = mismatches.count();
        for (name, programs) in CONSTANTS {
            let mut first = None;
            for (program, listing) in programs.iter().filter_map(|&p| Some((p, bundle.programs.get(p)?))) {
                let Some(&value) = listing.constants.get(name) else {
                    mismatches.add(format!("{program} does not state its {name}"));
                    continue;
                };
                if name != "EPS" && !(value.fract() == 0.0 && (1.0..=MAX_CONSTANT).contains(&value)) {
                    mismatches.add(format!(
                        "{name} is {value} in {program}, not a whole number from 1 to {MAX_CONSTANT}"
                    ));
                } else if let (other, expected) = *first.get_or_insert((program, value))
                    && value != expected
                {
                    mismatches.add(format!("{name} is {value} in {program}, but {expected} in {other}"));
                }
            }
            values.extend(first.map(|(_, value)| (name, value)));
        }
        Self { values, agree: mismatches.count() == before }
    }

    fn size(&self, name: &str) -> Option<usize> {
        self.values.get(name).map(|&value| value as usize)
    }

    fn dimensions(&self) -> Option<Dimensions> {
        Some(Dimensions {
            layers: self.size("NUM_LAYERS")?,
            hidden: self.size("HIDDEN")?,
            inner: self.size("INTERMEDIATE")?,
            heads: self.size("NUM_HEADS")?,
            kv_heads: self.size("NUM_KV_HEADS")?,
            head_dim: self.size("HEAD_DIM")?,
            vocab: self.size("REAL_VOCAB")?,
            padded_vocab: self.size("VOCAB")?,
            page_tokens: self.size("BLOCK_SIZE")?,
            rows: self.size("BATCH_PAD")?,
            positions: self.size("MAX_SEQ")?,
            id_width: self.size("SAMPLED_IDS_PAD")?,
            top_k: self.size("TOPK")?,
        })
    }

    fn check_model(&self, config: &Config, mismatches: &mut Mismatches) {
        if config.family != qwen3::FAMILY {
            mismatches.add(format!("the model is {}, but the programs are Qwen3", config.family.name));
        }
        if config.layers.iter().any(|layer| layer.window.is_some()) {
            mismatches
                .add("the model has a sliding window, but the programs attend to the whole context".into());
        }
        if config.attention.qkv_bias {
            mismatches.add("the model's attention_bias is true, but the programs take no bias".into());
        }
        for (key, actual, name) in [
            ("num_hidden_layers", config.layers.len() as f32, "NUM_LAYERS"),
            ("hidden_size", config.hidden as f32, "HIDDEN"),
            ("intermediate_size", config.mlp.intermediate as f32, "INTERMEDIATE"),
            ("num_attention_heads", config.attention.heads.query as f32, "NUM_HEADS"),
            ("num_key_value_heads", config.attention.heads.key_value as f32, "NUM_KV_HEADS"),
            ("head_dim", config.attention.heads.dim as f32, "HEAD_DIM"),
            ("vocab_size", config.vocab as f32, "REAL_VOCAB"),
            ("rms_norm_eps", config.epsilon, "EPS"),
        ] {
            if let Some(expected) = self.values.get(name).filter(|&&expected| expected as f32 != actual) {
                mismatches
                    .add(format!("the model's {key} is {actual}, but the programs' {name} is {expected}"));
            }
        }
        if let [Some(real), Some(chunk), Some(padded)] =
            ["REAL_VOCAB", "VOCAB_CHUNK", "VOCAB"].map(|n| self.size(n))
            && padded != real.next_multiple_of(chunk)
        {
            let expected = real.next_multiple_of(chunk);
            mismatches
                .add(format!("VOCAB is {padded}, but REAL_VOCAB in whole chunks of {chunk} is {expected}"));
        }
    }

    fn check_limits(&self, request: &LoadRequest, mismatches: &mut Mismatches) {
        for (flag, given, name, may_be_less) in [
            ("--block-size", request.page_tokens, "BLOCK_SIZE", false),
            ("--max-num-seqs", request.max_sequences, "BATCH_PAD", true),
            ("--max-model-len", request.max_sequence_tokens, "MAX_SEQ", true),
        ] {
            if let Some((given, limit)) = given.map(|given| given as usize).zip(self.size(name))
                && (given > limit || given < limit && !may_be_less)
            {
                mismatches.add(format!("{flag} is {given}, but the programs' {name} is {limit}"));
            }
        }
    }
}

/// The order of the parameters is the program's own affair.
fn check_parameters(program: &str, listing: &Listing, signature: &Signature, mismatches: &mut Mismatches) {
    if !(listing.scalars.is_empty() && listing.windows.is_empty()) {
        mismatches.add(format!("{program} takes scalars or windows, but only tensors are supported"));
    }
    let specs = || signature.0.iter().filter(|spec| spec.programs.contains(&program));
    for unknown in
        listing.parameters.iter().filter(|parameter| specs().all(|spec| spec.name != parameter.name))
    {
        mismatches.add(format!("{program} takes {}, which the server does not know", unknown.name));
    }
    for spec in specs() {
        let name = spec.name;
        let Some(parameter) = listing.parameters.iter().find(|parameter| parameter.name == name) else {
            mismatches.add(format!("{program} does not take {name}"));
            continue;
        };
        let fits = parameter.shape.len() == spec.shape.len()
            && parameter
                .shape
                .iter()
                .zip(&spec.shape)
                .all(|(taken, given)| taken.is_none() || taken == given);
        if !fits || parameter.dtype != spec.dtype {
            let (taken, given) =
                (describe(parameter.dtype, &parameter.shape), describe(spec.dtype, &spec.shape));
            mismatches.add(format!("{program} takes {name} as {taken}, but the server gives {given}"));
        }
        match (spec.place, parameter.direction) {
            (Place::Input, Direction::Out | Direction::InOut) | (Place::Weight, Direction::Out) => {
                mismatches.add(format!("{program} writes {name}, but it is an input"));
            }
            (Place::Output, Direction::In) => {
                mismatches.add(format!("{program} only reads {name}, but it is an output"))
            }
            _ => {}
        }
    }
}

fn describe(dtype: Dtype, shape: &[Option<usize>]) -> String {
    let extents = shape.iter().map(|extent| extent.map_or("any".into(), |extent| extent.to_string()));
    format!("{dtype} [{}]", Vec::from_iter(extents).join(", "))
}
