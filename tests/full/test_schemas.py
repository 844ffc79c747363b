"""Sampled answers and tool calls under random schemas."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from support.harness import CHAT, Server

LEAVES = [
    {"type": "string", "maxLength": 20},
    {"type": "string", "minLength": 2},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    *[{"type": "string", "format": name} for name in ("date", "uuid", "ipv4")],
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 120},
    {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 1000},
    {"type": "number", "minimum": 0.5, "maximum": 9.75},
    {"type": ["boolean", "null"]},
    {"enum": ["red", "绿", 'a "b"', 3, None]},
    {"const": {"v": [1]}},
    {"$ref": "#/$defs/tree"},
]
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}


def random_schema(rng, depth):
    kind = rng.choice(["object", "object", "array", "tuple", "either", *["leaf"] * (3 * depth)])
    if kind == "leaf" or depth == 3:
        return rng.choice(LEAVES)
    parts = [random_schema(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    names = rng.sample(["name", "age", "città", "a b", "id", "tags"], len(parts))
    fields = {"properties": dict(zip(names, parts, strict=True)), "required": names[: rng.randint(1, 3)]}
    return {
        "object": {"type": "object", "additionalProperties": False} | fields,
        "array": {"type": "array", "items": parts[0], "minItems": rng.randint(0, 2), "maxItems": 3},
        "tuple": {"type": "array", "prefixItems": parts, "items": False},
        "either": {"anyOf": parts},
    }[kind]


@pytest.mark.timeout(3000)
def test_200_answers_all_validate_unless_cut_by_length(smollm2):
    def outcome(seed):
        schema = random_schema(random.Random(seed), 0) | {"$defs": {"tree": TREE}}
        body = {"messages": [{"role": "user", "content": "Describe a person in JSON."}], "max_tokens": 150}
        body |= {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
        (choice,) = smollm2.post(CHAT, body | {"temperature": 1, "seed": seed})["choices"]
        if choice["finish_reason"] == "stop":
            answer = json.loads(choice["message"]["content"])
            jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker())
        return choice["finish_reason"]

    with ThreadPoolExecutor(16) as pool:
        outcomes = Counter(pool.map(outcome, range(200)))
    print(dict(outcomes))
    assert outcomes["stop"] > outcomes["length"]


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("syntax", ["hermes", "llama3_json", "pythonic", "qwen3_xml", "mistral", "deepseek_v4"])
def test_the_parser_reads_whatever_call_the_grammar_lets_random_weights_write(syntax):
    def outcome(seed):
        rng = random.Random(seed)
        schema = {"properties": {name: random_schema(rng, 1) for name in ("a", "b")}, "required": ["a"]}
        schema["$defs"] = {"tree": TREE}
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
        body = {"messages": [{"role": "user", "content": "a"}], "tools": [tool], "tool_choice": tool, "max_tokens": 400}
        (choice,) = server.post(CHAT, body | {"temperature": 2, "seed": seed, "enable_thinking": False})["choices"]
        if choice["finish_reason"] != "length":
            (call,) = choice["message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
        return choice["finish_reason"]

    with Server("--tool-call-parser", syntax) as server, ThreadPoolExecutor(16) as pool:
        outcomes = Counter(pool.map(outcome, range(100)))
    print(dict(outcomes))
    assert outcomes["tool_calls"] > outcomes["length"] and not outcomes["stop"]
