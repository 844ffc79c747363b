//! The HTTP APIs. Each is a thin translation to an `Ask` and from a stream of `Delta`.

mod adapters;
mod batch;
mod body;
mod caller;
mod chat;
mod completions;
mod connection;
mod envelope;
mod error;
mod generate;
mod guard;
mod ids;
mod logprobs;
mod memory;
mod messages;
mod openapi;
mod profiling;
mod reply;
mod responses;
mod socket;
mod status;
mod tokens;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::middleware::from_fn_with_state;

pub use self::batch::{BatchCall, WriteBody};
pub use self::body::ModelField;
use self::body::Turns;
use self::chat::Chat;
use self::completions::Completions;
pub use self::connection::{ConnectionLimits, serve};
pub use self::error::ApiError;
pub use self::ids::Ids;
use self::messages::Messages;
use self::openapi::Routes;
use self::responses::Store;
use crate::budget::Budget;
use crate::error::RequestError;
use crate::health::Board;
use crate::launch::{ModelNames, Service, Settings};
use crate::lora::Adapters;
use crate::metrics::Metrics;

const DEFAULT_MEMORY_MIB: usize = 512;
/// The default budget has at least this much for each token of the context, so that one request can fill that.
const BYTES_PER_CONTEXT_TOKEN: usize = 1280;

pub struct ApiSettings {
    pub model: ModelNames,
    pub always_include_usage: bool,
    pub key: Option<String>,
    /// The web pages that may call the API. `*` is all of them.
    pub allowed_origins: Vec<String>,
    /// The names that requests may call the server by, in lower case, beside localhost and addresses. `None` is any.
    pub allowed_hosts: Option<Vec<String>>,
    /// How long a client may keep the server waiting for its next bytes.
    pub client_timeout: Duration,
    /// The router's budget of memory for its clients, with the stored responses. The default suits the model.
    pub memory_mib: Option<usize>,
    pub log_requests: bool,
}

pub struct Api {
    settings: ApiSettings,
    started: u64,
    metrics: Arc<Metrics>,
    board: Board,
    budget: Arc<Budget>,
    turns: Turns,
    responses: Arc<Store>,
    /// Set before the board says that requests are accepted.
    service: OnceLock<Arc<Service>>,
}

impl Api {
    pub fn new(settings: ApiSettings, board: Board, metrics: Arc<Metrics>) -> Arc<Self> {
        let bytes = settings.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB) << 20;
        let (responses, budget) = (Arc::new(Store::new(bytes / 8)), Budget::new(bytes - bytes / 8));
        let (turns, service) = Default::default();
        Arc::new(Self { settings, started: unix_time(), metrics, board, budget, turns, responses, service })
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub fn set_service(&self, service: Arc<Service>) {
        if self.settings.memory_mib.is_none() {
            self.budget
                .raise_to(service.intake.worker.max_sequence_tokens as usize * BYTES_PER_CONTEXT_TOKEN);
        }
        self.service.get_or_init(|| service);
    }

    pub fn loaded_service(&self) -> Option<&Arc<Service>> {
        self.service.get()
    }

    pub fn routes(self: Arc<Self>, settings: &Settings) -> Router {
        let mut routes = Routes::default();
        routes.generate::<Completions>("/v1/completions", "Continue a text");
        routes.generate::<Chat>("/v1/chat/completions", "Answer a conversation");
        responses::add_routes(&mut routes);
        routes.generate::<Messages>("/v1/messages", "Answer a conversation, in Anthropic's shapes");
        tokens::add_routes(&mut routes);
        status::add_routes(&mut routes);
        profiling::add_routes(&mut routes);
        adapters::add_routes(&mut routes, settings);
        memory::add_routes(&mut routes, settings);
        let router =
            routes.finish().fallback(error::no_route).method_not_allowed_fallback(error::wrong_method);
        // Around the whole router, so that the guards come before any routing.
        let guarded = Router::new().fallback_service(router.with_state(Arc::clone(&self)));
        guarded.layer(from_fn_with_state(self, guard::guard))
    }

    fn service(&self) -> Result<Arc<Service>, RequestError> {
        self.board.borrow().accepting().map_err(RequestError::Unavailable)?;
        Ok(Arc::clone(self.service.get().expect("it is set before requests are accepted")))
    }

    fn adapters(&self) -> Option<&Adapters> {
        self.loaded_service()?.intake.adapters.as_ref()
    }

    fn check_model(&self, asked: &str) -> Result<(), RequestError> {
        if let Some(adapters) = self.adapters() {
            return adapters.find(asked).map(drop);
        }
        if asked.is_empty() || self.settings.model.contains(asked) {
            return Ok(());
        }
        Err(self.settings.model.unknown(asked))
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
