//! `POST /v1/chat/completions`.

use serde::Serialize;
use serde_json::Value;

use super::generate::{Route, Style};
use super::logprobs::ChatLogprobs;
use crate::engine::{Delta, Finish};
use crate::error::RequestError;
use crate::request::Ask;

pub struct Chat;

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<Finish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    Message(Message),
    Delta(Message),
}

#[derive(Serialize)]
struct Message {
    /// In a stream, only the first chunk has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

impl Route for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const SHARED_PROMPT: bool = true;
    type Choice = Choice;

    fn ask(body: &Value) -> Result<Ask, RequestError> {
        Ask::chat(body)
    }

    fn choice(delta: Delta, style: &Style) -> Choice {
        let token_ids = style.token_ids.then(|| delta.token_ids());
        let message = Message { role: delta.prompt.map(|_| "assistant"), content: delta.text };
        Choice {
            index: delta.index,
            said: if style.streamed { Said::Delta(message) } else { Said::Message(message) },
            logprobs: style.labels.as_ref().map(|labels| labels.chat(&delta.generated)),
            finish_reason: delta.finish,
            token_ids,
        }
    }
}
