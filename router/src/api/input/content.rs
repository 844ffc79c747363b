//! The content of a message, in whichever API's blocks it comes.
//!
//! Agents replay what other providers wrote, and send their whole history with every turn, so a refusal would end
//! a session for good. All that an assistant or a tool said is therefore turned into text. Only a user's or the
//! system's own image, sound or file is refused, since the answer would be about something that the model never saw.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::chat::{Conversation, dumps};
use crate::error::{RequestError, brief, invalid};

const TEXT_KINDS: [&str; 5] = ["text", "input_text", "output_text", "refusal", "summary_text"];
const MEDIA_WORDS: [&str; 7] = ["image", "audio", "video", "file", "document", "screenshot", "upload"];
/// The keys of another provider's block from which the model gains nothing.
const OPAQUE_KEYS: [&str; 10] = [
    "type",
    "id",
    "call_id",
    "tool_use_id",
    "cache_control",
    "signature",
    "encrypted_content",
    "encrypted_index",
    "encrypted_stdout",
    "caller",
];
/// The shortest text that is taken for base64 without a media type. A shorter text may well be a tool's own data.
const MIN_BASE64_BYTES: usize = 128;
/// Providers keep the text inside a block of thinking under one of these keys.
const THINKING_TEXT_KEYS: [&str; 7] =
    ["thinking", "text", "reasoning", "reasoning_content", "reasoningText", "content", "summary"];
const FAILURE: &str = "Error: the tool call failed.";
const SEAL: &str = "sealed:";

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    /// OpenAI's older API calls this role `function`.
    #[serde(alias = "function")]
    Tool,
    LatestReminder,
}

/// What one message says, put together from its blocks or items.
#[derive(Default)]
pub struct MessageContent {
    pub texts: Vec<String>,
    pub reasoning: Vec<String>,
    pub calls: Vec<Value>,
    /// The results of tools that came inside a user's message. Each is a message of its own.
    pub results: Vec<Value>,
}

impl MessageContent {
    /// Adds `content`, which is a string or a list of blocks. `field` is its path in the request, for errors.
    pub fn read(&mut self, content: &Value, role: Role, field: &str) -> Result<(), RequestError> {
        match content {
            Value::String(text) => self.texts.push(text.clone()),
            Value::Null if role == Role::Assistant => {}
            Value::Array(blocks) => {
                for (index, block) in blocks.iter().enumerate() {
                    self.read_block(block, role)
                        .map_err(|problem| invalid(format!("{field}[{index}]"), problem))?;
                }
            }
            _ => return Err(invalid(field, "expected a string or a list of text parts")),
        }
        Ok(())
    }

    fn read_block(&mut self, block: &Value, role: Role) -> Result<(), String> {
        if let Some(text) = plain_text(block) {
            self.texts.push(text);
            return Ok(());
        }
        let kind = block["type"].as_str().ok_or("expected an object with a `type`")?;
        let is_thinking = kind.contains("thinking") || kind.contains("reasoning");
        match (role, kind) {
            (_, kind) if TEXT_KINDS.contains(&kind) => return Err("expected `text`".into()),
            (Role::Assistant, _) if is_thinking => self.reasoning.push(thinking_text(block)),
            (Role::Assistant, "tool_use" | "tool_call" | "tool-call" | "function_call") => {
                let name = first_of(block, &["name", "toolName"]).as_str().ok_or("expected `name`")?;
                let arguments = first_of(block, &["input", "arguments", "args"]).clone();
                self.call(first_of(block, &["call_id", "id", "toolCallId"]), name, arguments);
            }
            (Role::Assistant, _) => self.texts.push(describe(block)),
            (Role::User, "tool_result") => {
                self.results.push(result(&block["tool_use_id"], &block["content"], has_failed(block)));
            }
            _ if is_thinking || kind.starts_with("tool_") => {
                return Err(format!("this role cannot have {}", brief(kind)));
            }
            _ => return Err(format!("this model takes only text, so {:?} is not supported", brief(kind))),
        }
        Ok(())
    }

    pub fn call(&mut self, id: &Value, name: &str, arguments: Value) {
        let function = json!({"name": name, "arguments": Conversation::arguments(arguments)});
        self.calls.push(json!({"id": id, "type": "function", "function": function}));
    }

