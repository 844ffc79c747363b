//! Log-probabilities in the shapes of the two APIs.

use std::sync::Arc;

use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use crate::engine::Placed;
use crate::text::Tokenizer;

/// How tokens are named.
pub struct Labels {
    pub tokenizer: Arc<Tokenizer>,
    pub as_ids: bool,
}

#[derive(Default, Serialize, ToSchema)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<BTreeMap<String, f32>>>)]
    top_logprobs: Vec<Option<Ranking>>,
    text_offset: Vec<usize>,
}

/// An object from label to log-probability, best first.
struct Ranking(Vec<(String, f32)>);

impl Serialize for Ranking {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(label, logprob)| (label, logprob)))
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatLogprobs {
    content: Vec<ChatEntry>,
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

impl Labels {
    /// A token's text. Labels are keys, so those without whole characters need distinct ones too.
    fn label(&self, id: u32) -> String {
        match String::from_utf8(self.tokenizer.bytes(id)) {
            Ok(text) if !self.as_ids && !text.is_empty() => text,
            Err(error) if !self.as_ids => {
                error.as_bytes().iter().fold("bytes:".into(), |label, byte| format!("{label}\\x{byte:02x}"))
            }
            _ => format!("token_id:{id}"),
        }
    }

    pub fn completion<'a>(&self, tokens: impl Iterator<Item = &'a Placed>) -> CompletionLogprobs {
        let mut out = CompletionLogprobs::default();
        for Placed { token, offset } in tokens {
            out.tokens.push(self.label(token.id));
            out.token_logprobs.push(token.logprob);
            out.text_offset.push(*offset);
            // This API lists the chosen token too, even when it is not among the best.
            out.top_logprobs.push(token.logprob.map(|logprob| {
                let mut ranking: Vec<(String, f32)> = Vec::new();
                for (id, logprob) in
                    token.top.iter().map(|other| (other.id, other.logprob)).chain([(token.id, logprob)])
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

    pub fn chat(&self, tokens: &[Placed]) -> ChatLogprobs {
        let describe =
            |id, logprob| ChatToken { token: self.label(id), logprob, bytes: self.tokenizer.bytes(id) };
        let entries = tokens.iter().map(|Placed { token, .. }| ChatEntry {
            chosen: describe(token.id, token.logprob()),
            top_logprobs: token.top.iter().map(|other| describe(other.id, other.logprob)).collect(),
        });
        ChatLogprobs { content: entries.collect() }
    }
}
