//! Known outputs, and random ones made of markup and its fragments. `PROPTEST_CASES` makes the latter a fuzzer.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;
use crate::chat::tool_parsers::HistoryCall;
use crate::testing::config;

fn syntax(name: &str) -> &'static CallSyntax {
    CallSyntax::all().find(|syntax| syntax.names[0] == name).unwrap()
}

fn layout(syntax_name: &str) -> Layout {
    let properties =
        json!({"text": {"type": "string"}, "count": {"type": "integer"}, "on": {"type": "boolean"}});
    let tools =
        ["f", "g"].map(|name| Tool::function(name.into(), Some(json!({"properties": properties})), None));
    Layout {
        thinking: Thinking::Optional,
        padded: true,
        calls: Some(syntax(syntax_name)),
        tools: tools.into(),
        ..Layout::default()
    }
}

fn qwen() -> Layout {
    layout("hermes")
}

fn deepseek() -> Layout {
    Layout { thinking: Thinking::Begun, padded: false, ..layout("deepseek_v4") }
}

/// Returns the pieces, and whether they hold whole calls.
fn parse(layout: &Layout, tokens: &[&str], cut: bool) -> (Vec<Piece>, bool) {
    let mut parser = Parser::new(layout.clone());
    let mut pieces = Vec::new();
    for token in tokens {
        parser.push(token);
        for piece in parser.take() {
            push_piece(&mut pieces, piece);
        }
    }
    parser.finish(cut);
    for piece in parser.take() {
        push_piece(&mut pieces, piece);
    }
    (pieces, parser.has_calls())
}

fn cuts(text: &str) -> impl Iterator<Item = (&str, &str)> {
    (0..=text.len()).filter_map(|at| text.split_at_checked(at))
}

/// Asserts the pieces of `output` at every split. `expected` has one string for each piece, after a letter for its
/// kind.
#[track_caller]
fn assert_parses(layout: Layout, output: &str, expected: &[&str]) {
    for (start, rest) in cuts(output) {
        let pieces = parse(&layout, &[start, rest], false).0.into_iter().map(|piece| match piece {
            Piece::Reasoning(text) => format!("R{text}"),
            Piece::Text(text) => format!("T{text}"),
            Piece::Call { name, .. } => format!("C{name}"),
            Piece::Arguments { text, .. } => format!("A{text}"),
        });
        assert_eq!(pieces.collect::<Vec<_>>(), expected, "cut after {start:?}");
    }
}

/// Asserts that the output is one whole call of `f` with these arguments.
#[track_caller]
fn assert_calls(layout: Layout, output: &str, arguments: Value) {
    let (pieces, is_whole) = parse(&layout, &[output], false);
    let [Piece::Call { name, .. }, Piece::Arguments { text, .. }] = &pieces[..] else {
        panic!("{output}: {pieces:?}")
    };
    assert_eq!(
        (name.as_str(), text.parse().ok(), is_whole),
        ("f", Some(arguments), true),
        "{output}: {text}"
    );
}

fn written(syntax: &CallSyntax, calls: &[(&str, Value)]) -> String {
    let call = |(name, arguments): &(&str, Value)| HistoryCall {
        name: (*name).into(),
        arguments: arguments.as_object().unwrap().clone(),
    };
    (syntax.write)(&calls.iter().map(call).collect::<Vec<_>>())
}

#[test]
fn thinking_is_split_off_only_at_the_start() {
    assert_parses(qwen(), "<think>\na\n\nb\n</think>\n\n c\n", &["Ra\n\nb", "T c\n"]);
    assert_parses(qwen(), "\n<think>\n\n</think>\n\nc", &["Tc"]);
    assert_parses(qwen(), " <thin<think>a</think>", &["T <thin<think>a</think>"]);
    assert_parses(qwen(), "<think>a <tool_call> </th", &["Ra <tool_call> </th"]);
    assert_parses(qwen(), "\n<thi", &["T\n<thi"]);
    assert_parses(deepseek(), " a\n</think>\nb</think>", &["R a\n", "T\nb</think>"]);
    assert_parses(deepseek(), "<think>a</think>b", &["Ra", "Tb"]);
    assert_parses(deepseek(), "</think>b", &["Tb"]);
    assert_parses(Layout::default(), "<think>a</think><tool_call>", &["T<think>a</think><tool_call>"]);
}

