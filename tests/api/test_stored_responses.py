"""Responses that later requests refer to, and tools that take free text."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from support import scripted
from support.harness import Server
from support.scripted import ANSWER, SCHEMA, cue

RESPONSES = "/v1/responses"
THINKING = {"model": "actor", "reasoning": {"effort": "high"}}
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
PATCH = '*** Begin\n+a "quoted" line\n*** End'


def test_a_conversation_goes_on_by_id_or_by_reference_as_if_it_were_sent_whole(openai_client):
    def create(**fields):
        return openai_client.responses.create(**THINKING, tools=TOOLS, **fields)

    question = {"role": "user", "content": cue("weather")}
    first = create(input=[question], instructions="These instructions are not carried over.")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": cue("answer")} for call in first.output[2:]
    ]
    whole = create(input=[question, *first.output, *results])
    count = whole.usage.input_tokens
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    by_id = create(input=results, previous_response_id=first.id)
    for same in (by_id, create(input=[question, *references, *results])):
        usage = same.usage
        assert (same.output_text, usage.input_tokens) == (ANSWER, count)
        assert usage.input_tokens_details.cached_tokens == (count - 1) // 32 * 32
    assert by_id.previous_response_id == first.id

    openai_client.responses.delete(first.id)
    third = create(input="Thanks.", previous_response_id=by_id.id)
    assert third.usage.input_tokens > count


def test_get_delete_and_store_false(openai_client):
    responses = openai_client.responses
    events = list(responses.create(**THINKING, input=cue("answer"), stream=True))
    stored = events[-1].response
    unstored = responses.create(**THINKING, input=cue("answer"), store=False)
    assert responses.retrieve(stored.id) == stored
    responses.delete(stored.id)
    for gone in (stored, unstored):
        for use in (
            responses.retrieve,
            responses.delete,
            lambda id: responses.create(**THINKING, input="a", previous_response_id=id),
            lambda _, item=gone.output[0]: responses.create(**THINKING, input=[{"id": item.id}]),
        ):
            with pytest.raises(openai.NotFoundError, match="was not found"):
                use(gone.id)


def test_a_client_chooses_no_part_of_an_id(actor):
    body = {"input": cue("answer")}
    headers = {"X-Request-Id": "mine"}
    first, second = [actor.call(RESPONSES, body, headers=headers)[1]["id"] for _ in range(2)]
    assert first != second and "mine" not in first and first not in actor.log()


def test_a_tool_in_a_namespace_is_known_by_its_own_name_too(actor):
    tools = [{"type": "namespace", "name": "sky", "tools": TOOLS}, {"type": "web_search"}]
    chosen = {"type": "function", "name": "weather"}
    for choice in ("auto", chosen, {"type": "allowed_tools", "mode": "auto", "tools": [tools[1], chosen]}):
        body = THINKING | {"input": cue("calls"), "tools": tools, "tool_choice": choice, "max_output_tokens": 60}
        called = actor.post(RESPONSES, body)["output"][1]
        assert (called["namespace"], called["name"]) == ("sky", "weather")


def test_an_overflow_says_that_nothing_is_truncated(server):
    assert "does not truncate" in server.error(RESPONSES, {"input": "a b " * 20000, "truncation": "auto"})["message"]


def test_the_store_is_bounded(server):
    def store(padding):
        return server.post(RESPONSES, {"input": "a", "max_output_tokens": 1, "metadata": {"a": "x" * padding}})["id"]

    oldest, *_, newest = [store(padding) for padding in [0] + [(13 << 20) + 1000] * 5]
    error = server.error(RESPONSES, {"input": "a", "previous_response_id": oldest}, 404)
    assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")
    assert server.call(f"{RESPONSES}/{newest}", method="DELETE")[0] == 200


@pytest.mark.parametrize(
    ("syntax", "write"), [("hermes", scripted.hermes), ("qwen3_xml", scripted.xml), ("deepseek_v4", scripted.dsml)]
)
def test_a_custom_tool_gets_its_text(tmp_path, syntax, write):
    lines = 'LINE: /.+/\nline: "+" LINE LF -> added\n%import common.LF\nstart: "*** Begin" LF lines "*** " LINE\n'
    grammars = [lines + "lines: line+"] + [lines + "?lines: line lines?"] * (syntax != "deepseek_v4")
    formats = [None, *({"type": "grammar", "syntax": "lark", "definition": grammar} for grammar in grammars)]
    model = scripted.build(tmp_path, "qwen3", {"patch": write([("patch", {"input": PATCH})])})
    with Server("--tool-call-parser", syntax, model=model) as server:
        for given in formats:
            tools = [{"type": "custom", "name": "patch", "format": given}, {"type": "web_search"}]
            body = {"input": cue("patch"), "tools": tools, "max_output_tokens": 100}
            (item,) = server.post(RESPONSES, body)["output"]
            assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", PATCH)
            stream = server.send(RESPONSES, body | {"stream": True}).getresponse().read().splitlines()
            events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: ")]
            pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
            assert [event["delta"] for event in events if event["type"].endswith("input.delta")] == [PATCH]


@pytest.mark.parametrize("syntax", ["hermes", "pythonic", "qwen3_xml", "deepseek_v4"])
def test_a_custom_tools_grammar_holds_random_weights(syntax):
    word = 'start: "say \\"" word "\\"\\n"\n'
    grammars = [
        ("regex", 'say "[ab]"\\n'),
        ("lark", word + 'word: "a" | "b"'),
        ("lark", word + 'word: "a" | "b"\nunused: "(" unused? ")"'),
        ("lark", word + 'word: "a" | "b"\n%llguidance {}'),
    ]
    with Server("--tool-call-parser", syntax) as server:
        for kind, definition in grammars:
            tool = {
                "type": "custom",
                "name": "f",
                "format": {"type": "grammar", "syntax": kind, "definition": definition},
            }
            body = {"input": "a", "tools": [tool], "tool_choice": tool, "enable_thinking": False, "max_tokens": 200}
            assert server.post(RESPONSES, body)["output"][-1]["input"] in ('say "a"\n', 'say "b"\n')
