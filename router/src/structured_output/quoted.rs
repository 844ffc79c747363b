//! Rewrites a regular expression to match its texts as they stand inside a JSON string.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition};
use serde_json::Value;

pub fn terminal(pattern: &Hir) -> String {
    lark(&quote(pattern))
}

/// Returns the body of a rule, in which each escape that an unbounded run of a class can hold is a lexeme of its own.
pub fn lexemes(pattern: &Hir) -> String {
    let run = |sub: Hir| Hir::repetition(Repetition { min: 1, max: None, greedy: true, sub: Box::new(sub) });
    match pattern.kind() {
        HirKind::Capture(capture) => lexemes(&capture.sub),
        HirKind::Repetition(Repetition { min: min @ (0 | 1), max: None, sub, .. }) => {
            let HirKind::Class(Class::Unicode(class)) = sub.kind() else { return terminal(pattern) };
            let (plain, escapes) = split_class(class.clone());
            let branches: Vec<_> = plain.map(run).iter().chain(&escapes).map(lark).collect();
            format!("(({}){})", branches.join(" | "), if *min == 0 { '*' } else { '+' })
        }
        _ => terminal(pattern),
    }
}

fn lark(pattern: &Hir) -> String {
    format!("/{}/", pypto_common::grammar::regex_to_lark(&pattern.to_string(), ""))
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

fn quote_class(class: ClassUnicode) -> Hir {
    let (plain, escapes) = split_class(class);
    Hir::alternation(escapes.into_iter().chain(plain).collect())
}

/// Returns the characters that stand for themselves, and the escape of each other one. The control characters that have
/// no short escape are left out.
fn split_class(mut class: ClassUnicode) -> (Option<Hir>, Vec<Hir>) {
    let holds =
        |character: &char| class.iter().any(|range| (range.start()..=range.end()).contains(character));
    let escapes = "\"\\\n\r\t\u{8}\u{c}".chars().filter(holds);
    let escapes =
        escapes.map(|character| Hir::literal(escaped(&character.to_string()).into_bytes())).collect();
    let ranges = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    class.difference(&ClassUnicode::new(ranges.map(|(low, high)| ClassUnicodeRange::new(low, high))));
    ((!class.ranges().is_empty()).then(|| Hir::class(Class::Unicode(class))), escapes)
}
