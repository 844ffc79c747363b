//! From the words of the command line to flags. Clap does it, after `--flags`, `--config`, and the spellings and flags
//! of other servers have been dealt with.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::{Command, Parser};

use super::line::{Flag, Line, find_flag};
use super::{config_file, foreign, help, secrets, split, summary, yaml_file};

/// Parses the command line, and exits with status 2 if that or its `--config` is wrong.
pub fn parse<Cli: Parser>() -> Cli {
    let root = Cli::command();
    let line = read_line(&root).unwrap_or_else(|error| fail(&format!("{error:#}")));
    let words = line.words();
    let matches = help::describe(root.clone(), &words).try_get_matches_from(&words);
    let matches = matches.inspect(|matches| summary::remember(&root, matches));
    let cli = matches.and_then(|matches| Cli::from_arg_matches(&matches));
    cli.unwrap_or_else(|error| {
        if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            error.exit();
        }
        // Clap quotes what it rejects, so the error to show is that of words which hold no key.
        match Cli::try_parse_from(secrets::hide(&words, &root)) {
            Err(error) if !error.to_string().contains(secrets::HIDDEN) => explain(&error, &line),
            _ => fail(&format!(
                "an argument is wrong, and is not shown since it may hold a key; {}",
                secrets::ADVICE
            )),
        }
    })
}

/// Returns the command line as clap is to see it.
fn read_line(root: &Command) -> Result<Line<'_>> {
    let words = split::expand(std::env::args_os())?;
    let command = words.get(1).and_then(|word| root.find_subcommand(word)).unwrap_or(root);
    if find_flag(command, "--config").is_none() {
        // This subcommand runs no model, so it has short flags of its own and none of another server.
        secrets::check_none_embedded(&words)?;
        let head = words.iter().map(with_dashes).collect();
        return Ok(Line { command, head, flags: Vec::new(), foreign_arity: |_| None });
    }
    let mut line = Line::new(command, words, foreign::most_values);
    secrets::check_none_embedded(&line.words())?;
    if ["serve", "doctor"].contains(&command.get_name()) {
        line.name_the_model();
        check_no_model_among_keys(&line)?;
    }
    add_config_file(&mut line, root)?;
    secrets::check_none_embedded(&line.words())?;
    line.fold_dotted_flags()?;
    line.apply_negations();
    foreign::remove(&mut line)?;
    Ok(line)
}

/// `--api-key` takes all the words that follow it, so a model that stands there would become a key.
fn check_no_model_among_keys(line: &Line) -> Result<()> {
    let last_key = line.last("--api-key").and_then(|flag| flag.values.get(1..)?.last());
    let looks_like_model =
        |word: &OsString| Path::new(word).is_dir() || word.as_encoded_bytes().contains(&b'/');
    ensure!(
        line.last("--model").is_some() || !last_key.is_some_and(looks_like_model),
        "the last key of --api-key looks like a model; name the model before it, or with --model"
    );
    Ok(())
}

/// Spells the name of a long flag with dashes, and leaves any other word as it is.
fn with_dashes(word: &OsString) -> OsString {
    let Some(flag) = word.to_str().filter(|word| word.starts_with("--")) else { return word.clone() };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    format!("{}{value}", name.replace('_', "-")).into()
}

/// Adds the flags of `--config`. The command line wins where both set a flag.
fn add_config_file(line: &mut Line, root: &Command) -> Result<()> {
    let Some(path) = line.last("--config").and_then(|flag| flag.values.first()) else { return Ok(()) };
    let path = Path::new(path);
    let (mut from_file, generation) = if yaml_file::is_yaml(path) {
        (yaml_file::read(path, line)?, None)
    } else {
        let given = line.last("--generate-config").and_then(Flag::value);
        let file = config_file::read(path, given.and_then(|json| serde_json::from_str(json).ok()))?;
        (file.settings, file.generation)
    };
    // One file serves all subcommands, so those that are no server pass over its keys for a server.
    let is_out_of_place = |flag: &Flag| {
        find_flag(root, &flag.name).is_some_and(|of_serve| {
            line.own(&flag.name).is_none()
                || line.command.get_name() == "chat" && of_serve.get_help_heading() == Some("Server")
        })
    };
    let is_given = |name: &str| line.last(&line.main_name(name)).is_some();
    let is_overridden = |flag: &Flag| {
        is_given(&flag.name) || flag.name.split_once('.').is_some_and(|(whole, _)| is_given(whole))
    };
    from_file.retain(|flag| !is_out_of_place(flag) && !is_overridden(flag));
    line.flags.splice(..0, from_file);
    line.flags.extend(generation);
    Ok(())
}

fn explain(error: &clap::Error, line: &Line) -> ! {
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    match line.last(culprit.split([' ', '=']).next().unwrap_or_default()) {
        Some(flag) if flag.key.is_some() => {
            fail(&format!("{}{}", flag.origin(), error.to_string().trim_start_matches("error: ").trim_end()))
        }
        _ => error.exit(),
    }
}

fn fail(message: &str) -> ! {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n")).exit()
}
