//! Reads an answer, whole or streamed, and notes when its tokens came.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::one_line;

/// For a whole body, or one line of a stream.
const MAX_BYTES: usize = 64 << 20;

/// Its times count from when the request was due.
#[derive(Debug, Default)]
pub struct Reply {
    /// Of each event of a stream that stands for tokens.
    pub arrivals: Vec<Duration>,
    pub latency: Duration,
    pub usage: Usage,
    /// Events with some text.
    texts: u64,
    /// The arrivals before the first with text.
    opened_empty: usize,
    /// When an event with no text closed the answer.
    closed_empty: Option<Duration>,
    is_streamed: bool,
    is_finished: bool,
}

#[derive(Debug, Default, Deserialize)]
pub struct Usage {
    pub prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Debug, Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u64>,
}

/// A whole answer, or one event of a stream.
#[derive(Deserialize)]
struct Part<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    text: Option<Text<'a>>,
    delta: Option<Message<'a>>,
    message: Option<Message<'a>>,
    finish_reason: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
struct Message<'a> {
    role: Option<IgnoredAny>,
    #[serde(borrow)]
    content: Option<Text<'a>>,
    reasoning: Option<Text<'a>>,
    reasoning_content: Option<Text<'a>>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Usage {
    pub fn cached_tokens(&self) -> Option<u64> {
        self.prompt_tokens_details.as_ref()?.cached_tokens
    }
}

impl Reply {
    pub async fn read(mut response: Response, due: Instant) -> Result<Self> {
        let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let mut reply = Self {
            is_streamed: kind.is_some_and(|kind| kind.starts_with("text/event-stream")),
            ..Self::default()
        };
        if reply.is_streamed {
            let mut unread = Vec::new();
            while let Some(bytes) = response.chunk().await.map_err(broke_off)? {
                reply.take_bytes(&mut unread, &bytes, due.elapsed())?;
            }
            reply.take_bytes(&mut unread, b"\n", due.elapsed())?;
            ensure!(reply.is_finished, "the stream ended before the answer did");
            reply.fit_arrivals_to_usage();
        } else {
            reply.take_part(&read_body(response).await?, Duration::ZERO)?;
            reply.arrivals.clear();
        }
        Ok(Self { latency: due.elapsed(), ..reply })
    }

    /// By the server's own count. A stream without one has a token for each event with text.
    pub fn output_tokens(&self) -> Result<u64> {
        match (self.usage.completion_tokens, self.texts) {
            (Some(0), _) | (None, 0) => bail!("the reply has no tokens"),
            (Some(tokens), _) => Ok(tokens),
            (None, events) if self.is_streamed => Ok(events),
            (None, _) => bail!("the reply has no usage to count tokens by; try --stream"),
        }
    }

    /// Only the usage tells whether the empty events at either end of a stream were tokens.
    fn fit_arrivals_to_usage(&mut self) {
        let Some(tokens) = self.usage.completion_tokens else { return };
        match (self.arrivals.len() as u64).checked_sub(tokens) {
            Some(excess) => drop(self.arrivals.drain(..self.opened_empty.min(excess as usize))),
            None => self.arrivals.extend(self.closed_empty),
        }
    }

