//! Log-probabilities in the shapes of completions and of chat completions.

use std::sync::Arc;

use pypto_proto::{Alternative, Token};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use crate::engine::PlacedToken;
use crate::text::Tokenizer;

/// Writes log-probabilities, and names their tokens by text or by id.
pub struct LogprobWriter {
    pub tokenizer: Arc<Tokenizer>,
    pub as_ids: bool,
    /// How many alternatives are listed. The worker may have sent more, for the prompt's sake or the answer's.
    pub alternatives: usize,
}

#[derive(Default, Serialize, ToSchema)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<BTreeMap<String, f32>>>)]
    top_logprobs: Vec<Option<Ranking<f32>>>,
    text_offset: Vec<usize>,
}

/// An object that keeps the order of its keys.
struct Ranking<T>(Vec<(String, T)>);

impl<T: Serialize> Serialize for Ranking<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(label, logprob)| (label, logprob)))
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatLogprobs {
    content: Vec<ChatEntry>,
    /// `refusal` is always null.
    refusal: Option<Vec<ChatEntry>>,
}

/// The log-probabilities of each token of the prompt and of its best alternatives, by id. The first entry is null,
/// since nothing predicts the first token.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Vec<Option<BTreeMap<String, Ranked>>>)]
pub struct PromptLogprobs(Vec<Option<Ranking<Ranked>>>);

#[derive(Serialize, ToSchema)]
struct Ranked {
    logprob: f32,
    /// The token's rank among all tokens, where the best has rank 1.
    rank: u32,
    decoded_token: String,
}

#[derive(Serialize, ToSchema)]
struct ChatEntry {
    #[serde(flatten)]
    chosen: ChatToken,
    top_logprobs: Vec<ChatToken>,
}

#[derive(Serialize, ToSchema)]
struct ChatToken {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

impl LogprobWriter {
    /// Returns a token's text. Labels are keys, so tokens without whole characters need distinct labels too.
    fn label(&self, id: u32) -> String {
        match String::from_utf8(self.tokenizer.bytes(id)) {
            Ok(text) if !self.as_ids && !text.is_empty() => text,
            Err(error) if !self.as_ids => {
                error.as_bytes().iter().fold("bytes:".into(), |label, byte| format!("{label}\\x{byte:02x}"))
            }
            _ => format!("token_id:{id}"),
        }
    }

    pub fn completion<'a>(&self, tokens: impl Iterator<Item = &'a PlacedToken>) -> CompletionLogprobs {
        let mut out = CompletionLogprobs::default();
        for PlacedToken { token, offset } in tokens {
            out.tokens.push(self.label(token.id));
            out.token_logprobs.push(token.logprob);
            out.text_offset.push(*offset);
            // Completions list the chosen token too, even when it is not among the best.
            out.top_logprobs.push(token.logprob.map(|logprob| {
                let mut ranking: Vec<(String, f32)> = Vec::new();
                for (id, logprob) in
                    self.best(token).map(|other| (other.id, other.logprob)).chain([(token.id, logprob)])
                {
                    let label = self.label(id);
                    if ranking.iter().all(|(listed, _)| *listed != label) {
                        ranking.push((label, logprob));
                    }
                }
                Ranking(ranking)
            }));
        }
        out
    }

    pub fn chat(&self, tokens: &[PlacedToken]) -> ChatLogprobs {
        let describe =
            |id, logprob| ChatToken { token: self.label(id), logprob, bytes: self.tokenizer.bytes(id) };
        let entries = tokens.iter().map(|PlacedToken { token, .. }| ChatEntry {
            chosen: describe(token.id, token.logprob()),
            top_logprobs: self.best(token).map(|other| describe(other.id, other.logprob)).collect(),
        });
        ChatLogprobs { content: entries.collect(), refusal: None }
    }

    pub fn prompt(&self, scores: &[Token]) -> PromptLogprobs {
        let entry = |id: u32, logprob, rank| {
            (id.to_string(), Ranked { logprob, rank, decoded_token: self.label(id) })
        };
        let ranking = |token: &Token| {
            let others = self.best(token).zip(1..).filter(|(other, _)| other.id != token.id);
            let others = others.map(|(other, rank)| entry(other.id, other.logprob, rank));
            Some(Ranking([entry(token.id, token.logprob(), token.rank)].into_iter().chain(others).collect()))
        };
        PromptLogprobs([None].into_iter().chain(scores.iter().map(ranking)).collect())
    }

    fn best<'a>(&self, token: &'a Token) -> impl Iterator<Item = &'a Alternative> {
        token.top.iter().take(self.alternatives)
    }
}
