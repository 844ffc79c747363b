"""Schemas as pydantic and zod write them. The weights are random, so only the grammar keeps an answer valid."""

import datetime
import enum
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from support import scripted
from support.harness import CHAT, Server

SAMPLED = {"messages": scripted.saying("a"), "enable_thinking": False, "temperature": 1.5, "seed": 1, "n": 4}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    indoor: bool


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    indoor: bool


Digit = Annotated[int, pydantic.Field(ge=0, le=9)]
TYPES = {
    "enum keys": dict[Colour, Digit],
    "enum set": set[Colour],
    "tagged union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "formats": tuple[uuid.UUID, datetime.time, Literal[1, "a"] | None],
}
# pydantic 2.12 writes the first pattern for a Decimal, and zod writes one like the second.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
EMAIL = r"^(?!\.)(?!.*\.\.)([a-z0-9_'+\-\.]{0,5})[a-z0-9_+-]@([a-z0-9][a-z0-9\-]{0,3}\.){1,2}[a-z]{2,3}$"


def answers(server, schema, as_tool):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    fields = {"tools": [tool], "tool_choice": tool} if as_tool else {"structured_outputs": {"json": schema}}
    choices = server.post(CHAT, SAMPLED | fields | {"max_tokens": 400})["choices"]
    messages = [choice["message"] for choice in choices if choice["finish_reason"] != "length"]
    assert messages
    return [said["tool_calls"][0]["function"]["arguments"] if as_tool else said["content"] for said in messages]


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize("name", TYPES)
def test_an_answer_is_an_instance_of_the_model(server, name, as_tool):
    model = pydantic.create_model("Model", value=TYPES[name], __config__={"extra": "forbid"})
    for answer in answers(server, model.model_json_schema(), as_tool):
        model.model_validate_json(answer)
        jsonschema.validate(json.loads(answer), model.model_json_schema())


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize("pattern", [DECIMAL, EMAIL])
def test_look_aheads(server, pattern, as_tool):
    schema = {"properties": {"value": {"type": "string", "pattern": pattern}}, "required": ["value"]}
    schema |= {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "additionalProperties": False}
    for answer in answers(server, schema, as_tool):
        jsonschema.validate(json.loads(answer), schema)


KEYED = {"type": "object", "additionalProperties": {"type": "boolean"}}


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        {"anyOf": [{"not": {}}, {"type": "string", "maxLength": 2}]},
        KEYED | {"propertyNames": {"pattern": "^[a-z]$"}, "minProperties": 1, "maxProperties": 2},
        KEYED | {"propertyNames": {"enum": [*"abcd"]}, "minProperties": 2, "maxProperties": 2},
    ],
)
def test_a_narrower_grammar_stands_in(server, value, as_tool):
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"], "additionalProperties": False}
    for answer in answers(server, schema, as_tool):
        jsonschema.validate(json.loads(answer), schema)


def test_the_branches_of_one_of_are_compared_within_a_budget(server):
    def refusal(count, last):
        enums = {"low": {"enum": [*range(4000)]}, "high": {"enum": [*range(4000, 8000)]}}
        either = {"oneOf": [{"$ref": "#/$defs/low"}, {"$ref": "#/$defs/high"}]}
        schema = {"$defs": enums, "prefixItems": [either] * count + [last]}
        return server.error(CHAT, SAMPLED | {"structured_outputs": {"json": schema}})["message"]

    overlapping = {"oneOf": [{"enum": [1, "a"]}, {"type": "string"}]}
    assert "several branches" in refusal(5, overlapping)
    assert "too many branches" in refusal(500, overlapping)


def test_what_cannot_be_enforced_is_refused_with_its_path(server):
    inner = pydantic.create_model("Inner", tags=set[str])
    schema = pydantic.create_model("Outer", inner=inner).model_json_schema()
    message = server.error(CHAT, SAMPLED | {"structured_outputs": {"json": schema}})["message"]
    assert "tags" in message and "uniqueItems" in message and "lenient" not in message


def test_the_largest_object_that_is_accepted_can_be_finished(tmp_path):
    written = '{"field0": 1, "field509": 2, "field999": 3}'
    schema = {"type": "object", "properties": {f"field{index}": {"type": "integer"} for index in range(1000)}}
    with Server(model=scripted.build(tmp_path, "qwen3", {"wide": written})) as server:
        choice = server.complete(scripted.cue("wide"), json_schema=schema)
        assert (choice["text"], choice["finish_reason"]) == (written, "stop")
