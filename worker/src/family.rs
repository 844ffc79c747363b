//! Which family of models a checkpoint belongs to.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pypto_common::OrRefuse;
use pypto_common::files::read_object;
use pypto_proto::LoadRequest;

use crate::blueprint::Order;
use crate::checkpoint::{Checkpoint, Digest, Marker, is_msmodelslim};
use crate::deepseek::{self, DeepseekBlueprint};
use crate::dense::{self, DenseBlueprint};

enum Config {
    Dense(dense::Config),
    Deepseek(Box<deepseek::Config>),
}

pub enum Family {
    Dense(Box<DenseBlueprint>),
    Deepseek(Box<DeepseekBlueprint>),
}

/// What tells a checkpoint from another.
pub struct Identity {
    pub fingerprint: u64,
    pub digest: Digest,
}

/// Refuses a model by its config alone.
pub fn check_config(dir: &Path) -> Result<()> {
    Config::read(dir).map(drop).or_refuse()
}

impl Config {
    fn read(dir: &Path) -> Result<Self> {
        Marker::check_finished(dir)?;
        let path = dir.join("config.json");
        let json = read_object(&path)?;
        let config = if deepseek::Config::is_named_by(&json) {
            deepseek::Config::parse(&json).map(|config| Self::Deepseek(config.into()))
        } else {
            dense::Config::parse(&json, is_msmodelslim(dir)).map(Self::Dense)
        };
        config.with_context(|| path.display().to_string())
    }
}

impl Family {
    /// Checks every tensor from the headers.
    pub fn check(request: &LoadRequest, order: &Order, advancing: &dyn Fn()) -> Result<(Self, Identity)> {
        let (began, dir) = (Instant::now(), Path::new(&request.model_dir));
        let config = Config::read(dir)?;
        let mut checkpoint = Checkpoint::open(dir, advancing)?;
        let tensors = checkpoint.leftovers().count();
        let (family, fingerprint) = match config {
            Config::Dense(config) => {
                ensure!(
                    !request.expert_parallel,
                    "--ep needs a model with experts, and {:?} has none",
                    config.architecture
                );
                let fingerprint = checkpoint.fingerprint(&format!("{config:?}"), advancing)?;
                (Self::Dense(DenseBlueprint::new(config, &mut checkpoint, order)?.into()), fingerprint)
            }
            Config::Deepseek(config) => {
                let fingerprint = checkpoint.fingerprint(&format!("{config:?}"), advancing)?;
                (Self::Deepseek(DeepseekBlueprint::new(*config, &mut checkpoint, order)?.into()), fingerprint)
            }
        };
        tracing::info!("Checked the checkpoint in {:.2} s: {tensors} tensors", began.elapsed().as_secs_f64());
        Ok((family, Identity { fingerprint, digest: checkpoint.digest() }))
    }
}
