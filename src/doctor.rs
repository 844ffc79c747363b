//! `pypto-serving doctor`.

use clap::Arg;
use pypto_common::refuse;
use pypto_router::Source;
use pypto_worker::doctor::{self, DoctorSettings};

use crate::flags::EngineFlags;

/// The flags that mean something without `--model`.
const FOR_THE_HOST: [&str; 7] =
    ["backend", "platform", "devices", "cpu_kernels", "log_dir", "log_format", "declarations"];

#[derive(clap::Args)]
#[command(mut_args(relate_to_model))]
pub struct Doctor {
    #[command(flatten)]
    engine: EngineFlags,
    /// Print the foreign declarations, for scripts/check_declarations.py
    #[arg(long, hide = true)]
    declarations: bool,
}

fn relate_to_model(flag: Arg) -> Arg {
    match flag.get_id().as_str() {
        "model" => flag.required(false).help("A checkpoint folder to check, and to plan memory for"),
        id if FOR_THE_HOST.contains(&id) => flag,
        _ => flag.requires("model"),
    }
}

impl Doctor {
    pub fn run(mut self) -> anyhow::Result<()> {
        if self.declarations {
            println!("{}", doctor::declarations());
            return Ok(());
        }
        self.engine.backend.take_npu_if(doctor::has_cards);
        let isa = self.engine.backend.cpu_kernels.clone();
        if !self.engine.has_model() {
            self.engine.logs.start();
            return DoctorSettings {
                build: crate::VERSION,
                cards: self.engine.backend.named_cards()?,
                isa,
                ranks: Vec::new(),
                text_problem: None,
            }
            .run();
        }
        let settings = self.engine.start()?;
        if settings.ranks.workers.is_some() {
            refuse!("doctor checks only this host, so it cannot go with --workers; run it on each of them");
        }
        let Source::Folder(dir) = &settings.source else {
            refuse!("doctor downloads nothing, so --model must be a folder");
        };
        let text_problem =
            pypto_router::check_text_files(dir, &settings.text).err().map(|error| format!("{error:#}"));
        let cards = settings.ranks.cards.clone();
        let ranks = settings.ranks.requests(&settings.request(dir)?);
        DoctorSettings {
            build: crate::VERSION,
            cards: (!cards.is_empty()).then_some(cards),
            isa,
            ranks,
            text_problem,
        }
        .run()
    }
}
