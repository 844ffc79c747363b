//! The route under test, and the requests that are sent to it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use pypto_common::refuse;
use reqwest::{StatusCode, Url};
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use super::output::RequestOutput;
use super::settings::BenchSettings;
use crate::http::{ApiClient, HttpError, Proxy, Route, is_loopback, parse_address};

const MODEL_LIST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Endpoint {
    client: ApiClient,
    route: Route,
    pub url: Url,
    pub model: String,
    /// Every field of a request body except the prompt.
    fields: Map<String, Value>,
    timeout: Duration,
}

impl Endpoint {
    /// Finds the model's name, and whether the server takes `ignore_eos`.
    pub async fn connect(settings: &BenchSettings) -> Result<Self> {
        let (base_url, named_route) = parse_address(&settings.url)?;
        let route = choose_route(named_route, settings.chat)?;
        // Hosts with accelerators usually have a proxy in their environment, which cannot reach back to them.
        let proxy = if is_loopback(&base_url) { Proxy::Never } else { Proxy::FromEnvironment };
        let client = ApiClient::new(base_url, settings.key.clone(), proxy)?;
        let model = match &settings.model {
            Some(model) => model.clone(),
            None => first_model(&client)
                .await
                .with_context(|| format!("cannot get a model's name from {}", client.url(Route::Models)))?,
        };

        let mut fields: Map<String, Value> = serde_json::from_value(json!({
            "model": model,
            "max_tokens": settings.max_tokens,
            "temperature": 0,
            "ignore_eos": true,
            "stream": settings.stream,
            "stream_options": settings.stream.then(|| json!({"include_usage": true})),
        }))?;
        fields.extend(settings.extra_fields.clone());
        fields.retain(|_, value| !value.is_null());

        let url = client.url(route);
        let mut endpoint = Self { client, route, url, model, fields, timeout: settings.timeout };
        let checked = endpoint.check_ignore_eos().await;
        checked.with_context(|| format!("a first request to {} failed", endpoint.url))?;
        Ok(endpoint)
    }

    /// Stops sending `ignore_eos` if the server refuses it, as a strict one does, since OpenAI's API has no such field.
    async fn check_ignore_eos(&mut self) -> Result<()> {
        let Err(error) = self.warm_up("Hello").await else { return Ok(()) };
        let is_bad_request = matches!(
            error.downcast_ref(),
            Some(HttpError::Status {
                status: StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY,
                ..
            })
        );
        if !is_bad_request || self.fields.remove("ignore_eos").is_none() {
            return Err(error);
        }
        self.warm_up("Hello").await?;
        tracing::warn!("The server refuses ignore_eos, so answers may be shorter than --max-tokens");
        Ok(())
    }

    /// Sends a request for a single token, which no run counts.
    pub async fn warm_up(&self, prompt: &str) -> Result<RequestOutput> {
        let mut fields = self.fields.clone();
        for name in ["max_tokens", "max_completion_tokens", "min_tokens"] {
            fields.entry(name).and_modify(|count| *count = 1.into());
        }
        self.send(fields, prompt, Instant::now()).await
    }

    /// Sends one request of a run. The output's times count from `due`.
    pub async fn generate(&self, prompt: &str, due: Instant) -> Result<RequestOutput> {
        self.send(self.fields.clone(), prompt, due).await
    }

    async fn send(&self, mut body: Map<String, Value>, prompt: &str, due: Instant) -> Result<RequestOutput> {
        if self.route == Route::ChatCompletions {
            body.insert("messages".into(), json!([{"role": "user", "content": prompt}]));
        } else {
            body.insert("prompt".into(), prompt.into());
        }
        let request = async {
            let response = self.client.post(&self.url, serde_json::to_vec(&body)?).await?;
            RequestOutput::read(response, due).await
        };
        match timeout(self.timeout, request).await {
            Ok(outcome) => outcome,
            Err(_) => bail!("no whole answer in {:?}; --timeout raises the limit", self.timeout),
        }
    }
}

/// Reconciles `--chat` with the route that `--url` ends in.
fn choose_route(named: Option<Route>, chat: bool) -> Result<Route> {
    match named {
        Some(Route::Completions) if chat => {
            refuse!("--chat does not go with a --url that ends in the completions route")
        }
        Some(route) => Ok(route),
        None if chat => Ok(Route::ChatCompletions),
        None => Ok(Route::Completions),
    }
}

async fn first_model(client: &ApiClient) -> Result<String> {
    client.first_model(MODEL_LIST_TIMEOUT).await?.context("it lists none; --model names one")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_in_the_url_decides_unless_chat_contradicts_it() {
        assert_eq!(choose_route(Some(Route::ChatCompletions), false).unwrap(), Route::ChatCompletions);
        assert!(choose_route(Some(Route::Completions), true).is_err());
    }
}
