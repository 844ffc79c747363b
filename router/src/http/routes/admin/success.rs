//! The response of an admin route that has nothing else to report.

use serde::Serialize;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct Success {
    pub success: bool,
}
