"""Thinking and tool calls in chat completions, through the stock client, in each dialect."""

import json

import openai
import pytest

from support.harness import CHAT
from support.scripted import ANSWER, CALLS, REPORT, SCHEMA, THOUGHT, Weather, cue, saying

TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
THINKING = {"model": "actor", "reasoning_effort": "high"}


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def summary(completion):
    """Returns the parts of a completion that a streamed and a whole answer must agree on."""
    choice = completion.choices[0]
    usage = completion.usage
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    said = [getattr(choice.message, key, None) or "" for key in ("reasoning", "reasoning_content", "content")]
    return said, calls, choice.finish_reason, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens


@pytest.fixture
def ask(openai_client):
    """Asks for a stream and for the whole answer, checks that they agree, and returns the accumulated one."""

    def both(messages, **fields):
        fields = THINKING | {"messages": messages} | fields
        with openai_client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            stream.until_done()
        whole = openai_client.chat.completions.create(**fields)
        openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
        assert summary(stream.current_completion_snapshot) == summary(whole)
        return stream.current_completion_snapshot

    return both


def test_a_whole_tool_loop(ask):
    first = ask(saying("weather"), tools=[TOOL]).choices[0]
    assert (first.message.reasoning, first.message.content) == (THOUGHT, "One moment.")
    assert (calls_of(first.message), first.finish_reason) == (CALLS, "tool_calls")
    assert len({call.id for call in first.message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": cue("answer")} for call in first.message.tool_calls]
    second = ask([*saying("weather"), first.message, *results], tools=[TOOL]).choices[0]
    assert (second.message.content, second.message.tool_calls, second.finish_reason) == (ANSWER, None, "stop")


def test_arguments_arrive_in_pieces_after_the_name(actor):
    chunks = actor.stream(CHAT, THINKING | {"messages": saying("calls"), "tools": [TOOL]})
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    for index in range(len(CALLS)):
        first, *rest = [delta for delta in deltas if delta["index"] == index]
        assert (first["type"], first["function"]["name"]) == ("function", "weather") and first["id"]
        assert rest and all(set(delta) == {"index", "function"} for delta in rest)
        assert all(set(delta["function"]) == {"arguments"} for delta in rest)


def test_the_parse_helpers(openai_client):
    chat = openai_client.chat.completions
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    calls = chat.parse(**THINKING, messages=saying("weather"), tools=tools).choices[0].message.tool_calls
    assert [call.function.parsed_arguments for call in calls] == [Weather(**arguments) for _, arguments in CALLS]
    with chat.stream(**THINKING, messages=saying("report"), response_format=Weather) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.reasoning, message.parsed) == (THOUGHT, Weather(**REPORT))


def test_a_format_and_tools_together_allow_either(ask):
    fields = {
        "tools": [TOOL],
        "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}},
    }
    assert calls_of(ask(saying("calls"), **fields).choices[0].message) == CALLS
    assert json.loads(ask(saying("report"), **fields).choices[0].message.content) == REPORT


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"tool_choice": "required"}, 2),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, 1),
        ({"parallel_tool_calls": False}, 1),
    ],
)
def test_a_choice_of_tools_leaves_thinking_free(ask, fields, count):
    choice = ask(saying("calls"), tools=[TOOL], **fields).choices[0]
    assert (choice.message.reasoning, choice.finish_reason) == (THOUGHT, "tool_calls")
    assert choice.message.content is None and calls_of(choice.message)[0] == CALLS[0]
    assert len(choice.message.tool_calls) == count


@pytest.mark.parametrize("fields", [{}, {"tools": [TOOL], "tool_choice": "none"}])
def test_without_tools_a_call_is_text(ask, fields):
    choice = ask(saying("calls"), **fields).choices[0]
    assert "Paris" in choice.message.content and (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_running_out_anywhere_is_length_and_leaks_no_markup(ask):
    whole = ask(saying("weather"), tools=[TOOL])
    (thought, _, content), calls, _, tokens, thinking = summary(whole)
    assert 0 < thinking < tokens
    for limit in range(3, tokens, 5):
        (cut_thought, _, cut_content), cut_calls, reason, *counts = summary(
            ask(saying("weather"), tools=[TOOL], max_tokens=limit)
        )
        assert (reason, counts) == ("length", [limit, min(limit, thinking)])
        assert cut_thought[:4] == thought[:4] and (limit >= thinking or not cut_content)
        assert "DSML｜" not in cut_content and "tool_call>" not in cut_content and content.startswith(cut_content[:4])
        assert all(call[1].startswith(cut[1]) for cut, call in zip(cut_calls, calls, strict=False))


def test_stop_strings_apply_to_the_answer_only(ask):
    choice = ask(saying("answer"), stop=["Question:"]).choices[0]
    assert (choice.message.reasoning, choice.message.content) == (THOUGHT, ANSWER.partition("Question:")[0])
    assert calls_of(ask(saying("calls"), tools=[TOOL], stop=["Paris"]).choices[0].message) == CALLS


def test_hidden_thinking_is_still_counted(ask, actor):
    shown, hidden = [summary(ask(saying("answer"), extra_body={"include_reasoning": on})) for on in (True, False)]
    assert hidden == (["", "", ANSWER], *shown[1:])
    fields = THINKING | {"messages": saying("answer"), "include_reasoning": False, "logprobs": True}
    for reply in (actor.post(CHAT, fields), actor.stream(CHAT, fields)):
        assert "user" not in json.dumps(reply)


def test_several_choices_accumulate_apart(ask):
    choices = ask(saying("weather"), tools=[TOOL], n=3).choices
    assert [(choice.index, calls_of(choice.message)) for choice in choices] == [(index, CALLS) for index in range(3)]


def test_whitespace_is_bounded_under_a_schema(actor):
    schema = SCHEMA | {"properties": {"city": {"enum": ["Paris"]}, "days": {"enum": [1]}}}
    fields = {"messages": saying("blanks"), "structured_outputs": {"json": schema}, "max_tokens": 150}
    choice = actor.post(CHAT, THINKING | fields)["choices"][0]
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == (THOUGHT, "stop")
    assert json.loads(choice["message"]["content"]) == {"city": "Paris", "days": 1}


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ("", None),
        (None, [{"type": "text", "text": "fine"}]),
        ('{"city": "cut sh', {"degrees": 3}),
        ({"city": "Paris"}, ""),
        ("{}", [{"type": "image"}, {"type": "tool_reference", "tool_name": "weather"}]),
        ("{}", [{"degrees": 3}, 4]),
    ],
)
def test_histories_as_agents_send_them(ask, arguments, result):
    call = {"id": "1", "function": {"name": "gone", "arguments": arguments}, "index": 0}
    history = [
        {"role": "assistant", "content": [], "tool_calls": [call], "function_call": None, "annotations": []},
        {"role": "tool", "tool_call_id": "unknown", "name": "gone", "content": result},
        {"role": "system", "content": [{"type": "text", "text": "Later.", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": None, "tool_calls": []},
    ]
    assert ask([*history, *saying("answer")], tools=[TOOL]).choices[0].message.content == ANSWER
