//! A checkpoint's tokens, in the trie that masks are computed over.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
use pypto_common::files::read_object;

/// The markup of thinking and tool calls. It is text to grammars and parsers, even where a tokenizer
/// calls it special.
pub const MARKERS: [&str; 5] = ["<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜"];

/// It is read when the first grammar needs it, so it costs nothing on a server that gets none.
pub struct Vocabulary {
    tokenizer: PathBuf,
    size: u32,
    factory: OnceLock<Result<ParserFactory>>,
}

impl Vocabulary {
    /// `size` is the model's, which may differ from its tokenizer's.
    pub fn new(model_dir: &Path, size: u32) -> Arc<Self> {
        Arc::new(Self { tokenizer: model_dir.join("tokenizer.json"), size, factory: OnceLock::new() })
    }

    /// Reads it now, so that the time does not count against a grammar.
    pub fn load(&self) -> Result<()> {
        self.factory().map(drop)
    }

    pub(crate) fn factory(&self) -> Result<&ParserFactory> {
        self.factory.get_or_init(|| self.read()).as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    fn read(&self) -> Result<ParserFactory> {
        let mut tokens = token_bytes_from_tokenizer_json(&read_object(&self.tokenizer)?)
            .context("grammars cannot use this model's tokenizer")?;
        for token in &mut tokens {
            if let [TokTrie::SPECIAL_TOKEN_MARKER, text @ ..] = &token[..]
                && MARKERS.iter().any(|marker| marker.as_bytes() == text)
            {
                token.remove(0);
            }
        }
        // Each grammar brings its own end tokens, so the trie's is one past the model's.
        tokens.resize(self.size as usize, Vec::new());
        tokens.push(b"\xff<end>".into());
        let trie = TokTrie::from(&TokRxInfo::new(self.size + 1, self.size), &tokens);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}
