//! Calls the API of a server, or of the model in this process. It never goes through a proxy.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode, Uri, header};
use futures_util::StreamExt;
use hyper_util::rt::TokioIo;
use pypto_common::{OrRefuse, refuse};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tower::ServiceExt;

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 1 << 20;

pub enum Client {
    Local(Router),
    Remote {
        /// The host and the port.
        address: String,
        /// What comes before `/v1` in a path.
        root: String,
        key: Option<String>,
    },
}

impl Client {
    pub fn remote(url: &str, key: Option<String>) -> Result<Self> {
        let full = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let parsed: Uri = full.parse().context("--url").or_refuse()?;
        let (Some("http"), Some(host)) = (parsed.scheme_str(), parsed.host()) else {
            refuse!("--url: expected one like http://127.0.0.1:8000");
        };
        let root = parsed.path().trim_end_matches('/').trim_end_matches("/v1").into();
        Ok(Self::Remote { address: format!("{host}:{}", parsed.port_u16().unwrap_or(80)), root, key })
    }

    pub async fn model(&self) -> Result<String> {
        let fetch =
            async { anyhow::Ok(to_bytes(self.send("/v1/models", None).await?, MAX_REPLY_BYTES).await?) };
        let list = timeout(PATIENCE, fetch).await.context("the server does not answer")??;
        let list: Value = serde_json::from_slice(&list).unwrap_or_default();
        Ok(list["data"][0]["id"].as_str().context("the server lists no model")?.into())
    }

    /// Hands each chunk of a chat completion to `show`.
    pub async fn stream(&self, body: &Value, mut show: impl FnMut(&Value) -> Result<()>) -> Result<()> {
        let mut bytes = self.send("/v1/chat/completions", Some(body)).await?.into_data_stream();
        let mut unread = Vec::new();
        while let Some(more) = bytes.next().await {
            unread.extend(more.context("the connection broke")?);
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<_> = unread.drain(..=end).collect();
                let chunk: Value = match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                    None => continue,
                    Some(b"[DONE]") => return Ok(()),
                    Some(data) => serde_json::from_slice(data)?,
                };
                if let Some(message) = chunk["error"]["message"].as_str() {
                    bail!("{message}");
                }
                show(&chunk)?;
            }
        }
        bail!("the answer broke off")
    }

    async fn send(&self, path: &str, json: Option<&Value>) -> Result<Body> {
        let request = Request::builder().method(if json.is_some() { "POST" } else { "GET" });
        let request = request.header(header::CONTENT_TYPE, "application/json");
        let body = json.map_or(Body::empty(), |json| json.to_string().into());
        let response = match self {
            Self::Local(routes) => routes.clone().oneshot(request.uri(path).body(body)?).await?,
            Self::Remote { address, root, key } => {
                let mut request = request.uri(format!("{root}{path}")).header(header::HOST, address);
                if let Some(key) = key {
                    request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
                }
                let stream = TcpStream::connect(address).await.with_context(|| {
                    format!("cannot reach a server at {address}; --url names another, and --model needs none")
                })?;
                let (mut sender, connection) =
                    hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
                tokio::spawn(connection);
                sender.send_request(request.body(body)?).await?.map(Body::new)
            }
        };
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        if status == StatusCode::UNAUTHORIZED {
            bail!("the API key is missing or wrong; give it with --api-key or PYPTO_API_KEY");
        }
        let reply = to_bytes(response.into_body(), MAX_REPLY_BYTES).await.unwrap_or_default();
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        bail!("{status}: {}", reply["error"]["message"].as_str().unwrap_or("the server gives no reason"))
    }
}
