//! Rewrites a regular expression or a Lark grammar to match its texts as they stand inside a JSON string.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition};
use serde_json::Value;

use super::lark::literal;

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

/// The parts of a Lark grammar that stand for text, and the comments, in which they mean nothing.
static LEXEMES: LazyLock<Regex> = LazyLock::new(|| {
    let string = r#""(?:\\.|[^"\\])*""#;
    let lexemes = [
        r"(?<comment>(?:#|//).*)".into(),
        r"%import\s+common\s*(?:\.(?<name>\w+)(?:\s*->\s*(?<alias>\w+))?|\((?<names>[^)]*)\))".into(),
        format!(r"(?<low>{string})\s*\.\.\s*(?<high>{string})"),
        format!(r"(?<string>{string})(?<case>i\b)?"),
        r"/(?<regex>(?:\\.|[^/\\])+)/(?<flags>[imsux]*)".into(),
        r"%json|%regex|%lark|~\s*[^\s\d]".to_owned(),
    ];
    Regex::new(&lexemes.join("|")).expect("it is valid")
});

pub fn terminal(pattern: &Hir) -> String {
    let quoted = quote(pattern).to_string();
    format!("/{}/", pypto_grammar::regex_to_lark(&quoted, ""))
}

pub fn grammar(source: &str) -> Result<String, String> {
    let (mut rewritten, mut done) = (String::new(), 0);
    for found in LEXEMES.captures_iter(source) {
        let range = found.get_match().range();
        rewritten += &source[done..range.start];
        rewritten += &lexeme(&found)?;
        done = range.end;
    }
    Ok(rewritten + &source[done..])
}

fn lexeme(found: &Captures) -> Result<String, String> {
    let part = |name| found.name(name).map(|part| part.as_str());
    let text = |string| serde_json::from_str::<String>(string).map_err(|error| format!("{string}: {error}"));
    if part("comment").is_some() {
        Ok(String::new())
    } else if let Some(names) = part("name").or(part("names")) {
        names.split(',').map(str::trim).map(|name| import(name, part("alias").unwrap_or(name))).collect()
    } else if let (Some(low), Some(high)) = (part("low"), part("high")) {
        parse(&format!("[{}-{}]", regex::escape(&text(low)?), regex::escape(&text(high)?)))
    } else if let Some(string) = part("string") {
        match part("case") {
            Some(_) => parse(&format!("(?i){}", regex::escape(&text(string)?))),
            None => Ok(literal(&escaped(&text(string)?))),
        }
    } else if let (Some(pattern), Some(flags)) = (part("regex"), part("flags")) {
        parse(&format!("(?{flags}:{pattern})"))
    } else {
        Err(format!("`{}` is not supported in the grammar of a tool", found.get_match().as_str()))
    }
}

fn import(name: &str, alias: &str) -> Result<String, String> {
    Ok(match COMMON.iter().find(|(known, _)| *known == name) {
        Some((_, pattern)) => format!("{alias}: {}\n", parse(pattern)?),
        None => format!("%import common.{name} -> {alias}\n"),
    })
}

fn parse(pattern: &str) -> Result<String, String> {
    regex_syntax::parse(pattern).map(|parsed| terminal(&parsed)).map_err(|error| error.to_string())
}

fn escaped(text: &str) -> String {
    let string = Value::from(text).to_string();
    string[1..string.len() - 1].into()
}

fn quote(pattern: &Hir) -> Hir {
    let each = |parts: &[Hir]| parts.iter().map(quote).collect();
    match pattern.kind() {
        HirKind::Literal(text) => Hir::literal(escaped(&String::from_utf8_lossy(&text.0)).into_bytes()),
        HirKind::Class(Class::Unicode(class)) => quote_class(class.clone()),
        HirKind::Class(Class::Bytes(class)) => class.to_unicode_class().map_or_else(Hir::fail, quote_class),
        HirKind::Repetition(repetition) => {
            Hir::repetition(Repetition { sub: Box::new(quote(&repetition.sub)), ..*repetition })
        }
        HirKind::Capture(capture) => quote(&capture.sub),
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        HirKind::Empty | HirKind::Look(_) => pattern.clone(),
    }
}

/// The control characters that have no short escape are left out.
fn quote_class(mut class: ClassUnicode) -> Hir {
    let holds =
        |character: &char| class.iter().any(|range| (range.start()..=range.end()).contains(character));
    let escapes = "\"\\\n\r\t\u{8}\u{c}".chars().filter(holds);
    let mut branches: Vec<_> =
        escapes.map(|character| Hir::literal(escaped(&character.to_string()).into_bytes())).collect();
    let ranges = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    class.difference(&ClassUnicode::new(ranges.map(|(low, high)| ClassUnicodeRange::new(low, high))));
    if !class.ranges().is_empty() {
        branches.push(Hir::class(Class::Unicode(class)));
    }
    Hir::alternation(branches)
}
