//! The HTTP APIs. Each is a thin translation to an `Ask` and from a stream of `Delta`.

mod adapters;
mod body;
mod chat;
mod completions;
mod connection;
mod envelope;
mod error;
mod generate;
mod guard;
mod logprobs;
mod memory;
mod messages;
mod openapi;
mod profiling;
mod responses;
mod status;
mod tokens;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::middleware::from_fn_with_state;

use self::body::LargeBodies;
use self::chat::Chat;
use self::completions::Completions;
pub use self::connection::serve;
use self::messages::Messages;
use self::openapi::Routes;
use self::responses::Store;
use crate::error::RequestError;
use crate::health::Board;
use crate::launch::{ModelNames, Service, Settings};
use crate::lora::Adapters;
use crate::metrics::Metrics;

pub struct ApiSettings {
    pub model: ModelNames,
    pub always_include_usage: bool,
    pub key: Option<String>,
    /// The web pages that may call the API. `*` is all of them.
    pub allowed_origins: Vec<String>,
    /// How long a client may keep the server waiting for its next bytes.
    pub client_timeout: Duration,
    pub log_requests: bool,
}

pub struct Api {
    settings: ApiSettings,
    started: u64,
    metrics: Arc<Metrics>,
    board: Board,
    large_bodies: LargeBodies,
    responses: Arc<Store>,
    /// Set before the board says that requests are accepted.
    service: OnceLock<Arc<Service>>,
}

impl Api {
    pub fn new(settings: ApiSettings, board: Board, metrics: Arc<Metrics>) -> Arc<Self> {
        let (large_bodies, responses, service) = Default::default();
        Arc::new(Self { settings, started: unix_time(), metrics, board, large_bodies, responses, service })
    }

    pub fn set_service(&self, service: Arc<Service>) {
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

/// An id that cannot be guessed, since whoever knows that of a stored response or item can read it.
fn fresh_id(prefix: &str) -> String {
    format!("{prefix}_{:024x}", rand::random::<u128>() >> 32)
}
