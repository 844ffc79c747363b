//! The generating routes without a connection, for the lines of a batch file.
//!
//! The same line must always give the same bytes, so nothing here reads the clock or draws a random number.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::body::ModelField;
use super::chat::Chat;
use super::completions::Completions;
use super::error::ApiError;
use super::generate::{Call, Route};
use super::ids::Ids;
use super::responses::{Responses, Store};
use crate::budget::Account;
use crate::engine::{Delta, Usage};
use crate::error::{RequestError, brief, invalid};
use crate::launch::ModelNames;
use crate::request::{Ask, Intake, Prepared, fields};

/// A call as a line gives it.
pub struct BatchCall<'a> {
    pub url: &'a str,
    pub body: &'a Value,
    pub request_id: &'a str,
    pub ids: Ids,
    pub names: &'a ModelNames,
    pub intake: &'a Intake,
}

/// Writes the body of the answer, from the whole answer of each choice.
pub type WriteBody = Box<dyn FnOnce(Vec<Delta>, Usage) -> Box<RawValue> + Send>;

impl BatchCall<'_> {
    /// Reads the body as its route does, and has `prepare` turn the ask into requests.
    pub fn read(
        self,
        prepare: impl FnOnce(Ask) -> Result<Vec<Prepared>, RequestError>,
    ) -> Result<(Vec<Prepared>, WriteBody), ApiError> {
        // Azure's batch files leave the version out.
        let read = match self.url.strip_prefix("/v1").unwrap_or(self.url) {
            "/chat/completions" => self.read_as::<Chat>(prepare),
            "/completions" => self.read_as::<Completions>(prepare),
            "/responses" => self.read_as::<Responses>(prepare),
            _ => {
                let url = brief(self.url);
                let problem = format!(
                    "url: expected /v1/chat/completions, /v1/completions or /v1/responses, not {url:?}"
                );
                return Err(ApiError::new(StatusCode::NOT_FOUND, problem));
            }
        };
        Ok(read?)
    }

    fn read_as<R: Route>(
        self,
        prepare: impl FnOnce(Ask) -> Result<Vec<Prepared>, RequestError>,
    ) -> Result<(Vec<Prepared>, WriteBody), RequestError> {
        if self.body["stream"] == true {
            return Err(invalid("stream", "a batch has whole answers only"));
        }
        let model = fields::<ModelField>(self.body)?.model.filter(|name| !name.is_empty());
        let call = Call {
            id: format!("{}{}", R::ID_PREFIX, self.request_id),
            ids: self.ids,
            created: 0,
            model: model.unwrap_or_else(|| self.names.listed.clone()),
            always_include_usage: false,
            tokenizer: Arc::clone(&self.intake.tokenizer),
            // Lines run in any order, so none can refer to the response of another.
            store: Arc::new(Store::new(0)),
        };
        let (ask, route) = R::read(self.body, call, &Account::default())?;
        let prompts = prepare(ask).map_err(|error| error.renaming("messages", R::MESSAGES))?;
        let write = move |answers, usage| {
            // What the cache held depends on which lines ran before this one in the same process.
            let whole = route.whole(answers, Usage { cached_tokens: 0, ..usage });
            to_raw_value(&whole).expect("replies are plain data")
        };
        Ok((prompts, Box::new(write)))
    }
}
