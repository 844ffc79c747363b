//! The folder of a rank's CANN log, which is where the cause of a card's error is found.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use pypto_kernels::process::set_environment_variable;
use pypto_proto::DeviceLog;

const CANN_LOG_VARIABLE: &str = "ASCEND_PROCESS_LOG_PATH";

/// Gives `rank` a folder of its own for CANN's log. It must be called before the process starts a thread, since CANN
/// takes the folder from the environment. If that fails, CANN logs to its usual place.
pub fn redirect(rank: u32, log_dir: Option<&Path>) -> Option<DeviceLog> {
    let folder = variable(CANN_LOG_VARIABLE)
        .or_else(|| log_dir.map(|dir| dir.join("ascend")))
        .or_else(|| variable("HOME").map(|home| home.join("ascend/log/pypto-serving")))?
        .join(format!("rank-{rank}"));
    match make_and_use(&folder) {
        Ok(folder) => Some(DeviceLog { library: "CANN".into(), folder: folder.display().to_string() }),
        Err(error) => {
            tracing::warn!("Cannot make {} for CANN's log: {error}", folder.display());
            None
        }
    }
}

/// Makes the folder, since CANN does not, and returns its real path.
fn make_and_use(folder: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(folder)?;
    let folder = folder.canonicalize()?;
    set_environment_variable(CANN_LOG_VARIABLE, folder.as_os_str())?;
    Ok(folder)
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
