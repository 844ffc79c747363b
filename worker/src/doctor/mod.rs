//! `pypto-serving doctor`: one report on whether this host can serve, to read or to paste into a bug.

mod cards;
mod deepseek_v4;
mod harness;
mod inputs;
mod model;
mod operations;
mod report;

use std::{env, fs};

use anyhow::{Result, ensure};
use pypto_kernels::ascend::cann::Installation;
use pypto_kernels::cpu::{Cpu, Isa};
use pypto_proto::LoadRequest;

pub use self::cards::declarations;
use self::harness::cores;
use self::operations::Operation;
use self::report::Report;
use crate::models;

/// What to examine besides the host.
pub struct DoctorSettings {
    /// The version and the commit.
    pub build: &'static str,
    /// The cards to check. `None` stands for the CPU, and an empty list for all that CANN sees.
    pub cards: Option<Vec<u32>>,
    pub isa: Option<String>,
    /// What each rank would be asked to load, if there is a model.
    pub ranks: Vec<LoadRequest>,
    /// Why the model's tokenizer or generation settings cannot be used.
    pub text_problem: Option<String>,
}

pub fn has_cards() -> bool {
    Installation::open(false).is_ok()
}

impl DoctorSettings {
    pub fn run(&self) -> Result<()> {
        let mut report = Report::default();
        describe_host(&report, self.build);
        report.section("CANN");
        cards::libraries(&report);
        let model = model::plan(&report, &self.ranks)?;
        let is_deepseek = model.as_ref().is_some_and(|info| info.family == models::deepseek_v4::FAMILY.name);
        let operations = Operation::all(model.is_some_and(|info| info.has_experts));
        match &self.cards {
            None => self.check_cpu(&mut report, &operations)?,
            Some(named) => match Installation::open(false) {
                Ok(cann) => {
                    check_cards(&mut report, &cann, named, &operations, is_deepseek)?;
                    cann.close()?;
                }
                Err(error) => report.failure("cards", error),
            },
        }
        ensure!(report.failures == 0, "checks that failed: {}", report.failures);
        report.section(match &self.text_problem {
            Some(problem) => format!("These checks passed, but the model cannot be served yet: {problem}"),
            None => "All checks passed.".into(),
        });
        Ok(())
    }

    fn check_cpu(&self, report: &mut Report, operations: &[Operation]) -> Result<()> {
        let isa = self.isa.as_deref().map_or(Ok(Isa::best()), Isa::named)?;
        report.section(format!("Operations on the CPU's {} kernels, against portable float32", isa.name()));
        for &operation in operations {
            let run = || Ok(operation.run(&mut Cpu::new(isa, cores())?, false)?);
            report.compare(&operation.name(), &expected(operation)?, operation.tolerance(), run);
        }
        Ok(())
    }
}

fn check_cards(
    report: &mut Report,
    cann: &Installation,
    named: &[u32],
    operations: &[Operation],
    is_deepseek: bool,
) -> Result<()> {
    let cards = if named.is_empty() { (0..cann.cards).collect() } else { named.to_vec() };
    report.section("Cards");
    cards::describe(report, cann, &cards);
    // CANN keeps what it has loaded onto a card, so the card is not reset between checks.
    let _held = cann.card(cards[0]);
    report.section(format!("Operations on card {}, against float32 on the CPU", cards[0]));
    for &operation in operations {
        cards::check(report, cann, cards[0], operation, &expected(operation)?);
    }
    if cards.len() > 1 {
        cards::all_reduce(report, cann, &cards);
    }
    cards::deepseek(report, cann, cards[0], is_deepseek)
}

fn expected(operation: Operation) -> Result<Vec<f32>> {
    Ok(operation.run(&mut Cpu::new(Isa::named("portable")?, cores())?, true)?.values)
}

fn describe_host(report: &Report, build: &str) {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let field = |path, name: &str| {
        let value =
            |line: &str| Some(line.strip_prefix(name)?.trim_matches([' ', '\t', ':', '=', '"']).to_owned());
        read(path).lines().find_map(value).unwrap_or("unknown".into())
    };
    report.section(format!("pypto-serving {build} on {}", env::consts::ARCH));
    let kernel = read("/proc/sys/kernel/osrelease");
    report.fact("system", format!("{}, Linux {}", field("/etc/os-release", "PRETTY_NAME"), kernel.trim()));
    report.fact("processor", format!("{}, {} usable cores", field("/proc/cpuinfo", "model name"), cores()));
    report.fact("CPU kernels", Vec::from_iter(Isa::available().into_iter().map(Isa::name)).join(", "));
    report.fact("available memory", field("/proc/meminfo", "MemAvailable"));
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("ASCEND_") || name.starts_with("HCCL_") || name == "TASK_DEVICE" {
            report.fact(name, format!("{value:?}"));
        }
    }
}
