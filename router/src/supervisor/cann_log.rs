//! A folder for each rank's CANN log, which is where the cause of a device error is found.

use std::path::{Path, PathBuf};
use std::{env, fs};

use pypto_common::log::LogSettings;

pub const VARIABLE: &str = "ASCEND_PROCESS_LOG_PATH";

/// Makes the folder, since CANN does not. Without one, CANN logs to its usual place.
pub fn folder(rank: usize, logs: &LogSettings) -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let folder = variable(VARIABLE)
        .or_else(|| logs.files.as_ref().map(|(dir, _)| dir.join("ascend")))
        .or_else(|| variable("HOME").map(|home| home.join("ascend/log/pypto-serving")))?
        .join(format!("rank-{rank}"));
    let made = fs::create_dir_all(&folder).and_then(|()| Path::canonicalize(&folder));
    made.inspect_err(|error| tracing::warn!("Cannot make {} for CANN's log: {error}", folder.display())).ok()
}
