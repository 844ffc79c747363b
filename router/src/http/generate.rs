//! What the generating routes share: reading the call, and sending the answer whole or as a stream.
//!
//! A call is checked and queued before the status line goes out. When a client hangs up, its
//! `Generation` is dropped, which aborts the request.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use pypto_proto::Sampling;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::UnboundedReceiverStream;
use utoipa::ToSchema;

use super::body::off_thread;
use super::error::ApiError;
use super::guard::CallId;
use super::ids::Ids;
use super::openapi::Fields;
use super::reply::{Event, charged, json_reply, to_json};
use super::responses::Store;
use super::{Api, unix_time};
use crate::budget::Account;
use crate::engine::{Delta, Generation, Usage};
use crate::error::RequestError;
use crate::profile::{Kind, Span};
use crate::request::{Ask, Echo, Prepared, fields};
use crate::text::Tokenizer;

/// Well inside the 60 s after which proxies usually cut an idle connection.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// A token of an answer takes this much while it is kept and written, and each of its log-probabilities that much.
const TOKEN_BYTES: usize = 128;
const LOGPROB_BYTES: usize = 256;

/// One API's way of asking, and the writer of one answer in its shapes.
pub trait Route: Sized + Send + 'static {
    const ID_PREFIX: &str;
    /// What a trace calls it, whole and streamed.
    const SPANS: [&str; 2];
    /// What it calls the conversation.
    const MESSAGES: &str = "messages";
    /// The types that it reads its own fields with.
    const FIELDS: &[Fields];
    type Whole: Serialize + ToSchema;

    /// `account` is for the work of reading, and must not be kept.
    fn read(body: &Value, call: Call, account: &Account) -> Result<(Ask, Self), RequestError>;
    /// `answers` are the deltas of each choice, appended.
    fn whole(self, answers: Vec<Delta>, usage: Usage) -> Self::Whole;
    fn events(&mut self, delta: Delta) -> Vec<Event>;
    fn last_events(&mut self, outcome: Result<Usage, ApiError>) -> Vec<Event>;

    /// The memory that it keeps of its request while the answer is made.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// For clients whose idle timers count events, and not the comments that keep proxies waiting.
    fn idle_events(&mut self) -> Vec<Event> {
        Vec::new()
    }
}

/// What an answer says about itself.
pub struct Call {
    pub id: String,
    pub ids: Ids,
    pub created: u64,
    pub model: String,
    pub always_include_usage: bool,
    pub tokenizer: Arc<Tokenizer>,
    pub store: Arc<Store>,
}

#[derive(Deserialize, ToSchema)]
pub struct StreamField {
    /// Answer with server-sent events.
    stream: Option<bool>,
}

pub async fn generate<R: Route>(
    State(api): State<Arc<Api>>,
    Extension(CallId(id)): Extension<CallId>,
    body: Body,
) -> Result<Response, ApiError> {
    let service = api.service()?;
    service.engine.check_room()?;
    let id = format!("{}{id}", R::ID_PREFIX);
    let begin = |kind| {
        let mut span = Span::begin(kind);
        span.note("request_id", || id.as_str());
        span
    };
    let (mut span, preparing) = (begin(Kind::request(R::SPANS[0])), begin(Kind::PREPARE));
    let (request_account, answer_account) = (api.budget.account(), api.budget.answer_account());
    let read = api.with_json(body, move |api, service, body, account| {
        let (_span, streamed) = (preparing, fields::<StreamField>(body)?.stream == Some(true));
        let call = Call {
            id: id.clone(),
            ids: Ids::random(),
            created: unix_time(),
            model: body["model"]
                .as_str()
                .filter(|name| !name.is_empty())
                .unwrap_or(&api.settings.model.listed)
                .into(),
            always_include_usage: api.settings.always_include_usage,
            tokenizer: Arc::clone(&service.intake.tokenizer),
            store: Arc::clone(&api.responses),
        };
        let (ask, route) = R::read(body, call, account)?;
        let ask = Ask { account: account.clone(), ..ask };
        let mut prompts =
            service.intake.prepare(ask).map_err(|error| error.renaming("messages", R::MESSAGES))?;
        let is_batch = prompts.len() > 1;
        for (index, prompt) in prompts.iter_mut().enumerate().filter(|_| api.settings.log_requests) {
            prompt.request.name = if is_batch { format!("{id}-{index}") } else { id.clone() };
        }
        Ok((prompts, route, streamed))
    });
    let (prompts, route, streamed) = read.await?;
    let own_bytes: usize = prompts.iter().map(Prepared::bytes).sum();
    let request = request_account.hold(route.kept_bytes() + prompts[0].shared_bytes() + own_bytes)?;
    let logprobs =
        prompts[0].request.sampling.top_logprobs.map_or(0, |alternatives| alternatives as usize + 1);
    let token_bytes = TOKEN_BYTES + logprobs * LOGPROB_BYTES;
    let mut answer = answer_account
        .hold(token_bytes * prompts.iter().map(|prompt| foreseen_tokens(prompt, streamed)).sum::<usize>())?;

    let mut generation = service.engine.submit(prompts)?;
    if streamed {
        let (outbox, events) = mpsc::unbounded_channel();
        span.rename(R::SPANS[1]);
        tokio::spawn(async move {
            stream(route, generation, Outbox { sender: outbox, account: answer_account }, span).await;
            drop((request, answer));
        });
        // Without the last of these, nginx holds events back until its buffer is full.
        let headers = [
            ("content-type", "text/event-stream"),
            ("cache-control", "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        return Ok((
            headers,
            Body::from_stream(UnboundedReceiverStream::new(events).map(Ok::<_, Infallible>)),
        )
            .into_response());
    }
    let mut tokens = 0;
    let charge = |delta: &Delta| {
        tokens += delta.echoed.len().max(delta.prompt_scores.len()) + delta.generated.len();
        answer.grow_to(token_bytes * tokens)
    };
    let (answers, usage) = (generation.collect_with(charge).await?, generation.usage());
    // The log-probabilities of a batch of long prompts can be many megabytes.
    let write = move || {
        let json = to_json(&route.whole(answers, usage));
        drop((request, answer));
        json_reply(json, &answer_account)
    };
    Ok(off_thread(write).await??)
}

