//! A model's tokens, in the trie that masks are computed over.
//!
//! No file is read here. The router takes the tokens from the tokenizer that it holds, and the ranks get them from
//! the router, so all agree on them whatever becomes of the checkpoint.

use std::sync::{Arc, LazyLock, OnceLock};

use anyhow::{Context, Result, anyhow};
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

/// The most Earley items at one place in a text. An object needs a few for each optional property.
const MAX_ITEMS_IN_ROW: usize = 10_000;

type Build = Box<dyn FnOnce() -> Result<ParserFactory> + Send>;

/// A model's tokens. Their trie is built when the first grammar needs it, so it costs nothing on a server that gets
/// none.
#[derive(Default)]
pub struct Vocabulary {
    factory: OnceLock<LazyLock<Result<ParserFactory>, Build>>,
}

impl Vocabulary {
    /// The bytes of a special token start with this byte, so that no text matches it.
    pub const SPECIAL_MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

    /// Sets the function that gives the bytes of each of the model's tokens. Only the first call counts.
    pub fn provide(&self, tokens: impl FnOnce() -> Result<Vec<Vec<u8>>> + Send + 'static) {
        self.factory.get_or_init(|| LazyLock::new(Box::new(|| Self::build(tokens()?))));
    }

    /// Builds the trie now, so that the time does not count against a grammar.
    pub fn load(&self) -> Result<()> {
        self.factory().map(drop)
    }

    /// Returns the tokens that were provided.
    pub fn tokens(&self) -> Result<Vec<Vec<u8>>> {
        let trie = self.factory()?.tok_env().tok_trie();
        Ok((0..trie.eos_token()).map(|token| trie.token(token).into()).collect())
    }

    /// Returns the text of `tokens`, which is empty if there is no trie, which [`Self::load`] reports.
    pub fn bytes(&self, tokens: &[u32]) -> Vec<u8> {
        self.factory().map(|factory| factory.tok_env().tok_trie().decode(tokens)).unwrap_or_default()
    }

    pub(super) fn factory(&self) -> Result<&ParserFactory> {
        let built = self.factory.get().context("the router has sent no vocabulary")?;
        built.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// Returns the tokens of the tiny test model.
    #[cfg(test)]
    pub(super) fn tiny() -> Arc<Self> {
        let json = include_str!("../../../tests/fixtures/qwen3-tiny/tokenizer.json");
        let mut tokens = llguidance::token_bytes_from_tokenizer_json(&json.parse().unwrap()).unwrap();
        tokens.resize(1024, Vec::new());
        let vocabulary = Self::default();
        vocabulary.provide(|| Ok(tokens));
        vocabulary.into()
    }

    fn build(mut tokens: Vec<Vec<u8>>) -> Result<ParserFactory> {
        // Each grammar brings its own end tokens, so the trie's is one past the model's.
        let end = tokens.len() as u32;
        tokens.push(b"\xff<end>".into());
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &tokens);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.step_max_items *= MAX_ITEMS_IN_ROW / limits.max_items_in_row;
        limits.max_items_in_row = MAX_ITEMS_IN_ROW;
        Ok(factory)
    }
}
