//! Where the model runs. Only the CPU back end exists. Flags that ask for the
//! NPU are refused, and those that would only tune one get a warning.

use std::path::Path;

use anyhow::Result;
use clap::value_parser;
use pypto_common::refuse;

use super::warn_unused;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Backend {
    Auto,
    Cpu,
    Npu,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Back end")]
pub struct BackendFlags {
    /// `auto` means the NPU when a card or platform is named or present. This build has only `cpu`
    #[arg(long, value_enum, default_value = "auto")]
    backend: Backend,
    /// CPU compute threads in all, shared among the ranks [default: the cores that this process may use]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// The instruction set of the CPU kernels [default: the fastest that the processor has]
    #[arg(long, value_parser = ["avx512", "avx2", "portable"])]
    pub cpu_kernels: Option<String>,

    #[arg(long, hide = true, value_parser = ["a2a3", "a2a3sim", "a5", "a5sim"])]
    platform: Option<String>,
    #[arg(long, hide = true, aliases = ["device", "device-id"], value_delimiter = ',', action = clap::ArgAction::Set)]
    devices: Vec<u32>,
    /// This is the only policy, and it is always in force.
    #[arg(long, hide = true, value_parser = ["least_pending_tokens"])]
    data_parallel_routing: Option<String>,
    #[arg(long, hide = true)]
    npu_memory_utilization: Option<f64>,
    #[arg(long, hide = true)]
    ring_heap: Option<String>,
    #[arg(long, hide = true)]
    ring_task_window: Option<String>,
    #[arg(long, hide = true)]
    ring_dep_pool: Option<String>,
    #[arg(long, hide = true, alias = "no-use-compile-cache")]
    use_compile_cache: bool,
    #[arg(long, hide = true)]
    show_startup_logs: bool,
}

impl BackendFlags {
    pub fn check(&self) -> Result<()> {
        let task_cards = std::env::var_os("TASK_DEVICE").filter(|cards| !cards.is_empty());
        let npu_because = match self.backend {
            Backend::Npu => Some("--backend npu"),
            Backend::Auto if self.platform.is_some() => Some("--platform"),
            Backend::Auto if !self.devices.is_empty() => Some("--devices"),
            Backend::Auto if task_cards.is_some() => Some("TASK_DEVICE"),
            Backend::Auto if Path::new("/dev/davinci_manager").exists() => {
                Some("the Ascend driver on this host")
            }
            Backend::Auto | Backend::Cpu => None,
        };
        if let Some(cause) = npu_because {
            refuse!(
                "{cause} calls for the NPU, but this build has no Ascend back end; --backend cpu runs on the CPU"
            );
        }
        let is_set = |variable| (variable, std::env::var_os(variable).is_some());
        let unused = [
            ("--platform", self.platform.is_some()),
            ("--devices", !self.devices.is_empty()),
            ("TASK_DEVICE", task_cards.is_some()),
            ("--npu-memory-utilization", self.npu_memory_utilization.is_some()),
            ("--ring-heap", self.ring_heap.is_some()),
            ("--ring-task-window", self.ring_task_window.is_some()),
            ("--ring-dep-pool", self.ring_dep_pool.is_some()),
            ("--[no-]use-compile-cache", self.use_compile_cache),
            is_set("PTO2_RING_HEAP"),
            is_set("PTO2_RING_TASK_WINDOW"),
            is_set("PTO2_RING_DEP_POOL"),
        ];
        warn_unused("on the CPU", unused);
        warn_unused("because start-up is always logged", [("--show-startup-logs", self.show_startup_logs)]);
        Ok(())
    }
}
