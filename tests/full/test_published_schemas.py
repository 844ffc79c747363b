"""Answers and events against OpenAI's published schema, which OPENAI_OPENAPI names, and Anthropic's SDK types."""

import contextlib
import json
import os
from pathlib import Path

import jsonschema
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.harness import CHAT, COMPLETIONS
from support.scripted import SCHEMA, cue, saying

RESPONSES = "/v1/responses"
FUNCTION = {"name": "weather", "parameters": SCHEMA}


def with_nulls(schema):
    """Rewrites `nullable`, which OpenAI's document still uses in places and JSON Schema does not know."""
    if isinstance(schema, list):
        return [with_nulls(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: with_nulls(part) for key, part in schema.items()}
    return {"anyOf": [inner, {"type": "null"}]} if schema.get("nullable") is True else inner


@pytest.fixture(scope="module")
def validate():
    if "OPENAI_OPENAPI" not in os.environ:
        pytest.skip("OPENAI_OPENAPI must name openapi.json in a checkout of openai/openai-openapi")
    components = with_nulls(json.loads(Path(os.environ["OPENAI_OPENAPI"]).read_text())["components"])

    def check(name, value):
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components}).validate(
            value
        )

    return check


def named_events(server, path, body):
    with contextlib.closing(server.send(path, body | {"stream": True})) as connection:
        events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: ")]
    assert events
    return events


@pytest.mark.parametrize("limit", [9, 999])
def test_openai(actor, validate, limit):
    shared = {"enable_thinking": True, "max_tokens": limit}
    tools = [{"type": "function", "function": FUNCTION}]
    chat = shared | {"messages": saying("weather"), "tools": tools, "logprobs": True, "top_logprobs": 2}
    validate("CreateChatCompletionResponse", actor.post(CHAT, chat))
    for chunk in actor.stream(CHAT, chat | {"stream_options": {"include_usage": True}}):
        validate("CreateChatCompletionStreamResponse", chunk)
    validate("CreateCompletionResponse", actor.post(COMPLETIONS, shared | {"prompt": cue("answer"), "logprobs": 1}))
    validate("ListModelsResponse", actor.call("/v1/models")[1])
    validate("ErrorResponse", actor.call(CHAT, {})[1])
    for tool in ({"type": "function"} | FUNCTION, {"type": "custom", "name": "weather"}):
        body = shared | {"input": cue("weather"), "tools": [tool]}
        response = actor.post(RESPONSES, body)
        validate("Response", response)
        validate("Response", actor.call(f"{RESPONSES}/{response['id']}")[1])
        for event in named_events(actor, RESPONSES, body):
            validate("ResponseStreamEvent", event)


@pytest.mark.parametrize("limit", [0, 9, 999])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_anthropic(actor, limit, display):
    body = {"messages": saying("weather"), "tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": limit}
    body["thinking"] = {"type": "adaptive", "display": display}
    Message.model_validate(actor.post("/v1/messages", body))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(named_events(actor, "/v1/messages", body))
