"""The clients of scripts/checks/soak.py. Each knows what an undisturbed server answers, and accepts nothing else."""

from __future__ import annotations

import collections
import contextlib
import http.client
import itertools
import json
import os
import random
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]
# An answer is a list of token ids, each with its log-probability.
Answer = list[tuple[int, float]]
PATIENCE_SECONDS = 240
PROMPT_TOKENS = (1, 30, 70, 150, 260)
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 999}, "word": {"enum": ["yes", "no"]}},
    "required": ["n", "word"],
    "additionalProperties": False,
}
# Neither format ends before the answer does, and both cost the parser much for each token.
LONG_FORMATS = (
    {"regex": r"(\w+ ?){1,500}"},
    {"grammar": 'root ::= item ("," item)*\nitem ::= [a-z]+ | "(" root ")"'},
)
LONG_ANSWER_TOKENS = 700
REPLAYED_TOKENS = 525


def require(holds: object, problem: str) -> None:
    if not holds:
        raise SystemExit(f"soak failed: {problem}")


def tokens_of(choice: Json) -> Answer:
    return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))


class Traffic:
    def __init__(self, port: int, seed: int, long_prompt_tokens: int, flood: int) -> None:
        self.port = port
        self.rng = random.Random(seed)
        self.flood = flood
        self.counts: collections.Counter[str] = collections.Counter()
        self.tokens = 0
        self.plain = [self.make_request(length) for length in PROMPT_TOKENS]
        self.long = self.make_request(long_prompt_tokens)
        self.brief = self.make_request(5) | {"max_tokens": 8}
        # With 20 alternatives for each token, this request's answer is more than the client's socket holds.
        self.wordy = self.make_request(20) | {"logprobs": 20}
        formats = [{"json": SCHEMA}, {"regex": "[a-f]{20}-[0-9]{20}"}]
        self.grammars = [self.make_request(9) | {"structured_outputs": format} for format in formats]
        adapters = [model["id"] for model in json.loads(self.get("/v1/models"))["data"] if model.get("parent")]
        self.adapted = [request | {"model": name} for name in adapters for request in self.plain[2:4]]

        self.expected: dict[int, Answer] = {}
        for request in (*self.plain, self.long, self.brief, self.wordy, *self.grammars, *self.adapted):
            self.learn(request)
        for adapted, base in zip(self.adapted, self.plain[2:4], strict=False):
            require(self.expected[id(adapted)] != self.expected[id(base)], "an adapter changes nothing")

    def learn(self, request: Json) -> Json:
        """Records the answer to a request. The server must be undisturbed."""
        with self.accepted(request) as response:
            self.expected[id(request)] = list(self.read_stream(response))
        return request

    def learn_long_grammars(self) -> list[Json]:
        fields = [{"structured_outputs": format, "max_tokens": LONG_ANSWER_TOKENS} for format in LONG_FORMATS]
        requests = [self.learn(self.make_request(3) | extra) for extra in fields]
        require(all(len(self.expected[id(r)]) == LONG_ANSWER_TOKENS for r in requests), "a long grammar ends early")
        return requests

    def make_request(self, length: int) -> Json:
        sampling = {"temperature": self.rng.choice([0, 1]), "seed": length, "presence_penalty": 0.5}
        fields = {"max_tokens": 80, "ignore_eos": True, "logprobs": 0, "stream": True, "return_token_ids": True}
        return {"prompt": self.rng.choices(range(900), k=length), **fields, **sampling}

    def kinds(self) -> list[Callable[[], None]]:
        usual = [self.stream, self.whole, self.long_prompt, self.grammar, self.hang_up, self.slow_reader]
        return usual + [self.adapter] * bool(self.adapted)

    def stream(self) -> None:
        self.check("streams", self.rng.choice(self.plain))

    def long_prompt(self, queued: Callable[[], None] = lambda: None) -> None:
        self.check("long prompts", self.long, queued)

    def grammar(self) -> None:
        self.check("grammars", self.rng.choice(self.grammars))

    def long_grammar(self, request: Json, interrupt: Callable[[], None]) -> None:
        """Streams a long structured answer, and calls `interrupt` once most of it has come."""
        with self.accepted(request) as response:
            stream = self.read_stream(response)
            start = list(itertools.islice(stream, REPLAYED_TOKENS))
            interrupt()
            self.compare("long grammars", request, [*start, *stream])

    def whole(self) -> None:
        self.check_whole("whole answers", self.rng.choice(self.plain))

    def adapter(self) -> None:
        """Asks a LoRA adapter with the base model's prompts, so that KV pages shared between them would show."""
        self.check_whole("adapters", self.rng.choice(self.adapted))

    def hang_up(self) -> None:
        request = self.rng.choice(self.plain)
        wanted = self.rng.choice([0, 1, 20])
        with self.accepted(request | {"max_tokens": 2000}) as response:
            start = [token for _, token in zip(range(wanted), self.read_stream(response), strict=False)]
        require(start == self.expected[id(request)][:wanted], "a stream differs before its hang-up")
        self.counts["hang-ups"] += 1

    def slow_reader(self) -> None:
        with self.accepted(self.wordy) as response:
            answer = []
            for token in self.read_stream(response):
                answer.append(token)
                time.sleep(0.005)
        self.compare("slow readers", self.wordy, answer)

    def overload(self) -> None:
        """Sends more requests at once than the queue takes. Each must be answered rightly or refused cleanly."""
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(self.send("/v1/completions", self.brief)) for _ in range(self.flood)]
            for response in (connection.getresponse() for connection in connections):
                if not self.is_turned_away(response):
                    self.compare("accepted in floods", self.brief, list(self.read_stream(response)))

    def check(self, kind: str, request: Json, queued: Callable[[], None] = lambda: None) -> None:
        # A new salt keeps the prefix cache from sparing the prefill.
        with self.accepted(request | {"cache_salt": os.urandom(8).hex()}) as response:
            queued()
            self.compare(kind, request, list(self.read_stream(response)))

    def check_whole(self, kind: str, request: Json) -> None:
        with self.accepted(request | {"stream": False}) as response:
            self.compare(kind, request, tokens_of(json.load(response)["choices"][0]))

    def compare(self, kind: str, request: Json, answer: Answer) -> None:
        require(answer == self.expected[id(request)], f"one of the {kind} differs from the undisturbed answer")
        self.counts[kind] += 1

    def read_stream(self, response: http.client.HTTPResponse) -> Iterator[tuple[int, float]]:
        finish_reason = None
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                require("error" not in event, f"a request was lost: {event}")
                finish_reason = event["choices"][0]["finish_reason"]
                self.tokens += 1
                yield from tokens_of(event["choices"][0])
            elif line == b"data: [DONE]\n":
                require(finish_reason, "a stream ended without a finish_reason")
                return
        require(False, "a stream was cut off")

    def is_turned_away(self, response: http.client.HTTPResponse) -> bool:
        if response.status == 200:
            return False
        refusal = f"a request got {response.status}: {response.read()!r}"
        require(response.status == 429 and response.getheader("Retry-After"), refusal)
        self.counts["turned away"] += 1
        return True

    @contextlib.contextmanager
    def accepted(self, request: Json) -> Iterator[http.client.HTTPResponse]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with self.send("/v1/completions", request) as connection, connection.getresponse() as response:
                if not self.is_turned_away(response):
                    yield response
                    return
            time.sleep(0.1)
        require(False, "the queue stays full")

    def get(self, path: str) -> str:
        with self.send(path) as connection, connection.getresponse() as response:
            require(response.status == 200, f"{path} answered {response.status}")
            return response.read().decode()

    @contextlib.contextmanager
    def send(self, path: str, body: Json | None = None) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.sock = socket.socket()
            connection.sock.settimeout(PATIENCE_SECONDS)
            if body is self.wordy:
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.sock.connect(("127.0.0.1", self.port))
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            yield connection
