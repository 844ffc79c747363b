//! From the words of the command line to flags. Clap does it, except for `serve MODEL`, `--config`, `--flags`,
//! and the answer to a flag that only another server has.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::Resettable;
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Parser};

use super::config_file::{self, FileSetting};
use super::{foreign, secrets, split};

/// Parses the command line, and exits with status 2 if that or its `--config` is wrong.
pub fn parse<Cli: Parser>() -> Cli {
    let (words, from_file) = all_words(Cli::command()).unwrap_or_else(|error| fail(&format!("{error:#}")));
    Cli::try_parse_from(&words).unwrap_or_else(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        // Clap quotes what it rejects, so the error to show is that of words which hold no key.
        let words = secrets::hide(&words, &Cli::command());
        match Cli::try_parse_from(&words) {
            Err(error) if !error.to_string().contains(secrets::HIDDEN) => {
                explain(&error, &Cli::command(), &words, &from_file)
            }
            _ => fail(&format!(
                "an argument is wrong, and is not shown since it may hold a key; {}",
                secrets::ADVICE
            )),
        }
    })
}

/// Returns the command line with `--flags` and `--config` expanded, and the settings that `--config` gave.
fn all_words(command: Command) -> anyhow::Result<(Vec<OsString>, Vec<FileSetting>)> {
    let mut words = split::expand(std::env::args_os())?;
    if let [_, subcommand, model, ..] = &words[..]
        && subcommand == "serve"
        && !model.as_encoded_bytes().starts_with(b"-")
    {
        words.insert(2, "--model".into());
    }
    secrets::check_none_embedded(&words)?;
    let from_file = file_settings(command, &words)?;
    words.extend(from_file.iter().map(FileSetting::argument));
    Ok((words, from_file))
}

fn explain(error: &clap::Error, command: &Command, words: &[OsString], from_file: &[FileSetting]) -> ! {
    let subcommand = words.get(1).and_then(|word| command.find_subcommand(word));
    let runs_a_model = subcommand.is_none_or(|it| it.get_arguments().any(|flag| flag.get_id() == "config"));
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let flag = culprit.split([' ', '=']).next().unwrap_or_default();
    if error.kind() == ErrorKind::UnknownArgument
        && runs_a_model
        && let Some(advice) = foreign::replacement(flag)
    {
        fail(&format!("{flag} is not offered: {advice}"));
    }
    match from_file.iter().rfind(|setting| setting.flag == flag) {
        Some(setting) => {
            let text = error.to_string();
            fail(&format!("--config: {}: {}", setting.key, text.trim_start_matches("error: ").trim_end()))
        }
        None => error.exit(),
    }
}

fn fail(message: &str) -> ! {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n")).exit()
}

/// Returns what `--config` adds to the command line. The command line wins where both set a flag.
fn file_settings(command: Command, words: &[OsString]) -> anyhow::Result<Vec<FileSetting>> {
    // The file may supply what is required. Any other mistake is reported by the real parse.
    let relax = |flag: Arg| flag.required(false).requires(Resettable::Reset);
    let command = command.mut_args(relax).mut_subcommands(|subcommand| subcommand.mut_args(relax));
    let Ok(matches) = command.clone().try_get_matches_from(words) else { return Ok(Vec::new()) };
    let (command, matches) = innermost(&command, &matches);
    let Ok(Some(path)) = matches.try_get_one::<PathBuf>("config") else { return Ok(Vec::new()) };

    let generation = matches.get_raw("generate_config").and_then(|mut values| values.next()?.to_str());
    let is_unset = |setting: &FileSetting| {
        let flag = command.get_arguments().find(|flag| flag.get_long() == setting.flag.strip_prefix("--"));
        flag.is_some_and(|flag| {
            matches.value_source(flag.get_id().as_str()) != Some(ValueSource::CommandLine)
        })
    };
    let config_file::ConfigFile { settings, generation } = config_file::read(path, generation)?;
    Ok(settings.into_iter().filter(is_unset).chain(generation).collect())
}

fn innermost<'a>(command: &'a Command, matches: &'a ArgMatches) -> (&'a Command, &'a ArgMatches) {
    let inner = matches.subcommand().and_then(|(name, inner)| Some((command.find_subcommand(name)?, inner)));
    inner.unwrap_or((command, matches))
}
