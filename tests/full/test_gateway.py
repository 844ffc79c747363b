"""deploy/gateway.sh in front of two servers."""

import contextlib
import http.client
import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import CHAT, COMPLETIONS, PATIENCE, ROOT, Process, Server, events, wait_for

CLIENTS, MOST_REQUESTS = 6, 5000


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ask(port, client):
    """Each client has a prompt of its own, and a mix of route and streaming. Returns the text and cached tokens."""
    prompt, stream, chat = f"{client} is the number of this conversation. " * 6, client % 2 == 0, client % 3 == 0
    body = {"model": "qwen3-tiny", "max_tokens": 16, "temperature": 0, "ignore_eos": True, "stream": stream}
    body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request(
            "POST", CHAT if chat else COMPLETIONS, json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        assert response.status == 200, response.read()
        parts = list(events(response)) if stream else [json.load(response)]
    choices = [choice.get("delta") or choice.get("message") or choice for part in parts for choice in part["choices"]]
    text = "".join(choice.get(key) or "" for choice in choices for key in ("text", "reasoning", "content"))
    assert parts[-1]["usage"]["completion_tokens"] == 16
    return text, parts[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_rolling_restart_loses_no_request():
    with contextlib.ExitStack() as stack:
        # Not port 0, which a client's own end might take while the server is away.
        ports, port = [19100, 19101], free_port()
        servers = [stack.enter_context(Server("--port", own, "--threads", 1)) for own in ports]
        expected = [ask(servers[0].port, client)[0] for client in range(CLIENTS)]
        servers[0].post("/reset_prefix_cache", {})
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
        flags = [*(server.url for server in servers), "--port", port, "--prometheus-port", free_port()]
        gateway = stack.enter_context(Process(*flags, program=[ROOT / "deploy/gateway.sh"], env=env))

        def is_open():
            assert gateway.process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_for(is_open, "the gateway")
        for client in range(CLIENTS):
            ask(port, client)
            assert ask(port, client)[1] > 0, "a prompt goes back to where it is cached"

        done, waits = threading.Event(), [[] for _ in range(CLIENTS)]

        def keep_asking(client):
            while not done.is_set():
                began = time.monotonic()
                assert ask(port, client)[0] == expected[client] and len(waits[client]) < MOST_REQUESTS
                waits[client].append(time.monotonic() - began)

        def wait_all_answered():
            marks = [len(own) + 3 for own in waits]

            def is_past():
                return all(len(own) >= mark for own, mark in zip(waits, marks, strict=True))

            wait_for(lambda: is_past() or any(client.done() for client in clients), "answers for every client")

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(keep_asking, client) for client in range(CLIENTS)]
            try:
                for index in (0, 1):
                    wait_all_answered()
                    servers[index].process.terminate()
                    assert servers[index].process.wait() == 0
                    wait_all_answered()
                    servers[index] = stack.enter_context(Server("--port", ports[index], "--threads", 1))
            finally:
                done.set()
            for client in clients:
                client.result()
        print(f"{sum(map(len, waits))} requests were answered, the slowest in {max(map(max, waits)):.1f} s")
