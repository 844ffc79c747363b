//! The routes that `--profile` adds.

use axum::Json;

use super::success::Success;
use crate::error::RequestError;
use crate::http::routes::table::RouteTable;
use crate::profile;

pub fn add_routes(routes: &mut RouteTable) {
    if profile::is_installed() {
        routes.post::<Success, _>("/start_profile", "Begin to record a trace", &[], start);
        routes.post::<Success, _>("/stop_profile", "End the recording, and write the trace", &[], stop);
    }
}

async fn start() -> Result<Json<Success>, RequestError> {
    answer(profile::start().await)
}

async fn stop() -> Result<Json<Success>, RequestError> {
    answer(profile::stop().await.map(drop))
}

fn answer(outcome: anyhow::Result<()>) -> Result<Json<Success>, RequestError> {
    outcome
        .map(|()| Json(Success { success: true }))
        .map_err(|error| RequestError::Failed(format!("{error:#}")))
}
