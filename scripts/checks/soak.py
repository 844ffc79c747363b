#!/usr/bin/env python3
"""Puts a server through mixed traffic and faults, and compares every token with an undisturbed run.

    soak.py --minutes 30 -- target/release/pypto-serving --model tests/fixtures/qwen3-tiny --tp 2 --dp 2

It starts the server itself. A round has streams, whole answers, long prompts, grammars, hang-ups, slow readers, a
flood, and requests to any adapters that the server lists. Meanwhile three ranks are killed or frozen: in a prefill,
in decoding, and while restarting. The seed picks them. A round also has one of three longer faults, in turn: the
ranks are killed late in a long regex or grammar, which must be replayed; the whole process group is paused for longer
than the step timeout; or a rank is killed while connections have asked for every descriptor. The last third of a timed
run has no faults, so that ranks live long enough to show a leak.

It fails if an accepted request is lost or differs, if a pause is taken for a fault, if a restart lacks descriptors, if
cache pages stay held, or if memory, descriptors, threads or processes have grown between the idle moments after
rounds. Only the standard library is needed.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from soak_traffic import PATIENCE_SECONDS, REPLAYED_TOKENS, Json, Traffic, require

# The queue is small, so that a flood fills it. The KV cache is small, so that it is soon all used and requests are
# preempted.
SERVER_FLAGS = "--port 0 --max-restarts 100000 --max-num-batched-tokens 64 --max-num-seqs 8 --max-queued-requests 8"
SERVER_FLAGS += " --num-kv-blocks 72"
FLOOD = 40
ALLOWED_GROWTH_KIB = 4096
# The server's hard limit on file descriptors, and the number of connections that try to exhaust it.
DESCRIPTORS = 512


class Plan(NamedTuple):
    faults: int
    seed: int = 0
    minutes: float = 0
    # The share of one core that the server and its clients may use together.
    cores: float | None = None
    stall_seconds: float = 1.5
    long_prompt_tokens: int = 500
    # Whether rounds have the long replays, the pauses and the full descriptors.
    long_faults: bool = False


class Footprint(NamedTuple):
    memory_kib: int
    descriptors: int
    threads: int
    children: int

    @staticmethod
    def of(pids: list[int]) -> Footprint:
        def count(process: Path) -> tuple[int, int, int, int]:
            memory = int(re.findall(r"RssAnon:\s+(\d+)", (process / "status").read_text())[0])
            threads = children = 0
            for task in (process / "task").iterdir():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    children += len((task / "children").read_text().split())
                    # The pool for tokenizing grows and shrinks by itself. Those for grammars have a fixed size, but
                    # start at their first use, which may come in any round.
                    threads += not (task / "comm").read_text().startswith(("tokio", "grammar-pool"))
            return memory, len(list((process / "fd").iterdir())), threads, children

        return Footprint(*map(sum, zip(*(count(Path(f"/proc/{pid}")) for pid in pids), strict=True)))


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time of a process and all its descendants, living or reaped."""
    try:
        ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
        children = [
            child for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
        ]
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return ticks / os.sysconf("SC_CLK_TCK") + sum(cpu_seconds(int(child)) for child in children)


