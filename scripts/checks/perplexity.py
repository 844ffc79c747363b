#!/usr/bin/env python3
"""Print each server's perplexity on ordinary text, and its ratio to the first server's.

    perplexity.py http://127.0.0.1:8000 http://127.0.0.1:8001

The text is the language reference that Python carries for help(), unless --text names a file.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

PASSAGE_CHARACTERS = 2000
PASSAGES = 24


def manual() -> list[str]:
    """Returns the opening of each of the longest topics in Python's manual."""
    longest = sorted(set(topics.values()), key=lambda topic: (-len(topic), topic))[:PASSAGES]
    return [topic[:PASSAGE_CHARACTERS] for topic in longest]


def logprobs(url: str, passage: str) -> list[float]:
    body = json.dumps({"prompt": passage, "echo": True, "logprobs": 0, "max_tokens": 0}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
        return list(json.load(reply)["choices"][0]["logprobs"]["token_logprobs"][1:])


def perplexity(url: str, passages: list[str]) -> tuple[float, int]:
    """Returns a server's perplexity on the passages, and the number of tokens that were scored."""
    scores = [score for passage in passages for score in logprobs(url, passage)]
    return math.exp(-statistics.fmean(scores)), len(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="+", metavar="URL")
    parser.add_argument("--text", type=Path, metavar="FILE")
    args = parser.parse_args()
    passages = manual()
    if args.text:
        text = args.text.read_text(encoding="utf-8-sig")
        passages = [text[start : start + PASSAGE_CHARACTERS] for start in range(0, len(text), PASSAGE_CHARACTERS)]
    results = [perplexity(url, passages) for url in args.urls]
    for url, (value, tokens) in zip(args.urls, results, strict=True):
        print(f"{url}: {value:.3f} over {tokens} tokens ({value / results[0][0]:.4f}x)")


if __name__ == "__main__":
    main()
