//! The HTTP transport: connections, the guards that every request passes, bodies and routing.
//!
//! The shapes of the generation APIs are in `api`.

mod body;
mod caller;
mod connection;
mod guard;
mod reply;
mod routes;
mod socket;
mod state;

pub use self::connection::{ConnectionLimits, serve};
pub use self::routes::router;
pub use self::state::{ApiSettings, AppState};
