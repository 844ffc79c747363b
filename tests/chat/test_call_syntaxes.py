"""A tool is offered and its call understood, or the request is refused. The template says how calls are written."""

import json

import jsonschema
import pytest

from support import checkpoints, scripted
from support.harness import CHAT, Server
from support.scripted import CALLS, SCHEMA, THOUGHT, saying

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": SCHEMA}}]
EACH = "{% for key, value in call.arguments.items() %}"
# This table says how a template writes one call in each syntax, and how the model writes several.
SYNTAXES = {
    "llama3_json": ('{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}', scripted.llama_json),
    "pythonic": ("[{{ call.name }}(" + EACH + "{{ key }}={{ value | tojson }}{% endfor %})]", scripted.pythonic),
    "qwen3_xml": (
        "<tool_call>\n<function={{ call.name }}>\n"
        + EACH
        + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        scripted.xml,
    ),
}
FOREIGN = [
    ">>>{{ call.name }}\n{{ call.arguments | tojson }}",
    "<function={{ call.name }}>{{ call.arguments | tojson }}</function>",
    '[{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}]',
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ call.name }}\n```json\n{{ call.arguments | tojson }}\n```",
]


def template(call):
    return (
        "{{ tools | tojson if tools }}{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
        "{% for each in turn.tool_calls %}{% set call = each.function %}" + call + "{% endfor %}<|im_end|>"
        "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.fixture(scope="module", params=SYNTAXES)
def caller(request, tmp_path_factory):
    call, write = SYNTAXES[request.param]
    scripts = {"calls": write(CALLS), "data": '{"name": "Ada", "likes": [1, 2]} is no call.'}
    model = scripted.build(tmp_path_factory.mktemp("caller"), "qwen3", scripts)
    (model / "chat_template.jinja").write_text(template(call))
    with Server(model=model) as running:
        yield running


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_calls_are_understood_with_no_flag(caller, tool_choice, strict):
    fields = {"tools": [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": strict}}], "tool_choice": tool_choice}
    choice = caller.chat(saying("calls"), **fields)
    assert (calls_of(choice), choice["message"]["content"], choice["finish_reason"]) == (CALLS, None, "tool_calls")
    chunks = caller.stream(CHAT, {"messages": saying("calls")} | fields)
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    pieces = [delta["function"]["arguments"] for delta in deltas if delta["index"] == 0]
    assert len(pieces) > 2 and json.loads("".join(pieces)) == CALLS[0][1]


def test_text_that_only_looks_like_a_call_stays_text(caller):
    choice = caller.chat(saying("data"), tools=TOOLS)
    assert (choice["message"]["content"], calls_of(choice)) == ('{"name": "Ada", "likes": [1, 2]} is no call.', [])


@pytest.mark.parametrize("syntax", [*SYNTAXES, "hermes", "mistral", "deepseek_v4"])
def test_random_weights_can_only_write_a_valid_call(syntax):
    properties = {
        "word": {"type": "string", "maxLength": 4},
        "unit": {"enum": ["°C", "12"]},
        "size": {"type": "integer", "minimum": -5, "maximum": 99},
        "flags": {"type": "array", "items": {"type": ["boolean", "null"]}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    body = {"messages": saying("a"), "tools": [tool], "tool_choice": tool, "enable_thinking": False}
    with Server("--tool-call-parser", syntax) as server:
        choices = server.post(CHAT, body | {"temperature": 2, "seed": 1, "n": 6, "max_tokens": 600})["choices"]
    for choice in choices:
        ((name, arguments),) = calls_of(choice)
        assert (name, choice["finish_reason"]) == ("f", "tool_calls")
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("call", FOREIGN)
def test_a_syntax_that_is_not_parsed_is_refused_with_tools_only(tmp_path, call):
    model = checkpoints.copy(tmp_path)
    (model / "chat_template.jinja").write_text(template(call))
    with Server(model=model) as server:
        message = server.error(CHAT, {"messages": saying("a"), "tools": TOOLS})["message"]
        assert "--tool-call-parser" in message and call[:2] in message
        assert server.chat(saying("a"), max_tokens=1)["finish_reason"] == "length"


def test_a_template_that_ignores_tools_still_shows_tools_calls_and_results(smollm2):
    question = {"role": "user", "content": "What is the weather in Oslo for the next 2 days?"}
    first = smollm2.chat([question], tools=TOOLS, tool_choice="required", parallel_tool_calls=False, temperature=0)
    ((name, arguments),) = calls_of(first)
    assert (name, arguments["city"]) == ("weather", "Oslo")
    result = {"role": "tool", "tool_call_id": first["message"]["tool_calls"][0]["id"], "content": "Sleet."}
    prompt = smollm2.prompt([question, first["message"], result], tools=TOOLS)
    assert "Looks outside." in prompt and '"city": "Oslo"' in prompt and "Sleet." in prompt


ONE, TWO = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in CALLS)
NEAR_MISSES = {
    "qwen3": {
        "open thinking": (f"<think>\n{THOUGHT}\n{scripted.hermes(CALLS)}", CALLS),
        "closed thinking": (f"<think>\nMaybe {scripted.hermes(CALLS[1:])} is one.</think>No, it is not.", []),
        "two in one": (f"<tool_call>{ONE}\n{TWO}</tool_call>", CALLS),
    },
    "deepseek": {"no block": ("Fine.</think>" + scripted.dsml(CALLS).partition("\n")[2], CALLS)},
}


@pytest.mark.parametrize("dialect", NEAR_MISSES)
def test_near_misses_are_read_as_what_they_mean(tmp_path, dialect):
    scripts = {name: text for name, (text, _) in NEAR_MISSES[dialect].items()}
    with Server(model=scripted.build(tmp_path, dialect, scripts)) as server:
        for name, (_, calls) in NEAR_MISSES[dialect].items():
            choice = server.chat(saying(name), tools=TOOLS, enable_thinking=True)
            assert (calls_of(choice), choice["finish_reason"]) == (calls, "tool_calls" if calls else "stop"), name


def strict(name="weather", schema=SCHEMA):
    return [{"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}]


# Each of these calls has a number of days that the schema rules out.
LOOSE = {
    "llama3_json": [
        '{"name" : "weather", "parameters": {"days": 99}} is what I call.',
        ["{'name': 'weather', 'parameters':", " {'days': 98}} is the next one."],
        '{\n        "name": "weather", "parameters": {"days": 97}} is the last.',
    ],
    "pythonic": ["[     weather (days=96)] is what I call."],
    "qwen3_xml": ["<function=weather>\n<parameter=days>\n95\n</parameter>\n</function>"],
}
PROSE = 'Your config is {"name": "weather", "version": "1.0"}, and <function=NAME> calls [it](x).'


@pytest.mark.parametrize("syntax", LOOSE)
def test_a_strict_tool_holds_whatever_is_read_as_a_call_and_nothing_else(tmp_path, syntax):
    schema = {"type": "object", "properties": {"days": {"const": 1}}, "required": ["days"]}
    scripts = {f"loose {index}": text for index, text in enumerate(LOOSE[syntax])}
    model = scripted.build(tmp_path, "qwen3", scripts | {"prose": PROSE})
    fields = {"tools": strict(schema=schema), "parallel_tool_calls": False, "max_tokens": 100}
    with Server("--tool-call-parser", syntax, model=model) as server:
        for name in scripts:
            assert calls_of(server.chat(saying(name), **fields)) == [("weather", {"days": 1})], name
        assert server.chat(saying("prose"), **fields)["message"]["content"] == PROSE


@pytest.mark.parametrize(("syntax", "write"), [("hermes", scripted.hermes), ("qwen3_xml", scripted.xml)])
def test_strict_calls_may_end_thinking_that_is_never_closed(tmp_path, syntax, write):
    scripts = {
        "open": f"<think>\n{THOUGHT}\n{write(CALLS)}",
        "closed": f"<think>\nA draft in <tool_call> tags:\n{write(CALLS[1:])}\nIt is wrong.</think>No call is needed.",
    }
    fields = {"tools": strict(), "enable_thinking": True, "max_tokens": 200}
    with Server("--tool-call-parser", syntax, model=scripted.build(tmp_path, "qwen3", scripts)) as server:
        for more in ({}, {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}):
            choice = server.chat(saying("open"), **fields, **more)
            assert (calls_of(choice), choice["finish_reason"]) == (CALLS, "tool_calls"), more
        choice = server.chat(saying("closed"), **fields)
        assert (calls_of(choice), choice["message"]["content"]) == ([], "No call is needed.")
        assert server.chat(saying("open"), thinking_token_budget=20, **fields | {"max_tokens": 30})["finish_reason"]


def test_a_budget_lets_the_model_finish_its_own_closing_marker(tmp_path):
    scripts = {"spelt": ["<think>", "Hmm, yes.", "</th", "ink>", "The answer is here."]}
    with Server(model=scripted.build(tmp_path, "qwen3", scripts)) as server:
        whole = server.chat(saying("spelt"), enable_thinking=True, max_tokens=20)["message"]
        assert (
            server.chat(saying("spelt"), enable_thinking=True, max_tokens=20, thinking_token_budget=3)["message"]
            == whole
        )


def test_xml_values_of_a_strict_tool_are_read_as_the_type_that_was_checked(tmp_path):
    digit = {"type": "string", "pattern": "^[0-9]$"}
    cases = [
        ({"type": ["string", "null"], "enum": ["c", None]}, '"c"', ["c", None]),
        ({"anyOf": [{"type": "integer", "minimum": 100, "maximum": 101}, digit]}, "4", [100, 101]),
        ({"type": "string"}, "12345", ["12345"]),
        ({"type": ["string", "null"]}, "None", [None]),
        ({"type": ["string", "integer"]}, "77", [77]),
        ({"type": ["string", "integer"]}, "7 days", ["7 days"]),
        ({"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "string"}]}, "['x']", [["x"]]),
    ]
    # A token ends where the value starts, so that the grammar cannot turn the model away before that.
    scripts = {
        f"case {index}": [
            f"<tool_call>\n<function=f{index}>\n<parameter=key{index}>\n",
            f"{written}\n</parameter>\n</function>\n</tool_call>",
        ]
        for index, (_, written, _) in enumerate(cases)
    }
    with Server("--tool-call-parser", "qwen3_xml", model=scripted.build(tmp_path, "qwen3", scripts)) as server:
        for index, (schema, _, allowed) in enumerate(cases):
            unlisted = strict(f"f{index}", {"type": "object", "additionalProperties": schema})
            listed = strict(f"f{index}", {"type": "object", "properties": {f"key{index}": schema}})
            for tools in [listed] if index < 2 else [listed, unlisted]:
                choice = server.chat(saying(f"case {index}"), tools=tools, parallel_tool_calls=False, max_tokens=100)
                assert calls_of(choice)[0][1][f"key{index}"] in allowed, schema


def test_max_tool_calls(actor):
    assert calls_of(actor.chat(saying("calls"), tools=TOOLS, enable_thinking=True, max_tool_calls=1)) == CALLS[:1]


def test_a_required_call_that_is_not_strict_keeps_all_that_can_be_kept(tmp_path):
    paging = {"limit": 5, "offset": 10}
    properties = {"offset": {"type": "integer"}, "limit": {"type": "integer"}}
    odd = {"code": {"type": "string", "pattern": r"^(\w)\1(?<!x)$", "maxLength": 2}, "on": {"const": True}}
    scripts = {"paging": scripted.hermes([("f", paging)]), "nothing": '<tool_call>{"name": "f", "arguments": {}}'}

    def call(name, schema):
        tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"} | schema}}]
        fields = {"tool_choice": "required", "parallel_tool_calls": False, "enable_thinking": False}
        return calls_of(server.chat(saying(name), tools=tools, max_tokens=200, **fields))[0][1]

    with Server(model=scripted.build(tmp_path, "qwen3", scripts)) as server:
        assert call("paging", {"properties": properties}) == paging
        held = call("nothing", {"properties": odd, "required": [*odd]})
        assert held["on"] is True and len(held["code"]) <= 2
