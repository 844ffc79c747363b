//! The routes that give memory back: sleep, wake and the reset of the prefix cache. As in vLLM, their arguments are
//! in the query, and a body is ignored.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use pypto_proto::sleep_state::Weights;
use serde::Serialize;
use utoipa::ToSchema;

use super::success::Success;
use crate::error::{RequestError, brief, invalid};
use crate::http::routes::table::RouteTable;
use crate::http::state::AppState;
use crate::launch::Settings;
use crate::launch::sleep::SleepChange;
use crate::monitoring::health::Wakefulness;
use crate::scheduler::PrefixCacheReset;

type Arguments = Query<Vec<(String, String)>>;

const LEVELS: [(&str, Weights); 2] = [("1", Weights::OnHost), ("2", Weights::Dropped)];
/// Each tag, with whether it wakes the weights and whether it wakes the KV cache.
const TAGS: [(&str, (bool, bool)); 2] = [("weights", (true, false)), ("kv_cache", (false, true))];
const BOOLEANS: [(&str, bool); 4] = [("true", true), ("false", false), ("1", true), ("0", false)];

pub fn add_routes(routes: &mut RouteTable, settings: &Settings) {
    routes.post::<Sleeping, _>("/sleep", "Free the devices, once open requests have ended", &[], sleep);
    routes.query("/sleep", "level", &LEVELS.map(|(name, _)| name));
    routes.post::<Sleeping, _>("/wake_up", "Take the devices back", &[], wake_up);
    routes.query("/wake_up", "tags", &TAGS.map(|(name, _)| name));
    routes.get::<Sleeping, _>("/is_sleeping", "Whether the server is asleep", is_sleeping);
    if !settings.worker.may_sleep {
        routes.hide(&["/sleep", "/wake_up", "/is_sleeping"]);
    }
    routes.post::<Success, _>("/reset_prefix_cache", "Forget all cached prefixes", &[], reset_prefix_cache);
    for name in ["reset_running_requests", "reset_external"] {
        routes.query("/reset_prefix_cache", name, &BOOLEANS.map(|(name, _)| name));
    }
}

/// Returns the value that each occurrence of the argument `name` stands for.
fn values<T: Copy>(arguments: &Arguments, name: &str, known: &[(&str, T)]) -> Result<Vec<T>, RequestError> {
    let read = |(_, text): &(String, String)| {
        let found = known.iter().find(|(spelling, _)| spelling.eq_ignore_ascii_case(text));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let spellings: Vec<_> = known.iter().map(|(spelling, _)| *spelling).collect();
            invalid(name, format!("expected {}, not {:?}", spellings.join(" or "), brief(text)))
        })
    };
    arguments.iter().filter(|(key, _)| key == name).map(read).collect()
}

#[derive(Serialize, ToSchema)]
struct Sleeping {
    is_sleeping: bool,
}

impl AppState {
    /// Makes `change`, if there is one, and returns the sleep state after it.
    async fn sleeping(&self, change: Option<SleepChange>) -> Result<Json<Sleeping>, RequestError> {
        let service = self.service()?;
        let sleep = service.sleep.as_ref().ok_or(RequestError::NeedsFlag("--enable-sleep-mode"))?;
        if let Some(change) = change {
            sleep.change(change).await?;
        }
        Ok(Json(Sleeping { is_sleeping: self.health.borrow().wakefulness == Wakefulness::Asleep }))
    }
}

async fn sleep(
    State(app): State<Arc<AppState>>,
    arguments: Arguments,
) -> Result<Json<Sleeping>, RequestError> {
    let weights = values(&arguments, "level", &LEVELS)?.pop().unwrap_or(Weights::OnHost);
    app.sleeping(Some(SleepChange::Sleep(weights))).await
}

async fn wake_up(
    State(app): State<Arc<AppState>>,
    arguments: Arguments,
) -> Result<Json<Sleeping>, RequestError> {
    let tags = values(&arguments, "tags", &TAGS)?.into_iter();
    let (weights, cache) = tags.reduce(|a, b| (a.0 || b.0, a.1 || b.1)).unwrap_or((true, true));
    app.sleeping(Some(SleepChange::Wake { weights, cache })).await
}

async fn is_sleeping(State(app): State<Arc<AppState>>) -> Result<Json<Sleeping>, RequestError> {
    app.sleeping(None).await
}

async fn reset_prefix_cache(
    State(app): State<Arc<AppState>>,
    arguments: Arguments,
) -> Result<Json<Success>, RequestError> {
    let reset = PrefixCacheReset {
        running: values(&arguments, "reset_running_requests", &BOOLEANS)?.pop().unwrap_or(false),
        host_tier: values(&arguments, "reset_external", &BOOLEANS)?.pop().unwrap_or(true),
    };
    app.service()?.engine.reset_prefix_cache(reset).await;
    Ok(Json(Success { success: true }))
}
