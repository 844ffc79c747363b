//! The router's side of a checkpoint: tokenizer, chat dialect, end tokens and sampling defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use pypto_common::files::{is_present, read_json, read_optional_json, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::chat::{CallSyntax, ChatSettings, ChatTemplate, Dialect, Prompter};
use crate::request::Options;
use crate::text::Tokenizer;

pub struct TextFiles {
    pub tokenizer: Tokenizer,
    pub dialect: Dialect,
    /// Every token that any of the files calls the end of a sequence.
    pub eos_tokens: BTreeSet<u32>,
    pub sampling: Options,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

#[derive(Deserialize)]
struct ModelConfig {
    model_type: Option<String>,
    eos_token_id: Option<Ids>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    chat_template: Option<Templates>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of objects with `name` and `template`")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl TextFiles {
    pub fn read(dir: &Path, chat: ChatSettings) -> Result<Self> {
        let model: ModelConfig = read_json(&dir.join("config.json"))?;
        let generation_path = dir.join("generation_config.json");
        let generation: GenerationConfig = read_optional_json(&generation_path)?;
        let sampling = generation.sampling();
        sampling.check().with_context(|| generation_path.display().to_string())?;
        let settings: TokenizerConfig = read_optional_json(&dir.join("tokenizer_config.json"))?;
        let older_tokens: TokenizerConfig = read_optional_json(&dir.join("special_tokens_map.json"))?;
        let special_tokens: Map<_, _> =
            older_tokens.special_tokens().chain(settings.special_tokens()).collect();
        let tokenizer = Tokenizer::read(&dir.join("tokenizer.json"))?;

        let ids =
            [model.eos_token_id, generation.eos_token_id].into_iter().flatten().flat_map(|ids| match ids {
                Ids::One(id) => vec![id],
                Ids::Many(ids) => ids,
            });
        let is_deepseek = chat.is_deepseek
            || model.model_type.is_some_and(|family| family == "deepseek_v4")
            || tokenizer.id("｜DSML｜").is_some();
        let named = special_tokens.get("eos_token").and_then(Value::as_str);
        let named =
            named.or(is_deepseek.then_some(Prompter::DEEPSEEK_END)).and_then(|token| tokenizer.id(token));
        let eos_tokens = ids.filter_map(|id| id.try_into().ok()).chain(named).collect();

        let file = dir.join("chat_template.jinja");
        let is_given = chat.template.is_some();
        let templates = match chat.template {
            Some(source) => Some(Templates::One(source)),
            None if chat.is_deepseek => None,
            None if is_present(&file) => Some(Templates::One(read_text(&file)?)),
            None => settings.chat_template,
        };
        let sources = match templates {
            None => BTreeMap::new(),
            Some(Templates::One(source)) => [("default".into(), source)].into(),
            Some(Templates::Named(list)) => {
                list.into_iter().map(|entry| (entry.name, entry.template)).collect()
            }
        };
        let mentions_thinking = sources.values().any(|source: &String| source.contains("</think>"));
        let prompter = match (is_deepseek && sources.is_empty(), ChatTemplate::new(sources, special_tokens)) {
            (true, _) => Prompter::DeepSeek,
            (_, Ok(template)) => Prompter::Template(Box::new(template)),
            (_, Err(problem)) if is_given => bail!("--chat-template: {problem}"),
            (_, Err(problem)) => Prompter::Missing(problem),
        };
        let calls = chat.calls.unwrap_or(if is_deepseek { CallSyntax::Dsml } else { CallSyntax::Hermes });
        let has_thinking = mentions_thinking || tokenizer.id("</think>").is_some();
        let dialect = Dialect {
            prompter,
            calls,
            thinks: has_thinking || is_deepseek || chat.padded_thinking.is_some(),
            padded: chat.padded_thinking.unwrap_or(!is_deepseek),
        };
        Ok(Self { tokenizer, dialect, eos_tokens, sampling })
    }
}

impl GenerationConfig {
    fn sampling(&self) -> Options {
        let Self { top_k, top_p, min_p, repetition_penalty, .. } = *self;
        let always = Options { repetition_penalty, ..Options::default() };
        match self.do_sample {
            Some(false) => always,
            Some(true) => {
                Options { temperature: self.temperature.or(Some(1.0)), top_k, top_p, min_p, ..always }
            }
            None => Options { temperature: self.temperature, top_k, top_p, min_p, ..always },
        }
    }
}

impl TokenizerConfig {
    /// `bos_token` and its like, each given as a string or as an object with `content`.
    fn special_tokens(&self) -> impl Iterator<Item = (String, Value)> {
        self.others.iter().filter(|(key, _)| key.ends_with("_token")).filter_map(|(key, token)| {
            Some((key.clone(), token.as_str().or(token["content"].as_str())?.into()))
        })
    }
}
