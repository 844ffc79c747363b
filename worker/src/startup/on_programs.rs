//! A start with a PyPTO bundle, whose runtime opens the card itself.

use anyhow::Result;
use pypto_common::refuse;
use pypto_proto::{Description, LoadRequest, Pypto};

use super::{Plan, Start, Started};
use crate::dense::DenseBlueprint;
use crate::family::Family;
use crate::pypto::{OnPrograms, Prepared};

impl Start<'_> {
    pub(super) fn plan_programs(&self, flags: &Pypto, family: &Family) -> Result<Plan> {
        Ok(Prepared::new(self.request, flags, dense(self.request, family)?)?.plan)
    }

    pub(super) fn load_programs(&self, flags: &Pypto, family: &Family) -> Result<Started> {
        let model = dense(self.request, family)?;
        let prepared = Prepared::new(self.request, flags, model)?;
        let plan = &prepared.plan;
        tracing::info!("Memory: {plan}");
        self.note_lowered_length(plan);
        let fingerprint = self.identity.fingerprint ^ prepared.fingerprint;
        let description =
            Description { fingerprint, unmixed_steps: true, last_logits_only: true, ..self.describe(plan) };
        let sampler = self.sampler(plan, true);
        let programs = prepared.load(model, self.report)?;
        Ok((Box::new(OnPrograms::new(programs, sampler, self.isa, description.clone())), description))
    }
}

fn dense<'a>(request: &LoadRequest, family: &'a Family) -> Result<&'a DenseBlueprint> {
    let features = [
        ("--enable-lora", request.adapters.is_some()),
        ("--enable-sleep-mode", request.may_sleep),
        ("--host-cache-bytes", request.host_cache_bytes > 0),
    ];
    if let Some((flag, _)) = features.into_iter().find(|(_, is_wanted)| *is_wanted) {
        refuse!(
            "{flag} cannot go with a PyPTO bundle; leave out --pypto-bundle to use the operator back end"
        );
    }
    match family {
        Family::Dense(model) => Ok(model),
        Family::Deepseek(_) => refuse!(
            "DeepSeek V4 cannot run from a PyPTO bundle yet; leave out --pypto-bundle to use the operator back end"
        ),
    }
}
