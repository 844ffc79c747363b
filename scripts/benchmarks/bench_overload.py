#!/usr/bin/env python3
"""Runs every kind of greedy client against one server at once, and measures what is left for a small request.

    scripts/benchmarks/bench_overload.py --minutes 10 -- target/release/pypto-serving \\
        --model tests/fixtures/qwen3-tiny --num-kv-blocks 2048

It prints the router's memory, the time of a one-token request and the longest step. With --scaling it instead sends
each load alone, at one and at ten times its size.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import resource
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
Body = dict[str, Any]


def calling(*arguments: object) -> Body:
    calls = [{"id": str(at), "function": {"name": "f", "arguments": given}} for at, given in enumerate(arguments)]
    return {"role": "assistant", "tool_calls": calls}


def many_calls(count: int) -> Body:
    results = [{"role": "tool", "tool_call_id": str(at), "content": "a"} for at in reversed(range(count))]
    return {"messages": [calling(*["{}"] * count), *results], "max_tokens": 1}


def numbers(count: int, least: float) -> Body:
    bounds = [{"type": "number", "minimum": least, "maximum": least + at + 99.5} for at in range(count)]
    return {"properties": {f"field{at}": each | {"description": "x" * 50} for at, each in enumerate(bounds)}}


def loads(scale: float, serial: int) -> dict[str, Callable[[], Body]]:
    """Returns a maker of request bodies for each kind of load. Bodies with another `serial` share no cache."""

    def times(count: int) -> int:
        return max(1, round(count * scale))

    long: Body = {"prompt": "a", "max_tokens": 300, "ignore_eos": True}
    scored: Body = {"prompt": [[1] * times(200)] * 16, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    ambiguous: Body = {"ebnf": "root ::= e\ne ::= e e | [a-z ]", "max_tokens": 40, "min_tokens": 40}
    return {
        "array in arguments": lambda: {"messages": [calling('{"a":[' + "1," * times(8_000_000) + "1]}")]},
        "small objects": lambda: {"messages": [calling('{"a":[' + "{}," * times(5_000_000) + "1]}")]},
        "scored prompts": lambda: scored,
        "many calls": lambda: many_calls(times(10_000)),
        "grammar with choices": lambda: long | {"regex": "[a-z ]{200}", "n": times(32)},
        "long prompt": lambda: {"prompt": [1] * times(20_000), "max_tokens": 1, "cache_salt": str(serial)},
        "many choices": lambda: long | {"n": times(32)},
        "bounded numbers": lambda: long | {"json_schema": numbers(times(1000), 0.5), "n": 24, "max_tokens": 20},
        "ambiguous grammar": lambda: long | ambiguous | {"n": times(16)},
        "new schemas": lambda: long | {"json_schema": numbers(times(1000), serial + 0.25), "max_tokens": 1},
    }


class Bench:
    def __init__(self, port: int, pid: int) -> None:
        self.port = port
        self.pid = pid
        self.done = threading.Event()
        self.statuses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.small_seconds: list[float] = []
        self.longest_step = 0.0

    def memory_mib(self, key: str, pid: int | None = None) -> float:
        found = re.search(rf"{key}:\s+(\d+) kB", Path(f"/proc/{pid or self.pid}/status").read_text())
        return int(found[1]) / 1024 if found else 0

    def send(self, body: Body | bytes, path: str = COMPLETIONS) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        return connection

    def call(self, body: Body) -> str:
        try:
            with contextlib.closing(self.send(body, CHAT if "messages" in body else COMPLETIONS)) as connection:
                response = connection.getresponse()
                response.read()
                return str(response.status)
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__

    def repeat(self, name: str, client: int) -> None:
        for serial in range(client * 10_000, 1 << 30):
            status = self.call(loads(1, serial)[name]())
            self.statuses[name][status] += 1
            if self.done.wait(1):
                return

    def leave_bodies_unfinished(self) -> None:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 300000\r\n\r\n"
        sent = head.ljust(254 << 10).encode()
        while not self.done.is_set():
            with contextlib.ExitStack() as stack:
                for _ in range(4000):
                    with contextlib.suppress(OSError):
                        stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 1)).sendall(sent)
                self.done.wait(10)

    def stall_a_stream(self) -> None:
        body = {"prompt": ["a"] * 8, "max_tokens": 2000, "ignore_eos": True, "logprobs": 20, "stream": True}
        while not self.done.is_set():
            with contextlib.suppress(OSError), contextlib.closing(self.send(body)):
                self.done.wait(60)

    def time_small_requests(self) -> None:
        while not self.done.wait(0.5):
            began = time.monotonic()
            self.statuses["one token"][self.call({"prompt": "b", "max_tokens": 1})] += 1
            self.small_seconds.append(time.monotonic() - began)

    def time_steps(self) -> None:
        """Times the engine's steps with a high-priority stream, which gets a token in every step."""
        body = {"prompt": "c", "max_tokens": 2000, "ignore_eos": True, "stream": True, "priority": -1}
        while not self.done.is_set():
            with contextlib.closing(self.send(body)) as connection:
                last = None
                for _ in connection.getresponse():
                    now = time.monotonic()
                    self.longest_step = max(self.longest_step, now - (last or now))
                    last = now

    def overload(self, minutes: float) -> None:
        idle = self.memory_mib("VmRSS")
        clients = [(name, client) for name in loads(1, 0) for client in range(8 if name == "new schemas" else 1)]
        threads = [threading.Thread(target=self.repeat, args=client) for client in clients]
        others = [self.leave_bodies_unfinished, self.stall_a_stream, self.time_small_requests, self.time_steps]
        threads += [threading.Thread(target=other) for other in others]
        for thread in threads:
            thread.start()
        time.sleep(60 * minutes)
        self.done.set()
        for thread in threads:
            thread.join()
        time.sleep(10)
        for name, statuses in sorted(self.statuses.items()):
            print(f"{name}: {dict(statuses)}")
        peak = self.memory_mib("VmHWM")
        after = self.memory_mib("VmRSS")
        print(f"Router: {idle:.0f} MiB idle, {peak:.0f} at most, {after:.0f} afterwards")
        workers = [
            int(pid) for task in Path(f"/proc/{self.pid}/task").glob("*/children") for pid in task.read_text().split()
        ]
        print(f"Workers: {sum(self.memory_mib('VmHWM', pid) for pid in workers):.0f} MiB at most")
        times = sorted(self.small_seconds)
        print(f"One token: median {times[len(times) // 2]:.2f} s, longest {times[-1]:.2f} s")
        print(f"Longest step: {self.longest_step:.2f} s")

    def scaling(self) -> None:
        for name in loads(1, 0):
            figures = []
            for scale in (0.1, 1, 10):
                body = loads(scale, 0)[name]()
                Path(f"/proc/{self.pid}/clear_refs").write_text("5")
                before = self.memory_mib("VmRSS")
                began = time.monotonic()
                status = self.call(body)
                seconds = time.monotonic() - began
                figures.append(f"x{scale}: {status}, {seconds:.2f} s, +{self.memory_mib('VmHWM') - before:.0f} MiB")
            print(f"{name}: {'; '.join(figures)}", flush=True)


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[Bench]:
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([*command, "--port", "0"], stderr=log, start_new_session=True)
        try:
            while "startup complete" not in (text := Path(log.name).read_text()):
                if server.poll() is not None:
                    raise SystemExit(text)
                time.sleep(0.1)
            yield Bench(int(re.findall(r"Listening on http://\S+:(\d+)", text)[0]), server.pid)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("command", nargs="+", help="the server's command line")
    arguments = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with started(arguments.command) as bench:
        if arguments.scaling:
            bench.scaling()
        else:
            bench.overload(arguments.minutes)


if __name__ == "__main__":
    main()