/// The tokens of an answer that are charged before it begins, so that a refusal comes at once. The others are charged
/// as they come, since `max_tokens` is often far more than an answer will have.
fn foreseen_tokens(Prepared { request, text }: &Prepared, streamed: bool) -> usize {
    let has_the_prompt = request.score_prompt || !matches!(text.echo, Echo::Nothing);
    let Sampling { stop_tokens, min_tokens, top_logprobs, .. } = &request.sampling;
    let cannot_stop = stop_tokens.is_empty() && text.stop.is_empty() && top_logprobs.is_some();
    let certain = if cannot_stop { request.max_tokens } else { request.max_tokens.min(*min_tokens as usize) };
    usize::from(has_the_prompt) * request.prompt.len() + if streamed { 0 } else { certain }
}

/// The events that a client has yet to read.
struct Outbox {
    sender: mpsc::UnboundedSender<Bytes>,
    account: Account,
}

impl Outbox {
    fn send(&self, events: Vec<Event>) -> Result<(), RequestError> {
        events.into_iter().try_for_each(|Event(bytes)| {
            charged(bytes, &self.account).map(|bytes| _ = self.sender.send(bytes))
        })
    }
}

/// Keeps up with the model even if the client does not, so that a stop string always ends the work at once.
async fn stream<R: Route>(mut route: R, mut generation: Generation, outbox: Outbox, span: Span) {
    // These outlive the loop, since making them again for each token takes locks.
    let (mut closed, mut quiet) = (pin!(outbox.sender.closed()), pin!(sleep(KEEP_ALIVE)));
    let outcome = loop {
        let next = tokio::select! {
            biased;
            next = generation.next() => Some(next),
            () = &mut closed => return,
            () = &mut quiet => None,
        };
        let events = match next {
            Some(Ok(Some(delta))) if delta.echoed.is_empty() => route.events(delta),
            Some(Ok(Some(large))) => {
                let Ok((events, back)) = off_thread(move || (route.events(large), route)).await else {
                    return;
                };
                route = back;
                events
            }
            Some(Ok(None)) => break Ok(generation.usage()),
            Some(Err(error)) => break Err(error),
            None => [Event::COMMENT].into_iter().chain(route.idle_events()).collect(),
        };
        if !events.is_empty() {
            quiet.as_mut().reset(Instant::now() + KEEP_ALIVE);
        }
        if let Err(error) = outbox.send(events) {
            break Err(error);
        }
    };
    // The span ends first, so that a client that has its answer also finds it in the trace.
    drop((span, generation));
    // The last events are sent whatever the budget says, since a stream that just stops looks like a lost connection.
    for Event(bytes) in route.last_events(outcome.map_err(ApiError::from)) {
        let _ = outbox.sender.send(charged(bytes.clone(), &outbox.account).unwrap_or(bytes));
    }
}