    /// Writes the content into a `message` that has its role. Tool results come first, as they answer the message
    /// before.
    pub fn into_messages(mut self, mut message: Value) -> Vec<Value> {
        if self.texts.is_empty() && !self.results.is_empty() {
            return self.results;
        }
        message["content"] = self.texts.join("\n").into();
        self.reasoning.retain(|text| !text.is_empty());
        if !self.reasoning.is_empty() {
            message["reasoning"] = self.reasoning.join("\n").into();
            message["reasoning_content"] = message["reasoning"].clone();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        self.results.push(message);
        self.results
    }
}

/// Returns the message for a tool's result.
pub fn result(call_id: &Value, content: &Value, has_failed: bool) -> Value {
    let text = result_text(content);
    let text = if has_failed { format!("{FAILURE}\n{text}").trim_end().into() } else { text };
    json!({"role": "tool", "tool_call_id": call_id, "content": text})
}

pub fn has_failed(result: &Value) -> bool {
    result["is_error"] == true
        || result["isError"] == true
        || result["status"] == "error"
        || result["status"] == "failed"
}

/// Returns the text of a tool's result, which is text, a list of blocks, or any JSON that its caller has not turned
/// into text.
fn result_text(content: &Value) -> String {
    match content {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(blocks) if blocks.iter().all(|block| block["type"].is_string()) => {
            let text =
                |block| plain_text(block).or_else(|| media_note(block)).unwrap_or_else(|| dumps(block));
            blocks.iter().map(text).collect::<Vec<_>>().join("\n")
        }
        data => text_file(data).or_else(|| media_note(data)).unwrap_or_else(|| dumps(data)),
    }
}

/// Returns the text of a block that holds nothing else.
fn plain_text(block: &Value) -> Option<String> {
    let under_headings = |keys: &[&str], body: String| {
        let headings = keys.iter().filter_map(|&key| block[key].as_str());
        headings.chain([body.as_str()]).collect::<Vec<_>>().join("\n")
    };
    let source = &block["source"];
    Some(match block["type"].as_str()? {
        kind if TEXT_KINDS.contains(&kind) => first_of(block, &["text", "refusal"]).as_str()?.into(),
        "document" if source["type"] == "text" => {
            under_headings(&["title", "context"], source["data"].as_str()?.into())
        }
        "document" if source["type"] == "content" => {
            under_headings(&["title", "context"], result_text(&source["content"]))
        }
        "search_result" => under_headings(&["title", "source"], result_text(&block["content"])),
        "resource" => block["resource"]["text"].as_str()?.into(),
        "tool_reference" => block["tool_name"].as_str()?.into(),
        "compaction" => block["content"].as_str()?.into(),
        _ => return text_file(block),
    })
}

/// Returns the bytes of an image, a sound or a file in a block, in base64, and their media type if it is given.
fn payload(block: &Value) -> Option<(Option<&str>, &str)> {
    let kind = block["type"].as_str()?;
    kind.split(['_', '-']).find(|word| MEDIA_WORDS.contains(word))?;
    [block, &block["source"], &block[kind], &block["image_url"]].into_iter().find_map(|holder| {
        let keys = ["data", "file_data", "image_url", "url", "result", kind];
        let data = keys.iter().find_map(|&key| holder[key].as_str())?;
        if let Some((media_type, data)) =
            data.strip_prefix("data:").and_then(|url| url.split_once(";base64,"))
        {
            return Some((Some(media_type), data));
        }
        let media_type = first_of(holder, &["media_type", "mediaType", "mime_type", "mimeType"]).as_str();
        let is_announced = media_type.is_some() || holder["type"] == "base64" || kind.ends_with("_call");
        let is_base64 = data.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte));
        (is_base64 && (is_announced || data.len() >= MIN_BASE64_BYTES)).then_some((media_type, data))
    })
}

/// Returns the text of a file that was sent in base64, after its name.
fn text_file(block: &Value) -> Option<String> {
    let (_, data) =
        payload(block).filter(|(media_type, _)| media_type.is_some_and(|it| it.starts_with("text/")))?;
    let text = String::from_utf8(BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).ok()?).ok()?;
    let headings = [&block["title"], &block["filename"], &block["file"]["filename"], &block["context"]];
    Some(headings.into_iter().filter_map(Value::as_str).chain([text.as_str()]).collect::<Vec<_>>().join("\n"))
}

/// Returns the note that stands for a block of media. A tool's own data may have a `type` such as `file` too, so only a
/// block that has a payload is left out.
fn media_note(block: &Value) -> Option<String> {
    payload(block).filter(|(media_type, _)| media_type.is_none_or(|it| !it.starts_with("text/")))?;
    Some(format!("[{} left out: this model takes only text]", brief(block["type"].as_str()?)))
}

/// Returns the text for what another provider did itself, such as a web search, and for any block that is not known.
pub fn describe(block: &Value) -> String {
    let kind = block["type"].as_str().unwrap_or_default();
    media_note(block).unwrap_or_else(|| format!("[{}: {}]", brief(kind), dumps(&legible(block))))
}

/// Returns a block without its ids, signatures and encrypted parts, or those of the blocks in it.
pub fn legible(block: &Value) -> Value {
    let inner = |value: &Value| match value {
        Value::Array(blocks) if blocks.iter().all(|block| block["type"].is_string()) => {
            blocks.iter().map(|block| media_note(block).map_or_else(|| legible(block), Value::from)).collect()
        }
        Value::Object(_) if value["type"].is_string() => {
            media_note(value).map_or_else(|| value.clone(), Value::from)
        }
        _ => value.clone(),
    };
    let kept =
        block.as_object().into_iter().flatten().filter(|(key, _)| !OPAQUE_KEYS.contains(&key.as_str()));
    kept.filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.clone(), inner(value))).collect()
}

/// Returns the text of thinking, however a provider has wrapped it. Thinking that is encrypted has none.
pub fn thinking_text(thinking: &Value) -> String {
    match thinking {
        Value::String(text) => text.clone(),
        Value::Array(parts) => {
            parts.iter().map(thinking_text).filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n")
        }
        Value::Object(_) => {
            let mut texts = THINKING_TEXT_KEYS.iter().map(|&key| thinking_text(&thinking[key]));
            texts
                .find(|text| !text.is_empty())
                .or_else(|| unseal_thinking(&thinking["signature"]))
                .unwrap_or_default()
        }
        _ => String::new(),
    }
}

/// Returns the signature of thinking that is not shown. The signature holds the text, so the model has the thinking
/// again in a later turn.
pub fn seal_thinking(text: &str) -> String {
    format!("{SEAL}{}", BASE64_STANDARD.encode(text))
}

fn unseal_thinking(signature: &Value) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(signature.as_str()?.strip_prefix(SEAL)?).ok()?).ok()
}

/// Returns the value of the first of `keys` that `object` has.
pub fn first_of<'a>(object: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().map(|&key| &object[key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}
