//! The report on a model: its checkpoint, and what each rank's memory would hold. No weights are read.

use anyhow::Result;
use pypto_common::log::Bytes;
use pypto_proto::LoadRequest;
use tracing::subscriber::{NoSubscriber, with_default};

use super::report::Report;
use crate::plan::{ModelInfo, Plan};
use crate::startup;

/// Plans each of `ranks`, and fails as the server would.
pub fn plan(report: &Report, ranks: &[LoadRequest]) -> Result<Option<ModelInfo>> {
    let mut model = None;
    for (rank, request) in ranks.iter().enumerate() {
        let name = match request.placement.as_ref().and_then(|placement| placement.card) {
            Some(card) => format!("rank {rank}, card {card}"),
            None => format!("rank {rank}, CPU"),
        };
        // The other ranks would repeat the first one's log.
        let plan = if rank == 0 {
            report.section(format!("Model {:?}", request.model_dir));
            plan_alone(request)
        } else {
            with_default(NoSubscriber::new(), || plan_alone(request))
        };
        let plan = plan.inspect_err(|error| report.fact(&name, format!("FAILED: {error:#}")))?;
        if rank == 0 {
            let limits = &plan.limits;
            report.fact("checkpoint", &plan.model);
            report.fact(
                "limits",
                format!(
                    "{} tokens in a sequence, {} sequences, {} tokens in a step",
                    limits.sequence_tokens, limits.sequences, limits.step_tokens
                ),
            );
        }
        report.fact(name, format!("fits in {}: {plan}", Bytes(plan.memory.free_bytes)));
        model = Some(plan.model);
    }
    Ok(model)
}

/// Plans a rank without binding this process to its NUMA node.
fn plan_alone(request: &LoadRequest) -> Result<Plan> {
    let mut request = request.clone();
    if let Some(placement) = &mut request.placement {
        placement.node = None;
    }
    startup::plan(&request)
}
