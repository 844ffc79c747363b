//! The environment variables that Hugging Face's clients share. An empty variable counts as unset.

use std::env;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

/// The default wait for the hub's first answer is short, because a mistyped folder ends up at the hub too.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub fn endpoint() -> String {
    text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into())
}

pub fn is_offline() -> bool {
    is_true("HF_HUB_OFFLINE")
}

pub fn cache_dir() -> Result<PathBuf> {
    path("HF_HUB_CACHE")
        .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
        .context("there is no home folder to download into; give --download-dir or set HF_HOME")
}

pub fn token() -> Option<String> {
    if is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    text("HF_TOKEN").or_else(|| {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        trimmed(&fs::read_to_string(file).ok()?)
    })
}

/// Returns the longest wait for the hub's first answer.
pub fn answer_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(ANSWER_TIMEOUT)
}

/// Returns the longest that a download may go without a byte.
pub fn stall_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(STALL_TIMEOUT)
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn text(variable: &str) -> Option<String> {
    trimmed(&env::var(variable).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn is_true(variable: &str) -> bool {
    text(variable).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

/// Reads a variable in whole seconds, as the other clients do.
fn seconds(variable: &str) -> Option<Duration> {
    let seconds: u32 = text(variable)?.parse().ok().filter(|&seconds| seconds > 0)?;
    Some(Duration::from_secs(seconds.into()))
}
