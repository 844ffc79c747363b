//! The routes that tokenize without generating.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::Api;
use super::body::ModelField;
use super::error::ApiError;
use super::openapi::{Fields, Routes, of};
use super::reply::{json_reply, to_json};
use crate::budget::Account;
use crate::error::{RequestError, invalid};
use crate::request::chat::{ConversationFields, TemplateFields};
use crate::request::messages::MessagesFields;
use crate::request::{Ask, Intake, check_token, fields};

const DECODING_BYTES_PER_TOKEN: usize = 256;

pub fn add_routes(routes: &mut Routes) {
    let if_no_prompt: Fields = |routes| json!({"properties": of::<ConversationFields>(routes)["properties"]});
    let body = [of::<TokenizeFields>, if_no_prompt, of::<TemplateFields>];
    add(routes, "/tokenize", "The tokens of a text or a conversation", &body, tokenize);
    add(routes, "/detokenize", "The text of some tokens", &[of::<DetokenizeFields>], detokenize);
    let body = [of::<MessagesFields>, of::<TemplateFields>];
    add(routes, "/v1/messages/count_tokens", "The length of a conversation", &body, count_tokens);
}

fn add<Out: Serialize + ToSchema + 'static>(
    routes: &mut Routes,
    path: &'static str,
    summary: &str,
    body: &[Fields],
    answer: fn(&Intake, &Value, &Account) -> Result<Out, RequestError>,
) {
    let handler = async move |State(api): State<Arc<Api>>, body: Body| -> Result<Response, ApiError> {
        let reply = api.with_json(body, move |api, service, body, account| {
            json_reply(to_json(&answer(&service.intake, body, account)?), &api.budget.account())
        });
        reply.await
    };
    routes.post::<Out, _>(path, summary, &[body, &[of::<ModelField>]].concat(), handler);
}

/// Either `prompt` or `messages`.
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

fn tokenize(intake: &Intake, body: &Value, account: &Account) -> Result<Tokenized, RequestError> {
    let own: TokenizeFields = fields(body)?;
    let ask = match (own.prompt, body["messages"].is_null()) {
        (Some(text), true) => {
            Ask { add_special_tokens: own.add_special_tokens != Some(false), ..Ask::text(text) }
        }
        (None, false) => Ask::chat(body)?,
        _ => return Err(invalid("prompt", "expected either it or `messages`")),
    };
    let tokens = intake.tokens(&Ask { account: account.clone(), ..ask })?;
    let spellings = || tokens.iter().map(|&id| intake.tokenizer.spelling(id)).collect();
    let token_strs = (own.return_token_strs == Some(true)).then(spellings);
    Ok(Tokenized {
        count: tokens.len(),
        max_model_len: intake.worker.max_sequence_tokens,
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

fn detokenize(intake: &Intake, body: &Value, account: &Account) -> Result<Detokenized, RequestError> {
    let DetokenizeFields { tokens } = fields(body)?;
    if tokens.len() > intake.most_counted() {
        return Err(invalid("tokens", format!("expected at most {}", intake.most_counted())));
    }
    account.keep(tokens.len() * DECODING_BYTES_PER_TOKEN)?;
    check_token("tokens", tokens.iter().copied().max().unwrap_or(0), intake.worker.vocab_size)?;
    Ok(Detokenized { prompt: intake.tokenizer.decode(&tokens).map_err(|error| invalid("tokens", error))? })
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

fn count_tokens(intake: &Intake, body: &Value, account: &Account) -> Result<TokenCount, RequestError> {
    Ok(TokenCount {
        input_tokens: intake.tokens(&Ask { account: account.clone(), ..Ask::messages(body)? })?.len(),
    })
}
