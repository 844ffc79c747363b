//! Follows one sequence through its grammar. Each has a thread of its own, so its next mask is computed
//! during the forward pass, and one that is slow or panics takes no other with it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use pypto_proto::Grammar;

use crate::Vocabulary;

/// The compiler recurses through chains of rules. Only the part that it touches takes memory.
const STACK_BYTES: usize = 256 << 20;
const MAX_ERROR_CHARS: usize = 600;
const DEAD_END: &str = "no token of the model can continue it";

/// The tokens that may come next. There is at least one.
pub struct Mask(SimpleVob);

impl Mask {
    pub fn allows(&self, token: u32) -> bool {
        self.0.is_allowed(token)
    }

    /// Rules out every other token.
    pub fn apply(&self, logits: &mut [f32]) {
        for (logits, &bits) in logits.chunks_mut(32).zip(self.0.as_slice()) {
            match bits {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => (0..logits.len())
                    .filter(|bit| bits >> bit & 1 == 0)
                    .for_each(|bit| logits[bit] = f32::NEG_INFINITY),
            }
        }
    }
}

pub struct Guide {
    tokens: Sender<u32>,
    masks: Receiver<Result<Mask, String>>,
    /// Masks that have been asked for and not received.
    pending: usize,
    /// An error is final.
    latest: Option<Result<Mask, String>>,
}

impl Guide {
    /// Starts compiling `grammar`, and takes it past the tokens that were `generated` earlier.
    pub fn start(vocabulary: Arc<Vocabulary>, grammar: Grammar, generated: Vec<u32>) -> Self {
        let ((tokens, inbox), (outbox, masks)) = (channel(), channel());
        let run = move || {
            if let Err(error) = follow(&vocabulary, &grammar, &generated, &inbox, &outbox) {
                let _ = outbox.send(Err(brief(&error)));
            }
        };
        let spawned = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES).spawn(run);
        let latest = spawned.err().map(|error| Err(format!("its thread cannot start: {error}")));
        Self { tokens, masks, pending: 1, latest }
    }

    /// Moves on by one token, and starts on the next mask.
    pub fn record(&mut self, token: u32) {
        // If the thread has ended, the reason is waiting with the masks.
        let _ = self.tokens.send(token);
        self.pending += 1;
    }

    /// Waits until its thread has stopped working, even if that is long after a mask was given up on.
    pub fn end(self) {
        drop(self.tokens);
        while self.masks.recv().is_ok() {}
    }

    /// Waits for the mask that follows the last token.
    pub fn mask(&mut self, patience: Duration) -> Result<&Mask, &str> {
        while self.pending > 0 && !matches!(self.latest, Some(Err(_))) {
            self.pending -= 1;
            self.latest = Some(self.masks.recv_timeout(patience).unwrap_or_else(|error| match error {
                RecvTimeoutError::Timeout => Err(format!("it is too complex: it took over {patience:.1?}")),
                RecvTimeoutError::Disconnected => Err("it broke the grammar engine".into()),
            }));
        }
        self.latest.as_ref().expect("one was pending at the start").as_ref().map_err(String::as_str)
    }
}

fn follow(
    vocabulary: &Vocabulary,
    grammar: &Grammar,
    generated: &[u32],
    tokens: &Receiver<u32>,
    masks: &Sender<Result<Mask, String>>,
) -> Result<()> {
    let factory = vocabulary.factory()?;
    let mut matcher = Matcher::new(factory.create_parser(serde_json::from_str(&grammar.source)?));
    matcher.consume_tokens(generated)?;
    loop {
        let mut allowed = matcher.compute_mask_or_eos()?;
        let own_end = factory.tok_env().eos_token();
        let may_end = allowed.is_allowed(own_end);
        allowed.disallow_token(own_end);
        grammar.end_tokens.iter().for_each(|&token| allowed.set(token as usize, may_end));
        ensure!(!allowed.is_zero(), DEAD_END);
        let _ = masks.send(Ok(Mask(allowed)));

        let Ok(token) = tokens.recv() else { return Ok(()) };
        // Steps overlap, so a sequence may be sampled once more after its end.
        if !grammar.end_tokens.contains(&token) {
            matcher.consume_token(token)?;
        }
    }
}

/// llguidance's messages go on with its state, and may quote the whole grammar.
fn brief(error: &anyhow::Error) -> String {
    let text = format!("{error:#}").replace("NoExtensionBias", DEAD_END);
    text.split("\n<").next().unwrap_or_default().trim().chars().take(MAX_ERROR_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;

    const END: u32 = 990;
    const THINK: u32 = 1012;
    const PATIENCE: Duration = Duration::from_secs(200);

    fn guide(lark: &str, generated: &[u32]) -> Guide {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/qwen3-tiny");
        let source = json!({"grammars": [{"lark_grammar": lark}]}).to_string();
        let grammar = Grammar { source, end_tokens: vec![END], ..Grammar::default() };
        Guide::start(Vocabulary::new(&dir, 1024, &[]), grammar, generated.into())
    }

    /// Whether the marker and the end are allowed.
    fn choices(guide: &mut Guide) -> [bool; 2] {
        let mut logits = [0.0; 1024];
        guide.mask(PATIENCE).unwrap().apply(&mut logits);
        [THINK, END].map(|token| logits[token as usize].is_finite())
    }

    #[test]
    fn the_end_is_allowed_once_the_text_is_whole_also_after_a_replay() {
        let lark = r#"start: "<think>" "<think>"?"#;
        let mut live = guide(lark, &[]);
        for (count, expected) in [[true, false], [true, true], [false, true]].into_iter().enumerate() {
            assert_eq!(choices(&mut live), expected);
            assert_eq!(choices(&mut guide(lark, &vec![THINK; count])), expected);
            live.record(if expected[0] { THINK } else { END });
        }
        assert_eq!(choices(&mut live), [false, true]);
    }

    #[test]
    fn an_error_is_final() {
        let mut strayed = guide(r#"start: "a""#, &[]);
        for _ in 0..2 {
            strayed.record(THINK);
            assert!(strayed.mask(PATIENCE).is_err());
        }
        assert!(guide("start: missing", &[]).mask(PATIENCE).is_err_and(|error| error.contains("missing")));
        assert!(
            guide("start: /a/", &[]).mask(Duration::ZERO).is_err_and(|error| error.contains("too complex"))
        );
    }
}
