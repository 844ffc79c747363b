"""The line that each call leaves in the log, and its count in the metrics."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import time

import pytest

from support.harness import CHAT, COMPLETIONS, PATIENCE, Server, run, wait_for

KEY = {"Authorization": "Bearer sesame"}
SHORT = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}
STALL_MS = 1000


def lines_of(server, call_id):
    """Returns the lines about a call, each as its fields."""
    found = re.findall(rf"(\w+) +\[router\] \[\S*{call_id}\] (\w+) (\S+) (.*)", server.log())
    field = r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)'
    return [
        {"level": level, "method": method, "route": route} | dict(re.findall(field, rest))
        for level, method, route, rest in found
    ]


def line_of(server, call_id):
    (line,) = wait_for(lambda: lines_of(server, call_id), f"the line of {call_id}")
    return line


def send(server, call_id, body, path=COMPLETIONS, headers=KEY, method=None):
    return server.send(path, body, method, headers | {"X-Request-Id": call_id})


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.read()
        return response.status


def diagnose(line):
    if int(line["replays"]):
        return "replayed"
    return max(("queue", "prefill", "decode"), key=lambda phase: float(line[f"{phase}_ms"]))


@pytest.fixture(scope="module")
def narrow():
    """A server that runs one request and queues one more."""
    flags = ["--max-num-seqs", 1, "--max-queued-requests", 1, "--max-model-len", 256, "--api-key", "sesame"]
    with Server(*flags) as server:
        yield server


def test_the_log_alone_tells_a_queued_call_from_a_slow_prefill_and_a_replay(narrow):
    with narrow.frozen():
        calls = [send(narrow, "first", SHORT)]
        narrow.wait_requests(1)
        calls.append(send(narrow, "second", SHORT | {"stream": True}))
        narrow.wait_requests(1, 1)
        # This is the stall that the two lines must explain.
        time.sleep(STALL_MS / 1000)
    assert list(map(finish, calls)) == [200, 200]
    with narrow.frozen():
        call = send(narrow, "third", SHORT)
        narrow.wait_requests(1)
        narrow.kill_and_wait(0)
    assert finish(call) == 200

    first, second, third = lines = [line_of(narrow, name) for name in ("cmpl-first", "cmpl-second", "cmpl-third")]
    assert list(map(diagnose, lines)) == ["prefill", "queue", "replayed"]
    assert min(float(first["prefill_ms"]), float(second["queue_ms"])) >= STALL_MS
    assert third["replays"] == "1" and 0 < float(third["requeued_ms"]) <= float(third["prefill_ms"])
    for line in lines:
        expected = {"level": "INFO", "status": "200", "finish_reason": "length", "preemptions": "0"}
        assert (expected | {"prompt_tokens": "3", "completion_tokens": "4"}).items() <= line.items()
        to_first_token = sum(float(line[f"{phase}_ms"]) for phase in ("prepare", "queue", "prefill"))
        assert float(line["ttft_ms"]) == pytest.approx(to_first_token, abs=0.01)
        assert to_first_token + float(line["decode_ms"]) <= float(line["total_ms"])
    for phase in ("queue", "prefill", "decode"):
        logged = sum(float(line[f"{phase}_ms"]) for line in lines) / 1000
        assert narrow.metric(f"request_{phase}_time_seconds_sum") == pytest.approx(logged, abs=0.1)
    assert "[rank-0] [cmpl-" not in narrow.log()


def test_a_full_queue_and_a_client_that_gives_up_in_it_each_leave_a_line(narrow):
    with narrow.frozen():
        running = send(narrow, "running", SHORT)
        narrow.wait_requests(1)
        impatient = send(narrow, "impatient", SHORT)
        narrow.wait_requests(1, 1)
        assert finish(send(narrow, "surplus", SHORT)) == 429
        impatient.close()
        left = line_of(narrow, "impatient")
    assert finish(running) == 200
    assert {"status": "499", "cause": "client_left", "prompt_tokens": "3", "prefill_ms": "0.0"}.items() <= left.items()
    assert float(left["queue_ms"]) > 0 and "ttft_ms" not in left
    assert {"level": "WARN", "status": "429", "cause": "queue_full"}.items() <= line_of(narrow, "surplus").items()
    assert [narrow.metric("http_requests_total", route=COMPLETIONS, status=code) for code in ("429", "499")] == [1, 1]
    assert narrow.metric("http_requests_total", route="/rerank", status="503") == 0


def test_a_refusal_names_its_cause_and_none_of_the_clients_values(narrow):
    hush = {"role": "user", "content": "hush"}
    cases = [
        (CHAT, {}, {"Authorization": "Bearer hush"}, f"{CHAT} 401 invalid_api_key"),
        ("/v1/messages", {}, {"x-api-key": "hush"}, "/v1/messages 401 invalid_api_key"),
        (CHAT, {}, KEY | {"Origin": "https://hush.example"}, f"{CHAT} 403 forbidden"),
        (CHAT, b'{"hush"', KEY, f"{CHAT} 400 invalid_request"),
        (CHAT, {"messages": [hush], "temperature": "hush"}, KEY, f"{CHAT} 400 invalid_request temperature"),
        (CHAT, {"messages": [hush | {"role": "hush"}]}, KEY, f"{CHAT} 400 invalid_request messages[0]"),
        (CHAT, {"messages": [hush], "model": "hush"}, KEY, f"{CHAT} 404 model_not_found model"),
        (COMPLETIONS, {"prompt": "hush " * 300}, KEY, f"{COMPLETIONS} 400 context_length_exceeded prompt"),
        ("/v1/responses/resp_hush", None, KEY, "/v1/responses/{response_id} 404 not_found"),
        ("/chat/completions?key=hush", {}, KEY, "unknown 404 not_found /chat/completions"),
        (CHAT, None, KEY, f"{CHAT} 405 wrong_method"),
    ]
    for index, (path, body, headers, expected) in enumerate(cases):
        finish(send(narrow, f"refused-{index}", body, path, headers))
        line = line_of(narrow, f"refused-{index}")
        assert " ".join(line.get(name, "") for name in ("route", "status", "cause", "detail")).startswith(expected)
        assert narrow.metric("http_requests_total", route=line["route"], status=line["status"]) >= 1
    assert "hush" not in narrow.log() and "sesame" not in narrow.log()


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (b"GET /hush\x00 HTTP/1.1\r\n\r\n", "400", "malformed_http"),
        (b"GET / HTTP/1.1\r\nhush hush\r\n\r\n", "400", "malformed_http"),
        (b"\x16\x03\x01\x00\x04hush", "400", "malformed_http"),
        (b"GET / HTTP/1.1\r\nCookie: " + b"hush" * 50_000 + b"\r\n\r\n", "431", "too_large"),
    ],
    ids=["path", "header", "TLS", "large head"],
)
def test_a_request_that_cannot_be_read_leaves_one_line_and_a_bare_connection_none(narrow, sent, status, cause):
    def unread():
        return [line for line in lines_of(narrow, "") if line["method"] == "_OTHER"]

    earlier = len(unread())
    socket.create_connection(("127.0.0.1", narrow.port), PATIENCE).close()
    with socket.create_connection(("127.0.0.1", narrow.port), PATIENCE) as connection:
        connection.sendall(sent)
        assert connection.makefile().read().split()[1] == status
    (line,) = wait_for(lambda: unread()[earlier:], "the request's line")
    assert {"route": "unknown", "status": status, "cause": cause, "client": "127.0.0.1"}.items() <= line.items()
    assert narrow.metric("http_requests_total", route="unknown", status=status) >= 1
    assert line["detail"] and "hush" not in narrow.log()


def test_probes_and_scrapes_leave_no_line_and_other_calls_one(narrow):
    for path in ("/health", "/health/ranks", "/metrics", "/openapi.json"):
        assert finish(send(narrow, "routine", None, path)) == 200
    assert finish(send(narrow, "models", None, "/v1/models")) == 200
    assert finish(send(narrow, "choices", SHORT | {"n": 2})) == 200
    assert line_of(narrow, "models").keys() == {"level", "method", "route", "status", "total_ms", "client"}
    expected = {"requests": "2", "prompt_tokens": "3", "completion_tokens": "8"}
    assert expected.items() <= line_of(narrow, "choices").items() and not lines_of(narrow, "routine")


def test_preemptions_and_a_stream_that_fails_show_in_json():
    flags = ["--log-format", "json", "--num-kv-blocks", 4, "--max-model-len", 128, "--max-restarts", 0]
    with Server(*flags) as server:
        finish(send(server, "crowded", SHORT | {"n": 3, "max_tokens": 100}))
        preemptions = server.metric("num_preemptions_total")
        with server.frozen():
            stream = send(server, "doomed", SHORT | {"stream": True})
            server.wait_requests(1)
            os.kill(server.worker(), signal.SIGKILL)
        assert finish(stream) == 200 and server.process.wait() == 1
        lines = {line.get("request_id"): line for line in map(json.loads, server.log().splitlines())}
    assert lines["cmpl-crowded"]["preemptions"] == preemptions > 0
    expected = {"level": "WARN", "status": 200, "cause": "unavailable", "finish_reason": "error"}
    assert expected.items() <= lines["cmpl-doomed"].items() and "rank 0" in lines["cmpl-doomed"]["detail"]


def test_a_flood_of_refusals_is_counted_in_a_few_lines_and_hides_no_other():
    flood = 400
    with Server("--api-key", "sesame") as server:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            for index in range(flood):
                connection.request("GET", f"/{index}", headers={"X-Request-Id": "flood"})
                connection.getresponse().read()
        finish(send(server, "other", {}))
        assert server.metric("http_requests_total", status="401") == flood
        server.process.terminate()
        assert server.process.wait() == 0
        left_out = re.findall(r"left out of the log: calls=(\d+) status=401 cause=invalid_api_key", server.log())
        logged = len(lines_of(server, "flood"))
        assert logged <= 100 + 10 * len(left_out) and logged + sum(map(int, left_out)) == flood
        assert line_of(server, "other")["status"] == "400"


@pytest.mark.parametrize(
    ("flags", "is_logged"),
    [
        (["--disable-log-requests"], False),
        (["--uvicorn-log-level", "warning"], False),
        (["--disable-uvicorn-access-log", "--enable-log-requests", "--disable-log-stats"], True),
        pytest.param(["--enable-log-requests", "--disable-uvicorn-access-log"], False, marks=pytest.mark.full),
        pytest.param(["--no-enable-log-requests"], False, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_vllms_flags_decide_about_the_lines_of_sound_calls(flags, is_logged):
    with Server(*flags, "--max-num-seqs", 1, "--max-queued-requests", 0) as server:
        with server.frozen():
            sound = send(server, "sound", SHORT)
            server.wait_requests(1)
            assert finish(send(server, "surplus", SHORT)) == 429
        assert finish(sound) == 200
        assert len(lines_of(server, "sound")) == is_logged and line_of(server, "surplus")["status"] == "429"
        assert server.log().count("WARN") == 1


def test_the_version_route_has_the_commit_of_the_first_line(narrow):
    version = narrow.call("/version", headers=KEY)[1]
    expected = f"pypto-serving {version['version']} ({version['commit']})"
    assert narrow.log().splitlines()[0].endswith(expected) and run("--version").stdout.strip() == expected
