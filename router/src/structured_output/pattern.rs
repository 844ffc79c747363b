//! The `pattern` and `format` of a schema's string, as a Lark terminal.
//!
//! llguidance's regular expressions have no look-ahead, but its terminals can be intersected and negated.
//! So `A(?!B)C` is written as A followed by what matches C and does not start with B.

use std::sync::LazyLock;

use regex::Regex;

use super::lark::regex;
use super::quoted;

/// The size limit of a terminal. What follows a group is written out in each of its branches, so nested groups
/// multiply.
const MAX_TERMINAL_BYTES: usize = 64 << 10;
/// The most groups and alternatives in a pattern, since each level of groups takes stack.
const MAX_GROUPS: usize = 128;

/// The terminal for the end of the string.
const END: &str = "\"\"";

/// The date and time formats also admit the year 0, February 29 of any year and a 60th second, which clients cannot
/// parse. `REAL_DATE` and `REAL_TIME` only rule those out.
const REAL_DATE: &str = concat!(
    r"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const REAL_TIME: &str = r"\d\d:\d\d:[0-5]";

pub fn of_valid_dates_and_times(format: &str) -> Option<String> {
    match format {
        "date" => Some(format!("^{REAL_DATE}")),
        "time" => Some(format!("^{REAL_TIME}")),
        "date-time" => Some(format!("^{REAL_DATE}[tT]{REAL_TIME}")),
        _ => None,
    }
}

/// Returns the usual spellings of a format, for text outside JSON. Any other format is only an annotation.
pub fn of_format(format: &str) -> Option<String> {
    let date = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    let time = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,40}[a-zA-Z0-9])?";
    let byte = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    let group = "[0-9a-fA-F]{1,4}";
    let clock = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
    let in_uri = r"([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})";
    let body = match format {
        "date" => date.into(),
        "time" => time.into(),
        "date-time" => format!("{date}T{time}"),
        "duration" => format!(r"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({clock})?|{clock})"),
        "email" => format!(r"[\w+-]+(\.[\w+-]+)*@{label}(\.{label}){{1,4}}"),
        "hostname" => format!(r"{label}(\.{label}){{0,4}}"),
        "ipv4" => format!(r"{byte}(\.{byte}){{3}}"),
        "ipv6" => format!("{group}(:{group}){{7}}|({group}(:{group}){{0,3}})?::({group}(:{group}){{0,2}})?"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "uri" => format!("[a-zA-Z][a-zA-Z0-9+.-]*:{in_uri}+(#{in_uri}*)?"),
        _ => return None,
    };
    Some(format!("^(?:{body})$"))
}

/// Returns whether llguidance can take the pattern as it is.
pub fn is_plain(pattern: &str) -> bool {
    regex_syntax::ast::parse::Parser::new()
        .parse(&pypto_common::grammar::regex_to_lark(pattern, "dw"))
        .is_ok()
}

/// How a string's characters are written.
#[derive(Clone, Copy)]
pub enum Spelling {
    Raw,
    /// The string is written with JSON's escapes, and without the quotes around it.
    Quoted,
}

/// One character, class or group of a pattern, with its repetition.
#[derive(Clone, Copy)]
struct Atom<'a>(&'a str);

impl Spelling {
    /// Returns the terminal for the strings that match `pattern` from their start. If the pattern has a `$` anywhere,
    /// the strings also end where the match does: pydantic's pattern for a decimal leaves the `$` out of one branch,
    /// and would admit any tail.
    pub fn terminal(self, pattern: &str) -> Result<String, String> {
        if pattern.matches(['(', '|']).count() > MAX_GROUPS {
            return Err("its `pattern` is too complex".into());
        }
        let branches = branches(pattern);
        let is_closed = branches.iter().flatten().any(|atom| atom.look_ahead().is_none() && atom.has(&["$"]));
        self.either(&branches, &if is_closed { END.into() } else { self.plain("(?s:.*)")? })
    }

