//! Known outputs, and random ones made of markup and its fragments. `PROPTEST_CASES` makes the latter a fuzzer.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;
use crate::testing::config;

const QWEN: Layout = Layout {
    thinking: Thinking::Optional,
    padded: true,
    calls: Some(CallSyntax::Hermes),
    one_call: false,
    formatted: false,
};
const DEEPSEEK: Layout =
    Layout { thinking: Thinking::Begun, padded: false, calls: Some(CallSyntax::Dsml), ..QWEN };

/// The pieces, and whether they hold whole calls.
fn parse(layout: Layout, tokens: &[&str], cut: bool) -> (Vec<Piece>, bool) {
    let (mut parser, mut pieces) = (Parser::new(layout), Vec::new());
    for token in tokens {
        parser.push(token);
        parser.take().into_iter().for_each(|piece| push_piece(&mut pieces, piece));
    }
    parser.finish(cut);
    parser.take().into_iter().for_each(|piece| push_piece(&mut pieces, piece));
    (pieces, parser.has_calls())
}

fn cuts(text: &str) -> impl Iterator<Item = (&str, &str)> {
    (0..=text.len()).filter_map(|at| text.split_at_checked(at))
}

/// `expected` has one string for each piece, after a letter for its kind.
#[track_caller]
fn assert_parses(layout: Layout, output: &str, expected: &[&str]) {
    for (start, rest) in cuts(output) {
        let pieces = parse(layout, &[start, rest], false).0.into_iter().map(|piece| match piece {
            Piece::Reasoning(text) => format!("R{text}"),
            Piece::Text(text) => format!("T{text}"),
            Piece::Call { name, .. } => format!("C{name}"),
            Piece::Arguments { text, .. } => format!("A{text}"),
        });
        assert_eq!(pieces.collect::<Vec<_>>(), expected, "cut after {start:?}");
    }
}

