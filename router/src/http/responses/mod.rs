//! The routes under `/v1/responses`.

mod answer;
mod object;
mod store;

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

pub use self::answer::Responses;
use self::object::ResponseObject;
pub use self::store::Store;
use super::Api;
use super::openapi::Routes;
use super::reply::json_reply;
use crate::error::{RequestError, invalid};

type Id = Result<Path<String>, PathRejection>;

pub fn add_routes(routes: &mut Routes) {
    routes.generate::<Responses>("/v1/responses", "Answer a conversation, and store the response");
    routes.get::<ResponseObject, _>("/v1/responses/{response_id}", "A stored response", retrieve);
    routes.delete::<Deleted, _>("/v1/responses/{response_id}", "Forget a stored response", delete);
}

#[derive(Serialize, ToSchema)]
struct Deleted {
    id: String,
    object: &'static str,
    deleted: bool,
}

async fn retrieve(
    State(api): State<Arc<Api>>,
    id: Id,
    RawQuery(query): RawQuery,
) -> Result<impl IntoResponse, RequestError> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(invalid("stream", "a stored response can only be read whole"));
    }
    json_reply(api.responses.response(&text_of(id)?)?, &api.budget.account())
}

async fn delete(State(api): State<Arc<Api>>, id: Id) -> Result<Json<Deleted>, RequestError> {
    let id = text_of(id)?;
    api.responses.delete(&id)?;
    Ok(Json(Deleted { id, object: "response", deleted: true }))
}

fn text_of(id: Id) -> Result<String, RequestError> {
    id.map(|Path(id)| id).map_err(|_| invalid("response_id", "it is not UTF-8"))
}
