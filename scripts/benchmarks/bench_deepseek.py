#!/usr/bin/env python3
"""Time a checkpoint from make_deepseek_shape.py on the CPU, against the machine's limits from roofline.c.

    bench_deepseek.py target/release/pypto-serving DIR --bandwidth 40 --bf16-peak 776 --int8-peak 1550

Needs: numpy.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import random
import statistics
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from launch import launch
from make_deepseek_shape import BYTES, Json, layer

STEPS = 48
ROUNDS = 3


class Timing(NamedTuple):
    prefill: float
    step: float  # The median gap between events, of which there is one for each step.
    memory: int


class Server:
    def __init__(self, url: str, vocab: int) -> None:
        self.url, self.vocab = url, vocab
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
        gaps = [after - before for before, after in zip(times, times[1:], strict=False)]
        return Timing(times[0] - began, statistics.median(gaps), self.worker_memory())

    def median(self, context: int) -> Timing:
        prefills, steps, memories = zip(*(self.time(context) for _ in range(ROUNDS)), strict=True)
        return Timing(statistics.median(prefills), statistics.median(steps), max(memories))


@contextlib.contextmanager
def serve(binary: Path, model: Path, vocab: int, *flags: str) -> Iterator[Server]:
    with launch(binary, model, "--no-enable-prefix-caching", *flags) as url:
        yield Server(url, vocab)


def active_weights(config: Json) -> dict[str, float]:
    """How many values of each type a token multiplies by, leaving out the head."""
    counts = dict.fromkeys(BYTES, 0.0)
    for index in range(config["num_hidden_layers"]):
        for name, tensor in layer(config, index).items():
            share = config["num_experts_per_tok"] / config["n_routed_experts"] if "ffn.experts" in name else 1
            if len(tensor.shape) == 2 and not name.endswith(("tid2eid", "ape")):
                counts[tensor.dtype] += share * math.prod(tensor.shape)
    return counts


def attention_operations(config: Json, context: int) -> float:
    """Of a whole prompt: both products over the window and the entries, and the indexer's."""
    total = 0
    for ratio in config["compress_ratios"][: config["num_hidden_layers"]]:
        for length in range(1, context + 1):
            entries = length // ratio if ratio else 0
            if ratio == 4 and entries > config["index_topk"]:
                total += 2 * config["index_n_heads"] * config["index_head_dim"] * entries
                entries = config["index_topk"]
            total += 4 * config["num_attention_heads"] * config["head_dim"] * (min(length, 128) + entries)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--bandwidth", type=float, required=True, metavar="GB/s")
    parser.add_argument("--bf16-peak", type=float, required=True, metavar="Gop/s")
    parser.add_argument("--int8-peak", type=float, required=True, metavar="Gop/s")
    parser.add_argument("--contexts", type=int, nargs="*", default=[2048, 20480], metavar="TOKENS")
    args = parser.parse_args()
    config = json.loads((args.model / "config.json").read_text())
    weights, vocab = active_weights(config), config["vocab_size"]

    with serve(args.binary, args.model, vocab) as server:
        plain, prompt = server.median(8).step, 1024
        rate = sum(count * BYTES[dtype] for dtype, count in weights.items()) / plain / 1e9
        print(f"decode: {plain * 1e3:.1f} ms a token, {rate:.1f} GB/s, {rate / args.bandwidth:.0%} of bandwidth")
        seconds = server.median(prompt).prefill
        floats = 2 * prompt * (weights["BF16"] + weights["F32"]) + attention_operations(config, prompt)
        ideal = (floats / args.bf16_peak + 2 * prompt * weights["I8"] / args.int8_peak) / 1e9
        print(f"prefill of {prompt}: {prompt / seconds:.0f} tokens/s, {ideal / seconds:.0%} of peak", flush=True)
        for context in args.contexts:
            _, step, memory = server.time(context)
            print(f"at {context}: {step * 1e3:.1f} ms a token, {memory / 2**20:.1f} MiB", flush=True)
    for depth in (1, 3):
        with serve(args.binary, args.model, vocab, "--num-speculative-tokens", str(depth)) as server:
            step = server.median(8).step
            print(f"MTP depth {depth}: {step * 1e3:.1f} ms a step, {step * 1e3 / (depth + 1):.1f} a verified token")


if __name__ == "__main__":
    main()
