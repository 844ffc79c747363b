//! The client's end of a submission: a stream of deltas that keeps the request's accounts.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::choice::{Choice, Delta, Finish};
use super::driver::{Command, Event};
use super::stopping;
use crate::error::RequestError;
use crate::metrics::Metrics;
use crate::scheduler::End;
use crate::text::Tokenizer;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Of the completion tokens.
    pub reasoning_tokens: usize,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.prompt_tokens += more.prompt_tokens;
        self.cached_tokens += more.cached_tokens;
        self.completion_tokens += more.completion_tokens;
        self.reasoning_tokens += more.reasoning_tokens;
    }
}

/// A choice that has not ended.
struct Open {
    choice: Choice,
    lane: usize,
    usage: Usage,
    /// When its first and its latest token were made.
    token_times: Option<(Instant, Instant)>,
}

pub struct Generation {
    /// Their request ids are consecutive from `first_id`.
    choices: Vec<Option<Open>>,
    first_id: u64,
    open: usize,
    usage: Usage,
    began: Instant,
    events: mpsc::UnboundedReceiver<Event>,
    commands: mpsc::UnboundedSender<Command>,
    tokenizer: Arc<Tokenizer>,
    metrics: Arc<Metrics>,
}

impl Generation {
    pub(super) fn new(
        choices: Vec<Choice>,
        events: mpsc::UnboundedReceiver<Event>,
        commands: mpsc::UnboundedSender<Command>,
        tokenizer: Arc<Tokenizer>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (first_id, open) = (choices.first().map_or(0, |choice| choice.id.0), choices.len());
        let choices = choices
            .into_iter()
            .map(|choice| Some(Open { choice, lane: 0, usage: Usage::default(), token_times: None }));
        let (usage, began) = (Usage::default(), Instant::now());
        Self {
            choices: choices.collect(),
            first_id,
            open,
            usage,
            began,
            events,
            commands,
            tokenizer,
            metrics,
        }
    }

    /// Of the choices that have ended.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// `None` once every choice has finished. An error ends them all.
    pub async fn next(&mut self) -> Result<Option<Delta>, RequestError> {
        while self.open > 0 {
            let event = self.events.recv().await.unwrap_or_else(|| Event::Failed(stopping()));
            match self.take(event) {
                Ok(None) => {}
                Ok(delta) => return Ok(delta),
                Err(error) => {
                    self.close_all("error");
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    /// The whole answer to each prompt, in order.
    pub async fn collect(&mut self) -> Result<Vec<Delta>, RequestError> {
        self.collect_with(|_| Ok(())).await
    }

    /// `admit` sees each delta before it is kept, and its error ends them all.
    pub async fn collect_with(
        &mut self,
        mut admit: impl FnMut(&Delta) -> Result<(), RequestError>,
    ) -> Result<Vec<Delta>, RequestError> {
        let mut answers: Vec<_> =
            (0..self.choices.len()).map(|index| Delta { index, ..Delta::default() }).collect();
        while let Some(delta) = self.next().await? {
            admit(&delta)?;
            answers[delta.index].append(delta);
        }
        Ok(answers)
    }

    /// `None` if there is nothing to say, as for tokens made before the engine heard of a stop string.
    fn take(&mut self, event: Event) -> Result<Option<Delta>, RequestError> {
        let (update, at) = match event {
            Event::Advanced(update, at) => (update, at),
            Event::Failed(error) => return Err(error),
            Event::Routed(id, lane) => {
                self.choices[(id.0 - self.first_id) as usize].iter_mut().for_each(|open| open.lane = lane);
                return Ok(None);
            }
        };
        let index = (update.request.0 - self.first_id) as usize;
        let Some(open) = &mut self.choices[index] else { return Ok(None) };
        let is_its_own_fault = update.end.as_ref().is_some_and(End::is_its_own_fault);
        if let Some(End::Failed(reason)) = update.end {
            return Err(if is_its_own_fault {
                RequestError::Grammar(reason)
            } else {
                RequestError::Failed(reason)
            });
        }
        let delta = open.choice.advance(&self.tokenizer, update);
        // A prompt counts once, however many choices it has.
        let prompt_tokens = delta.prompt.as_ref().filter(|_| open.choice.is_first).map_or(0, Vec::len);
        open.usage.prompt_tokens += prompt_tokens;
        open.usage.cached_tokens += delta.cached_tokens.min(prompt_tokens);
        open.usage.reasoning_tokens += delta.reasoning_tokens;
        open.usage.completion_tokens += delta.generated.len();

        let metrics = &self.metrics.lanes[open.lane];
        metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        metrics.generation_tokens.inc_by(delta.generated.len() as u64);
        match open.token_times {
            None => metrics.time_to_first_token.observe((at - self.began).as_secs_f64()),
            Some((_, latest)) => metrics.inter_token_latency.observe((at - latest).as_secs_f64()),
        }
        let first = open.token_times.map_or(at, |(first, _)| first);
        open.token_times = Some((first, at));
        if let Some(finish) = delta.finish {
            metrics.request_latency.observe((at - self.began).as_secs_f64());
            if let gaps @ 1.. = open.usage.completion_tokens.saturating_sub(1) {
                metrics.time_per_output_token.observe((at - first).as_secs_f64() / gaps as f64);
            }
            self.close(index, if finish == Finish::Length { "length" } else { "stop" });
        }
        Ok(Some(delta))
    }

    fn close(&mut self, index: usize, reason: &'static str) {
        let Some(Open { choice, lane, usage, .. }) = self.choices[index].take() else { return };
        // The engine may not know yet: it sees neither stop strings nor clients that leave.
        let _ = self.commands.send(Command::Abort(choice.id));
        self.open -= 1;
        self.usage += usage;
        self.metrics.lanes[lane].finished(reason).inc();
        if !choice.name.is_empty() {
            let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = usage;
            tracing::info!(
                request_id = choice.name,
                "Ended in lane {lane}: finish_reason={reason} prompt_tokens={prompt_tokens} \
                 prefix_cache_hit_tokens={cached_tokens} completion_tokens={completion_tokens}"
            );
        }
    }

    fn close_all(&mut self, reason: &'static str) {
        (0..self.choices.len()).for_each(|index| self.close(index, reason));
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.close_all("aborted");
    }
}
