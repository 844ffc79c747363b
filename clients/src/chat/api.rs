//! The chat's calls to the server, with errors worded for the person at the terminal.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use reqwest::StatusCode;
use serde_json::Value;

use crate::http::{ApiClient, Event, HttpError, Proxy, Route, error_message, parse_address, read_events};

const MODEL_LIST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ChatApi {
    client: ApiClient,
}

impl ChatApi {
    pub fn new(url: &str, key: Option<String>) -> Result<Self> {
        let (base_url, _) = parse_address(url)?;
        Ok(Self { client: ApiClient::new(base_url, key, Proxy::Never)? })
    }

    pub async fn model(&self) -> Result<String> {
        let model = self.client.first_model(MODEL_LIST_TIMEOUT).await.map_err(|error| self.explain(error))?;
        model.context("the server lists no model")
    }

    /// Requests a streamed chat completion, and hands each of its chunks to `on_chunk`.
    pub async fn stream(&self, body: &Value, mut on_chunk: impl FnMut(&Value) -> Result<()>) -> Result<()> {
        let url = self.client.url(Route::ChatCompletions);
        let response = self.client.post(&url, serde_json::to_vec(body)?).await;
        let response = response.map_err(|error| self.explain(error))?;
        let mut is_done = false;
        read_events(response, |event, _| {
            let Event::Json(json) = event else {
                is_done = true;
                return Ok(ControlFlow::Break(()));
            };
            let chunk: Value = serde_json::from_str(json).context("the reply is not OpenAI's JSON")?;
            if let Some(message) = chunk["error"]["message"].as_str() {
                bail!("{message}");
            }
            on_chunk(&chunk).map(ControlFlow::Continue)
        })
        .await?;
        ensure!(is_done, "the answer broke off");
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        match error.downcast_ref() {
            Some(HttpError::Connect(cause)) => {
                let url = self.client.url(Route::Models);
                let address = url.authority();
                anyhow!(
                    "cannot reach a server at {address}; --url names another, and --model needs none: {cause}"
                )
            }
            Some(HttpError::Status { status: StatusCode::UNAUTHORIZED, .. }) => {
                anyhow!("the API key is missing or wrong; give it with --api-key or PYPTO_API_KEY")
            }
            Some(HttpError::Status { status, body }) => {
                anyhow!(
                    "{status}: {}",
                    error_message(body).as_deref().unwrap_or("the server gives no reason")
                )
            }
            _ => error,
        }
    }
}
