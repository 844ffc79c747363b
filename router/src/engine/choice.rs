//! Turns one prompt's updates into text: echo, detokenizing and stop strings.

use pypto_proto::Token;
use serde::Serialize;

use crate::request::{Echo, TextOptions};
use crate::scheduler::{End, Request, RequestId, Update};
use crate::text::{StopFilter, Tokenizer, Utf8Stream};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    Stop,
    Length,
}

impl Finish {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

/// A token, and where its text starts in the answer, counted in characters.
#[derive(Debug)]
pub struct Placed {
    pub token: Token,
    pub offset: usize,
}

/// A stretch of one answer. The whole answer is its deltas appended, so the two cannot differ.
#[derive(Debug, Default)]
pub struct Delta {
    /// Which of the request's prompts it answers.
    pub index: usize,
    /// In the first delta only.
    pub prompt: Option<Vec<u32>>,
    pub text: String,
    pub echoed: Vec<Placed>,
    pub generated: Vec<Placed>,
    pub finish: Option<Finish>,
}

impl Delta {
    pub fn append(&mut self, later: Self) {
        self.prompt = self.prompt.take().or(later.prompt);
        self.text += &later.text;
        self.echoed.extend(later.echoed);
        self.generated.extend(later.generated);
        self.finish = later.finish;
    }

    pub fn token_ids(&self) -> Vec<u32> {
        self.generated.iter().map(|placed| placed.token.id).collect()
    }
}

pub struct Choice {
    pub id: RequestId,
    pub name: String,
    generated: usize,
    index: usize,
    /// Until the first delta takes it.
    prompt: Option<Vec<u32>>,
    min_tokens: usize,
    options: TextOptions,
    utf8: Utf8Stream,
    stops: StopFilter,
    /// Characters decoded so far, including those held back.
    offset: usize,
}

impl Choice {
    pub fn new(index: usize, id: RequestId, request: &Request, options: TextOptions) -> Self {
        Self {
            id,
            name: request.name.clone(),
            generated: 0,
            index,
            prompt: Some(request.prompt.clone()),
            min_tokens: request.sampling.min_tokens as usize,
            stops: StopFilter::new(options.stop.clone(), options.include_stop),
            options,
            utf8: Utf8Stream::default(),
            offset: 0,
        }
    }

    pub fn advance(&mut self, tokenizer: &Tokenizer, update: Update) -> Delta {
        let mut delta = Delta { index: self.index, prompt: self.prompt.take(), ..Delta::default() };
        if let Some(prefill) = update.prefill {
            self.echo(tokenizer, prefill.scores, &mut delta);
        }
        let count = update.tokens.len();
        for (index, token) in update.tokens.into_iter().enumerate() {
            let is_stop_token = update.end == Some(End::Stop) && index + 1 == count;
            let hidden = is_stop_token && !self.options.include_stop
                || self.options.skip_special && tokenizer.is_special(token.id);
            let text = if hidden { String::new() } else { self.utf8.push(&tokenizer.bytes(token.id)) };
            delta.generated.push(self.place(token, &text));
            self.generated += 1;
            if self.stops.push(&text, self.generated > self.min_tokens, &mut delta.text) {
                return Delta { finish: Some(Finish::Stop), ..delta };
            }
        }
        if let Some(end) = update.end {
            self.stops.flush(&mut delta.text);
            delta.text += self.utf8.finish();
            delta.finish = Some(if end == End::Stop { Finish::Stop } else { Finish::Length });
        }
        delta
    }

    fn echo(&mut self, tokenizer: &Tokenizer, scores: Vec<Token>, delta: &mut Delta) {
        // Nothing predicts the first token, and without `logprobs` none has a score.
        let mut scores = scores.into_iter();
        let tokens = delta.prompt.iter().flatten().enumerate().map(|(position, &id)| {
            (position > 0).then(|| scores.next()).flatten().unwrap_or(Token { id, ..Token::default() })
        });
        match std::mem::take(&mut self.options.echo) {
            Echo::Nothing => {}
            Echo::Text { text, offsets } => {
                delta.echoed = tokens.zip(offsets).map(|(token, offset)| Placed { token, offset }).collect();
                self.offset = text.chars().count();
                delta.text = text;
            }
            Echo::Tokens => {
                for token in tokens {
                    let text = self.utf8.push(&tokenizer.bytes(token.id));
                    delta.echoed.push(self.place(token, &text));
                    delta.text += &text;
                }
            }
        }
    }

    fn place(&mut self, token: Token, text: &str) -> Placed {
        let placed = Placed { token, offset: self.offset };
        self.offset += text.chars().count();
        placed
    }
}
