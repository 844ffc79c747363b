"""The router has one budget of memory. Past it a request is refused at once, and small ones still pass."""

import contextlib
import json
import re
import select
import socket
from pathlib import Path

import pytest

from support.deepseek import RELEASED
from support.harness import BINARY, CHAT, COMPLETIONS, PATIENCE, Server, wait_for

MIB = 1 << 20
SHORT = {"prompt": "a", "max_tokens": 1}
HEAD = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n"


def status_mib(server, key):
    return int(re.search(rf"{key}:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def wait_released(server):
    wait_for(lambda: server.metric("request_memory_bytes") < MIB / 8, "the memory to be released")


def calling(*arguments):
    calls = [{"id": str(at), "function": {"name": "f", "arguments": text}} for at, text in enumerate(arguments)]
    return {"role": "assistant", "tool_calls": calls}


def connect(stack, server, sent):
    """Opens a connection and sends these bytes. The server may refuse the request before all are sent."""
    client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
    with contextlib.suppress(OSError):
        client.sendall(sent)
    return client


def test_what_would_take_gigabytes_is_a_413_before_it_is_allocated():
    numbers = json.dumps({"a": [1] * 2_000_000}, separators=(",", ":"))
    scored = {"prompt": [[1] * 200] * 16, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    with Server() as server:
        idle = status_mib(server, "VmHWM")
        for path, body in [
            (CHAT, {"messages": [calling(numbers)]}),
            (CHAT, {"messages": [calling({"a": [{"": 0}] * 500_000})]}),
            (COMPLETIONS, scored),
            (COMPLETIONS, scored | {"stream": True}),
            (COMPLETIONS, {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 9000, "ignore_eos": True}),
        ]:
            assert "--request-memory-mib" in server.error(path, body, 413)["message"]
        assert status_mib(server, "VmHWM") < idle + 64
        wait_released(server)


def test_a_history_that_cannot_fit_is_refused_and_its_memory_goes_back():
    results = [{"role": "tool", "tool_call_id": str(at), "content": "a"} for at in reversed(range(10_000))]
    with Server("--max-model-len", 1024, model=RELEASED) as server:
        idle = status_mib(server, "RssAnon")
        error = server.error(CHAT, {"messages": [calling(*["{}"] * 10_000), *results]})
        assert error["code"] == "context_length_exceeded" and status_mib(server, "VmHWM") < 512
        wait_for(lambda: status_mib(server, "RssAnon") < idle + 16, "the memory to go back to the system")


@pytest.mark.parametrize("unfinished", ["body", "head"])
def test_unfinished_requests_stay_within_the_budget(unfinished):
    sent = (
        f"{HEAD}Content-Length: 300000\r\n\r\n".ljust(254 << 10)
        if unfinished == "body"
        else HEAD + "X: " + "a" * 60_000
    )
    with Server("--request-memory-mib", 32, "--client-timeout", 2 * PATIENCE) as server:
        idle = status_mib(server, "VmHWM")
        with contextlib.ExitStack() as stack:
            clients = [connect(stack, server, sent.encode()) for _ in range(700)]
            if unfinished == "body":
                wait_for(lambda: server.call(COMPLETIONS, SHORT)[0] == 200, "a small request to pass")
                # Only as many go as it takes to free half of the budget, and any of them may stay.
                wait_for(lambda: server.metric("request_memory_bytes") <= 16 * MIB, "stalled bodies to give way")
                # Half of the budget holds fewer than 40 of them.
                answered, _, _ = select.select(clients[:40], [], [], PATIENCE)
                assert {client.recv(12) for client in answered} == {b"HTTP/1.1 429"}
            assert server.call("/health")[0] == 200
        wait_released(server)
        assert status_mib(server, "VmHWM") < idle + 32


def test_a_stream_that_is_not_read_ends_at_the_budget():
    body = {"prompt": "a", "max_tokens": 40_000, "ignore_eos": True, "stream": True}
    with Server("--request-memory-mib", 16, "--served-model-name", "m" * 50_000) as server:
        with contextlib.closing(server.send(COMPLETIONS, body)):
            server.wait_log("finish_reason=aborted")
            assert server.complete(**SHORT)["finish_reason"] == "length"
        wait_released(server)


def test_a_ceiling_that_the_answer_does_not_reach_is_not_charged(server):
    fields = {"n": 128, "logprobs": 20, "max_tokens": 2000, "regex": "a"}
    assert server.complete("a", **fields)["text"] == "a"


def test_a_connection_is_not_charged_for_its_past_requests(server):
    with contextlib.closing(server.send("/version")) as connection:
        for _ in range(200):
            connection.getresponse().read()
            connection.request("GET", "/version", headers={"X-Padding": "a" * 6000})
        wait_released(server)


def test_the_tools_of_an_open_request_are_charged(server):
    tools = [{"function": {"name": "f", "parameters": {"enum": list(range(20_000))}}}]
    body = {"messages": [{"role": "user", "content": "a"}], "tools": tools, "truncate_prompt_tokens": 8, "stream": True}
    with server.frozen(), contextlib.closing(server.send(CHAT, body)) as connection, connection.getresponse():
        assert server.metric("request_memory_bytes") > MIB


def test_an_open_request_keeps_nothing_of_its_body(server):
    body = {"prompt": "a", "max_tokens": 2, "unknown": "x" * MIB, "stream": True}
    with server.frozen(), contextlib.ExitStack() as stack:
        for _ in range(12):
            connection = stack.enter_context(contextlib.closing(server.send(COMPLETIONS, body)))
            assert stack.enter_context(connection.getresponse()).status == 200
        assert server.metric("request_memory_bytes") < MIB


def test_a_body_whose_client_has_gone_is_not_worked_on():
    endless = "{% if messages[0].content[0] == 'x' %}" + "{% for _ in range(9999) %}" * 3 + "{% endfor %}" * 3
    body = {"messages": [{"role": "user", "content": "x" * MIB}]}
    with Server("--chat-template", endless + "{% endif %}a") as server, contextlib.ExitStack() as stack:
        # These two requests keep the slots for large bodies for good, so the third has to wait.
        for _ in range(2):
            stack.enter_context(contextlib.closing(server.send(CHAT, body)))
        wait_for(lambda: server.metric("request_memory_bytes") > 12 * MIB, "both to be parsed")
        with contextlib.closing(server.send(CHAT, json.dumps(body).ljust(15 * MIB).encode())):
            wait_for(lambda: server.metric("request_memory_bytes") > 27 * MIB, "the third to arrive")
        wait_for(lambda: server.metric("request_memory_bytes") < 20 * MIB, "the third to be dropped")


def test_many_choices_under_a_grammar_need_little_address_space():
    with Server("--threads", 1, program=["prlimit", f"--as={8 << 30}", BINARY]) as server:
        choices = server.post(COMPLETIONS, {"prompt": "a", "regex": "[ab]{3}", "n": 32})["choices"]
    assert all(re.fullmatch("[ab]{3}", choice["text"]) for choice in choices)


def test_connections_cannot_take_the_descriptors_that_a_restart_needs():
    request = json.dumps({"prompt": "a", "max_tokens": 2})
    sent = f"{HEAD}Content-Length: {len(request)}\r\n\r\n{request}".encode()
    limited = ["prlimit", "--nofile=256:256", BINARY]
    with Server("--grpc-port", 0, program=limited) as server, contextlib.ExitStack() as stack:
        probes = int(server.wait_log(r"gRPC health on [\d.]+:(\d+)")[1])
        with server.frozen():
            clients = [connect(stack, server, sent) for _ in range(300)]
            for _ in range(100):
                stack.enter_context(socket.create_connection(("127.0.0.1", probes)))
            assert server.call(COMPLETIONS, SHORT)[0] == 429
            server.kill_and_wait(0)
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200", b"HTTP/1.1 429"}
        assert [rank["restarts"] for rank in server.ranks()] == [1]
