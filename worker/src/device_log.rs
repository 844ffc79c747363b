//! The folder of a rank's CANN log, which is where the cause of a card's error is found.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use pypto_proto::DeviceLog;

const CANN_LOG_VARIABLE: &str = "ASCEND_PROCESS_LOG_PATH";

/// Gives `rank` a folder of its own for CANN's log. If that fails, CANN logs to its usual place.
///
/// CANN takes the folder from the environment, which cannot safely be changed while any other thread runs. So the
/// process replaces itself with one that has the variable, and that one gets the folder from this call.
pub fn redirect(rank: u32, log_dir: Option<&Path>) -> Option<DeviceLog> {
    let own = format!("rank-{rank}");
    let parent = match variable(CANN_LOG_VARIABLE) {
        Some(folder) if folder.ends_with(&own) && folder.is_dir() => {
            return Some(DeviceLog { library: "CANN".into(), folder: folder.display().to_string() });
        }
        Some(parent) => parent,
        None => match log_dir {
            Some(dir) => dir.join("ascend"),
            None => variable("HOME")?.join("ascend/log/pypto-serving"),
        },
    };
    // CANN does not make the folder itself.
    let error = match fs::create_dir_all(parent.join(&own)).and_then(|()| parent.canonicalize()) {
        Ok(parent) => {
            let mut command = Command::new("/proc/self/exe");
            command.arg0("pypto-serving").args(env::args_os().skip(1));
            command.env(CANN_LOG_VARIABLE, parent.join(&own)).exec()
        }
        Err(error) => error,
    };
    tracing::warn!("Cannot make {} for CANN's log: {error}", parent.join(own).display());
    None
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
