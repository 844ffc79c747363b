//! The routes that tokenize without generating.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::table::RouteTable;
use crate::api::chat::{self, ConversationFields};
use crate::api::input::fields::{ModelField, fields};
use crate::api::input::template::TemplateFields;
use crate::api::messages::{self, MessagesFields};
use crate::api::openapi::{Fields, schema_of};
use crate::api::output::error::ApiError;
use crate::budget::Account;
use crate::error::{RequestError, invalid};
use crate::http::reply::{json_reply, to_json};
use crate::http::state::AppState;
use crate::request::{ApiRequest, Preprocessor, check_token};

const DECODING_BYTES_PER_TOKEN: usize = 256;

pub fn add_routes(routes: &mut RouteTable) {
    let if_no_prompt: Fields =
        |schemas| json!({"properties": schema_of::<ConversationFields>(schemas)["properties"]});
    let body = [schema_of::<TokenizeFields>, if_no_prompt, schema_of::<TemplateFields>];
    add(routes, "/tokenize", "The tokens of a text or a conversation", &body, tokenize);
    add(routes, "/detokenize", "The text of some tokens", &[schema_of::<DetokenizeFields>], detokenize);
    let body = [schema_of::<MessagesFields>, schema_of::<TemplateFields>];
    add(routes, "/v1/messages/count_tokens", "The length of a conversation", &body, count_tokens);
}

fn add<Out: Serialize + ToSchema + 'static>(
    routes: &mut RouteTable,
    path: &'static str,
    summary: &str,
    body: &[Fields],
    answer: fn(&Preprocessor, &Value, &Account) -> Result<Out, RequestError>,
) {
    let handler = async move |State(app): State<Arc<AppState>>, body: Body| -> Result<Response, ApiError> {
        let reply = app.with_json(body, move |app, service, body, account| {
            json_reply(to_json(&answer(&service.preprocessor, body, account)?), &app.budget.account())
        });
        reply.await
    };
    routes.post::<Out, _>(path, summary, &[body, &[schema_of::<ModelField>]].concat(), handler);
}

/// A request to tokenize has either `prompt` or `messages`.
#[derive(Deserialize, ToSchema)]
struct TokenizeFields {
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Tokenized {
    count: usize,
    max_model_len: u32,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

fn tokenize(preprocessor: &Preprocessor, body: &Value, account: &Account) -> Result<Tokenized, RequestError> {
    let own: TokenizeFields = fields(body)?;
    let request = match (own.prompt, body["messages"].is_null()) {
        (Some(text), true) => {
            ApiRequest { add_special_tokens: own.add_special_tokens != Some(false), ..ApiRequest::text(text) }
        }
        (None, false) => chat::read_request(body)?,
        _ => return Err(invalid("prompt", "expected either it or `messages`")),
    };
    let tokens = preprocessor.tokens(&ApiRequest { account: account.clone(), ..request })?;
    let spellings = || tokens.iter().map(|&id| preprocessor.tokenizer.spelling(id)).collect();
    let token_strs = (own.return_token_strs == Some(true)).then(spellings);
    Ok(Tokenized {
        count: tokens.len(),
        max_model_len: preprocessor.worker.max_sequence_tokens,
        tokens,
        token_strs,
    })
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeFields {
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
struct Detokenized {
    prompt: String,
}

fn detokenize(
    preprocessor: &Preprocessor,
    body: &Value,
    account: &Account,
) -> Result<Detokenized, RequestError> {
    let DetokenizeFields { tokens } = fields(body)?;
    if tokens.len() > preprocessor.max_counted() {
        return Err(invalid("tokens", format!("expected at most {}", preprocessor.max_counted())));
    }
    account.charge(tokens.len() * DECODING_BYTES_PER_TOKEN)?;
    check_token("tokens", tokens.iter().copied().max().unwrap_or(0), preprocessor.worker.vocab_size)?;
    Ok(Detokenized {
        prompt: preprocessor.tokenizer.decode(&tokens).map_err(|error| invalid("tokens", error))?,
    })
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

fn count_tokens(
    preprocessor: &Preprocessor,
    body: &Value,
    account: &Account,
) -> Result<TokenCount, RequestError> {
    Ok(TokenCount {
        input_tokens: preprocessor
            .tokens(&ApiRequest { account: account.clone(), ..messages::read_request(body)? })?
            .len(),
    })
}
