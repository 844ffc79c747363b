"""Times the prefill and decode of one client's requests."""

from __future__ import annotations

import contextlib
import itertools
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from launch import launch

STEPS = 48
ROUNDS = 3


class Timing(NamedTuple):
    prefill: float  # The time to first token (TTFT), in seconds.
    step: float  # The median gap between events, of which there is one for each step.
    memory: int  # The worker's anonymous memory afterwards, in bytes.


class TimedServer:
    def __init__(self, url: str, vocab: int) -> None:
        self.url = url
        self.vocab = vocab
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def worker_memory(self) -> int:
        pid = json.load(self.opener.open(f"{self.url}/health/ranks"))["ranks"][0]["pid"]
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])

    def time(self, context: int) -> Timing:
        body = {"prompt": random.choices(range(self.vocab), k=context), "max_tokens": STEPS, "stream": True}
        data = json.dumps(body | {"ignore_eos": True, "temperature": 1, "return_token_ids": True}).encode()
        request = urllib.request.Request(f"{self.url}/v1/completions", data, {"Content-Type": "application/json"})
        began = time.monotonic()
        times = [time.monotonic() for line in self.opener.open(request) if line.startswith(b"data: {")]
        gaps = [after - before for before, after in itertools.pairwise(times)]
        return Timing(times[0] - began, statistics.median(gaps), self.worker_memory())

    def median(self, context: int) -> Timing:
        prefills, steps, memories = zip(*(self.time(context) for _ in range(ROUNDS)), strict=True)
        return Timing(statistics.median(prefills), statistics.median(steps), max(memories))


@contextlib.contextmanager
def serve(binary: Path, model: Path, vocab: int, *flags: str) -> Iterator[TimedServer]:
    with launch(binary, model, "--no-enable-prefix-caching", *flags) as url:
        yield TimedServer(url, vocab)
