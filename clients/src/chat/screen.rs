//! Shows one answer as it is written: its thinking dimmed, then its text, then its speed.

use std::io::{IsTerminal, Write, stdout};
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;

#[derive(Default)]
pub struct Screen {
    answer: String,
    is_thinking: bool,
    first_token_at: Option<Instant>,
    last_token_at: Option<Instant>,
    tokens: u64,
    finish_reason: Option<String>,
}

impl Screen {
    pub fn show(&mut self, chunk: &Value) -> Result<()> {
        let choice = &chunk["choices"][0];
        if choice.is_object() {
            let now = Instant::now();
            self.first_token_at.get_or_insert(now);
            self.last_token_at = Some(now);
            self.tokens += 1;
        }
        // With speculative decoding, a chunk may hold several tokens.
        if let Some(tokens) = chunk["usage"]["completion_tokens"].as_u64() {
            self.tokens = tokens;
        }
        if let Some(reason) = choice["finish_reason"].as_str() {
            self.finish_reason = Some(reason.into());
        }
        let text = |key| choice["delta"][key].as_str().filter(|text| !text.is_empty());
        if let Some(thought) = text("reasoning").or(text("reasoning_content")) {
            let opening = if self.is_thinking { "" } else { "Thinking: " };
            self.is_thinking = true;
            print(&format!("{opening}{thought}"), true)?;
        }
        if let Some(text) = text("content") {
            let gap = if self.is_thinking { "\n\n" } else { "" };
            self.is_thinking = false;
            print(&format!("{gap}{text}"), false)?;
            self.answer += text;
        }
        Ok(())
    }

    /// Prints the token count and the decode speed, and returns the answer without its thinking.
    pub fn finish(self) -> Result<String> {
        let Some((first, last)) = self.first_token_at.zip(self.last_token_at) else { return Ok(self.answer) };
        let mut notes = vec![format!("{} tokens", self.tokens)];
        if last > first {
            notes.push(format!(
                "{:.1} tok/s",
                self.tokens.saturating_sub(1) as f64 / (last - first).as_secs_f64()
            ));
        }
        match self.finish_reason.as_deref() {
            None => notes.push("stopped".into()),
            Some("length") => notes.push("out of room".into()),
            Some(_) => {}
        }
        print(&format!("\n[{}]\n\n", notes.join(", ")), true)?;
        Ok(self.answer)
    }
}

fn print(text: &str, dim: bool) -> Result<()> {
    let mut out = stdout().lock();
    // A model must not be able to send the terminal commands.
    let text = text.replace(|character: char| character.is_control() && !"\n\t".contains(character), "");
    if dim && out.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()) {
        write!(out, "\x1b[2m{text}\x1b[0m")?;
    } else {
        write!(out, "{text}")?;
    }
    Ok(out.flush()?)
}
