//! The server under test: its address, and the requests that it takes.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use pypto_common::{OrRefuse, refuse};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url, redirect};
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use crate::reply::{Reply, error_message, read_body};
use crate::{Bench, one_line};

/// For connecting, and for the list of models.
const PATIENCE: Duration = Duration::from_secs(30);
/// Less than any common server keeps an idle connection, so that none closes under a request.
const IDLE_CONNECTION: Duration = Duration::from_secs(2);

pub struct Server {
    client: Client,
    key: Option<String>,
    pub url: Url,
    pub model: String,
    chat: bool,
    /// All of a body but its prompt.
    fields: Map<String, Value>,
    timeout: Duration,
}

/// An answer other than 2xx.
#[derive(Debug)]
struct Refused(StatusCode, String);

impl std::fmt::Display for Refused {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self(StatusCode::UNAUTHORIZED, _) => {
                write!(out, "the API key is missing or wrong; --api-key gives it")
            }
            Self(status, message) => write!(out, "{status}: {message}"),
        }
    }
}

impl std::error::Error for Refused {}

impl Server {
    /// Finds the model's name, and whether the server takes `ignore_eos`.
    pub async fn meet(bench: &Bench) -> Result<Self> {
        let (root, chat) = api_root(&bench.url, bench.chat)?;
        let client = Client::builder()
            .connect_timeout(PATIENCE)
            .pool_idle_timeout(IDLE_CONNECTION)
            .redirect(redirect::Policy::none());
        let mut server = Self {
            client: if is_loopback(&root) { client.no_proxy() } else { client }.build()?,
            key: bench.key.clone(),
            url: root.join(if chat { "chat/completions" } else { "completions" })?,
            model: String::new(),
            chat,
            fields: Map::new(),
            timeout: bench.timeout,
        };
        server.model = match &bench.model {
            Some(model) => model.clone(),
            None => {
                let url = root.join("models")?;
                server
                    .first_model(&url)
                    .await
                    .with_context(|| format!("cannot get a model's name from {url}"))?
            }
        };
        let fields = json!({
            "model": server.model,
            "max_tokens": bench.max_tokens,
            "temperature": 0,
            "ignore_eos": true,
            "stream": bench.stream,
            "stream_options": bench.stream.then(|| json!({"include_usage": true})),
        });
        server.fields = serde_json::from_value(fields)?;
        server.fields.extend(bench.extra_fields.clone());
        server.fields.retain(|_, value| !value.is_null());
        server
            .check_ignore_eos()
            .await
            .with_context(|| format!("a first request to {} failed", server.url))?;
        Ok(server)
    }

    async fn first_model(&self, url: &Url) -> Result<String> {
        let list = read_body(self.send(self.client.get(url.clone()).timeout(PATIENCE)).await?).await?;
        let list: Value = serde_json::from_slice(&list).unwrap_or_default();
        Ok(list["data"][0]["id"].as_str().context("it lists none; --model names one")?.into())
    }

    /// It is no part of OpenAI's API, and a strict server refuses it.
    async fn check_ignore_eos(&mut self) -> Result<()> {
        let Err(error) = self.try_out("Hello").await else { return Ok(()) };
        let status = error.downcast_ref().map(|Refused(status, _)| *status);
        if !matches!(status, Some(StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY))
            || self.fields.remove("ignore_eos").is_none()
        {
            return Err(error);
        }
        self.try_out("Hello").await?;
        tracing::warn!("The server refuses ignore_eos, so answers may be shorter than --max-tokens");
        Ok(())
    }

    /// Asks for a single token.
    pub async fn try_out(&self, prompt: &str) -> Result<Reply> {
        let mut fields = self.fields.clone();
        for name in ["max_tokens", "max_completion_tokens", "min_tokens"] {
            fields.entry(name).and_modify(|count| *count = 1.into());
        }
        self.post(fields, prompt, Instant::now()).await
    }

    /// The reply's times count from `due`.
    pub async fn ask(&self, prompt: &str, due: Instant) -> Result<Reply> {
        self.post(self.fields.clone(), prompt, due).await
    }

    async fn post(&self, mut body: Map<String, Value>, prompt: &str, due: Instant) -> Result<Reply> {
        match self.chat {
            true => body.insert("messages".into(), json!([{"role": "user", "content": prompt}])),
            false => body.insert("prompt".into(), prompt.into()),
        };
        let request = self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/json");
        let reply =
            async { Reply::read(self.send(request.body(serde_json::to_vec(&body)?)).await?, due).await };
        let too_slow = |_| anyhow!("no whole answer in {:?}; --timeout raises the limit", self.timeout);
        timeout(self.timeout, reply).await.map_err(too_slow)?
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await.map_err(|error| {
            let what = if error.is_connect() { "cannot connect" } else { "no answer" };
            anyhow!("{what}: {}", anyhow!(error).root_cause())
        })?;
        let status = response.status();
        if !status.is_success() {
            let body = read_body(response).await.unwrap_or_default();
            let message = serde_json::from_slice(&body).ok().as_ref().and_then(error_message);
            bail!(Refused(status, message.unwrap_or_else(|| one_line(&String::from_utf8_lossy(&body)))));
        }
        Ok(response)
    }
}

/// The URL that the routes are under, and whether to use chat's. `given` may stop anywhere from the host to the route.
fn api_root(given: &str, chat: bool) -> Result<(Url, bool)> {
    let full = if given.contains("://") { given.into() } else { format!("http://{given}") };
    let mut url = Url::parse(&full).context("the server's address").or_refuse()?;
    match url.scheme() {
        _ if !url.username().is_empty() || url.password().is_some() || url.query().is_some() => {
            refuse!("--url takes no user, password or query; --api-key gives a key")
        }
        "https" if !cfg!(feature = "https") => {
            refuse!("--url: this build was made without the https feature")
        }
        "http" | "https" => {}
        _ => refuse!("--url: expected one like http://127.0.0.1:8000"),
    }
    let path = url.path().trim_end_matches('/').to_owned();
    let is_version = |part: &str| matches!(part.as_bytes(), [b'v', b'0'..=b'9', ..]);
    let (root, chat) = match (path.strip_suffix("chat/completions"), path.strip_suffix("completions")) {
        (Some(root), _) => (root.into(), true),
        (_, Some(_)) if chat => refuse!("--chat does not go with a --url that ends in the completions route"),
        (_, Some(root)) => (root.into(), false),
        _ if path.split('/').any(is_version) => (format!("{path}/"), chat),
        _ => (format!("{path}/v1/"), chat),
    };
    url.set_path(&root);
    Ok((url, chat))
}

/// Hosts with cards usually have a proxy in their environment, which cannot reach back to them.
fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_stop_anywhere_before_the_route() {
        for (end, root, chat) in [
            ("", "/v1/", false),
            ("/llm/", "/llm/v1/", false),
            ("/v1", "/v1/", false),
            ("/v1beta/openai/", "/v1beta/openai/", false),
            ("/v1/completions", "/v1/", false),
            ("/api/chat/completions", "/api/", true),
        ] {
            let found = api_root(&format!("h:1{end}"), false).unwrap();
            assert_eq!((found.0.path(), found.1), (root, chat));
        }
        assert!(api_root("h:1/v1/completions", true).is_err());
    }
}