class Soak:
    def __init__(self, server: subprocess.Popen[bytes], log: Path, plan: Plan) -> None:
        self.server = server
        self.plan = plan
        self.rng = random.Random(plan.seed)
        self.clients: list[Future[None]] = []
        self.log = log
        self.faults = 0
        self.rounds_with_faults = 0
        self.wait(lambda: "Application startup complete" in log.read_text(), "start-up")
        port = int(re.findall(r"Listening on http://\S+:(\d+)", log.read_text())[0])
        self.traffic = Traffic(port, plan.seed, plan.long_prompt_tokens, FLOOD)
        self.long_grammars = itertools.cycle(self.traffic.learn_long_grammars() if plan.long_faults else [])
        self.began = time.monotonic()
        self.cpu_before = cpu_seconds(os.getpid())
        self.pacing = threading.Lock()

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def cpu_used(self) -> float:
        return cpu_seconds(os.getpid()) - self.cpu_before

    def pace(self) -> None:
        """Sleeps until the run is back within its share of a core. All who wait then go on together."""
        if self.plan.cores:
            with self.pacing:
                time.sleep(max(0, self.cpu_used() / self.plan.cores - self.elapsed()))

    def wait(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            require(self.server.poll() is None, f"the server exited before {what}")
            require(time.monotonic() < deadline, f"gave up waiting for {what}")
            for client in filter(Future.done, self.clients):
                client.result()
            time.sleep(0.05 if self.plan.cores else 0.002)

    def ranks(self) -> list[Json]:
        ranks: list[Json] = json.loads(self.traffic.get("/health/ranks"))["ranks"]
        return ranks

    def metric(self, pattern: str) -> float:
        values = re.findall(rf"^pypto:{pattern}.* (\S+)$", self.traffic.get("/metrics"), re.M)
        require(values, f"there is no metric {pattern}")
        return sum(map(float, values))

    def strike(self, rank: int) -> None:
        """Kills or freezes a rank's current process, and waits until the server has let go of it."""
        number = self.rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        while (pid := self.ranks()[rank]["pid"]) is None:
            self.wait(lambda: self.ranks()[rank]["pid"], "a new process")
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
        self.wait(lambda: self.ranks()[rank]["pid"] != pid, f"rank {rank} to be missed")
        self.faults += 1

    def three_faults(self) -> None:
        in_prefill, in_decoding, in_restart = self.rng.choices(range(len(self.ranks())), k=3)
        self.traffic.long_prompt(queued=lambda: self.strike(in_prefill))
        tokens = self.traffic.tokens + self.rng.randint(10, 100)
        self.wait(lambda: self.traffic.tokens >= tokens, "more tokens")
        self.strike(in_decoding)
        self.strike(in_restart)

    def follow_log(self) -> Callable[[], str]:
        """Returns a function that gives what the server has logged since this call."""
        start = self.log.stat().st_size

        def news() -> str:
            with self.log.open("rb") as log:
                log.seek(start)
                return log.read().decode(errors="replace")

        return news

    def wait_serving(self) -> None:
        self.wait(lambda: all(rank["state"] == "serving" for rank in self.ranks()), "every rank to serve")

    def replay_long_grammar(self) -> None:
        """Kills every rank during a long structured answer, since any replica may have it.

        It tries again if the answer had already ended.
        """
        request = next(self.long_grammars)
        news = self.follow_log()
        pids = list[int]()

        def kill_all() -> None:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.wait(lambda: not {rank["pid"] for rank in self.ranks()}.intersection(pids), "the ranks to be missed")
            self.faults += 1

        for _ in range(10):
            self.wait_serving()
            pids[:] = [rank["pid"] for rank in self.ranks()]
            self.traffic.long_grammar(request, kill_all)
            if any(int(tokens) > REPLAYED_TOKENS for tokens in re.findall(r"Admitted .* with (\d+) tokens", news())):
                self.traffic.counts["long replays"] += 1
                return
        require(False, "no long grammar was replayed")

    def pause_group(self) -> None:
        self.wait_serving()
        before = self.ranks()
        os.killpg(self.server.pid, signal.SIGSTOP)
        time.sleep(self.plan.stall_seconds * 1.5)
        os.killpg(self.server.pid, signal.SIGCONT)
        self.traffic.stream()
        require(self.ranks() == before, f"a pause was taken for a fault: {before}, then {self.ranks()}")
        self.traffic.counts["pauses"] += 1

    def fill_descriptors(self) -> None:
        """Kills a rank while the server has more connections than it may have descriptors, and a stream is open."""
        self.wait_serving()
        pid = self.rng.choice(self.ranks())["pid"]
        news = self.follow_log()

        def kill_when_full() -> None:
            with contextlib.ExitStack() as stack:
                for _ in range(DESCRIPTORS):
                    connection = stack.enter_context(socket.socket())
                    connection.setblocking(False)
                    connection.connect_ex(("127.0.0.1", self.traffic.port))
                # The server may hold back any number, so it is full when it takes no more.
                held = 0
                while held < (held := Footprint.of([self.server.pid]).descriptors):
                    time.sleep(0.2)
                os.kill(pid, signal.SIGKILL)
                self.wait(lambda: re.search("is back|cannot be started", news()), "a restart")
                require("cannot be started" not in news(), "connections took the descriptors that a restart needs")

        self.traffic.long_prompt(queued=kill_when_full)
        self.faults += 1
        self.traffic.counts["restarts at full descriptors"] += 1

    def round(self, with_faults: bool) -> None:
        """Runs one round of traffic, and returns with the server idle."""
        turn = self.rounds_with_faults % 3 if with_faults and self.plan.long_faults else None
        self.rounds_with_faults += with_faults
        done = threading.Event()
        kinds = self.traffic.kinds()

        def client(kind: Callable[[], None]) -> None:
            kind()
            while not done.is_set():
                self.pace()
                kind()

        self.pace()
        with ThreadPoolExecutor(len(kinds)) as pool:
            self.clients = [pool.submit(client, kind) for kind in kinds]
            try:
                if turn == 0:
                    self.pause_group()
                if with_faults:
                    self.three_faults()
                self.traffic.overload()
            except BaseException:
                # The pool waits for the clients, and they would wait for a server that may be paused.
                self.server.kill()
                raise
            finally:
                done.set()
        for finished in self.clients:
            finished.result()
        # These two faults run alone. Other clients' long prompts would look like replays, and they need descriptors
        # too.
        if turn == 1:
            self.replay_long_grammar()
        if turn == 2:
            self.fill_descriptors()
        self.wait_serving()
        self.wait(lambda: not self.metric("num_requests_(?:running|waiting)"), "abandoned requests to end")
        self.wait(lambda: not self.metric("kv_cache_usage_perc"), "cache pages to be let go")
        require(not self.metric('request_success_total.*finished_reason="error"'), "a request ended in an error")

    def stays_flat(self, name: str, pids: Callable[[], list[int]], warm_up: Callable[[], None]) -> Callable[[], str]:
        """Measures the processes after `warm_up`, and returns a function that checks that nothing has grown since."""
        warm_up()
        early = Footprint.of(pids())
        each = {pid: Footprint.of([pid]).memory_kib for pid in pids()}

        def check() -> str:
            # The last connections may still be closing.
            self.wait(
                lambda: all(map(int.__le__, Footprint.of(pids())[1:], early[1:])),
                f"{name} to return from {Footprint.of(pids())} to {early}",
            )
            late = Footprint.of(pids())
            growth = max(Footprint.of([pid]).memory_kib - kib for pid, kib in each.items())
            require(growth <= ALLOWED_GROWTH_KIB, f"a process of {name} grew by {growth} KiB: {early}, then {late}")
            return f"{name}, early: {early}\n{name}, late:  {late}"

        return check

    def rounds(self, until_share: float, faults: int | None) -> None:
        """Runs at least one round, up to a share of the time and a count of faults.

        Without a count, there are no faults.
        """
        while True:
            self.round(with_faults=faults is not None)
            if self.plan.minutes:
                print(
                    f"{self.elapsed():5.0f} s, {self.faults} faults, router {Footprint.of([self.server.pid])}",
                    flush=True,
                )
            if self.elapsed() >= until_share * 60 * self.plan.minutes and self.faults >= (faults or 0):
                return

    def run(self) -> str:
        def workers() -> list[int]:
            return [rank["pid"] for rank in self.ranks()]

        faults = self.plan.faults
        checks = [
            self.stays_flat("the router", lambda: [self.server.pid], lambda: self.rounds(1 / 6, min(faults // 2, 12)))
        ]
        self.rounds(2 / 3, faults)
        if self.plan.minutes:
            # The last round with faults may have run long, and new ranks need all of their warm-up.
            warm = self.elapsed() / (60 * self.plan.minutes) + 1 / 9
            checks.append(self.stays_flat("the ranks", workers, lambda: self.rounds(warm, None)))
            self.rounds(1, None)
            require(self.traffic.counts["turned away"], "no flood filled the queue")
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(self.traffic.counts.items()))
        verdict = f"{self.faults} faults in {self.elapsed():.0f} s on {self.cpu_used() / self.elapsed():.2f} cores"
        preemptions = f"{self.metric('num_preemptions_total'):.0f} preemptions"
        return "\n".join(
            [f"{verdict}; none lost or changed", f"{counts}, {preemptions}", *(check() for check in checks)]
        )


def soak(command: list[str], plan: Plan) -> str:
    limits = ["--step-timeout", str(plan.stall_seconds), "--init-timeout", str(plan.stall_seconds * 4 / 3)]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(
            # At this level the log shows each admission, and so each replay.
            [*command, *SERVER_FLAGS.split(), *limits, "--log-level", "debug"],
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS)),
        )
        try:
            return Soak(server, Path(log.name), plan).run()
        except BaseException:
            print("The server's last lines:", *Path(log.name).read_text().splitlines()[-40:], sep="\n")
            raise
        finally:
            server.kill()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=0, help="the least time to run")
    parser.add_argument("--faults", type=int, help="the least count of faults (default: 100 without --minutes)")
    parser.add_argument("--cores", type=float, help="pause so as to use this much of a core on average, such as 0.15")
    parser.add_argument(
        "--stall-seconds", type=float, default=1.5, help="when a rank counts as frozen; raise it under nice"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("command", nargs="+", help="the server and its flags")
    args = parser.parse_args()
    faults = args.faults or (0 if args.minutes else 100)
    # The server has a process group of its own, so it ends only if this script lives to kill it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("soak was stopped"))
    print(soak(args.command, Plan(faults, args.seed, args.minutes, args.cores, args.stall_seconds, 2000, True)))


if __name__ == "__main__":
    main()
