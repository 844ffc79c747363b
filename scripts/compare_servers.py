#!/usr/bin/env python3
"""Compare inference servers on the same cores, weights and token-id prompts (Linux).

--model is a checkpoint folder from make_bench_models.py. Each --server is
"KIND[:LABEL][=PROGRAM] [ARG ...]", KIND being pypto-serving, llama-server, ik-llama-server
or vllm. PROGRAM defaults to a variable named after KIND, such as $LLAMA_SERVER_BIN, then to
KIND on PATH. ARGs override the built-in settings, so variants of a peer can run side by side:

    compare_servers.py --model models/smollm2-135m --server pypto-serving \\
        --server llama-server --server "llama-server:nofa --flash-attn off"

The servers are launched once per client count, sized for those workloads. They are up together
and take each round in turn, so that a shared host's drift reaches them alike. A first launch may
fill the page cache; the 16-client launch then shows a warm start. Ratios are against the best
peer, above 1 being better. The client shares the servers' cores. Variants that map one file
split its memory between them, so measure memory with one of each kind.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

HOST = "127.0.0.1"
PRODUCT = "pypto-serving"
PROMPT_IDS = range(1000, 8000)  # These ids are ordinary tokens in every benchmark model.
Metrics = dict[str, float]


class Workload(NamedTuple):
    clients: int
    tokens_in: int
    tokens_out: int


WORKLOADS = {
    "decode": Workload(1, 32, 128),
    "prefill": Workload(1, 1024, 1),
    "long": Workload(1, 4096, 32),
    "serve": Workload(16, 128, 64),
}


class ServerProgram(NamedTuple):
    name: str
    kind: str
    program: str
    extra: list[str]


def parse_server(spec: str) -> ServerProgram:
    head, *extra = shlex.split(spec)
    name, _, program = head.partition("=")
    kind = name.partition(":")[0]
    if kind not in (PRODUCT, "llama-server", "ik-llama-server", "vllm"):
        raise argparse.ArgumentTypeError(f"unknown server kind {kind!r}")
    program = program or os.environ.get(f"{kind.upper().replace('-', '_')}_BIN", kind)
    if not (found := shutil.which(program)):
        raise argparse.ArgumentTypeError(f"cannot find {program}")
    return ServerProgram(name, kind, found, extra)


def command(
    server: ServerProgram, args: argparse.Namespace, port: int, seqs: int, length: int
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and environment that run `server` at its best."""
    model = args.model
    threads = len(args.cpus)
    int8 = args.precision == "int8"
    limits = f"--max-model-len {length} --max-num-seqs {seqs} --no-enable-prefix-caching"
    env = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    if server.kind == PRODUCT:
        head = ["--model", str(model)]
        flags = f"--backend cpu --threads {threads} {limits}" + " --quantization w8a8" * int8
    elif server.kind.endswith("llama-server"):
        head = ["--model", f"{model}.{'q8_0' if int8 else 'bf16'}.gguf"]
        flags = f"--host {HOST} --threads {threads} --parallel {seqs} --ctx-size {seqs * length} --cache-ram 0 "
        fork = server.kind.startswith("ik-")
        flags += "--run-time-repack" if fork else "--no-cache-prompt --fit off --offline"
    else:
        config = json.loads((model / "config.json").read_text())
        width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
        token_bytes = 4 * width * config["num_key_value_heads"] * config["num_hidden_layers"]
        head = ["serve", f"{model}.w8a8" if int8 else str(model), "--served-model-name", model.name]
        flags = (
            f"--host {HOST} --dtype bfloat16 {limits} --disable-log-stats "
            f"--kv-cache-memory-bytes {token_bytes * (seqs * length + 256)} "
            "--gpu-memory-utilization 0.2 --disable-uvicorn-access-log"
        )
        env |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"}
        # Left alone, vLLM keeps one core back from its kernels.
        env["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, args.cpus))
        # vLLM recommends Intel OpenMP and TCMalloc: use those its environment holds.
        lib = Path(server.program).parent.parent / "lib"
        preload = [lib / "libtcmalloc_minimal.so.4", lib / "libiomp5.so"]
        env["LD_PRELOAD"] = ":".join(str(path) for path in preload if path.exists())
    return [server.program, *head, *flags.split(), "--port", str(port), *server.extra], env


def healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


@contextlib.contextmanager
def running(argv: list[str], env: dict[str, str], port: int, timeout: float) -> Iterator[int]:
    """Run a server in its own process group; yield its pid once it is healthy."""
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(argv, env=os.environ | env, stdout=log, stderr=log, start_new_session=True)
        try:
            while not healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"did not become healthy: {shlex.join(argv)}")
                time.sleep(0.02)
            yield process.pid
        except Exception:
            log.seek(0)
            print(log.read()[-6000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            for signum in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signum)
                    process.wait(10)


def tree_pss_mib(pid: int) -> float:
    total = 0.0
    with contextlib.suppress(OSError):  # A process may end while it is being read.
        if match := re.search(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M):
            total += int(match[1]) / 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(tree_pss_mib(int(child)) for child in children.read_text().split())
    return total


def wait_for_quiet(cpus: list[int]) -> None:
    """Wait until the cores are idle. A server may go on polling after its turn, as vLLM does, and slow the next."""

    def busy_ticks() -> int:
        rows = {name: ticks for name, *ticks in map(str.split, Path("/proc/stat").read_text().splitlines())}
        return sum(int(ticks) for cpu in cpus for ticks in rows[f"cpu{cpu}"][:3])

    for _ in range(50):
        before = busy_ticks()
        time.sleep(0.2)
        if busy_ticks() - before <= 3:
            return
    print("warning: something else keeps these cores busy", file=sys.stderr)


def complete(port: int, args: argparse.Namespace, prompt: list[int], count: int) -> list[float]:
    """Stream one completion; return the send time, then each token chunk's arrival time."""
    request = {"model": args.model.name, "prompt": prompt, "max_tokens": count, "temperature": 0}
    request |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    usage: dict[str, Any] = {}
    times = [time.monotonic()]
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=args.timeout)) as link:
        link.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        response = link.getresponse()
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {response.read(500)!r}")
        for line in response:
            now = time.monotonic()
            if now > times[0] + args.timeout:
                raise TimeoutError("the reply took too long")
            if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                event = json.loads(line[5:])
                if "error" in event:
                    raise RuntimeError(f"error in the stream: {event['error']}")
                usage = event.get("usage") or usage
                if event.get("choices") and len(times) <= count:  # Skip a closing empty chunk.
                    times.append(now)
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), count) or cached:
        raise RuntimeError(f"asked for {len(prompt)} uncached in and {count} out, got {usage}")
    return times


