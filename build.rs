//! Finds the commit that `--version` names. Only this package hears of it, so a commit rebuilds no other.

use std::path::Path;
use std::process::Command;

/// `git archive` fills this in, as `.gitattributes` asks.
const ARCHIVED: &str = "$Format:%H$";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let commit = if ARCHIVED.starts_with('$') { checked_out() } else { Some(ARCHIVED.into()) };
    let commit = commit.as_ref().and_then(|commit| commit.get(..12));
    println!("cargo::rustc-env=PYPTO_COMMIT={}", commit.unwrap_or("unknown commit"));
}

fn checked_out() -> Option<String> {
    // A plain copy of the sources may lie in some other project's repository.
    Path::new(".git").exists().then_some(())?;
    // A commit changes the branch's file, or makes it if the branch was packed, which the reflog then shows.
    let branch = git(&["symbolic-ref", "--quiet", "HEAD"]);
    for name in ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref()) {
        // Cargo would take a missing file for a changed one, every time.
        if let Some(file) = git(&["rev-parse", "--git-path", name]).filter(|file| Path::new(file).exists()) {
            println!("cargo::rerun-if-changed={file}");
        }
    }
    git(&["rev-parse", "HEAD"])
}

fn git(arguments: &[&str]) -> Option<String> {
    let output =
        Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}
