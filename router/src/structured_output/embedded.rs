//! Rewrites a custom tool's Lark grammar, so that it can stand inside a call.
//!
//! llguidance's lexer is greedy and never backs up. After `/.+/` it would take the backslash of a quoted line end,
//! or the start of a closing tag, for more of the line. So a grammar without recursion becomes a single lexeme. In
//! one with recursion, each escape in a run of characters becomes a lexeme of its own.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::quoted;

/// The terminals of Lark's `common` that can match a character which JSON escapes.
const COMMON: [(&str, &str); 10] = [
    ("LF", r"\n"),
    ("CR", r"\r"),
    ("NEWLINE", r"(\r?\n)+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
    ("ESCAPED_STRING", r#""([^"\\]|\\.)*""#),
    ("SH_COMMENT", r"#.*"),
    ("SQL_COMMENT", r"--.*"),
    ("CPP_COMMENT", r"//.*"),
    ("C_COMMENT", r"/\*([^*]|\*+[^*/])*\*+/"),
];

/// The parts of a Lark grammar that are rewritten, or that must not be taken for those.
static PARTS: LazyLock<Regex> = LazyLock::new(|| {
    let string = r#""(?:\\.|[^"\\])*""#;
    let parts = [
        r"(?<dropped>(?:#|//).*|->\s*\w+)".into(),
        r"%import\s+common\s*(?:\.(?<import>\w+)(?:\s*->\s*(?<alias>\w+))?|\((?<imports>[^)]*)\))".into(),
        format!(r"(?<low>{string})\s*\.\.\s*(?<high>{string})"),
        format!(r"(?<string>{string})(?<case>i\b)?"),
        r"/(?<regex>(?:\\.|[^/\\])+)/(?<flags>[imsux]*)".into(),
        r"(?<unsupported>%json|%regex|%lark|~\s*[^\s\d])".into(),
        r"(?<directive>%\w+|::|(?m:^)[ \t]*\w+\[)".into(),
        r"(?m:^)[ \t]*[?!]?(?<head>\w+)(?:\.-?\d+)?[ \t]*:".into(),
        r"(?<name>[A-Za-z_]\w*)".to_owned(),
    ];
    Regex::new(&parts.join("|")).expect("it is valid")
});

/// What a grammar's definitions are turned into.
#[derive(Clone, Copy, PartialEq)]
enum DefinitionForm {
    Terminals,
    Rules,
    /// A directive such as `%ignore` depends on which definitions are terminals.
    Unchanged,
}

pub struct Embedded<'a> {
    source: &'a str,
    form: DefinitionForm,
}

impl<'a> Embedded<'a> {
    pub fn new(source: &'a str) -> Self {
        let mut uses = HashMap::<_, HashSet<_>>::new();
        let mut head = "";
        for found in PARTS.captures_iter(source) {
            if found.name("directive").is_some() {
                return Self { source, form: DefinitionForm::Unchanged };
            }
            head = found.name("head").map_or(head, |name| name.as_str());
            uses.entry(head).or_default().extend(found.name("name").map(|name| name.as_str()));
        }
        Self { source, form: if has_cycle(uses) { DefinitionForm::Rules } else { DefinitionForm::Terminals } }
    }

    pub fn is_regular(&self) -> bool {
        self.form == DefinitionForm::Terminals
    }

    /// Returns the grammar for a JSON string of its texts, quotes included.
    pub fn quoted(&self) -> Result<String, String> {
        self.rewrite(true, |start| match self.form {
            DefinitionForm::Terminals => format!("start: WHOLE\nWHOLE: \"\\\"\" {start} \"\\\"\""),
            _ => format!(r#"start: "\"" {start} "\"""#),
        })
    }

    /// Returns the grammar for a text that has none of `forbidden` and is followed by `closing`. Both are terminals.
    pub fn raw(&self, forbidden: &str, closing: &str) -> Result<String, String> {
        self.rewrite(false, |start| match self.form {
            DefinitionForm::Terminals => {
                format!("start: whole\nwhole[lazy]: ({start} & ~({forbidden})) {closing}")
            }
            _ => format!("start: {start} {closing}"),
        })
    }

    fn rewrite(&self, is_quoted: bool, start: impl Fn(&str) -> String) -> Result<String, String> {
        let mut rewritten = start(&self.rename("start")) + "\n";
        let mut done = 0;
        for found in PARTS.captures_iter(self.source) {
            let range = found.get_match().range();
            rewritten += &self.source[done..range.start];
            rewritten += &self.part(&found, is_quoted)?;
            done = range.end;
        }
        Ok(rewritten + &self.source[done..])
    }

    /// Returns a definition's new name. Lark tells terminals from rules by the case of their names.
    fn rename(&self, name: &str) -> String {
        let was = if name.chars().any(|letter| letter.is_ascii_lowercase()) { "rule" } else { "terminal" };
        match self.form {
            DefinitionForm::Terminals => format!("{was}_{name}").to_uppercase(),
            DefinitionForm::Rules => format!("{was}_{name}").to_lowercase(),
            DefinitionForm::Unchanged if name == "start" => "own_start".into(),
            DefinitionForm::Unchanged => name.into(),
        }
    }

    fn part(&self, found: &Captures, is_quoted: bool) -> Result<String, String> {
        let part = |name| found.name(name).map(|part| part.as_str());
        let whole = found.get_match().as_str();
        let escape = |string| match serde_json::from_str::<String>(string) {
            Ok(text) => Ok(regex::escape(&text)),
            Err(error) => Err(format!("{string}: {error}")),
        };
        if part("dropped").is_some() {
            Ok(String::new())
        } else if let Some(names) = part("import").or(part("imports")) {
            names
                .split(',')
                .map(str::trim)
                .map(|name| self.import(name, part("alias").unwrap_or(name), is_quoted))
                .collect()
        } else if let Some(name) = part("head") {
            Ok(self.rename(name) + ":")
        } else if let Some(name) = part("name") {
            Ok(self.rename(name))
        } else if part("unsupported").is_some() {
            Err(format!("`{whole}` is not supported in the grammar of a tool"))
        } else if !is_quoted || part("directive").is_some() {
            Ok(whole.into())
        } else if let (Some(low), Some(high)) = (part("low"), part("high")) {
            self.quote(&format!("[{}-{}]", escape(low)?, escape(high)?))
        } else if let Some(string) = part("string") {
            self.quote(&format!("(?{}:{})", part("case").unwrap_or_default(), escape(string)?))
        } else {
            self.quote(&format!("(?{}:{})", &found["flags"], &found["regex"]))
        }
    }

    fn import(&self, name: &str, alias: &str, is_quoted: bool) -> Result<String, String> {
        let alias = self.rename(alias);
        Ok(match COMMON.iter().find(|(known, _)| is_quoted && *known == name) {
            Some((_, pattern)) => format!("{alias}: {}\n", self.quote(pattern)?),
            None => format!("%import common.{name} -> COMMON_{name}\n{alias}: COMMON_{name}\n"),
        })
    }

    fn quote(&self, pattern: &str) -> Result<String, String> {
        let parsed = regex_syntax::parse(pattern).map_err(|error| error.to_string())?;
        Ok(if self.form == DefinitionForm::Rules {
            quoted::lexemes(&parsed)
        } else {
            quoted::terminal(&parsed)
        })
    }
}

/// Returns whether the grammar is recursive. `uses` has the names that each definition refers to.
fn has_cycle(uses: HashMap<&str, HashSet<&str>>) -> bool {
    let mut users = HashMap::<_, Vec<_>>::new();
    let mut unsettled = HashMap::new();
    for (&head, names) in &uses {
        let defined = names.iter().filter(|&name| uses.contains_key(name));
        unsettled.insert(head, defined.inspect(|&&name| users.entry(name).or_default().push(head)).count());
    }
    let mut settled: Vec<_> =
        unsettled.iter().filter(|(_, count)| **count == 0).map(|(&head, _)| head).collect();
    while let Some(name) = settled.pop() {
        for user in users.remove(name).unwrap_or_default() {
            let count = unsettled.entry(user).and_modify(|count| *count -= 1).or_default();
            settled.extend((*count == 0).then_some(user));
        }
    }
    unsettled.into_values().any(|count| count > 0)
}
