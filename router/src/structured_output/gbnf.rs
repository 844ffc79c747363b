//! GBNF, the `root ::= ...` notation of llama.cpp and of vLLM's examples, rewritten as Lark.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::lark::literal;

enum GbnfToken {
    Name(String),
    Defines,
    /// Any other token, already written in Lark.
    Other(String),
}

pub fn is_gbnf(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.and_then(|line| line.split_once("::=")).is_some_and(|(name, _)| name.trim().chars().all(is_in_name))
}

pub fn to_lark(text: &str) -> Result<String, String> {
    let mut rules: Vec<(String, Vec<GbnfToken>)> = Vec::new();
    let mut tokens = tokenize(text)?.into_iter().peekable();
    while let Some(token) = tokens.next() {
        match (token, tokens.next_if(|next| matches!(next, GbnfToken::Defines)), rules.last_mut()) {
            (GbnfToken::Name(name), Some(_), _) => rules.push((name, Vec::new())),
            (token @ (GbnfToken::Name(_) | GbnfToken::Other(_)), None, Some((_, body))) => body.push(token),
            _ => return Err("expected a rule's name before `::=`".into()),
        }
    }
    let indices: HashMap<_, _> =
        rules.iter().enumerate().map(|(index, (name, _))| (name.as_str(), index)).collect();
    if indices.len() < rules.len() {
        return Err("a rule is defined twice".into());
    }
    let find =
        |name: &str| indices.get(name).copied().ok_or_else(|| format!("the rule {name} is not defined"));
    let uses = rules.iter().map(|(_, body)| {
        body.iter()
            .filter_map(|token| if let GbnfToken::Name(name) = token { Some(find(name)) } else { None })
            .collect()
    });
    let regular = regular(&uses.collect::<Result<Vec<_>, _>>()?);
    let name = |index: usize| format!("{}{index}", if regular[index] { "T" } else { "r" });

    let mut lark = format!("start: {}\n", name(find("root")?));
    for (index, (_, body)) in rules.iter().enumerate() {
        let mut words = vec![format!("{}:", name(index))];
        // Lark wants an empty alternative spelled out.
        let fill = |words: &mut Vec<String>| {
            if words.len() == 1 || words.last().is_some_and(|last| last == "|" || last == "(") {
                words.push(literal(""));
            }
        };
        for token in body {
            match token {
                GbnfToken::Name(used) => words.push(name(find(used)?)),
                GbnfToken::Other(word) => {
                    if word == "|" || word == ")" {
                        fill(&mut words);
                    }
                    words.push(word.clone());
                }
                GbnfToken::Defines => unreachable!("it starts another rule"),
            }
        }
        fill(&mut words);
        lark += &(words.join(" ") + "\n");
    }
    Ok(lark)
}

/// Returns for each rule whether it never leads to a recursion. Such rules become lexemes, which are far faster to
/// match.
fn regular(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        for &rule in used {
            users[rule].push(user);
        }
    }
    let mut unsettled: Vec<_> = uses.iter().map(Vec::len).collect();
    let mut settled: Vec<_> = (0..uses.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    unsettled.into_iter().map(|count| count == 0).collect()
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-' || character == '_'
}

fn tokenize(text: &str) -> Result<Vec<GbnfToken>, String> {
    let mut rest = text.chars().peekable();
    let mut tokens = Vec::new();
    let run = |rest: &mut Peekable<Chars>, goes_on: fn(char) -> bool| -> String {
        std::iter::from_fn(|| rest.next_if(|&next| goes_on(next))).collect()
    };
    while let Some(character) = rest.next() {
        let word = match character {
            _ if character.is_whitespace() => continue,
            '#' => {
                run(&mut rest, |next| next != '\n');
                continue;
            }
            _ if is_in_name(character) => {
                tokens.push(GbnfToken::Name(format!("{character}{}", run(&mut rest, is_in_name))));
                continue;
            }
            ':' if rest.next() == Some(':') && rest.next() == Some('=') => {
                tokens.push(GbnfToken::Defines);
                continue;
            }
            '"' => literal(
                &enclosed(&mut rest, '"')?.into_iter().map(|(character, _)| character).collect::<String>(),
            ),
            '[' => class(&enclosed(&mut rest, ']')?),
            '{' => format!(
                "{{{}}}",
                enclosed(&mut rest, '}')?.into_iter().map(|(digit, _)| digit).collect::<String>()
            ),
            '.' => "/(?s:.)/".into(),
            '(' | ')' | '|' | '*' | '+' | '?' => character.into(),
            _ => return Err(format!("unexpected {character:?}")),
        };
        tokens.push(GbnfToken::Other(word));
    }
    Ok(tokens)
}

/// Returns the characters up to `end`, and whether each was escaped.
fn enclosed(rest: &mut Peekable<Chars>, end: char) -> Result<Vec<(char, bool)>, String> {
    let mut characters = Vec::new();
    loop {
        let unclosed = || format!("expected a closing {end}");
        let character = rest.next().ok_or_else(unclosed)?;
        if character == end {
            return Ok(characters);
        }
        if character != '\\' {
            characters.push((character, false));
            continue;
        }
        let escaped = match rest.next().ok_or_else(unclosed)? {
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            kind @ ('x' | 'u' | 'U') => {
                let length = match kind {
                    'x' => 2,
                    'u' => 4,
                    _ => 8,
                };
                let digits: String = rest.take(length).collect();
                let code = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
                code.ok_or_else(|| format!("\\{kind}{digits} is no character"))?
            }
            other if other.is_ascii_alphanumeric() => return Err(format!("GBNF has no escape \\{other}")),
            other => other,
        };
        characters.push((escaped, true));
    }
}

/// Returns a character class. Every member is written by its code, since regular expressions give more characters a
/// meaning.
fn class(members: &[(char, bool)]) -> String {
    let first = usize::from(members.first() == Some(&('^', false)));
    let member = |(index, &(character, escaped)): (usize, &(char, bool))| match character {
        '^' if index < first => "^".into(),
        '-' if !escaped && index > first && index + 1 < members.len() => "-".into(),
        _ => format!("\\x{{{:x}}}", u32::from(character)),
    };
    format!("/[{}]/", members.iter().enumerate().map(member).collect::<String>())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn rules_without_recursion_become_lexemes() {
        let gbnf =
            "# lists\nroot ::= \"[\" (item-1\n  | root)* \"\\x5d\" # end\nitem-1 ::= | [^a-c\\]-]{1,2} .";
        let lark = "start: r0\nr0: \"[\" ( T1 | r0 ) * \"]\"\n\
                    T1: \"\" | /[^\\x{61}-\\x{63}\\x{5d}\\x{2d}]/ {1,2} /(?s:.)/\n";
        assert!(is_gbnf(gbnf) && !is_gbnf("start: \"::=\""));
        assert_eq!(to_lark(gbnf).unwrap(), lark);
        assert_eq!(to_lark("root ::= other").unwrap_err(), "the rule other is not defined");
    }

    proptest! {
        #![proptest_config(crate::testing::config())]

        #[test]
        fn any_text_gives_a_grammar_or_an_error(body in r#"(root|a|::=|[ \n"\[\]{}()|*^#\\xu0中-]){0,20}"#) {
            let lark = to_lark(&format!("root ::= {body}"));
            prop_assert!(lark.map_or_else(|error| !error.is_empty(), |lark| lark.starts_with("start: ")));
        }
    }
}
