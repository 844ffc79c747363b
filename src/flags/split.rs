//! `--flags=TEXT`: several arguments in one, as the systemd units pass `FLAGS`. Splitting by systemd, or by a shell's
//! rules, would strip the quotes from JSON.

use std::ffi::OsString;

use anyhow::{Context, Result};
use serde::de::IgnoredAny;

pub fn expand(arguments: impl Iterator<Item = OsString>) -> Result<Vec<OsString>> {
    let mut words = Vec::new();
    for argument in arguments {
        match argument.to_string_lossy().strip_prefix("--flags=") {
            Some(text) => words.extend(split(text)?.into_iter().map(OsString::from)),
            None => words.push(argument),
        }
    }
    Ok(words)
}

/// Splits `text` into words. Spaces separate them, except inside quotes, which are dropped, and inside JSON, which is kept as it is.
fn split(text: &str) -> Result<Vec<String>> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let piece;
        (piece, rest) = match first {
            _ if first.is_ascii_whitespace() => {
                words.extend(word.take());
                rest = &rest[1..];
                continue;
            }
            '\'' | '"' => {
                rest[1..].split_once(first).with_context(|| format!("--flags: a {first} is not closed"))?
            }
            '{' | '[' => rest.split_at(json_length(rest).unwrap_or(1)),
            _ => rest.split_at(first.len_utf8()),
        };
        word.get_or_insert_default().push_str(piece);
    }
    words.extend(word);
    Ok(words)
}

fn json_length(text: &str) -> Option<usize> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_group_words_and_json_keeps_its_own() {
        let text = r#" --a {"b": ["it's \"", 1]}  --c=["d"] '{"e": 1}' --f="g é" '' [::1]:9 * "#;
        let words =
            ["--a", r#"{"b": ["it's \"", 1]}"#, r#"--c=["d"]"#, r#"{"e": 1}"#, "--f=g é", "", "[::1]:9", "*"];
        assert_eq!(split(text).unwrap(), words);
        assert_eq!(split("a 'b").unwrap_err().to_string(), "--flags: a ' is not closed");
    }
}