#[test]
fn a_call_that_ends_open_thinking_counts_and_one_inside_thinking_does_not() {
    let call = written(syntax("hermes"), &[("f", json!({}))]);
    assert_parses(qwen(), &format!("<think>\na\n{call}"), &["Ra", "Cf", "A{}"]);
    assert_parses(qwen(), &format!("<think>a{call}</think>b"), &[&format!("Ra{call}"), "Tb"]);
    assert_parses(qwen(), &format!("<think>a{call} or not"), &[&format!("Ra{call} or not")]);
    assert_eq!(parse(&qwen(), &["<think>a", &call], true).0, [Piece::Reasoning(format!("a{call}"))]);
}

#[test]
fn hermes_calls_in_the_shapes_that_models_write() {
    let call = |json: &str| format!("<tool_call>{json}</tool_call>");
    let tricky = r#"{"a": "}</tool_call>\"\\", "name": [{"arguments": {}}]}"#;
    for (json, arguments) in [
        (format!(r#"{{"name":"f","arguments":{tricky}}}"#).as_str(), tricky),
        (r#"{"arguments": {"a": 1}, "name": "f"}"#, r#"{"a": 1}"#),
        (r#"{"name": "f", "arguments": "{\"a\": 1}"}"#, r#"{"a": 1}"#),
        (r#"{"name": "f", "parameters": {"a": 1}, "id": 3}}"#, r#"{"a": 1}"#),
        (r#"{"name": "f", "x": {}, "arguments": {"a": 1}}"#, r#"{"a": 1}"#),
        ("{\"name\": \"f\", \"arguments\": {\"a\": \"x\ny\"}}", r#"{"a": "x\ny"}"#),
        (r#" {"name": "f"} "#, "{}"),
        (r#"{"name": "f", "arguments": {"a": "\d\n"}}"#, r#"{"a": "\\d\n"}"#),
        (r#"{'name': 'f', 'arguments': {'a': True, 'b': [1,],}}"#, r#"{"a": true, "b": [1]}"#),
        (r#"{"name": "f", "arguments": {"a": [1}"#, r#"{"a": [1]}"#),
    ] {
        assert_parses(qwen(), &call(json), &["Cf", &format!("A{arguments}")]);
    }
    for junk in ["", "f(1)", r#"{"name": 3}"#, "{a}"] {
        assert_parses(qwen(), &format!("x\n{}", call(junk)), &[&format!("Tx\n{}", call(junk))]);
    }
    let two = written(syntax("hermes"), &[("f", json!({})), ("g", json!({}))]);
    let both = ["Cf", "A{}", "Cg", "A{}"];
    assert_parses(qwen(), &format!("Hi\n{two}\nBye"), &["THi", "Cf", "A{}", "Cg", "A{}", "T\nBye"]);
    assert_parses(qwen(), &two.replace("</tool_call>", ""), &both);
    assert_parses(qwen(), &two.replace("</tool_call>\n<tool_call>", ""), &both);
    assert_parses(qwen(), &call(r#"[{"name": "f"}, {"name": "g"}]"#), &both);
    assert_parses(Layout { max_calls: Some(1), ..qwen() }, &two, &["Cf", "A{}"]);
    assert_parses(Layout { formatted: true, ..qwen() }, &format!("[{two}"), &[&format!("T[{two}")]);
    assert_parses(qwen(), "<tool_call>{\"name\": \"f\"}\nBye", &["Cf", "A{}", "T\nBye"]);
    assert_parses(qwen(), &call("<function=f></function>"), &["Cf", "A{}"]);
}

#[test]
fn llama_json_is_a_call_only_if_it_is_marked_or_names_a_tool() {
    let llama = || layout("llama3_json");
    assert_parses(llama(), r#"{"name": "f", "parameters": {"a": 1}}"#, &["Cf", r#"A{"a": 1}"#]);
    assert_parses(llama(), r#"<|python_tag|>{"name": "h"}; {"name": "g"}"#, &["Ch", "A{}", "Cg", "A{}"]);
    assert_parses(llama(), r#"{"type": "function", "name": "f", "parameters": {}}"#, &["Cf", "A{}"]);
    for text in [r#"{"name": "Ada", "age": 36}"#, "fn main() { f(); }", r#"{"a": {"b": 1}} {"#] {
        assert_parses(llama(), text, &[&format!("T{text}")]);
    }
}

#[test]
fn llama_json_needs_its_arguments_right_after_the_name() {
    for text in [
        r#"Your config is {"name": "f", "version": "1.0"} as asked."#,
        r#"{"name": "f", "description": "d", "parameters": {"type": "object"}}"#,
        r#"{"parameters": {"type": "object"}, "description": "d", "name": "f"}"#,
        r#"{"parameters": {}, "name": "h"} [{"name": "f"}]"#,
        "```json\n{\"a\": [1]}\n```",
    ] {
        assert_parses(layout("llama3_json"), text, &[&format!("T{text}")]);
    }
}

#[test]
fn llama_near_misses_leave_no_markup() {
    let llama = || layout("llama3_json");
    let call = r#"{"name": "f", "parameters": {"count": 1}}"#;
    for output in [
        &format!(r#"{{"type": "function", "function": {call}}}"#),
        &format!("```json\n{call}\n```"),
        &format!("[{call}]"),
        r#"{"parameters": {"count": 1}, "name": "f"}"#,
        r#"{"type": "function", "function": "f", "parameters": {"count": 1}}"#,
        "{\n        'name' : 'f', 'parameters': {'count': 1}}",
        "[f(count=1)]",
    ] {
        assert_calls(llama(), output, json!({"count": 1}));
    }
    let one = ["Cf", r#"A{"count": 1}"#];
    assert_parses(llama(), &format!("[{call}, {call}]"), &[one, one].concat());
    assert_parses(llama(), &format!("```\n{call}\n```\nBye"), &[one[0], one[1], "T\nBye"]);
    assert_parses(
        llama(),
        &format!("{call}\n{{\"name\": \"Ada\"}}"),
        &[one[0], one[1], "T\n{\"name\": \"Ada\"}"],
    );

    // No grammar would have held these to the schema.
    let strict = Layout { tools: [Tool::function("f".into(), None, Some(true))].into(), ..llama() };
    for text in [r#"{"parameters": {"count": 1}, "name": "f"}"#, "[f(count=1)]"] {
        assert_parses(strict.clone(), text, &[&format!("T{text}")]);
    }
}

#[test]
fn json_with_stray_quotes_is_read_in_full_or_is_not_whole() {
    let call =
        |value: &str| format!(r#"<tool_call>{{"name": "f", "arguments": {{"text": {value}}}}}</tool_call>"#);
    for (value, text) in [
        (r#""print("hi")""#, r#"print("hi")"#),
        (r#""print("a", "b", f"{c}")""#, r#"print("a", "b", f"{c}")"#),
        (r#""x = "<b>"""#, r#"x = "<b>""#),
        ("\"\"\"a\n\"b\"\"\"\"", "a\n\"b\""),
        ("\"a\" // why, \"so\"\n", "a"),
        ("/* } */ \"a\", # none\n", "a"),
        ("'it's'", "it's"),
    ] {
        assert_calls(qwen(), &call(value), json!({"text": text}));
    }
    for value in [r#""s.split(",")""#, r#""print("}")""#, r#""5" tall""#, r#""a" + "b""#, r#""a", "b""#] {
        assert!(!parse(&qwen(), &[&call(value)], false).1, "{value}");
    }
}

#[test]
fn a_parameter_beside_the_arguments_is_one_of_them() {
    for call in [
        r#"{"name": "f", "arguments": {"text": "a"}, "count": 1}"#,
        r#"{"name": "f", "count": 1, "arguments": {"text": "a"}}"#,
        r#"{"arguments": "{\"text\": \"a\"}", "name": "f", "count": 1}"#,
    ] {
        assert_calls(qwen(), &format!("<tool_call>{call}</tool_call>"), json!({"text": "a", "count": 1}));
    }
    assert_parses(qwen(), "<tool_call>{\"name\": \"f\", \"arguments\": {}\nBye", &["Cf", "A{}", "T\nBye"]);
}

#[test]
fn python_literals_mean_what_they_mean_in_python() {
    for (arguments, expected) in [
        ("text='''a\n'b''', count=1_000", json!({"text": "a\n'b", "count": 1000})),
        (r#"text=r"\d\n", count=.5"#, json!({"text": r"\d\n", "count": 0.5})),
        (r#"text="a" 'b', count=0x10"#, json!({"text": "ab", "count": 16})),
        (r"text='\x41\0\101\U0001F600\d'", json!({"text": "A\0A😀\\d"})),
        (
            r#"text="print("hi")", more=dict(a=1, b=("c",))"#,
            json!({"text": "print(\"hi\")", "more": {"a": 1, "b": ["c"]}}),
        ),
        ("text: 'a', # one, two\n count: 1", json!({"text": "a", "count": 1})),
        (r#"{"text": "a"}"#, json!({"text": "a"})),
        (r#""a", **{"count": 1}"#, json!({"text": "a", "count": 1})),
        ("", json!({})),
    ] {
        assert_calls(layout("pythonic"), &format!("[     f({arguments})]"), expected);
    }
    assert!(!parse(&layout("pythonic"), &[r#"[f(text="a" + "b")]"#], false).1);
}

#[test]
fn a_broken_tag_ends_with_its_line() {
    let xml = |inside: &str| format!("<tool_call>\n{inside}\n</function>\n</tool_call>");
    for inside in [
        "<function=f>\n<parameter=text\">\nls\n</parameter>",
        "<function=f>\n<parameter=\"text>ls</parameter>",
        "<function=f\n<parameter=text\nls\n</parameter>",
    ] {
        assert_parses(layout("qwen3_xml"), &(xml(inside) + " Bye"), &["Cf", r#"A{"text": "ls"}"#, "T Bye"]);
    }
    assert_parses(
        layout("qwen3_xml"),
        "<tool_call><function=f><parameter=te",
        &["Cf", "A{}", "T<parameter=te"],
    );
    let dsml = written(syntax("deepseek_v4"), &[("f", json!({"text": "ls"}))]).replace("text\"", "text");
    assert_parses(deepseek(), &format!("</think>{dsml} Bye"), &["Cf", r#"A{"text": "ls"}"#, "T Bye"]);
}

#[test]
fn xml_markup_that_is_only_mentioned_is_text() {
    for text in ["s = '</parameter>' + t", "<a></parameter>\n<b>", "a</parameter>"] {
        let call = format!(
            "<function=f>\n<parameter=text>\n{text}\n</parameter>\n<parameter=count>1</parameter> </function>"
        );
        assert_calls(layout("qwen3_xml"), &call, json!({"text": text, "count": 1}));
    }
    let prose = "Use a tag such as <function=NAME> to call one.";
    assert_parses(layout("qwen3_xml"), prose, &[&format!("T{prose}")]);
}

#[test]
fn pythonic_calls_become_json_and_other_lists_stay_text() {
    let pythonic = || layout("pythonic");
    let arguments = r#"A{"text": "it's", "on": true, "rest": [1, null, {"k": 2.5}]}"#;
    let calls = r#"[f(text='it\'s', on=True, rest=[1, None, {'k': 2.5}]), g()]"#;
    assert_parses(pythonic(), "[f()]\n[g()]", &["Cf", "A{}", "Cg", "A{}"]);
    assert_parses(pythonic(), calls, &["Cf", arguments, "Cg", "A{}"]);
    for text in ["[1, 2]", "see [the docs](x)", "[len(a)]", "a[f]", "[f(1)](https://x) and [g()](y)"] {
        assert_parses(pythonic(), text, &[&format!("T{text}")]);
    }
}

#[test]
fn xml_values_take_their_types_from_the_schema() {
    let xml = || layout("qwen3_xml");
    let call =
        written(syntax("qwen3_xml"), &[("f", json!({"text": 12, "count": "12", "on": "True", "more": [1]}))]);
    let arguments = r#"A{"text": "12", "count": 12, "on": true, "more": [1]}"#;
    assert_parses(xml(), &call, &["Cf", arguments]);
    assert_parses(xml(), &call.replace("<tool_call>\n", ""), &["Cf", arguments]);
    assert_parses(xml(), &call.replace("\n</parameter>", ""), &["Cf", arguments]);
    assert_parses(xml(), r#"<tool_call>{"name": "f"}</tool_call>"#, &["Cf", "A{}"]);
}

/// Returns calls in the form of Mistral's later models, which the syntax reads but does not write.
fn mistral_series(calls: &[(&str, Value)]) -> String {
    calls
        .iter()
        .map(|(name, arguments)| format!("[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{arguments}"))
        .collect()
}

#[test]
fn mistral_calls_in_both_forms() {
    let mistral = || layout("mistral");
    let both = ["THi", "Cf", r#"A{"text": "[ARGS]}"}"#, "Cg", "A{}", "T\nBye"];
    for calls in [
        r#" [{"name": "f", "arguments": {"text": "[ARGS]}"}, "id": "a1b2c3d4e"}, {"name": "g", "arguments": {}}]"#,
        r#"[{"name": "f", "arguments": {"text": "[ARGS]}"}}][TOOL_CALLS][{"name": "g"}]"#,
        r#"f[ARGS]{"text": "[ARGS]}"}[TOOL_CALLS]g[ARGS]{}"#,
        r#" f[CALL_ID]a1b2c3d4e[ARGS] {"text": "[ARGS]}"} [TOOL_CALLS]g[ARGS]{}"#,
    ] {
        assert_parses(mistral(), &format!("Hi[TOOL_CALLS]{calls}\nBye"), &both);
    }
    for text in
        ["[TOOL_CALLS]", "[TOOL_CALLS][]", "[TOOL_CALLS] is a marker.", "[TOOL_CALLS]f[ARGS]1", "f[ARGS]{}"]
    {
        assert_parses(mistral(), text, &[&format!("T{text}")]);
    }
    assert_parses(mistral(), "[TOOL_CALLS]x[TOOL_CALLS]f[ARGS]{}", &["T[TOOL_CALLS]x", "Cf", "A{}"]);
    assert_calls(mistral(), "[TOOL_CALLS]f[ARGS]{'count': 1", json!({"count": 1}));
    assert!(!parse(&mistral(), &[r#"[TOOL_CALLS]f[ARGS]{"text": "print("}")"}"#], false).1);
}

#[test]
fn dsml_calls_become_json() {
    let dsml = |calls: &[(&str, Value)]| written(syntax("deepseek_v4"), calls);
    let block = dsml(&[("f", json!({"city": "深圳 \"南\"\n<b></｜", "a>b": [1, null]})), ("g", json!({}))]);
    let arguments = r#"A{"city": "深圳 \"南\"\n<b></｜", "a>b": [1, null]}"#;
    let expected = ["Rr", "Tt", "Cf", arguments, "Cg", "A{}"];
    assert_parses(deepseek(), &format!("r</think>t\n\n{block}"), &expected);
    assert_parses(deepseek(), &format!("r</think>t{}", block.replace("<｜DSML｜tool_calls>", "")), &expected);
    let loose =
        dsml(&[("f", json!({"a": "{oops"}))]).replace("true", "false").replace("</｜DSML｜invoke>", "");
    assert_parses(deepseek(), &format!("</think>{loose}"), &["Cf", r#"A{"a": "{oops"}"#]);
    assert_parses(
        deepseek(),
        "</think><｜DSML｜tool_calls>\nno <b> call</｜DSML｜tool_calls>",
        &["Tno <b> call"],
    );
}

#[test]
fn arguments_leave_as_they_are_written() {
    for syntax in CallSyntax::all() {
        let mut parser = Parser::new(layout(syntax.names[0]));
        parser.push(written(syntax, &[("f", json!({"text": "xyz"}))]).split('z').next().unwrap());
        assert!(matches!(parser.take().last(), Some(Piece::Arguments { text, .. }) if text.ends_with("xy")));
    }
}

const FRAGMENTS: [&str; 29] = [
    "/",
    "#",
    "```",
    "r",
    "</parameter>",
    "<think>",
    "</think>",
    "<",
    "</",
    ">",
    "{",
    "}",
    "[",
    "]",
    "(",
    ")",
    "=",
    "\"",
    "'",
    "\\",
    ",",
    ":",
    "\n",
    " ",
    "1",
    "a",
    "中",
    "\u{0}",
    "\\ud800",
];

/// Outputs in which the pieces of a well-written call are dropped, repeated and mixed with other fragments.
fn layouts_and_outputs() -> impl Strategy<Value = (Layout, Vec<String>)> {
    let thinking = select(&[Thinking::Never, Thinking::Off, Thinking::Optional, Thinking::Begun][..]);
    (forms(), thinking, any::<[bool; 3]>()).prop_flat_map(
        |(form, thinking, [padded, one_call, formatted])| {
            let layout =
                Layout { thinking, padded, max_calls: one_call.then_some(1), formatted, ..form.layout() };
            let call = form.write(&[("f", json!({"text": "t", "count": 1})), ("g", json!({}))]);
            let mut pieces: Vec<_> =
                call.split_inclusive(['>', '{', ',', '(', '=', ']']).map(String::from).collect();
            let whole = pieces.clone();
            pieces.extend(FRAGMENTS.map(String::from));
            let edits = vec((0..whole.len(), select(pieces), any::<bool>()), 0..10).prop_map(move |edits| {
                edits.into_iter().fold(whole.clone(), |mut output, (place, piece, replaces)| {
                    output[place] = if replaces { piece } else { piece + &output[place] };
                    output
                })
            });
            (Just(layout), edits)
        },
    )
}

/// A way in which a model writes calls.
#[derive(Clone, Copy, Debug)]
enum WrittenForm {
    /// The form that the syntax of this name writes.
    Own(&'static str),
    MistralSeries,
}

impl WrittenForm {
    fn layout(self) -> Layout {
        match self {
            Self::Own(name) => layout(name),
            Self::MistralSeries => layout("mistral"),
        }
    }

    fn write(self, calls: &[(&str, Value)]) -> String {
        match self {
            Self::Own(name) => written(syntax(name), calls),
            Self::MistralSeries => mistral_series(calls),
        }
    }
}

fn forms() -> impl Strategy<Value = WrittenForm> {
    let own = CallSyntax::all().map(|syntax| WrittenForm::Own(syntax.names[0]));
    select(own.chain([WrittenForm::MistralSeries]).collect::<Vec<_>>())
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
    vec(("[a-c]{1,3}", value), 0..3).prop_map(Value::from_iter)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_output_cut_anywhere_parses_as_the_whole((layout, fragments) in layouts_and_outputs(), cut: bool) {
        let output = fragments.concat();
        let whole = parse(&layout, &[&output], cut);
        prop_assert_eq!(&parse(&layout, &fragments.iter().map(String::as_str).collect::<Vec<_>>(), cut), &whole);
        for (start, rest) in cuts(&output) {
            prop_assert_eq!(&parse(&layout, &[start, rest], cut), &whole);
        }
        // The APIs rely on this order.
        for (at, piece) in whole.0.iter().enumerate() {
            match piece {
                Piece::Reasoning(_) => prop_assert_eq!(at, 0),
                Piece::Arguments { index, text } => {
                    let follows_its_call = matches!(&whole.0[at - 1], Piece::Call { index: call, .. } if call == index);
                    prop_assert!(follows_its_call);
                    if whole.1 {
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
        form in forms(),
    ) {
        // One syntax does not write a value's type, so the schemas say which values are strings.
        let names: Vec<_> = calls.iter().enumerate().map(|(index, (name, _))| format!("{name}{index}")).collect();
        let calls: Vec<_> = names.iter().zip(calls).map(|(name, (_, arguments))| (name.as_str(), arguments)).collect();
        let tools = calls.iter().map(|(name, arguments)| {
            let schema = |value: &Value| json!({"type": if value.is_string() { json!("string") } else { json!(["integer", "null", "array", "object"]) }});
            let properties = Value::from_iter(arguments.as_object().unwrap().iter().map(|(key, value)| (key, schema(value))));
            Tool::function((*name).into(), Some(json!({"properties": properties})), None)
        });
        let layout = Layout { tools: tools.collect(), ..form.layout() };
        let output = format!("<think>\nr\n</think>\n\nt\n{}", form.write(&calls));
        let (pieces, is_whole) = parse(&layout, &[&output], false);
        prop_assert!(is_whole && pieces[..2] == [Piece::Reasoning("r".into()), Piece::Text("t".into())]);
        let parsed = pieces[2..].chunks(2).map(|call| match call {
            [Piece::Call { name, .. }, Piece::Arguments { text, .. }] => (name.as_str(), text.parse().unwrap()),
            other => panic!("{other:?}"),
        });
        prop_assert_eq!(parsed.collect::<Vec<(_, Value)>>(), calls);
        let markers = ["｜DSML｜", "tool_call>", "[TOOL_CALLS]", "[ARGS]"];
        for (start, _) in cuts(&output) {
            let shown = format!("{:?}", parse(&layout, &[start], true).0);
            prop_assert!(!markers.iter().any(|marker| shown.contains(marker)), "{}", shown);
        }
    }
}
