//! A command line as a list of flags with their values, in which vLLM's spellings become ours.

use std::ffi::OsString;

use anyhow::{Context, Result, bail};
use clap::{Arg, Command};
use serde_json::{Value, json};

use super::{count, secrets};

/// vLLM's short flags and short forms, each with what it stands for.
const SHORT_FORMS: [(&str, &str); 27] = [
    ("-tp", "--tensor-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-ep", "--enable-expert-parallel"),
    ("-pp", "--pipeline-parallel-size"),
    ("-q", "--quantization"),
    ("-sc", "--speculative-config"),
    ("-cc", "--compilation-config"),
    ("-ac", "--attention-config"),
    ("-dc", "--diffusion-config"),
    ("-O", "--compilation-config"),
    ("-n", "--nnodes"),
    ("-r", "--node-rank"),
    ("-asc", "--api-server-count"),
    ("-dcp", "--decode-context-parallel-size"),
    ("-pcp", "--prefill-context-parallel-size"),
    ("-dpa", "--data-parallel-address"),
    ("-dpb", "--data-parallel-backend"),
    ("-dpe", "--data-parallel-external-lb"),
    ("-dph", "--data-parallel-hybrid-lb"),
    ("-dpl", "--data-parallel-size-local"),
    ("-dpm", "--data-parallel-multi-port-external-lb"),
    ("-dpn", "--data-parallel-rank"),
    ("-dpp", "--data-parallel-rpc-port"),
    ("-dpr", "--data-parallel-start-rank"),
    ("--spec-method", "--speculative-config.method"),
    ("--spec-model", "--speculative-config.model"),
    ("--spec-tokens", "--speculative-config.num_speculative_tokens"),
];

#[derive(Clone, Default)]
pub struct Flag {
    /// The name, with its dashes.
    pub name: String,
    /// All words up to the next flag, which may be more than this one takes.
    pub values: Vec<OsString>,
    /// Whether `=` joins the first value to the name.
    pub is_joined: bool,
    /// The key of the config file that the flag comes from.
    pub key: Option<String>,
}

impl Flag {
    /// Makes a flag from a name in any of its spellings.
    pub fn new(name: &str, value: Option<OsString>) -> Self {
        // The keys after a dot are JSON's, and keep their underscores.
        let (name, keys) = name.split_at(name.find('.').unwrap_or(name.len()));
        let name = if name.starts_with("--") { name.replace('_', "-") } else { name.into() };
        let name = SHORT_FORMS.iter().find(|(short, _)| *short == name).map_or(&*name, |(_, long)| long);
        Self {
            name: format!("{name}{keys}"),
            is_joined: value.is_some(),
            values: Vec::from_iter(value),
            key: None,
        }
    }

    /// Returns the first value, if it is text.
    pub fn value(&self) -> Option<&str> {
        self.values.first()?.to_str()
    }

    /// Returns the start of a message about this flag, which names its key in the config file if it has one.
    pub fn origin(&self) -> String {
        self.key.as_ref().map_or(String::new(), |key| format!("--config: {key}: "))
    }

    fn words(&self) -> impl Iterator<Item = OsString> {
        let mut values = self.values.iter().cloned();
        let mut first = OsString::from(&self.name);
        if self.is_joined {
            first.push("=");
            first.extend(values.next());
        }
        [first].into_iter().chain(values)
    }
}

/// Returns the most values that a flag of another server takes.
type ForeignArity = fn(&str) -> Option<usize>;

pub struct Line<'a> {
    /// The command or subcommand that the flags belong to.
    pub command: &'a Command,
    /// The words before the first flag.
    pub head: Vec<OsString>,
    pub flags: Vec<Flag>,
    pub foreign_arity: ForeignArity,
}

impl<'a> Line<'a> {
    pub fn new(command: &'a Command, words: Vec<OsString>, foreign_arity: ForeignArity) -> Self {
        let mut line = Self { command, head: Vec::new(), flags: Vec::new(), foreign_arity };
        for word in words {
            let awaits_any_word = line.flags.last().is_some_and(|last| {
                last.name == "--"
                    || last.values.is_empty()
                        && line.own(&last.name).is_some_and(Arg::is_allow_hyphen_values_set)
            });
            match (word.to_str().filter(|_| !awaits_any_word).and_then(read_flag), line.flags.last_mut()) {
                (Some(flag), _) => line.flags.push(flag),
                (None, Some(last)) => last.values.push(word),
                (None, None) => line.head.push(word),
            }
        }
        line
    }

    pub fn words(&self) -> Vec<OsString> {
        self.head.iter().cloned().chain(self.flags.iter().flat_map(Flag::words)).collect()
    }

