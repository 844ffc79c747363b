//! The flags that tune the Ascend back end.

use clap::builder::PossibleValuesParser;
use pypto_proto::Npu;

const MEMORY_UTILIZATION: f64 = 0.9;

#[derive(clap::Args)]
#[command(next_help_heading = "Ascend")]
pub struct NpuFlags {
    /// How full a card may get, counting what other programs hold [default: 0.9]
    #[arg(long, aliases = ["gpu-memory-utilization", "mem-fraction-static"], value_name = "FRACTION", value_parser = fraction)]
    npu_memory_utilization: Option<f64>,
    /// Capture decode steps as graphs
    #[arg(long)]
    npu_graphs: bool,
    /// Capture no graphs (the default)
    #[arg(long, overrides_with = "npu_graphs")]
    enforce_eager: bool,
    /// The layout of weights; `auto` is FRACTAL_NZ for int8 and ND for the rest [default: auto]
    #[arg(long, value_name = "FORMAT", value_parser = ["auto", "nz", "nd"])]
    npu_weight_format: Option<String>,
    /// Use plain operators in place of these fused ones
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        action = clap::ArgAction::Set,
        value_parser = PossibleValuesParser::new(pypto_worker::fusion_names().chain(["all"])),
    )]
    npu_unfused: Vec<String>,
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&value| value > 0.0 && value <= 1.0)
        .ok_or("expected more than 0, and at most 1")
}

impl NpuFlags {
    pub fn settings(&self) -> Npu {
        Npu {
            memory_utilization: self.npu_memory_utilization.unwrap_or(MEMORY_UTILIZATION),
            graphs: self.npu_graphs,
            weight_format: self.npu_weight_format.clone().unwrap_or_default(),
            unfused: self.npu_unfused.clone(),
            ..Npu::default()
        }
    }

    /// Each flag, and whether it was given.
    pub fn given(&self) -> [(&'static str, bool); 4] {
        [
            ("--npu-memory-utilization", self.npu_memory_utilization.is_some()),
            ("--npu-graphs", self.npu_graphs),
            ("--npu-weight-format", self.npu_weight_format.is_some()),
            ("--npu-unfused", !self.npu_unfused.is_empty()),
        ]
    }
}
