//! The routes under `/v1/responses`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use super::generate::add_endpoint;
use super::table::RouteTable;
use crate::api::responses::{ResponseObject, ResponseStore, ResponsesEndpoint};
use crate::error::{RequestError, invalid};
use crate::http::reply::json_reply;
use crate::http::state::AppState;

type IdPath = Result<Path<String>, PathRejection>;

pub fn add_routes(routes: &mut RouteTable, store: Arc<ResponseStore>) {
    let summary = "Answer a conversation, and store the response";
    add_endpoint::<ResponsesEndpoint>(routes, "/v1/responses", summary, store);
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
    State(app): State<Arc<AppState>>,
    id: IdPath,
    RawQuery(query): RawQuery,
) -> Result<impl IntoResponse, RequestError> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(invalid("stream", "a stored response can only be read whole"));
    }
    json_reply(app.responses.response(&text_of(id)?)?, &app.budget.account())
}

async fn delete(State(app): State<Arc<AppState>>, id: IdPath) -> Result<Json<Deleted>, RequestError> {
    let id = text_of(id)?;
    app.responses.delete(&id)?;
    Ok(Json(Deleted { id, object: "response", deleted: true }))
}

fn text_of(id: IdPath) -> Result<String, RequestError> {
    id.map(|Path(id)| id).map_err(|_| invalid("response_id", "it is not UTF-8"))
}
