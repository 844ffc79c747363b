//! The command line. Each subcommand turns flags into settings, and calls the router or the worker.

mod bench;
mod chat;
mod completions;
mod convert;
mod doctor;
mod flags;
mod generate;
mod probe;
mod serve;
mod trace;
mod worker;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use pypto_common::Refusal;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("PYPTO_COMMIT"), ")");

/// An LLM inference server with an OpenAI API.
#[derive(Parser)]
#[command(
    version = VERSION,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true,
    args_override_self = true
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Serve,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over HTTP (the default). `serve MODEL` is short for `serve --model MODEL`
    Serve(serve::Serve),
    /// Generate from prompts or a JSON Lines file, with no server
    Generate(generate::Generate),
    /// Talk to a running server, or to a model, in the terminal
    Chat(chat::Chat),
    /// Measure the latency and throughput of any OpenAI server
    Bench(bench::Bench),
    /// Convert DeepSeek V4's released checkpoint to W8A8
    Convert(convert::Convert),
    /// Check this host and its cards; with --model, also the checkpoint and whether it fits
    Doctor(doctor::Doctor),
    /// Ask a running server's gRPC health service; the exit status is 0 if it is serving
    Probe(probe::Probe),
    /// Work on what --profile has recorded
    #[command(subcommand)]
    Trace(trace::Trace),
    /// Offer one card, or this CPU, to a router on another host
    Worker(worker::Worker),
    /// Print a script that completes subcommands and flags in a shell
    Completions(completions::Completions),
}

fn main() -> ExitCode {
    let cli: Cli = flags::parse();
    let outcome = match cli.command.unwrap_or(Command::Serve(cli.serve)) {
        Command::Serve(serve) => serve.run(),
        Command::Generate(generate) => generate.run(),
        Command::Chat(chat) => chat.run(),
        Command::Bench(bench) => bench.run(),
        Command::Convert(convert) => convert.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Probe(probe) => probe.run(),
        Command::Trace(trace) => trace.run(),
        Command::Worker(worker) => worker.run(),
        Command::Completions(completions) => completions.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(if error.is::<Refusal>() { 2 } else { 1 })
        }
    }
}