fn hermes(calls: &[(&str, Value)]) -> String {
    let call = |(name, arguments): &(&str, Value)| {
        format!("\n<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    calls.iter().map(call).collect()
}

fn dsml(calls: &[(&str, Value)]) -> String {
    let mut block = String::from("\n\n<｜DSML｜tool_calls>\n");
    for (name, arguments) in calls {
        block += &format!("<｜DSML｜invoke name=\"{name}\">\n");
        for (key, value) in arguments.as_object().unwrap() {
            let (string, text) = (value.is_string(), value.as_str().map_or(value.to_string(), String::from));
            block += &format!(
                "<｜DSML｜parameter name=\"{key}\" string=\"{string}\">{text}</｜DSML｜parameter>\n"
            );
        }
        block += "</｜DSML｜invoke>\n";
    }
    block + "</｜DSML｜tool_calls>"
}

#[test]
fn thinking_is_split_off_only_at_the_start() {
    assert_parses(QWEN, "<think>\na\n\nb\n</think>\n\n c\n", &["Ra\n\nb", "T c\n"]);
    assert_parses(QWEN, "\n<think>\n\n</think>\n\nc", &["Tc"]);
    assert_parses(QWEN, " <thin<think>a</think>", &["T <thin<think>a</think>"]);
    assert_parses(QWEN, "<think>a <tool_call> </th", &["Ra <tool_call> </th"]);
    assert_parses(QWEN, "\n<thi", &["T\n<thi"]);
    assert_parses(DEEPSEEK, " a\n</think>\nb</think>", &["R a\n", "T\nb</think>"]);
    assert_parses(DEEPSEEK, "<think>a</think>b", &["Ra", "Tb"]);
    assert_parses(DEEPSEEK, "</think>b", &["Tb"]);
    assert_parses(Layout::default(), "<think>a</think><tool_call>", &["T<think>a</think><tool_call>"]);
}

#[test]
fn hermes_calls_in_the_shapes_that_models_write() {
    let call = |json: &str| format!("<tool_call>{json}</tool_call>");
    let tricky = r#"{"a": "}</tool_call>\"\\", "name": [{"arguments": {}}]}"#;
    for (json, arguments) in [
        (format!(r#"{{"name":"f","arguments":{tricky}}}"#).as_str(), tricky),
        (r#"{"arguments": {"a":1}, "name": "f"}"#, r#"{"a": 1}"#),
        (r#"{"name": "f", "arguments": "{\"a\": 1}"}"#, r#"{"a": 1}"#),
        (r#"{"name": "f", "parameters": {"a": 1}, "id": 3}}"#, r#"{"a": 1}"#),
        (r#"{"name": "f", "x": {}, "arguments": {"a": 1}}"#, r#"{"a": 1}"#),
        ("{\"name\": \"f\", \"arguments\": {\"a\": \"x\ny\"}}", r#"{"a": "x\ny"}"#),
        (r#" {"name": "f"} "#, "{}"),
        (r#"{"name": "f", "arguments": {"a": "\d\n"}}"#, r#"{"a": "\\d\n"}"#),
    ] {
        assert_parses(QWEN, &call(json), &["Cf", &format!("A{arguments}")]);
    }
    for junk in ["", "f(1)", r#"{"name": 3}"#, r#"{"name": "f", "arguments": 3}"#, r#"{"name": "f""#, "{a}"] {
        assert_parses(QWEN, &format!("x\n{}", call(junk)), &[&format!("Tx\n{}", call(junk))]);
    }
    let two = hermes(&[("f", json!({})), ("g", json!({}))]);
    assert_parses(QWEN, &format!("Hi{two}\nBye"), &["THi", "Cf", "A{}", "Cg", "A{}", "T\nBye"]);
    assert_parses(QWEN, &two.replace("</tool_call>", ""), &["Cf", "A{}", "Cg", "A{}"]);
    assert_parses(Layout { one_call: true, ..QWEN }, &two, &["Cf", "A{}"]);
    assert_parses(Layout { formatted: true, ..QWEN }, &format!("[{two}"), &[&format!("T[{two}")]);
    assert_parses(QWEN, "<tool_call>{\"name\": \"f\"}\nBye", &["Cf", "A{}", "T\nBye"]);
    for broken in [r#"{"a": [1}"#, r#"{"a": yes}}"#] {
        assert!(!parse(QWEN, &[&call(&format!(r#"{{"name": "f", "arguments": {broken}"#))], false).1);
    }
}

#[test]
fn dsml_calls_become_json() {
    let block = dsml(&[("f", json!({"city": "深圳 \"南\"\n<b></｜", "a>b": [1, null]})), ("g", json!({}))]);
    let arguments = r#"A{"city": "深圳 \"南\"\n<b></｜", "a>b": [1,null]}"#;
    assert_parses(DEEPSEEK, &format!("r</think>t{block}"), &["Rr", "Tt", "Cf", arguments, "Cg", "A{}"]);
    let loose =
        dsml(&[("f", json!({"a": "{oops"}))]).replace("true", "false").replace("</｜DSML｜invoke>", "<x>");
    assert_parses(DEEPSEEK, &format!("</think>{loose}"), &["Cf", r#"A{"a": "{oops"}"#]);
    assert_parses(
        DEEPSEEK,
        "</think><｜DSML｜tool_calls>\nno <b> call</｜DSML｜tool_calls>",
        &["Tno <b> call"],
    );
}

#[test]
fn arguments_leave_as_they_are_written() {
    let calls = [("f", json!({"a": "xyz"}))];
    for (layout, output) in [(QWEN, hermes(&calls)), (DEEPSEEK, format!("</think>{}", dsml(&calls)))] {
        let mut parser = Parser::new(layout);
        parser.push(output.split('z').next().unwrap());
        assert!(matches!(parser.take().last(), Some(Piece::Arguments { text, .. }) if text.ends_with("xy")));
    }
}

const FRAGMENTS: &[&str] = &[
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<｜DSML｜tool_calls>",
    "</｜DSML｜tool_calls>",
    "<｜DSML｜invoke name=\"f\">",
    "</｜DSML｜invoke>",
    "<｜DSML｜parameter name=\"k\" string=\"true\">",
    "<｜DSML｜parameter name=\"k\" string=\"false\">",
    "</｜DSML｜parameter>",
    "<｜DSML｜",
    "</｜DSML｜",
    "<tool_call>{\"name\": \"f\", \"arguments\": {",
    "{\"name\": \"f\"",
    "\"arguments\":",
    "<",
    "</",
    ">",
    "{",
    "}",
    "[",
    "]",
    "\"",
    "\\",
    ",",
    ":",
    "\n",
    " ",
    "1",
    "a",
    "中",
    "😀",
    "\u{0}",
    "\\ud800",
];

fn layouts() -> impl Strategy<Value = Layout> {
    let thinking = select(&[Thinking::Never, Thinking::Off, Thinking::Optional, Thinking::Begun][..]);
    let calls = select(&[None, Some(CallSyntax::Hermes), Some(CallSyntax::Dsml)][..]);
    (thinking, calls, any::<[bool; 3]>()).prop_map(|(thinking, calls, [padded, one_call, formatted])| {
        Layout { thinking, padded, calls, one_call, formatted }
    })
}

fn arguments() -> impl Strategy<Value = Value> {
    let text = || "[a中😀<>/{}\\[\\]\"\\\\ \n\t]{0,8}";
    let leaf =
        prop_oneof![text().prop_map(Value::from), any::<i8>().prop_map(Value::from), Just(Value::Null)];
    let value = leaf.prop_recursive(2, 6, 3, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            vec((text(), inner), 0..3).prop_map(Value::from_iter)
        ]
    });
    vec(("[a-c中 ]{1,3}", value), 0..3).prop_map(Value::from_iter)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_output_cut_anywhere_parses_as_the_whole(
        layout in layouts(),
        fragments in vec(select(FRAGMENTS), 0..24),
        cut: bool,
    ) {
        let output = fragments.concat();
        let whole = parse(layout, &[&output], cut);
        prop_assert_eq!(&parse(layout, &fragments, cut), &whole);
        for (start, rest) in cuts(&output) {
            prop_assert_eq!(&parse(layout, &[start, rest], cut), &whole);
        }
        // The APIs rely on this order.
        for (at, piece) in whole.0.iter().enumerate() {
            match piece {
                Piece::Reasoning(_) => prop_assert_eq!(at, 0),
                Piece::Arguments { index, text } => {
                    let follows_its_call = matches!(&whole.0[at - 1], Piece::Call { index: call, .. } if call == index);
                    prop_assert!(follows_its_call);
                    if whole.1 && layout.calls == Some(CallSyntax::Dsml) {
                        prop_assert!(serde_json::from_str::<Value>(text).is_ok(), "{}", text);
                    }
                }
                _ => {}
            }
        }
    }

    #[test]
    fn calls_come_back_as_written_and_a_truncated_output_leaks_no_markup(
        calls in vec((select(&["f", "get.天气"][..]), arguments()), 1..3),
        is_qwen: bool,
    ) {
        let (layout, output) = match is_qwen {
            true => (QWEN, format!("<think>\nr\n</think>\n\nt{}", hermes(&calls))),
            false => (DEEPSEEK, format!("r</think>t{}", dsml(&calls))),
        };
        let (pieces, is_whole) = parse(layout, &[&output], false);
        prop_assert!(is_whole && pieces[..2] == [Piece::Reasoning("r".into()), Piece::Text("t".into())]);
        let parsed = pieces[2..].chunks(2).map(|call| match call {
            [Piece::Call { name, .. }, Piece::Arguments { text, .. }] => (name.as_str(), text.parse().unwrap()),
            other => panic!("{other:?}"),
        });
        prop_assert_eq!(parsed.collect::<Vec<(_, Value)>>(), calls);
        for (start, _) in cuts(&output) {
            let shown = format!("{:?}", parse(layout, &[start], true).0);
            prop_assert!(!shown.contains("｜DSML｜") && !shown.contains("tool_call>"), "{}", shown);
        }
    }
}
