//! Downloads a model into the standard Hugging Face cache: only the files that serving needs, and all
//! from one commit. When the hub cannot be reached, the cached copy is used.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use pypto_common::shards::{INDEX_FILE, read_index};
use pypto_common::{OrRefuse, refuse};
use tokio::sync::watch;
use tokio::time::timeout;

use super::text_files::TEMPLATE_FILES;
use crate::progress::{Progress, Unit};

/// For config.json, unless `HF_HUB_ETAG_TIMEOUT` says otherwise. It is short because a mistyped folder
/// ends up here too.
const FIRST_CONTACT: Duration = Duration::from_secs(5);
/// Without a byte, unless `HF_HUB_DOWNLOAD_TIMEOUT` allows more.
const STALL: Duration = Duration::from_secs(60);
/// They come before the weights, so a cached model with its weights has all of these that exist.
const SMALL_FILES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    TEMPLATE_FILES[0].1,
    TEMPLATE_FILES[1].1,
    INDEX_FILE,
];

type Repository = HFRepository<RepoTypeModel>;

pub async fn fetch(owner: &str, name: &str, check_config: fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let client =
        HFClient::builder().retry_max_attempts(3).build().context("bad Hugging Face settings").or_refuse()?;
    let (repository, id) = (client.model(owner, name), format!("{owner}/{name}"));
    let config =
        |cached: bool| repository.download_file().filename("config.json").local_files_only(cached).send();
    let folder =
        |config: PathBuf| config.parent().map(Path::to_owned).context("the cache has no snapshot folder");

    let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_uppercase();
    let failure = if ["1", "ON", "YES", "TRUE"].contains(&offline.as_str()) {
        anyhow!("HF_HUB_OFFLINE is set")
    } else {
        tracing::info!("There is no folder {id}, so asking Hugging Face for it");
        // With a cached copy to fall back on, no long wait is worth it.
        let patience = seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(FIRST_CONTACT);
        let patience = if config(true).await.is_ok() { patience.min(FIRST_CONTACT) } else { patience };
        match timeout(patience, config(false)).await {
            Ok(Ok(config)) => {
                let (dir, began) = (folder(config)?, Instant::now());
                check_config(&dir)?;
                match download_rest(&repository, &dir).await {
                    Ok(()) => {
                        tracing::info!(
                            "Fetched {id} in {:.2} s, into {}",
                            began.elapsed().as_secs_f64(),
                            dir.display()
                        );
                        return Ok(dir);
                    }
                    Err(error) if is_complete(&dir) => error,
                    Err(error) => return Err(error.context(format!("cannot download {id}"))),
                }
            }
            Ok(Err(error)) => error.into(),
            Err(_) => anyhow!("the hub did not answer in {patience:?}; HF_HUB_ETAG_TIMEOUT raises the limit"),
        }
    };
    let Ok(config) = config(true).await else {
        refuse!(
            "{id} is neither a folder, nor a cached model, nor one that Hugging Face can supply: {failure:#}"
        )
    };
    tracing::info!("Using the cached copy of {id}: {failure}");
    folder(config)
}

/// The hub's clients take whole seconds.
fn seconds(variable: &str) -> Option<Duration> {
    std::env::var(variable).ok()?.parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into()))
}

fn weight_files(dir: &Path) -> Result<BTreeSet<String>> {
    if !dir.join(INDEX_FILE).exists() {
        return Ok(["model.safetensors".into()].into());
    }
    let names = read_index(&dir.join(INDEX_FILE)).or_refuse()?;
    // A name becomes a path in the cache, and the index is a stranger's file.
    if let Some(name) =
        names.iter().find(|name| name.starts_with('/') || name.split('/').any(|part| part == ".."))
    {
        refuse!("{INDEX_FILE} names {name:?}, which is outside the model");
    }
    Ok(names)
}

fn is_complete(dir: &Path) -> bool {
    weight_files(dir).is_ok_and(|names| names.iter().all(|name| dir.join(name).exists()))
}

/// `dir` is a snapshot folder, which is named after its commit.
async fn download_rest(repository: &Repository, dir: &Path) -> Result<()> {
    let commit = dir.file_name().unwrap_or_default().to_string_lossy();
    let stall = STALL.max(seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_default());
    // With the weights there, an optional file is not worth a long wait.
    let stall = if is_complete(dir) { FIRST_CONTACT } else { stall };
    for name in SMALL_FILES {
        if !download(repository, &commit, name, stall).await? && name == "tokenizer.json" {
            refuse!("it has no {name}");
        }
    }
    for name in weight_files(dir)? {
        if !download(repository, &commit, &name, stall).await? {
            refuse!("it has no {name}; only safetensors checkpoints are read");
        }
    }
    Ok(())
}

/// Returns whether the model has such a file.
async fn download(repository: &Repository, commit: &str, name: &str, stall: Duration) -> Result<bool> {
    let (reporter, mut bytes) = watch::channel((0, 0));
    let _keep_open = reporter.clone();
    let download =
        repository.download_file().filename(name).revision(commit).progress(Reporter(reporter)).send();
    let mut progress = Progress::new(format!("Downloading {name}"), Unit::Bytes);
    tokio::pin!(download);
    loop {
        let outcome = tokio::select! {
            outcome = &mut download => Some(outcome),
            changed = timeout(stall, bytes.changed()) => match changed {
                Ok(_) => None,
                Err(_) => bail!("{name} made no progress for {stall:?}; HF_HUB_DOWNLOAD_TIMEOUT raises the limit"),
            },
        };
        if let (done, total @ 1..) = *bytes.borrow() {
            progress.set(if matches!(outcome, Some(Ok(_))) { total } else { done }, total);
        }
        match outcome {
            None => {}
            Some(Ok(_)) => return Ok(true),
            Some(Err(HFError::EntryNotFound { .. })) => return Ok(false),
            Some(Err(error)) => return Err(error).context(name.to_owned()),
        }
    }
}

/// Passes on (bytes done, bytes in all).
struct Reporter(watch::Sender<(u64, u64)>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let bytes = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.first().map(|file| (file.bytes_completed, file.total_bytes))
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => Some((*bytes_completed, *total_bytes)),
            _ => None,
        };
        if let Some(bytes) = bytes {
            self.0.send_if_modified(|last| std::mem::replace(last, bytes) != bytes);
        }
    }
}