    /// `unread` is the start of a line, left from earlier bytes.
    fn take_bytes(&mut self, unread: &mut Vec<u8>, bytes: &[u8], at: Duration) -> Result<()> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            unread.extend_from_slice(piece);
            ensure!(unread.len() <= MAX_BYTES, "a line of the stream is over {} MiB", MAX_BYTES >> 20);
            if piece.ends_with(b"\n") {
                match unread.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                    None | Some(b"") => {}
                    Some(b"[DONE]") => self.is_finished = true,
                    Some(json) => self.take_part(json, at)?,
                }
                unread.clear();
            }
        }
        Ok(())
    }

    fn take_part(&mut self, json: &[u8], at: Duration) -> Result<()> {
        let part: Part = serde_json::from_slice(json).ok().context("the reply is not OpenAI's JSON")?;
        if part.error.is_some() || part.choices.is_none() && part.usage.is_none() {
            let message = error_message(&serde_json::from_slice(json)?);
            return message.map_or(Ok(()), |message| Err(anyhow!("the server sent an error: {message}")));
        }
        if let Some(usage) = part.usage {
            self.usage = usage;
        }
        for Choice { text, delta, message, finish_reason } in part.choices.into_iter().flatten() {
            let Message { role, content, reasoning, reasoning_content, tool_calls } =
                delta.or(message).unwrap_or_default();
            let has_text =
                [text, content, reasoning, reasoning_content].iter().flatten().any(|text| !text.0.is_empty())
                    || tool_calls.is_some_and(|calls| !calls.is_empty());
            let finish_reason = finish_reason.map(|Text(reason)| reason).filter(|reason| !reason.is_empty());
            if let Some(reason @ ("error" | "abort" | "aborted")) = finish_reason.as_deref() {
                bail!("the answer ended with finish_reason {reason}");
            }
            // An empty event is a token with no text of its own, unless it only opens or closes the answer.
            match finish_reason {
                None if has_text || role.is_none() && !self.is_finished => self.arrivals.push(at),
                Some(_) if has_text => self.arrivals.push(at),
                Some(_) => self.closed_empty = Some(at),
                None => {}
            }
            self.texts += u64::from(has_text);
            if self.texts == 0 {
                self.opened_empty = self.arrivals.len();
            }
            self.is_finished |= finish_reason.is_some();
        }
        Ok(())
    }
}

pub async fn read_body(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.map_err(broke_off)? {
        body.extend_from_slice(&bytes);
        ensure!(body.len() <= MAX_BYTES, "the reply is over {} MiB", MAX_BYTES >> 20);
    }
    Ok(body)
}

/// From any of the shapes that servers give their errors.
pub fn error_message(body: &Value) -> Option<String> {
    let places = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]];
    let found = places.into_iter().find(|value| !value.is_null())?;
    Some(one_line(&found.as_str().map_or_else(|| found.to_string(), String::from)))
}

fn broke_off(error: reqwest::Error) -> anyhow::Error {
    anyhow!("the reply broke off: {}", anyhow!(error).root_cause())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of `pieces` arrives a second after the last.
    fn streamed(pieces: &[&[u8]]) -> Reply {
        let (mut reply, mut unread) = (Reply { is_streamed: true, ..Reply::default() }, Vec::new());
        for (second, piece) in (1..).zip(pieces) {
            reply.take_bytes(&mut unread, piece, Duration::from_secs(second)).unwrap();
        }
        reply
    }

    #[test]
    fn a_stream_reads_the_same_wherever_it_is_cut() {
        let stream =
            ": ping\r\n\r\ndata:{\"choices\":[{\"text\":\"中\\n\"}]}\r\n\r\ndata: [DONE]\r\n\r\n".as_bytes();
        for cut in 0..stream.len() {
            let reply = streamed(&[&stream[..cut], &stream[cut..]]);
            assert!(reply.is_finished && reply.arrivals.len() == 1 && reply.output_tokens().unwrap() == 1);
        }
    }

    #[test]
    fn empty_events_beyond_the_usage_are_no_tokens() {
        let mut reply = streamed(&[
            b"data: {\"choices\":[{\"text\":\"\"}]}\n",
            b"data: {\"choices\":[{\"text\":\"a\",\"finish_reason\":\"stop\"}]}\n",
            b"data: {\"choices\":[{\"delta\":{}}],\"usage\":{\"completion_tokens\":1}}\n",
        ]);
        reply.fit_arrivals_to_usage();
        assert_eq!(reply.arrivals, [Duration::from_secs(2)]);
    }

    #[test]
    fn the_events_that_open_and_close_a_chat_are_no_tokens() {
        let events = [
            r#"{"delta":{"role":"assistant","content":""}}"#,
            r#"{"delta":{"reasoning_content":"a"}}"#,
            r#"{"delta":{"content":""}}"#,
            r#"{"delta":{"content":"中"}}"#,
            r#"{"delta":{},"finish_reason":"length"}"#,
        ];
        let events = events.map(|choice| format!("data: {{\"choices\":[{choice}]}}\n\n"));
        let reply = streamed(&events.each_ref().map(|event| event.as_bytes()));
        assert_eq!(reply.arrivals, [2, 3, 4].map(Duration::from_secs));
    }
}
