//! The routes that load, unload and pin LoRA adapters. As vLLM's do, they answer success in plain text.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

use super::Api;
use super::error::ApiError;
use super::openapi::{Routes, of};
use crate::error::RequestError;
use crate::launch::Settings;
use crate::lora::Adapters;
use crate::request::fields;

pub fn add_routes(routes: &mut Routes, settings: &Settings) {
    routes.post_for_text("/v1/load_lora_adapter", "Add or replace an adapter", &[of::<LoadFields>], load);
    routes.post_for_text("/v1/unload_lora_adapter", "Remove an adapter", &[of::<UnloadFields>], unload);
    routes.post_for_text("/v1/pin_lora_adapter", "Keep an adapter in its slot", &[of::<PinFields>], pin);
    if settings.lora.dir.is_none() {
        routes.conceal(&["/v1/load_lora_adapter", "/v1/unload_lora_adapter"]);
    }
    if settings.worker.adapters.is_none() {
        routes.conceal(&["/v1/pin_lora_adapter"]);
    }
}

#[derive(Deserialize, ToSchema)]
struct LoadFields {
    lora_name: String,
    /// A folder inside `--lora-dir`.
    lora_path: String,
    /// Replace an adapter of the same name.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadFields {
    lora_name: String,
}

#[derive(Deserialize, ToSchema)]
struct PinFields {
    lora_name: String,
    /// `false` takes the pin out.
    pinned: Option<bool>,
}

async fn load(State(api): State<Arc<Api>>, body: Body) -> Result<String, ApiError> {
    let load = |adapters: &Adapters, LoadFields { lora_name, lora_path, load_inplace }| {
        adapters.load(&lora_name, &lora_path, load_inplace == Some(true)).map(|()| (lora_name, "added"))
    };
    change(api, body, load).await
}

async fn unload(State(api): State<Arc<Api>>, body: Body) -> Result<String, ApiError> {
    let unload = |adapters: &Adapters, UnloadFields { lora_name }| {
        adapters.unload(&lora_name).map(|()| (lora_name, "removed"))
    };
    change(api, body, unload).await
}

async fn pin(State(api): State<Arc<Api>>, body: Body) -> Result<String, ApiError> {
    let pin = |adapters: &Adapters, PinFields { lora_name, pinned }| {
        let pinned = pinned != Some(false);
        adapters.pin(&lora_name, pinned).map(|()| (lora_name, if pinned { "pinned" } else { "unpinned" }))
    };
    change(api, body, pin).await
}

/// `work` returns the adapter's name, and what has been done to it.
async fn change<F: DeserializeOwned>(
    api: Arc<Api>,
    body: Body,
    work: impl FnOnce(&Adapters, F) -> Result<(String, &'static str), RequestError> + Send + 'static,
) -> Result<String, ApiError> {
    let answer = api.with_json(body, |_, service, body, _| {
        let adapters = service.intake.adapters.as_ref().ok_or(RequestError::NeedsFlag("--enable-lora"))?;
        let (name, done) = work(adapters, fields(body)?)?;
        service.engine.adapters_changed();
        Ok(format!("Success: LoRA adapter '{name}' {done} successfully."))
    });
    answer.await
}
