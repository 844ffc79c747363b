"""/v1/responses, through the stock client, in each dialect."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.harness import CHAT
from support.scripted import ANSWER, CALLS, REPORT, SCHEMA, THOUGHT, Weather, cue

TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
THINKING = {"model": "actor", "reasoning": {"effort": "high"}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def said(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_a_whole_tool_loop(openai_client):
    history = [{"role": "user", "content": [{"type": "input_text", "text": cue("weather")}]}]
    with openai_client.responses.stream(**THINKING, input=history, tools=[TOOL]) as stream:
        first = stream.get_final_response()
    assert said(first)[:2] == [("reasoning", THOUGHT), ("message", "One moment.")]
    assert [(call.name, json.loads(call.arguments)) for call in first.output[2:]] == CALLS
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": cue("answer")} for c in first.output[2:]
    ]
    second = openai_client.responses.create(**THINKING, input=[*history, *first.output, *results], tools=[TOOL])
    assert (second.output_text, second.status) == (ANSWER, "completed")
    assert second.usage.input_tokens_details.cached_tokens > 0


@pytest.mark.parametrize(("limit", "status"), [(None, "completed"), (3, "incomplete"), (32, "incomplete")])
def test_events_have_the_clients_types_and_add_up_to_the_whole(openai_client, limit, status):
    fields = THINKING | {"input": cue("weather"), "tools": [TOOL], "max_output_tokens": limit}
    whole = Response.model_validate(openai_client.responses.create(**fields).to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in openai_client.responses.create(**fields, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type, whole.status) == ("response.created", f"response.{status}", status)
    assert said(events[-1].response) == said(whole)
    for index, (_, text) in enumerate(said(whole)):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text


def test_the_parse_helper(openai_client):
    response = openai_client.responses.parse(**THINKING, input=cue("report"), text_format=Weather)
    assert response.output_parsed == Weather(**REPORT)
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    choice = {"type": "function", "name": "weather"}
    _, call = openai_client.responses.parse(**THINKING, input=cue("calls"), tools=tools, tool_choice=choice).output
    assert call.parsed_arguments == Weather(**CALLS[0][1])


def test_namespaces_are_opened_and_hosted_tools_passed_over(openai_client):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "mcp", "description": "", "tools": [TOOL]}]
    fields = THINKING | {"tools": tools, "tool_choice": "required", "max_output_tokens": 150}
    call = openai_client.responses.create(**fields, input=cue("calls")).output[1]
    assert (call.namespace, call.name) == ("mcp", "weather")


def test_a_waiting_stream_has_events_and_not_only_comments(server):
    body = {"input": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}
    with server.frozen():
        answers = [server.send(path, body).getresponse() for path in ("/v1/responses", "/v1/messages")]
        first = [next(line for line in answer if line.startswith(b"event:")) for answer in answers]
    assert first == [b"event: response.created\n", b"event: ping\n"]
    assert b"response.created" not in answers[0].read().partition(b"response.in_progress")[2]
    assert b"message_stop" in answers[1].read()


def test_the_prompt_is_that_of_the_same_chat(openai_client, actor):
    items = [
        {"role": "user", "content": cue("answer")},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"days": 1}'},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Fine. " * 20}]},
    ]
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"days": 1}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        items[0],
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Fine. " * 20},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    count = actor.post(CHAT, {"messages": messages, "tools": tools, "reasoning_effort": "high"})["usage"][
        "prompt_tokens"
    ]
    usage = openai_client.responses.create(**THINKING, instructions="Be brief.", input=items, tools=[TOOL]).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (count, (count - 1) // 32 * 32)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("conversation", "conv_1"),
        ("tools", [{"type": "mcp", "server_label": "a"}]),
        ("tools", [{"type": "functoin", "name": "a"}]),
        ("background", True),
        ("tool_choice", {"type": "web_search"}),
        ("tool_choice", "required"),
        ("max_output_tokens", 0),
        ("text", {"format": {"type": "json_schema", "name": "a", "schema": {"type": "wizard"}}}),
        ("input", []),
        ("input", [{"type": "mesage"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]),
        ("input", "中 " * 5000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_done_is_named(openai_client, field, value):
    with pytest.raises(openai.BadRequestError) as raised:
        openai_client.responses.create(**THINKING | {"input": "a", field: value})
    assert raised.value.param.startswith(field)
