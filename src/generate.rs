//! `pypto-serving generate`.

use std::path::PathBuf;

use crate::flags::{EngineFlags, ProfileFlags, warn_unused};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["prompt", "input"]))]
pub struct Generate {
    /// A text to continue; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Print the text of one --prompt as it comes
    #[arg(long, conflicts_with = "input")]
    stream: bool,
    /// A JSON Lines file of requests, each with `prompt` or `messages`
    #[arg(long, value_name = "FILE", requires = "output")]
    input: Option<PathBuf>,
    /// Where the results of --input go, as JSON Lines in the same order
    #[arg(long, value_name = "FILE", requires = "input", conflicts_with = "prompt")]
    output: Option<PathBuf>,
    #[arg(long, hide = true)]
    model_id: Option<String>,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    profile: ProfileFlags,
}

impl Generate {
    pub fn run(self) -> anyhow::Result<()> {
        let settings = self.engine.start()?;
        self.profile.install()?;
        warn_unused(
            "offline, where nothing asks for a model by name",
            [("--model-id", self.model_id.is_some())],
        );
        match self.input.zip(self.output) {
            Some((input, output)) => {
                warn_unused("with --input", [("`stream` in --generate-config", self.engine.streams())]);
                pypto_router::generate_batch(settings, &input, &output)
            }
            None => {
                pypto_router::generate_prompts(settings, self.prompt, self.stream || self.engine.streams())
            }
        }
    }
}
