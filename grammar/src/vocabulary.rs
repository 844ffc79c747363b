//! A checkpoint's tokens, in the trie that masks are computed over.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
use pypto_common::tokenizer::TokenizerFiles;

/// The most Earley items at one place in a text. An object needs a few for each optional property.
const MAX_ITEMS_IN_ROW: usize = 10_000;

/// It is read when the first grammar needs it, so it costs nothing on a server that gets none.
pub struct Vocabulary {
    model_dir: PathBuf,
    size: u32,
    markup: Vec<String>,
    factory: OnceLock<Result<ParserFactory>>,
}

impl Vocabulary {
    /// `size` is the model's, which may differ from its tokenizer's. The `markup` tokens are text to
    /// grammars, even where the tokenizer calls them special.
    pub fn new(model_dir: &Path, size: u32, markup: &[String]) -> Arc<Self> {
        Arc::new(Self { model_dir: model_dir.into(), size, markup: markup.into(), factory: OnceLock::new() })
    }

    /// Reads it now, so that the time does not count against a grammar.
    pub fn load(&self) -> Result<()> {
        self.factory().map(drop)
    }

    /// The text of `tokens`. It is empty if the vocabulary cannot be read, which [`Self::load`] reports.
    pub fn bytes(&self, tokens: &[u32]) -> Vec<u8> {
        self.factory().map(|factory| factory.tok_env().tok_trie().decode(tokens)).unwrap_or_default()
    }

    pub(crate) fn factory(&self) -> Result<&ParserFactory> {
        self.factory.get_or_init(|| self.read()).as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    fn read(&self) -> Result<ParserFactory> {
        let mut tokens = token_bytes_from_tokenizer_json(&TokenizerFiles::read(&self.model_dir)?.json)
            .context("grammars cannot use this model's tokenizer")?;
        for token in &mut tokens {
            if let [TokTrie::SPECIAL_TOKEN_MARKER, text @ ..] = &token[..]
                && self.markup.iter().any(|marker| marker.as_bytes() == text)
            {
                token.remove(0);
            }
        }
        // Each grammar brings its own end tokens, so the trie's is one past the model's.
        tokens.resize(self.size as usize, Vec::new());
        tokens.push(b"\xff<end>".into());
        let trie = TokTrie::from(&TokRxInfo::new(self.size + 1, self.size), &tokens);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.step_max_items *= MAX_ITEMS_IN_ROW / limits.max_items_in_row;
        limits.max_items_in_row = MAX_ITEMS_IN_ROW;
        Ok(factory)
    }
}
