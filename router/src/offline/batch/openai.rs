//! OpenAI's batch format, where a line is a call to a route, and its answer has that route's status and body.

use std::sync::Arc;

use anyhow::{Result, bail};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tokio::task::spawn_blocking;

use super::line::{Answer, Line, parse, take_id};
use super::model::Model;
use crate::error::{RequestError, brief, invalid};
use crate::http::{ApiError, BatchCall, Ids, WriteBody};
use crate::request::{Prepared, fields};

#[derive(Deserialize)]
struct Target {
    method: Option<String>,
    url: String,
}

/// What names an answer, whether or not its line can be served.
struct Labels {
    id: String,
    custom_id: Option<Box<RawValue>>,
    request_id: String,
}

#[derive(Serialize)]
struct OutputLine {
    id: String,
    custom_id: Option<Box<RawValue>>,
    response: Response,
    error: Option<LineError>,
}

#[derive(Serialize)]
struct Response {
    status_code: u16,
    request_id: String,
    body: Box<RawValue>,
}

#[derive(Serialize)]
struct LineError {
    code: &'static str,
    message: String,
}

type Read = Result<(Vec<Prepared>, WriteBody), ApiError>;

/// What is wrong with the line becomes its answer. What is wrong with the engine ends the run.
pub async fn answer(model: Arc<Model>, line: Line) -> Result<Answer> {
    let reader = Arc::clone(&model);
    let (labels, read) = spawn_blocking(move || read(&reader, &line)).await?;
    let (prompts, write_body) = match read {
        Ok(read) => read,
        Err(error) => return labels.error(error),
    };
    match model.generate(prompts).await {
        Ok((answers, usage)) => {
            let body = spawn_blocking(move || write_body(answers, usage)).await?;
            Ok(Answer {
                json: labels.line(200, body, None)?,
                is_error: false,
                tokens: usage.completion_tokens,
            })
        }
        Err(error) => labels.error(error.into()),
    }
}

fn read(model: &Model, line: &Line) -> (Labels, Read) {
    let mut custom_id = None;
    let call = line.fields().and_then(|mut fields| {
        custom_id = take_id(&mut fields, "custom_id");
        parse(fields)
    });
    // The ids depend on the body, so the calls of a conversation's next turn get others, but not on its layout.
    let mut body = call.as_ref().map_or(Value::Null, |call| call["body"].clone());
    body.sort_all_objects();
    let said = serde_json::to_vec(&(line.index, &custom_id, body)).expect("it is plain data");
    let ids = Ids::from_key(blake3::hash(&said).into());
    let labels = Labels { id: ids.fresh("batch_req"), custom_id, request_id: ids.fresh("req") };

    let read = || {
        let call = call.map_err(|error| RequestError::Malformed(format!("{error:#}")))?;
        let url = check(&labels, &call)?;
        let (names, intake) = (&model.names, &model.service.intake);
        let call =
            BatchCall { url: &url, body: &call["body"], request_id: &labels.request_id, ids, names, intake };
        call.read(|ask| model.prepare(ask, line.index))
    };
    let read = read();
    (labels, read)
}

/// Checks what surrounds the body, and returns the URL.
fn check(labels: &Labels, call: &Value) -> Result<String, RequestError> {
    let Target { method, url } = fields(call)?;
    if labels.custom_id.is_none() {
        return Err(invalid("custom_id", "it is required"));
    }
    if let Some(method) = method.filter(|method| !method.eq_ignore_ascii_case("POST")) {
        return Err(invalid("method", format!("expected POST, not {:?}", brief(&method))));
    }
    if !call["body"].is_object() {
        return Err(invalid("body", "expected a JSON object"));
    }
    Ok(url)
}

impl Labels {
    /// Some readers look at the status and some at `error`, so both tell of it.
    fn error(self, error: ApiError) -> Result<Answer> {
        // These say nothing about the line, so they must not become its answer for good.
        if matches!(error.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            bail!(error.error.message);
        }
        let (status, body) = (error.status, to_raw_value(&error)?);
        let kind = if status.is_client_error() { "invalid_request" } else { "server_error" };
        let error = LineError { code: error.error.code.unwrap_or(kind), message: error.error.message };
        Ok(Answer { json: self.line(status.as_u16(), body, Some(error))?, is_error: true, tokens: 0 })
    }

    fn line(self, status_code: u16, body: Box<RawValue>, error: Option<LineError>) -> Result<String> {
        let Self { id, custom_id, request_id } = self;
        let response = Response { status_code, request_id, body };
        Ok(serde_json::to_string(&OutputLine { id, custom_id, response, error })?)
    }
}
