//! Reads one response, whole or streamed, and notes when its tokens arrived.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Response;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::http::{Event, error_message, is_event_stream, read_body, read_events};
use crate::sanitize::one_line;

/// What one request gave. Every time counts from when the request was due to be sent.
#[derive(Debug, Default)]
pub struct RequestOutput {
    /// When each event that stands for tokens arrived. The first time is the TTFT, and the gaps are the ITLs.
    pub arrivals: Vec<Duration>,
    /// The end-to-end latency.
    pub latency: Duration,
    pub usage: Usage,
    events_with_text: u64,
    /// How many of `arrivals` came before the first event with text.
    leading_empty_events: usize,
    /// When the event with the finish reason arrived, if it had no text.
    empty_finish_at: Option<Duration>,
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

/// A whole response, or one event of a stream.
#[derive(Deserialize)]
struct Chunk<'a> {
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

impl RequestOutput {
    pub async fn read(response: Response, due: Instant) -> Result<Self> {
        let mut output = Self { is_streamed: is_event_stream(&response), ..Self::default() };
        if output.is_streamed {
            // The body is read to its end, so that the next request can use the connection.
            read_events(response, |event, arrived| {
                match event {
                    Event::Json(json) => output.add_chunk(json.as_bytes(), arrived - due)?,
                    Event::Done => output.is_finished = true,
                }
                Ok(ControlFlow::Continue(()))
            })
            .await?;
            ensure!(output.is_finished, "the stream ended before the answer did");
            output.fit_arrivals_to_usage();
        } else {
            output.add_chunk(&read_body(response).await?, Duration::ZERO)?;
            output.arrivals.clear();
        }
        output.latency = due.elapsed();
        Ok(output)
    }

    /// Returns the server's own count of output tokens. In a stream without one, each event with text is a token.
    pub fn output_tokens(&self) -> Result<u64> {
        match (self.usage.completion_tokens, self.events_with_text) {
            (Some(0), _) | (None, 0) => bail!("the reply has no tokens"),
            (Some(tokens), _) => Ok(tokens),
            (None, events) if self.is_streamed => Ok(events),
            (None, _) => bail!("the reply has no usage to count tokens by; try --stream"),
        }
    }

    /// Decides from the usage whether the empty events at either end of a stream were tokens, since nothing else tells.
    fn fit_arrivals_to_usage(&mut self) {
        let Some(tokens) = self.usage.completion_tokens else { return };
        match (self.arrivals.len() as u64).checked_sub(tokens) {
            Some(excess) => {
                self.arrivals.drain(..self.leading_empty_events.min(excess as usize));
            }
            None => self.arrivals.extend(self.empty_finish_at),
        }
    }

    fn add_chunk(&mut self, json: &[u8], at: Duration) -> Result<()> {
        let chunk: Chunk = serde_json::from_slice(json).ok().context("the reply is not OpenAI's JSON")?;
        if chunk.error.is_some() || (chunk.choices.is_none() && chunk.usage.is_none()) {
            if let Some(message) = error_message(json) {
                bail!("the server sent an error: {}", one_line(&message));
            }
            return Ok(());
        }
        if let Some(usage) = chunk.usage {
            self.usage = usage;
        }
        for choice in chunk.choices.into_iter().flatten() {
            self.add_choice(choice, at)?;
        }
        Ok(())
    }

    fn add_choice(&mut self, choice: Choice, at: Duration) -> Result<()> {
        let message = choice.delta.or(choice.message).unwrap_or_default();
        let texts = [choice.text, message.content, message.reasoning, message.reasoning_content];
        let has_text = texts.iter().flatten().any(|Text(text)| !text.is_empty())
            || message.tool_calls.is_some_and(|calls| !calls.is_empty());
        let finish_reason =
            choice.finish_reason.map(|Text(reason)| reason).filter(|reason| !reason.is_empty());
        if let Some(reason @ ("error" | "abort" | "aborted")) = finish_reason.as_deref() {
            bail!("the answer ended with finish_reason {reason}");
        }

        if has_text {
            self.arrivals.push(at);
            self.events_with_text += 1;
        } else if finish_reason.is_some() {
            self.empty_finish_at = Some(at);
        } else if message.role.is_none() && !self.is_finished {
            // An empty event in the middle of an answer is a token with no text of its own.
            self.arrivals.push(at);
        }
        if self.events_with_text == 0 {
            self.leading_empty_events = self.arrivals.len();
        }
        self.is_finished |= finish_reason.is_some();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of `events` arrives a second after the last.
    fn streamed(events: &[&str]) -> RequestOutput {
        let mut output = RequestOutput { is_streamed: true, ..RequestOutput::default() };
        for (second, event) in (1..).zip(events) {
            output.add_chunk(event.as_bytes(), Duration::from_secs(second)).unwrap();
        }
        output
    }

    #[test]
    fn empty_events_beyond_the_usage_are_no_tokens() {
        let mut output = streamed(&[
            r#"{"choices":[{"text":""}]}"#,
            r#"{"choices":[{"text":"a","finish_reason":"stop"}]}"#,
            r#"{"choices":[{"delta":{}}],"usage":{"completion_tokens":1}}"#,
        ]);
        output.fit_arrivals_to_usage();
        assert_eq!(output.arrivals, [Duration::from_secs(2)]);
    }

    #[test]
    fn the_events_that_open_and_close_a_chat_are_no_tokens() {
        let output = streamed(&[
            r#"{"choices":[{"delta":{"role":"assistant","content":""}}]}"#,
            r#"{"choices":[{"delta":{"reasoning_content":"a"}}]}"#,
            r#"{"choices":[{"delta":{"content":""}}]}"#,
            r#"{"choices":[{"delta":{"content":"中"}}]}"#,
            r#"{"choices":[{"delta":{},"finish_reason":"length"}]}"#,
        ]);
        assert_eq!(output.arrivals, [2, 3, 4].map(Duration::from_secs));
    }
}
