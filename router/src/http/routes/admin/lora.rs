//! The routes that load, unload and pin LoRA adapters. As vLLM's do, they answer success in plain text.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

use crate::api::input::fields::fields;
use crate::api::openapi::schema_of;
use crate::api::output::error::ApiError;
use crate::error::RequestError;
use crate::http::routes::table::RouteTable;
use crate::http::state::AppState;
use crate::launch::Settings;
use crate::lora::Adapters;

pub fn add_routes(routes: &mut RouteTable, settings: &Settings) {
    routes.post_for_text(
        "/v1/load_lora_adapter",
        "Add or replace an adapter",
        &[schema_of::<LoadFields>],
        load,
    );
    routes.post_for_text(
        "/v1/unload_lora_adapter",
        "Remove an adapter",
        &[schema_of::<UnloadFields>],
        unload,
    );
    routes.post_for_text(
        "/v1/pin_lora_adapter",
        "Keep an adapter in its slot",
        &[schema_of::<PinFields>],
        pin,
    );
    if settings.lora.dir.is_none() {
        routes.hide(&["/v1/load_lora_adapter", "/v1/unload_lora_adapter"]);
    }
    if settings.worker.adapters.is_none() {
        routes.hide(&["/v1/pin_lora_adapter"]);
    }
}

#[derive(Deserialize, ToSchema)]
struct LoadFields {
    lora_name: String,
    /// A folder inside `--lora-dir`.
    lora_path: String,
    /// Whether to replace an adapter of the same name.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadFields {
    lora_name: String,
}

#[derive(Deserialize, ToSchema)]
struct PinFields {
    lora_name: String,
    /// The adapter is pinned unless `pinned` is false.
    pinned: Option<bool>,
}

async fn load(State(app): State<Arc<AppState>>, body: Body) -> Result<String, ApiError> {
    let load = |adapters: &Adapters, LoadFields { lora_name, lora_path, load_inplace }| {
        adapters.load(&lora_name, &lora_path, load_inplace == Some(true)).map(|()| (lora_name, "added"))
    };
    change(app, body, load).await
}

async fn unload(State(app): State<Arc<AppState>>, body: Body) -> Result<String, ApiError> {
    let unload = |adapters: &Adapters, UnloadFields { lora_name }| {
        adapters.unload(&lora_name).map(|()| (lora_name, "removed"))
    };
    change(app, body, unload).await
}

async fn pin(State(app): State<Arc<AppState>>, body: Body) -> Result<String, ApiError> {
    let pin = |adapters: &Adapters, PinFields { lora_name, pinned }| {
        let pinned = pinned != Some(false);
        adapters.pin(&lora_name, pinned).map(|()| (lora_name, if pinned { "pinned" } else { "unpinned" }))
    };
    change(app, body, pin).await
}

/// Changes the adapters with `work`, which returns the adapter's name and the verb for the response.
async fn change<F: DeserializeOwned>(
    app: Arc<AppState>,
    body: Body,
    work: impl FnOnce(&Adapters, F) -> Result<(String, &'static str), RequestError> + Send + 'static,
) -> Result<String, ApiError> {
    let answer = app.with_json(body, |_, service, body, _| {
        let adapters =
            service.preprocessor.adapters.as_ref().ok_or(RequestError::NeedsFlag("--enable-lora"))?;
        let (name, done) = work(adapters, fields(body)?)?;
        service.engine.adapters_changed();
        Ok(format!("Success: LoRA adapter '{name}' {done} successfully."))
    });
    answer.await
}
