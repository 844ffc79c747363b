#!/usr/bin/env python3
"""Kills and freezes a server's ranks under load, and compares every token with an undisturbed run.

    soak.py --faults 100 -- target/release/pypto-serving --model tests/fixtures/qwen3-tiny --tp 2 --dp 2

It starts the server itself. The seed decides each fault's rank, signal and moment: in a prefill, in
decoding, or while the rank restarts. It fails if a request is lost or differs, or if the router's
memory, descriptors, threads or cache pages have grown. Only the standard library is needed.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]
Answer = list[tuple[int, float]]
CLIENTS = 5
PATIENCE_SECONDS = 240
SERVER_FLAGS = "--port 0 --max-restarts 100000 --step-timeout 1.5 --init-timeout 2 --max-num-batched-tokens 64"
ALLOWED_GROWTH_KIB = 4096


class Footprint(NamedTuple):
    memory_kib: int
    descriptors: int
    threads: int
    children: int


def require(holds: object, problem: str) -> None:
    if not holds:
        raise SystemExit(f"soak failed: {problem}")


class Soak:
    def __init__(self, server: subprocess.Popen[bytes], log: Path, seed: int) -> None:
        self.server, self.rng = server, random.Random(seed)
        self.clients: list[Future[None]] = []
        self.wait(lambda: "Application startup complete" in log.read_text(), "start-up")
        self.port = int(re.findall(r"Listening on http://\S+:(\d+)", log.read_text())[0])
        self.requests = [self.make_request(length) for length in (1, 30, 70, 150, 400, 900)]
        self.tokens = self.answers = 0
        self.expected = [self.stream(request) for request in self.requests]

    def make_request(self, length: int) -> Json:
        sampling = {"temperature": self.rng.choice([0, 1]), "seed": length, "presence_penalty": 0.5}
        fields = {"max_tokens": 80, "ignore_eos": True, "logprobs": 0, "stream": True, "return_token_ids": True}
        return {"prompt": self.rng.choices(range(900), k=length), **fields, **sampling}

    def wait(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            require(self.server.poll() is None, f"the server exited before {what}")
            require(time.monotonic() < deadline, f"gave up waiting for {what}")
            for client in filter(Future.done, self.clients):
                client.result()
            time.sleep(0.002)

    @contextlib.contextmanager
    def call(self, path: str, body: Json | None = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE_SECONDS)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = connection.getresponse()
            require(response.status == 200, f"{path} answered {response.status}")
            yield response

    def stream(self, request: Json, queued: Callable[[], None] = lambda: None) -> Answer:
        answer: Answer = []
        # A new salt each time keeps the prefix cache from sparing the prefill.
        with self.call("/v1/completions", request | {"cache_salt": os.urandom(8).hex()}) as response:
            queued()
            for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                require("error" not in event, f"a request was lost: {event}")
                choice = event["choices"][0]
                answer += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
                self.tokens += 1
        return answer

    def check(self, index: int, queued: Callable[[], None] = lambda: None) -> None:
        require(self.stream(self.requests[index], queued) == self.expected[index], f"request {index} differs")
        self.answers += 1

    def ranks(self) -> list[Json]:
        with self.call("/health/ranks") as response:
            ranks: list[Json] = json.load(response)["ranks"]
        return ranks

    def strike(self, rank: int) -> None:
        """Kills or freezes a rank's current process, and waits until the server has let go of it."""
        number = self.rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        while (pid := self.ranks()[rank]["pid"]) is None:
            self.wait(lambda: self.ranks()[rank]["pid"], "a new process")
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
        self.wait(lambda: self.ranks()[rank]["pid"] != pid, f"rank {rank} to be missed")

    def fault(self, moment: str) -> None:
        rank, tokens = self.rng.randrange(len(self.ranks())), self.tokens + self.rng.randint(10, 100)
        if moment == "prefill":
            self.check(-1, queued=lambda: self.strike(rank))
            return
        if moment == "decode":
            self.wait(lambda: self.tokens >= tokens, "more tokens")
        self.strike(rank)

    def run(self, faults: int) -> Footprint:
        """Makes `faults` faults under load, and then measures the idle router."""
        done = threading.Event()

        def client(index: int) -> None:
            while not done.is_set():
                self.check(index)

        with ThreadPoolExecutor(CLIENTS) as pool:
            self.clients = [pool.submit(client, index) for index in range(CLIENTS)]
            try:
                for fault in range(faults):
                    # A fault in decoding returns as the restart begins, so the next one strikes that.
                    self.fault(("prefill", "decode", "restart")[fault % 3])
            finally:
                done.set()
        for finished in self.clients:
            finished.result()
        self.wait(lambda: all(rank["state"] == "serving" for rank in self.ranks()), "every rank to serve")
        with self.call("/metrics") as response:
            usages = re.findall(r"^pypto:kv_cache_usage_perc.* (\S+)$", response.read().decode(), re.M)
        require(usages and not any(map(float, usages)), "cache pages are still held")
        return self.footprint()

    def footprint(self) -> Footprint:
        process = Path(f"/proc/{self.server.pid}")
        memory = int(re.findall(r"RssAnon:\s+(\d+)", (process / "status").read_text())[0])
        children = sum(len(task.read_text().split()) for task in process.glob("task/*/children"))
        # The pool for tokenizing grows and shrinks by itself.
        threads = [name for name in process.glob("task/*/comm") if not name.read_text().startswith("tokio")]
        return Footprint(memory, len(list((process / "fd").iterdir())), len(threads), children)


def soak(command: list[str], faults: int, seed: int) -> str:
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([*command, *SERVER_FLAGS.split()], stderr=log)
        try:
            run = Soak(server, Path(log.name), seed)
            early = run.run(min(faults // 2, 12))
            late = run.run(faults - min(faults // 2, 12))
            require(late.memory_kib <= early.memory_kib + ALLOWED_GROWTH_KIB, f"memory grew: {early}, then {late}")
            # The last connections may still be closing.
            run.wait(lambda: all(map(int.__le__, run.footprint()[1:], early[1:])), f"{late} to return to {early}")
            return f"{faults} faults, {run.answers} answers, none lost or changed\nearly: {early}\nlate:  {late}"
        finally:
            server.kill()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("command", nargs="+", help="the server and its flags")
    args = parser.parse_args()
    print(soak(args.command, args.faults, args.seed))


if __name__ == "__main__":
    main()
