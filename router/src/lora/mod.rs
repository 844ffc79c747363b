//! The LoRA adapters that requests can name.
//!
//! The router reads and checks an adapter once, and keeps its weights. So a load involves no rank and cannot half
//! succeed, a restart does not depend on the files, and a request keeps its adapter whatever happens to the name.

mod config;
mod folder;
mod weights;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use pypto_proto::{AdapterLimits, AdapterWeights, ModuleUpdate};

use self::config::AdapterConfig;
use self::folder::AdapterFiles;
use crate::error::{RequestError, brief, invalid};
use crate::model_source::ModelNames;
use crate::scheduler::AdapterHandle;

const MAX_ADAPTERS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct LoraSettings {
    /// The names and folders of the adapters to load at start-up.
    pub modules: Vec<(String, String)>,
    /// The folder from which clients may load adapters. Its path has every link resolved.
    pub dir: Option<PathBuf>,
    /// What requests call the base model, if not what its source is called.
    pub base_names: Option<ModelNames>,
}

#[derive(Clone)]
pub struct LoadedAdapter {
    /// What the scheduler gets of the adapter.
    pub handle: Arc<AdapterHandle>,
    /// The weights, which the engine sends to each worker that lacks them.
    pub weights: Arc<AdapterWeights>,
    /// The adapter's folder, as it was given.
    pub path: String,
}

pub struct Adapters {
    base_names: ModelNames,
    dir: Option<PathBuf>,
    limits: AdapterLimits,
    loaded: Mutex<BTreeMap<String, LoadedAdapter>>,
    next_id: AtomicU64,
}

impl Adapters {
    /// Reads the adapters of `settings`.
    pub fn new(settings: LoraSettings, source_names: ModelNames, limits: AdapterLimits) -> Result<Self> {
        let LoraSettings { modules, dir, base_names } = settings;
        let base_names = base_names.unwrap_or(source_names);
        let adapters = Self { base_names, dir, limits, loaded: Mutex::default(), next_id: AtomicU64::new(0) };
        for (name, path) in modules {
            let load = || anyhow::Ok(adapters.add(&name, &path, &AdapterFiles::of(path.as_ref())?, false)?);
            load().with_context(|| format!("--lora-modules {name}"))?;
        }
        Ok(adapters)
    }

    pub fn slots(&self) -> u32 {
        self.limits.slots
    }

    /// Returns the loaded adapters, in order of name.
    pub fn list(&self) -> Vec<LoadedAdapter> {
        self.lock().values().cloned().collect()
    }

    /// Returns the adapter that a request's `model` names, or `None` if it names the base model.
    pub fn find(&self, model: &str) -> Result<Option<LoadedAdapter>, RequestError> {
        if model.is_empty() || self.base_names.contains(model) {
            return Ok(None);
        }
        match self.lock().get(model) {
            Some(adapter) => Ok(Some(adapter.clone())),
            None => Err(self.base_names.unknown(model)),
        }
    }

    /// Loads an adapter for a client. This reads files, so it blocks.
    pub fn load(&self, name: &str, path: &str, replaces: bool) -> Result<(), RequestError> {
        let dir = self.dir.as_ref().ok_or(RequestError::NeedsFlag("--lora-dir"))?;
        self.add(name, path, &AdapterFiles::inside(dir, path)?, replaces)
    }

    pub fn unload(&self, name: &str) -> Result<(), RequestError> {
        self.dir.as_ref().ok_or(RequestError::NeedsFlag("--lora-dir"))?;
        let gone = self.lock().remove(name).ok_or_else(|| not_loaded(name))?;
        gone.handle.pinned.store(false, Ordering::Relaxed);
        tracing::info!("Unloaded the adapter {name:?}");
        Ok(())
    }

    pub fn pin(&self, name: &str, pinned: bool) -> Result<(), RequestError> {
        let loaded = self.lock();
        let adapter = &loaded.get(name).ok_or_else(|| not_loaded(name))?.handle;
        if pinned && !adapter.is_pinned() {
            self.check_pins(count_pins(&loaded) + 1, loaded.len())?;
        }
        adapter.pinned.store(pinned, Ordering::Relaxed);
        Ok(())
    }

    fn add(&self, name: &str, path: &str, files: &AdapterFiles, replaces: bool) -> Result<(), RequestError> {
        self.check_name(&self.lock(), name, replaces)?;
        let updates = AdapterConfig::read(&files.config)
            .and_then(|config| weights::read(&files.weights, &config, &self.limits))
            .map_err(|error| invalid("lora_path", format!("{error:#}")))?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let digest = digest(&updates);
        let modules = updates.len();
        let weights = Arc::new(AdapterWeights { id, updates });

        let mut loaded = self.lock();
        self.check_name(&loaded, name, replaces)?;
        let pinned = loaded.get(name).is_some_and(|old| old.handle.pinned.swap(false, Ordering::Relaxed));
        let handle = Arc::new(AdapterHandle { id, name: name.into(), digest, pinned: pinned.into() });
        loaded.insert(name.into(), LoadedAdapter { handle, weights, path: path.into() });
        tracing::info!("Loaded the adapter {name:?}, which updates {modules} modules");
        Ok(())
    }

    /// Checks that an adapter can be added under `name`.
    fn check_name(
        &self,
        loaded: &BTreeMap<String, LoadedAdapter>,
        name: &str,
        replaces: bool,
    ) -> Result<(), RequestError> {
        // Metrics list names between commas.
        let is_plain = !name.chars().any(|it| it.is_control() || it == ',');
        let problem = if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            format!("expected 1 to {MAX_NAME_BYTES} bytes, without commas or control characters")
        } else if self.base_names.contains(name) {
            format!("{name:?} is the base model's name")
        } else if loaded.contains_key(name) {
            let taken = format!("{name:?} has already been loaded; load_inplace replaces it");
            return if replaces { Ok(()) } else { Err(invalid("lora_name", taken)) };
        } else if loaded.len() == MAX_ADAPTERS {
            format!("{MAX_ADAPTERS} adapters are loaded, which is the limit")
        } else {
            return self.check_pins(count_pins(loaded), loaded.len() + 1);
        };
        Err(invalid("lora_name", problem))
    }

    fn check_pins(&self, pinned: usize, loaded: usize) -> Result<(), RequestError> {
        let slots = self.limits.slots as usize;
        if pinned < slots || loaded <= slots {
            return Ok(());
        }
        let problem =
            format!("pinned adapters would hold all {slots} slots of --max-loras, and the others none");
        Err(invalid("lora_name", problem))
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, LoadedAdapter>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn count_pins(loaded: &BTreeMap<String, LoadedAdapter>) -> usize {
    loaded.values().filter(|loaded| loaded.handle.is_pinned()).count()
}

fn not_loaded(name: &str) -> RequestError {
    RequestError::NotFound(format!("lora_name: no adapter called {:?} is loaded", brief(name)))
}

/// Hashes an adapter's weights. A module and a rank fix the lengths of what follows them, so no two adapters give
/// the same bytes.
fn digest(updates: &[ModuleUpdate]) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    for ModuleUpdate { module, rank, down, up } in updates {
        hasher.update(&module.to_le_bytes()).update(&rank.to_le_bytes()).update(down).update(up);
    }
    hasher.finalize().into()
}
