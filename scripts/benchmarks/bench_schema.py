#!/usr/bin/env python3
"""Measures what a JSON schema costs a running server's decode rate.

    bench_schema.py http://127.0.0.1:8000

One client sends the same chat with and without a schema in turn, so that drift in the machine's speed hits both alike.
"""

import argparse
import json
import statistics
import time
import urllib.request
from typing import Any

TOKENS = 128
FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "about": {"type": "string", "maxLength": 80},
}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
# This schema is too long to finish, so that every answer has the same number of tokens.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}


def rate(url: str, fields: dict[str, Any]) -> float:
    """Returns a request's decode rate in tokens a second, from its first token to its last."""
    body = {"messages": [{"role": "user", "content": "List some people in JSON."}], "enable_thinking": False} | fields
    body |= {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0, "stream": True}
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as answer:
        times = [time.perf_counter() for line in answer if line.startswith(b'data: {"id"')]
    if len(times) != TOKENS:
        raise SystemExit(f"expected {TOKENS} chunks of one token, not {len(times)}")
    return (TOKENS - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--pairs", type=int, default=15)
    args = parser.parse_args()
    pairs = [(rate(args.url, {}), rate(args.url, {"structured_outputs": {"json": SCHEMA}})) for _ in range(args.pairs)]
    free, held = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(held / free for free, held in pairs)
    print(f"{free:.1f} tokens/s without a schema, {held:.1f} with one; median ratio {ratio:.3f}")


if __name__ == "__main__":
    main()