def percentile(values: list[float], fraction: float) -> float:
    return sorted(values)[math.ceil(fraction * len(values)) - 1]


def measure(pool: ThreadPoolExecutor, port: int, args: argparse.Namespace, load: Workload, seed: str) -> Metrics:
    rng = random.Random(seed)
    prompts = [rng.choices(PROMPT_IDS, k=load.tokens_in) for _ in range(load.clients)]
    replies = list(pool.map(lambda ids: complete(port, args, ids, load.tokens_out), prompts))
    first = [times[1] - times[0] for times in replies]
    gaps = [after - before for times in replies for before, after in pairwise(times[1:])]
    if len(gaps) < 0.9 * load.clients * (load.tokens_out - 1):
        print("warning: tokens came several to a chunk; timings are coarse", file=sys.stderr)
    metrics: Metrics = {}
    if load.clients > 1:
        elapsed = max(times[-1] for times in replies) - min(times[0] for times in replies)
        metrics["output tok/s"] = load.clients * load.tokens_out / elapsed
        for label, values in (("TTFT", first), ("inter-token", gaps)):
            metrics |= {f"{label} p{p} ms": 1000 * percentile(values, p / 100) for p in (50, 99)}
        return metrics
    if load.tokens_in > load.tokens_out:
        metrics["prefill tok/s"] = load.tokens_in / first[0]
    if gaps:
        metrics["decode tok/s"] = (load.tokens_out - 1) / sum(gaps)
    return metrics


