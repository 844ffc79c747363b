//! The routes about the server itself.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::Api;
use super::openapi::Routes;
use crate::error::{RequestError, invalid};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn add_routes(routes: &mut Routes) {
    routes.get::<ModelList, _>("/v1/models", "The served model", models);
    routes.get::<ModelCard, _>("/v1/models/{*name}", "The served model, by name", model);
    routes.get::<Version, _>("/version", "The server's version", version);
    routes.get::<Probe, _>("/health", "Whether inference can run", health);
    routes.get::<Probe, _>("/health/live", "Whether the server is alive", live);
    routes.get::<Ranks, _>("/health/ranks", "The state of each rank", ranks);
    routes.get_text("/metrics", "Metrics", OPEN_METRICS, metrics);
    routes.post::<Success, _>("/reset_prefix_cache", "Forget all cached prefixes", &[], reset_prefix_cache);
}

#[derive(Serialize, ToSchema)]
struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, ToSchema)]
struct ModelCard {
    id: String,
    object: &'static str,
    owned_by: &'static str,
    created: u64,
    max_model_len: u32,
}

impl Api {
    fn model_card(&self) -> Result<ModelCard, RequestError> {
        Ok(ModelCard {
            id: self.settings.model_name.clone(),
            object: "model",
            owned_by: "pypto",
            created: self.started,
            max_model_len: self.service()?.intake.worker.max_sequence_tokens,
        })
    }
}

async fn models(State(api): State<Arc<Api>>) -> Result<Json<ModelList>, RequestError> {
    Ok(Json(ModelList { object: "list", data: vec![api.model_card()?] }))
}

async fn model(
    State(api): State<Arc<Api>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, RequestError> {
    api.check_model(&name.map_err(|_| invalid("model", "its name is not UTF-8"))?)?;
    api.model_card().map(Json)
}

#[derive(Serialize, ToSchema)]
struct Version {
    version: &'static str,
}

async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}

#[derive(Serialize, ToSchema)]
struct Probe {
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

async fn health(State(api): State<Arc<Api>>) -> Response {
    let reason = api.board.borrow().ready().err();
    match reason {
        None => live().await.into_response(),
        reason => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(Probe { status: "unavailable", reason })).into_response()
        }
    }
}

async fn live() -> Json<Probe> {
    Json(Probe { status: "ok", reason: None })
}

#[derive(Serialize, ToSchema)]
struct Ranks {
    #[schema(value_type = Vec<Object>)]
    ranks: Value,
}

async fn ranks(State(api): State<Arc<Api>>) -> Json<Ranks> {
    Json(Ranks { ranks: json!(api.board.borrow().ranks) })
}

async fn metrics(State(api): State<Arc<Api>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, OPEN_METRICS)], api.metrics.encode())
}

#[derive(Serialize, ToSchema)]
pub struct Success {
    pub success: bool,
}

async fn reset_prefix_cache(State(api): State<Arc<Api>>) -> Result<Json<Success>, RequestError> {
    api.service()?.engine.reset_prefix_cache().await;
    Ok(Json(Success { success: true }))
}
