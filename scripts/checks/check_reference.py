#!/usr/bin/env python3
"""Score a running server against an expected.json (see tests/fixtures/README.md).

    check_reference.py --url http://127.0.0.1:8000 tests/fixtures/qwen3-tiny/expected.json

All cases are sent at once, so they share batches. Exits 0 when every statistic
is within its limit. Uses only fields that vLLM also has, and only the standard library.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]
LATE_POSITION = 128
ALLOWED_GREEDY_MISSES = 1  # The gap's limit comes from a maximum, so it is noisy.


class Errors(NamedTuple):
    """Absolute differences from the reference, for one case."""

    forced: list[float]  # Entry i is for position i + 1.
    top5: list[float]
    greedy_gap: float


def complete(url: str, request: Json) -> Json:
    data = json.dumps({"temperature": 0, "return_token_ids": True, **request}).encode()
    post = urllib.request.Request(f"{url}/v1/completions", data)
    post.add_header("Content-Type", "application/json")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(post, timeout=300) as response:
        choice: Json = json.load(response)["choices"][0]
    return choice


def forced_errors(url: str, case: Json, extra: Json) -> list[float]:
    tokens = case["prompt_ids"] + case["greedy_ids"]
    reply = complete(url, {"prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": 1, **extra})
    got = reply["logprobs"]["token_logprobs"][1 : len(tokens)]
    return [abs(a - b) for a, b in zip(got, case["token_logprobs"][1:], strict=True)]


def decode_errors(url: str, case: Json, extra: Json) -> tuple[list[float], float]:
    """Follow real decode steps up to and including the first token that differs."""
    request = {"prompt": case["prompt_ids"], "max_tokens": len(case["greedy_ids"]), "logprobs": 5}
    request |= {"ignore_eos": True, "return_tokens_as_token_ids": True, **extra}
    reply = complete(url, request)
    errors: list[float] = []
    steps = zip(reply["token_ids"], reply["logprobs"]["top_logprobs"], strict=True)
    for (token, top), ids, expected in zip(steps, case["top5_ids"], case["top5_logprobs"], strict=True):
        got = sorted(top.values(), reverse=True)[:5]
        errors += [abs(a - b) for a, b in zip(got, expected, strict=True)]
        if token != ids[0]:
            chosen = expected[ids.index(token)] if token in ids else float("-inf")
            return errors, expected[0] - chosen
    return errors, 0.0


def p90(values: list[float]) -> float:
    return statistics.quantiles(values, n=10)[-1]


def score(url: str, expected: Json, tier: str, model: str | None = None) -> tuple[bool, str]:
    """Returns whether the server is within the tier's limits, and a line of figures."""
    extra = {"model": model} if model else {}

    def run(case: Json) -> Errors:
        return Errors(forced_errors(url, case, extra), *decode_errors(url, case, extra))

    with ThreadPoolExecutor(len(expected["cases"])) as pool:
        cases = list(pool.map(run, expected["cases"]))
    forced = [error for case in cases for error in case.forced]
    late = [error for case in cases for error in case.forced[LATE_POSITION - 1 :]]
    top5 = [error for case in cases for error in case.top5]
    figures = {
        "median": statistics.median(forced),
        "p90": p90(forced),
        "late_median": statistics.median(late),
        "top5_median": statistics.median(top5),
        "top5_p90": p90(top5),
        "greedy_gap": sorted(case.greedy_gap for case in cases)[-1 - ALLOWED_GREEDY_MISSES],
    }
    limits = expected["tolerance"][tier]
    line = ", ".join(f"{name} {value:.2g}/{limits[name]}" for name, value in figures.items())
    return all(value <= limits[name] for name, value in figures.items()), line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("expected", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tier", choices=("float32", "bfloat16", "int8"), default="bfloat16")
    parser.add_argument("--model", help="name to send, such as a LoRA adapter's")
    args = parser.parse_args()
    holds, line = score(args.url, json.loads(args.expected.read_text()), args.tier, args.model)
    print("within limits:" if holds else "OUT OF LIMITS:", line)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