    /// Returns the command's own flag of this name or alias.
    pub fn own(&self, name: &str) -> Option<&'a Arg> {
        find_flag(self.command, name)
    }

    /// Returns the main name of a flag that has aliases.
    pub fn main_name(&self, name: &str) -> String {
        self.own(name).and_then(Arg::get_long).map_or(name.into(), |long| format!("--{long}"))
    }

    /// Returns the occurrence of a flag that counts, which is its last.
    pub fn last(&self, main_name: &str) -> Option<&Flag> {
        self.flags.iter().rfind(|flag| self.main_name(&flag.name) == main_name)
    }

    /// Returns the most values that a flag takes, whether it is ours or another server's.
    pub fn most_values(&self, name: &str) -> Option<usize> {
        let Some(own) = self.own(name) else { return (self.foreign_arity)(name) };
        Some(own.get_num_args().map_or(own.get_action().takes_values().into(), |range| range.max_values()))
    }

    /// Takes the word that follows the subcommand as `--model`, or else the first word that belongs to no flag.
    pub fn name_the_model(&mut self) {
        let is_stray = |flag: &Flag| {
            let most = self.most_values(&flag.name).filter(|_| secrets::label_end(&flag.name).is_none());
            most.is_some_and(|most| flag.values.len() > most.max(flag.is_joined.into()))
        };
        let model = match self.flags.iter().position(is_stray) {
            _ if self.head.len() > 2 => Some(self.head.remove(2)),
            Some(place) if self.last("--model").is_none() => self.flags[place].values.pop(),
            _ => None,
        };
        if model.is_some() {
            self.flags.insert(0, Flag::new("--model", model));
        }
    }

    /// Folds each `--flag.key.key VALUE` into the JSON object of `--flag`.
    pub fn fold_dotted_flags(&mut self) -> Result<()> {
        let is_dotted = |line: &Self, flag: &Flag| {
            flag.name.split_once('.').is_some_and(|(name, _)| line.most_values(name) == Some(1))
        };
        while let Some(place) = self.flags.iter().position(|flag| is_dotted(self, flag)) {
            let dotted = self.flags.remove(place);
            let (name, keys) = dotted.name.split_once('.').expect("it has a dot");
            let (Some(text), 1) = (dotted.value(), dotted.values.len()) else {
                bail!("{}a key of {name} takes one value", dotted.origin());
            };
            let whole = self.last(&self.main_name(name)).and_then(Flag::value).unwrap_or("{}");
            let mut object = serde_json::from_str(whole).with_context(|| format!("{name} is not JSON"))?;
            set_key(&mut object, keys, text)
                .with_context(|| format!("{name} has no object to set that key in"))?;
            self.flags.push(Flag::new(name, Some(object.to_string().into())));
        }
        Ok(())
    }

    /// Lets `--no-FLAG` undo any switch of ours, as it does in vLLM.
    pub fn apply_negations(&mut self) {
        for flag in std::mem::take(&mut self.flags) {
            let positive = flag.name.strip_prefix("--no-").map(|rest| format!("--{rest}"));
            match positive.filter(|name| self.is_switch(name) && self.own(&flag.name).is_none()) {
                Some(name) if flag.values.is_empty() => {
                    let (command, undone) = (self.command, self.own(&name));
                    self.flags.retain(|earlier| find_flag(command, &earlier.name) != undone);
                }
                _ => self.flags.push(flag),
            }
        }
    }

    /// Returns whether this is a flag of ours that needs no value.
    pub fn is_switch(&self, name: &str) -> bool {
        self.own(name).is_some_and(|own| {
            own.get_num_args().map_or(!own.get_action().takes_values(), |range| range.min_values() == 0)
        })
    }
}

pub fn find_flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let name = name.strip_prefix("--")?;
    command.get_arguments().find(|flag| {
        flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
    })
}

/// Returns `value` as it would be typed after a flag.
pub fn spelling(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

fn read_flag(word: &str) -> Option<Flag> {
    word.strip_prefix('-')
        .filter(|rest| rest.starts_with(|first: char| first == '-' || first.is_alphabetic()))?;
    Some(match (word.strip_prefix("-O"), word.split_once('=')) {
        (Some(level @ ("0" | "1" | "2" | "3")), _) => Flag::new("--optimization-level", Some(level.into())),
        (_, Some((name, value))) => Flag::new(name, Some(value.into())),
        (_, None) => Flag::new(word, None),
    })
}

/// Sets the value under `keys`, which dots separate. A final `+` adds the items of `text` to a list.
fn set_key(object: &mut Value, keys: &str, text: &str) -> Option<()> {
    let mut slot = object;
    for key in keys.trim_end_matches('+').split('.') {
        if slot.is_null() {
            *slot = json!({});
        }
        slot = slot.as_object_mut()?.entry(key).or_insert(Value::Null);
    }
    *slot = if keys.ends_with('+') {
        slot.as_array().into_iter().flatten().cloned().chain(text.split(',').map(Value::from)).collect()
    } else {
        serde_json::from_str(text).ok().or(count::read(text).map(Value::from)).unwrap_or(text.into())
    };
    Some(())
}
