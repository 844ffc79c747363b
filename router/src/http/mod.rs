//! The OpenAI API. Each route is a thin translation to an `Ask` and from a stream of `Delta`.

mod chat;
mod completions;
mod error;
mod generate;
mod logprobs;

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use self::chat::Chat;
use self::completions::Completions;
use self::generate::generate;
use crate::error::RequestError;
use crate::health::Board;
use crate::launch::Service;
use crate::metrics::Metrics;

const MAX_BODY_BYTES: usize = 16 << 20;

pub struct Api {
    model_name: String,
    always_include_usage: bool,
    started: u64,
    metrics: Arc<Metrics>,
    board: Board,
    /// Set before the board says that requests are accepted.
    service: OnceLock<Arc<Service>>,
}

impl Api {
    pub fn new(
        model_name: String,
        always_include_usage: bool,
        board: Board,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        Arc::new(Self {
            model_name,
            always_include_usage,
            started: unix_time(),
            metrics,
            board,
            service: OnceLock::new(),
        })
    }

    pub fn set_service(&self, service: Arc<Service>) {
        self.service.get_or_init(|| service);
    }

    pub fn loaded_service(&self) -> Option<&Arc<Service>> {
        self.service.get()
    }

    pub fn routes(self: Arc<Self>) -> Router {
        Router::new()
            .route("/v1/completions", post(generate::<Completions>))
            .route("/v1/chat/completions", post(generate::<Chat>))
            .route("/v1/models", get(models))
            .route("/v1/models/{*name}", get(model))
            .route("/reset_prefix_cache", post(reset_prefix_cache))
            .route("/health", get(health))
            .route("/health/live", get(live))
            .route("/health/ranks", get(ranks))
            .route("/metrics", get(metrics))
            .fallback(error::no_route)
            .method_not_allowed_fallback(error::wrong_method)
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .with_state(self)
    }

    fn service(&self) -> Result<Arc<Service>, RequestError> {
        self.board.borrow().accepting().map_err(RequestError::Unavailable)?;
        Ok(Arc::clone(self.service.get().expect("it is set before requests are accepted")))
    }

    fn check_model(&self, asked: &str) -> Result<(), RequestError> {
        if asked == self.model_name {
            return Ok(());
        }
        Err(RequestError::UnknownModel {
            asked: asked.chars().take(200).collect(),
            served: self.model_name.clone(),
        })
    }

    fn model_card(&self) -> Result<Value, RequestError> {
        Ok(json!({
            "id": self.model_name,
            "object": "model",
            "owned_by": "pypto",
            "created": self.started,
            "max_model_len": self.service()?.intake.worker.max_sequence_tokens,
        }))
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

async fn models(State(api): State<Arc<Api>>) -> Result<Json<Value>, RequestError> {
    Ok(Json(json!({"object": "list", "data": [api.model_card()?]})))
}

async fn model(State(api): State<Arc<Api>>, Path(name): Path<String>) -> Result<Json<Value>, RequestError> {
    api.check_model(&name)?;
    api.model_card().map(Json)
}

async fn reset_prefix_cache(State(api): State<Arc<Api>>) -> Result<Json<Value>, RequestError> {
    api.service()?.engine.reset_prefix_cache().await;
    Ok(Json(json!({"success": true})))
}

async fn health(State(api): State<Arc<Api>>) -> Response {
    match api.board.borrow().ready() {
        Ok(()) => Json(json!({"status": "ok"})).into_response(),
        Err(reason) => {
            let body = json!({"status": "unavailable", "reason": reason});
            (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
        }
    }
}

async fn live() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

async fn ranks(State(api): State<Arc<Api>>) -> Json<Value> {
    Json(json!({"ranks": api.board.borrow().ranks}))
}

async fn metrics(State(api): State<Arc<Api>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        api.metrics.encode(),
    )
}