class LaunchedServer:
    """One launch of a server, and what has been measured of it."""

    def __init__(self, server: ServerProgram, args: argparse.Namespace, clients: int) -> None:
        self.server = server
        self.args = args
        self.clients = clients
        self.samples: dict[str, list[float]] = {}
        self.slow: set[str] = set()
        self.pid = self.port = 0
        self.stack = contextlib.ExitStack()

    def launch(self, pool: ThreadPoolExecutor, length: int) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        argv, env = command(self.server, self.args, self.port, self.clients, length)
        print(f"{self.server.name}: {shlex.join(argv)}", file=sys.stderr)
        wait_for_quiet(self.args.cpus)
        launched = time.monotonic()
        self.pid = self.stack.enter_context(running(argv, env, self.port, self.args.timeout))
        self.samples[f"{self.clients}-client launch: first token s"] = [self.first_token() - launched]
        measure(pool, self.port, self.args, Workload(self.clients, 64, 8), "warm-up")

    def first_token(self) -> float:
        return complete(self.port, self.args, list(PROMPT_IDS[:8]), 1)[1]

    def take_turn(self, pool: ThreadPoolExecutor, name: str, index: int) -> None:
        if name in self.slow:
            return
        wait_for_quiet(self.args.cpus)
        began = self.first_token()  # This request brings back any weights that were paged out.
        for metric, value in measure(pool, self.port, self.args, WORKLOADS[name], f"{name}/{index}").items():
            self.samples.setdefault(f"{name}: {metric}", []).append(value)
        if time.monotonic() - began > self.args.patience:
            self.slow.add(name)
        # Read between rounds only: the read stalls the server.
        peak = self.samples.setdefault(f"{self.clients}-client launch: peak PSS MiB", [0.0])
        peak[0] = max(peak[0], tree_pss_mib(self.pid))

    def stop(self) -> None:
        self.stack.close()


def run_workloads(args: argparse.Namespace, clients: int, failures: list[str]) -> list[LaunchedServer]:
    """Run the chosen workloads that have `clients` clients. A server that fails drops out."""
    loads = {name: WORKLOADS[name] for name in args.workloads if WORKLOADS[name].clients == clients}
    length = 256 * (max(load.tokens_in + load.tokens_out for load in loads.values()) // 256 + 1)
    launches = [LaunchedServer(server, args, clients) for server in args.server]

    def in_turn(action: Callable[..., None], *arguments: object) -> None:
        for launched in launches.copy():
            try:
                with launched.stack:  # Stops the server and prints its log, unless the action succeeds.
                    action(launched, *arguments)
                    kept = launched.stack.pop_all()
                launched.stack = kept
            except (OSError, RuntimeError, ValueError, http.client.HTTPException) as error:
                launches.remove(launched)
                failures.append(f"{launched.server.name}, {clients}-client launch: {error}")
                print(f"FAILED {failures[-1]}", file=sys.stderr)

    with ThreadPoolExecutor(clients) as pool, contextlib.ExitStack() as stack:
        for launched in launches:
            stack.callback(launched.stop)
        in_turn(LaunchedServer.launch, pool, length)
        for name, index in product(loads, range(args.rounds)):
            in_turn(LaunchedServer.take_turn, pool, name, index)
    return launches


def print_table(medians: dict[str, Metrics]) -> None:
    rows = [["", *medians]]
    for metric in dict.fromkeys(metric for column in medians.values() for metric in column):
        values = {name: column[metric] for name, column in medians.items() if metric in column}
        peers = [value for name, value in values.items() if not name.startswith(PRODUCT)]
        cells = {name: f"{value:.1f}" for name, value in values.items()}
        for name, value in values.items() if peers else ():
            ratio = value / max(peers) if metric.endswith("tok/s") else min(peers) / value
            cells[name] += f" ({ratio:.2f}x)"
        rows.append([metric, *(cells.get(name, "-") for name in medians)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, *rest in rows:
        print(label.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=lambda text: Path(text).absolute(), required=True, metavar="DIR")
    add("--server", type=parse_server, action="append", required=True, metavar="SPEC")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--precision", choices=("bf16", "int8"), default="bf16")
    add("--rounds", type=int, choices=range(1, 21), default=3, metavar="1..20")
    add("--patience", type=float, default=math.inf, metavar="S", help="do not repeat a round that took longer")
    add("--cpus", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    add("--timeout", type=float, default=600, help="seconds for one launch or one reply")
    add("--json", type=Path, metavar="FILE", help="write the medians and every sample")
    args = parser.parse_args()
    samples: dict[str, dict[str, list[float]]] = {server.name: {} for server in args.server}
    if len(samples) < len(args.server):
        parser.error("give each variant of a server its own KIND:LABEL")
    os.sched_setaffinity(0, args.cpus)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    failures: list[str] = []
    for clients in sorted({WORKLOADS[name].clients for name in args.workloads}):
        for launched in run_workloads(args, clients, failures):
            samples[launched.server.name] |= launched.samples
    medians = {
        name: {metric: statistics.median(values) for metric, values in column.items()}
        for name, column in samples.items()
    }
    print(f"{args.model.name}, {args.precision}, CPUs {args.cpus}, median of {args.rounds}")
    print_table(medians)
    if args.json:
        report = {"model": args.model.name, "precision": args.precision, "cpus": args.cpus}
        report |= {"medians": medians, "samples": samples, "failures": failures}
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