    /// Returns the terminal for a regular expression that has neither anchors nor look-aheads.
    pub fn plain(self, pattern: &str) -> Result<String, String> {
        let parsed = regex_syntax::parse(&pypto_common::grammar::regex_to_lark(pattern, "dw")).ok();
        let parsed = parsed.filter(|parsed| parsed.properties().look_set().is_empty());
        let parsed = parsed.ok_or("no grammar matches its `pattern`")?;
        Ok(match self {
            Self::Raw => regex(pattern),
            Self::Quoted => quoted::terminal(&parsed),
        })
    }

    fn either(self, branches: &[Vec<Atom>], then: &str) -> Result<String, String> {
        let written =
            branches.iter().map(|atoms| self.sequence(atoms, then)).collect::<Result<Vec<_>, _>>()?;
        Ok(format!("({})", written.join(" | ")))
    }

    /// Returns the terminal for `atoms` followed by the terminal `then`.
    fn sequence(self, atoms: &[Atom], then: &str) -> Result<String, String> {
        let is_plain = |atom: &Atom| !atom.has(&["^", "$", "(?=", "(?!"]);
        let mut rest = then.to_owned();
        for run in atoms.chunk_by(|one, next| is_plain(one) && is_plain(next)).rev() {
            rest = match (run[0], run[0].look_ahead(), run[0].group()) {
                (Atom("^"), ..) => rest,
                (Atom("$"), ..) => format!("({END} & ({rest}))"),
                (_, Some((sign, ahead)), _) => {
                    format!("(({rest}) & {sign}{})", self.either(&branches(ahead), &self.plain("(?s:.*)")?)?)
                }
                (atom, _, Some(inner)) if !is_plain(&atom) => self.either(&branches(inner), &rest)?,
                _ => format!("{} {rest}", self.plain(&run.iter().map(|atom| atom.0).collect::<String>())?),
            };
            if rest.len() > MAX_TERMINAL_BYTES {
                return Err("its `pattern` is too complex".into());
            }
        }
        Ok(rest)
    }
}

/// Cuts a pattern into escapes, classes, the openings of groups, repetitions and single characters.
static LEXEMES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]])*\]|\(\?[=!:]|\{\d+,?\d*\}|.")
        .expect("it is valid")
});

impl<'a> Atom<'a> {
    fn has(&self, lexemes: &[&str]) -> bool {
        LEXEMES.find_iter(self.0).any(|lexeme| lexemes.contains(&lexeme.as_str()))
    }

    /// Returns Lark's sign for whether a look-ahead is negated, and the pattern that it looks for.
    fn look_ahead(&self) -> Option<(&'static str, &'a str)> {
        let inside = |opening| self.0.strip_prefix(opening)?.strip_suffix(')');
        inside("(?=").map(|ahead| ("", ahead)).or(inside("(?!").map(|ahead| ("~", ahead)))
    }

    /// Returns the pattern inside a group that is not repeated.
    fn group(&self) -> Option<&'a str> {
        let inside = self.0.strip_prefix('(')?.strip_suffix(')')?;
        inside.strip_prefix("?:").or(Some(inside).filter(|inside| !inside.starts_with('?')))
    }
}

/// Returns the atoms of each alternative at the top level of `pattern`.
fn branches(pattern: &str) -> Vec<Vec<Atom<'_>>> {
    let mut branches = vec![Vec::new()];
    let mut depth = 0_usize;
    let mut start = 0;
    let mut lexemes = LEXEMES.find_iter(pattern).peekable();
    while let Some(lexeme) = lexemes.next() {
        depth += usize::from(lexeme.as_str().starts_with('('));
        depth = depth.saturating_sub(usize::from(lexeme.as_str() == ")"));
        let is_repeated = lexemes.peek().is_some_and(|next| next.as_str().starts_with(['*', '+', '?', '{']));
        if depth == 0 && lexeme.as_str() == "|" {
            branches.push(Vec::new());
            start = lexeme.end();
        } else if depth == 0 && !is_repeated || lexemes.peek().is_none() {
            branches.last_mut().expect("there is one").push(Atom(&pattern[start..lexeme.end()]));
            start = lexeme.end();
        }
    }
    branches
}
