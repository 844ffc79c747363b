//! What the generating routes share: reading the call, and sending the answer whole or as a stream.
//!
//! A call is checked and queued before the status line goes out. When a client hangs up, its
//! handler or its stream is dropped, and the `Generation` in it aborts the request.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error::ApiError;
use super::logprobs::Labels;
use super::{Api, unix_time};
use crate::engine::{self, Delta, Generation};
use crate::error::RequestError;
use crate::launch::Service;
use crate::request::{Ask, Prepared, fields};

/// Well inside the 60 s after which proxies usually cut an idle connection.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// One API's way of asking and answering.
pub trait Route: 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether `prompt_token_ids` goes beside the choices, and not into each.
    const SHARED_PROMPT: bool;
    type Choice: Serialize;

    fn ask(body: &Value) -> Result<Ask, RequestError>;
    /// A whole answer, or the next chunk of one.
    fn choice(delta: Delta, style: &Style) -> Self::Choice;
}

/// How the client wants its answer written.
pub struct Style {
    pub streamed: bool,
    pub token_ids: bool,
    /// Present if log-probabilities were asked for.
    pub labels: Option<Labels>,
}

#[derive(Deserialize)]
struct ReplyFields {
    model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Serialize)]
struct Body<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl From<engine::Usage> for Usage {
    fn from(engine::Usage { prompt_tokens, cached_tokens, completion_tokens }: engine::Usage) -> Self {
        let (total_tokens, prompt_tokens_details) =
            (prompt_tokens + completion_tokens, PromptDetails { cached_tokens });
        Self { prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details }
    }
}

struct Reply {
    id: String,
    created: u64,
    model: String,
    style: Style,
    usage_in_stream: bool,
}

pub async fn generate<R: Route>(
    State(api): State<Arc<Api>>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ApiError> {
    let (body, service) = (body?, api.service()?);
    service.engine.check_room()?;
    let reader = Arc::clone(&service);
    let (prompts, reply) = off_thread(move || read::<R>(&api, &reader, &body)).await??;
    let mut generation = service.engine.submit(prompts)?;
    if reply.style.streamed {
        let events = reply.events::<R>(generation).map(Ok::<_, Infallible>);
        return Ok(Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE)).into_response());
    }
    let (answers, usage) = (generation.collect().await?, generation.usage());
    // The log-probabilities of a batch of long prompts can be many megabytes.
    Ok(off_thread(move || Json(reply.body::<R>(answers, Some(usage))).into_response()).await?)
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, RequestError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| RequestError::Failed(error.to_string()))
}

fn read<R: Route>(api: &Api, service: &Service, body: &[u8]) -> Result<(Vec<Prepared>, Reply), RequestError> {
    let body = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
        .map_err(|error| RequestError::Malformed(format!("the body is not JSON: {error}")))?;
    let wanted: ReplyFields = fields(&body)?;
    if let Some(model) = wanted.model.filter(|model| !model.is_empty()) {
        api.check_model(&model)?;
    }
    let ask = R::ask(&body)?;
    let labels = ask.top_logprobs.map(|_| Labels {
        tokenizer: Arc::clone(&service.intake.tokenizer),
        as_ids: wanted.return_tokens_as_token_ids == Some(true),
    });
    let include_usage = wanted.stream_options.and_then(|options| options.include_usage);
    let reply = Reply {
        id: format!("{}-{:032x}", R::ID_PREFIX, rand::random::<u128>()),
        created: unix_time(),
        model: api.model_name.clone(),
        style: Style {
            streamed: wanted.stream == Some(true),
            token_ids: wanted.return_token_ids == Some(true),
            labels,
        },
        usage_in_stream: api.always_include_usage || include_usage == Some(true),
    };
    let mut prompts = service.intake.prepare(ask)?;
    let is_batch = prompts.len() > 1;
    for (index, prompt) in prompts.iter_mut().enumerate() {
        prompt.request.name = if is_batch { format!("{}-{index}", reply.id) } else { reply.id.clone() };
    }
    Ok((prompts, reply))
}

impl Reply {
    fn body<R: Route>(&self, deltas: Vec<Delta>, usage: Option<engine::Usage>) -> Body<'_, R::Choice> {
        let shared_prompt = deltas.first().filter(|_| R::SHARED_PROMPT && self.style.token_ids);
        Body {
            id: &self.id,
            object: if self.style.streamed { R::CHUNK_OBJECT } else { R::OBJECT },
            created: self.created,
            model: &self.model,
            prompt_token_ids: shared_prompt.and_then(|delta| delta.prompt.clone()),
            choices: deltas.into_iter().map(|delta| R::choice(delta, &self.style)).collect(),
            usage: usage.map(Usage::from),
        }
    }

    async fn chunk<R: Route>(self: Arc<Self>, delta: Delta) -> Event {
        let is_small = delta.echoed.is_empty();
        let write = move || event(self.body::<R>(vec![delta], None));
        if is_small {
            write()
        } else {
            off_thread(write).await.unwrap_or_else(|error| event(ApiError::from(error).body()))
        }
    }

    /// A chunk for each delta, then the usage or an error if there is one, then `[DONE]`.
    fn events<R: Route>(self, generation: Generation) -> impl Stream<Item = Event> {
        let chunks = stream::unfold(Some((Arc::new(self), generation)), |state| async {
            let (reply, mut generation) = state?;
            let last = match generation.next().await {
                Ok(Some(delta)) => {
                    return Some((Arc::clone(&reply).chunk::<R>(delta).await, Some((reply, generation))));
                }
                Ok(None) if reply.usage_in_stream => event(reply.body::<R>(vec![], Some(generation.usage()))),
                Ok(None) => return None,
                Err(error) => event(ApiError::from(error).body()),
            };
            Some((last, None))
        });
        chunks.chain(stream::once(async { Event::default().data("[DONE]") }))
    }
}

fn event(data: impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(&data).expect("replies are plain data"))
}
