//! What the generating routes share: reading the call, and sending the answer whole or as a stream.
//!
//! A call is checked and queued before the status line goes out. When a client hangs up, its
//! `Generation` is dropped, which aborts the request.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::UnboundedReceiverStream;
use utoipa::ToSchema;

use super::body::off_thread;
use super::error::ApiError;
use super::guard::CallId;
use super::openapi::Fields;
use super::responses::Store;
use super::{Api, unix_time};
use crate::engine::{Delta, Generation, Usage};
use crate::error::RequestError;
use crate::profile::{Kind, Span};
use crate::request::{Ask, fields};
use crate::text::Tokenizer;

/// Well inside the 60 s after which proxies usually cut an idle connection.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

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

    fn read(body: &Value, call: Call) -> Result<(Ask, Self), RequestError>;
    /// `answers` are the deltas of each choice, appended.
    fn whole(self, answers: Vec<Delta>, usage: Usage) -> Self::Whole;
    fn events(&mut self, delta: Delta) -> Vec<Event>;
    fn last_events(&mut self, outcome: Result<Usage, ApiError>) -> Vec<Event>;

    /// For clients whose idle timers count events, and not the comments that keep proxies waiting.
    fn idle_events(&mut self) -> Vec<Event> {
        Vec::new()
    }
}

/// What an answer says about itself.
pub struct Call {
    pub id: String,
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
    let read = api.with_json(body, move |api, service, body| {
        let (_span, streamed) = (preparing, fields::<StreamField>(body)?.stream == Some(true));
        let call = Call {
            id: id.clone(),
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
        let (ask, route) = R::read(body, call)?;
        let mut prompts =
            service.intake.prepare(ask).map_err(|error| error.renaming("messages", R::MESSAGES))?;
        let is_batch = prompts.len() > 1;
        for (index, prompt) in prompts.iter_mut().enumerate().filter(|_| api.settings.log_requests) {
            prompt.request.name = if is_batch { format!("{id}-{index}") } else { id.clone() };
        }
        Ok((prompts, route, streamed))
    });
    let (prompts, route, streamed) = read.await?;
    let mut generation = service.engine.submit(prompts)?;
    if streamed {
        let (outbox, events) = mpsc::unbounded_channel();
        span.rename(R::SPANS[1]);
        tokio::spawn(stream(route, generation, outbox, span));
        let events = UnboundedReceiverStream::new(events).map(Ok::<_, Infallible>);
        let events = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
        // Otherwise nginx holds events back until its buffer is full.
        return Ok(([("x-accel-buffering", "no")], events).into_response());
    }
    let (answers, usage) = (generation.collect().await?, generation.usage());
    // The log-probabilities of a batch of long prompts can be many megabytes.
    Ok(off_thread(move || Json(route.whole(answers, usage)).into_response()).await?)
}

/// Keeps up with the model even if the client does not, so that a stop string always ends the work at once.
async fn stream<R: Route>(
    mut route: R,
    mut generation: Generation,
    outbox: mpsc::UnboundedSender<Event>,
    span: Span,
) {
    let send = |events: Vec<Event>| events.into_iter().for_each(|event| _ = outbox.send(event));
    // These outlive the loop, since making them again for each token takes locks.
    let (mut closed, mut quiet) = (pin!(outbox.closed()), pin!(sleep(KEEP_ALIVE)));
    let outcome = loop {
        quiet.as_mut().reset(Instant::now() + KEEP_ALIVE);
        let next = tokio::select! {
            biased;
            next = generation.next() => next,
            () = &mut closed => return,
            () = &mut quiet => {
                send(route.idle_events());
                continue;
            }
        };
        match next {
            Ok(Some(delta)) if delta.echoed.is_empty() => send(route.events(delta)),
            Ok(Some(large)) => {
                let Ok((events, back)) = off_thread(move || (route.events(large), route)).await else {
                    return;
                };
                route = back;
                send(events);
            }
            Ok(None) => break Ok(generation.usage()),
            Err(error) => break Err(error.into()),
        }
    };
    // First, so that a client that has its answer also finds it in the trace.
    drop(span);
    send(route.last_events(outcome));
}

pub fn event(data: impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(&data).expect("replies are plain data"))
}

/// An event that has its name both in the stream and, as `type`, before its `fields`.
pub fn named_event(name: &str, fields: Value) -> Event {
    #[derive(Serialize)]
    struct Typed<'a> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: Value,
    }
    Event::default().event(name).json_data(Typed { r#type: name, fields }).expect("replies are plain data")
}
