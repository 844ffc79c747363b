"""`bench`, against this server and against a mock of other people's."""

import contextlib
import http.server
import json
import os
import re
import signal
import socket
import threading
from xml.etree import ElementTree

import pytest

from support.harness import Process, Server, refusal, run, wait_for

SVG = "{http://www.w3.org/2000/svg}"
TOKEN = {"choices": [{"text": "a"}]}
LAST_TOKEN = {"choices": [{"text": "a", "finish_reason": "length"}]}


def bench(server, *flags, status=0, **options):
    result = run("bench", "--port", server.port, "--json", "--max-tokens", 4, *flags, **options)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


class Mock(http.server.ThreadingHTTPServer):
    """A server for which each word is a token.

    `answer` gives a status and a body, or a list of events, for all requests but the warm-up.
    """

    request_queue_size = 64

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), MockHandler)
        self.answer = answer
        self.port = self.server_address[1]
        self.bodies = []
        self.model = "mock"
        self.is_strict = False


class MockHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.server.is_strict and "ignore_eos" in body:
            self.reply(400, {"error": {"message": "Unrecognized request argument"}})
        elif body["max_tokens"] == 1:
            self.reply(200, LAST_TOKEN | {"usage": {"prompt_tokens": len(body["prompt"].split())}})
        else:
            self.server.bodies.append(body)
            self.reply(*self.server.answer())

    def reply(self, status, content):
        is_stream = isinstance(content, list)
        self.send_response(status)
        self.send_header("content-type", "text/event-stream; charset=utf-8" if is_stream else "application/json")
        self.end_headers()
        text = "".join(f"data: {json.dumps(part)}\r\n\r\n" for part in content) if is_stream else json.dumps(content)
        with contextlib.suppress(ConnectionError):
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock(answer=lambda: (200, [TOKEN, LAST_TOKEN])):
    with Mock(answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def closed_port():
    """A port of our own that nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize("flags", [[], ["--stream"], ["--chat"], ["--chat", "--stream"]], ids=str)
def test_the_figures_agree_with_the_servers_own(server, flags):
    before = server.metric("generation_tokens_total")
    (figures,) = bench(server, "-n", 6, "-c", 3, "--input-len", 200, "--seed", len(str(flags)), *flags)["runs"]
    warm_up = 3
    assert figures["output_tokens"] == server.metric("generation_tokens_total") - before - warm_up == 24
    assert (figures["requests"], figures["failed"], figures["cached_tokens"]) == (6, 0, 0)
    assert figures["prompt_tokens"] == pytest.approx(6 * 200, rel=0.15)
    assert figures["output_tokens_per_s"] == pytest.approx(24 / figures["duration_s"])
    assert 0 < figures["latency_ms"]["p50"] <= figures["latency_ms"]["max"] < 1000 * figures["duration_s"]
    if "--stream" in flags:
        gaps = 2 if "--chat" in flags else 3  # A first token with no text looks like a bare role.
        parts = figures["time_to_first_token_ms"]["mean"] + gaps * figures["token_interval_ms"]["mean"]
        assert 0 < parts <= figures["latency_ms"]["mean"]
    else:
        assert figures["time_to_first_token_ms"] is figures["token_interval_ms"] is None


def test_a_shared_prefix_hits_the_cache_in_all_but_the_first_request_of_each_run(server):
    report = bench(server, "-n", 3, "-c", "1,1", "--input-len", 300, "--shared-prefix-len", 200, "--seed", 1)
    assert [2 * 160 <= figures["cached_tokens"] <= 2 * 224 for figures in report["runs"]] == [True, True]


def test_prompts_have_their_length_differ_and_repeat_by_seed():
    def prompts(*flags):
        with mock() as server:
            bench(server, "-n", 3, "--input-len", 50, "--shared-prefix-len", 20, *flags)
            return [body["prompt"].split() for body in server.bodies]

    first = prompts("--seed", 7)
    assert [len(words) for words in first] == [50] * 3 and 20 <= len(os.path.commonprefix(first)) <= 22
    assert first == prompts("--seed", 7) != prompts() != prompts()


def test_exactly_as_many_requests_are_open_as_asked():
    together = threading.Barrier(3, timeout=60)
    counts = []
    open_now = []

    def answer():
        open_now.append(1)
        counts.append(len(open_now))
        together.wait()
        open_now.pop()
        return 200, [LAST_TOKEN]

    with mock(answer) as server:
        assert bench(server, "-n", 12, "-c", 3)["runs"][0]["output_tokens"] == 12
    assert max(counts) == 3 and len(counts) == 12


def test_a_rate_spaces_requests_out_and_does_not_wait_for_answers():
    together = threading.Barrier(20, timeout=60)

    def answer():
        together.wait()
        return 200, [LAST_TOKEN]

    with mock(answer) as server:
        (figures,) = bench(server, "-n", 20, "--request-rate", 50, "--seed", 1)["runs"]
    assert figures["duration_s"] > 0.2 and (figures["request_rate"], figures["concurrency"]) == (50, None)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((200, [{"choices": [{"text": "", "finish_reason": "stop"}]}]), "no tokens"),
        ((200, {"choices": [{"text": "a"}], "usage": {"completion_tokens": 0}}), "no tokens"),
        ((200, {}), "no tokens"),
        ((200, [TOKEN]), "ended before"),
        ((200, [TOKEN, {"error": {"message": "out of\x1b[2J\nmemory"}}]), "out of [2J memory"),
        ((200, [TOKEN, {"choices": [{"text": "", "finish_reason": "abort"}]}]), "abort"),
        ((200, "<html>"), "not OpenAI's JSON"),
        ((429, {"object": "error", "message": "busy"}), "429 Too Many Requests: busy"),
    ],
    ids=str,
)
def test_a_bad_reply_is_a_failure_and_counts_towards_nothing(answer, expected):
    answers = iter([answer, (200, [TOKEN, LAST_TOKEN])])
    with mock(lambda: next(answers)) as server:
        (figures,) = bench(server, "-n", 2, "--stream", status=1)["runs"]
    (message,) = figures["errors"]
    assert expected in message and (figures["requests"], figures["failed"], figures["output_tokens"]) == (2, 1, 2)


def test_a_strict_server_is_asked_without_ignore_eos_and_extra_fields_get_through():
    with mock() as server:
        server.is_strict = True
        bench(server, "-n", 1, "--model", "other", "--extra-body", '{"top_k": 5, "temperature": null}')
    (body,) = server.bodies
    assert body | {"prompt": ""} == {"model": "other", "max_tokens": 4, "stream": False, "top_k": 5, "prompt": ""}


def test_a_sweep_prints_a_row_and_draws_a_point_for_each_run(tmp_path):
    with mock() as server:
        server.model = "<script>&\x07中"
        result = run("bench", "--port", server.port, "--stream", "-c", "1,2,4", "--svg", tmp_path / "sweep.svg")
    rows = [line.split() for line in result.stdout.splitlines() if re.match(r"\d", line)]
    assert [row[:2] for row in rows] == [["1", "0"], ["2", "0"], ["4", "0"]] and "16/16" in result.stderr
    chart = ElementTree.parse(tmp_path / "sweep.svg").getroot()
    assert chart.find(f"{SVG}text").text.strip() == "<script>& 中"
    panel_width = int(chart.get("width")) // 3
    points = chart.findall(f"{SVG}circle")
    assert [int(point.get("cx")) // panel_width for point in points] == [0] * 3 + [1] * 6 + [2] * 6
    for point, row in zip(points[:3], rows, strict=True):
        load_and_throughput = [text.text.strip() for text in chart.findall(f"{SVG}text[@x='{point.get('cx')}']")]
        assert {row[0], row[3]} <= set(load_and_throughput)


def test_a_silent_server_times_out_and_a_signal_keeps_what_had_ended():
    released = threading.Event()
    answers = iter([(200, [LAST_TOKEN])])

    def answer():
        return next(answers, None) or (released.wait(), (200, []))[1]

    with mock(answer) as server:
        try:
            with Process("bench", "--port", server.port, "-c", "1,2") as running:
                wait_for(lambda: len(server.bodies) == 2, "the second request")
                running.process.send_signal(signal.SIGINT)
                assert running.process.wait() == 1 and "1 succeeded and 0 failed" in running.log()
            result = run("bench", "--port", server.port, "-n", 1, "--timeout", 0.2)
            assert result.returncode == 1 and "--timeout raises" in result.stdout + result.stderr
        finally:
            released.set()


def test_waiting_for_a_timeout_does_not_lower_the_rates():
    released = threading.Event()
    answers = iter([(200, [LAST_TOKEN])])
    with mock(lambda: next(answers, None) or (released.wait(), (200, []))[1]) as server:
        try:
            (figures,) = bench(server, "-n", 2, "--timeout", 3, status=1)["runs"]
        finally:
            released.set()
    assert figures["failed"] == 1 and figures["duration_s"] < figures["latency_ms"]["max"] / 1000 + 3


def test_the_key_is_sent_and_a_proxy_is_passed_by_on_loopback(closed_port):
    proxies = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], f"http://127.0.0.1:{closed_port}")
    with Server("--api-key", "secret") as server:
        assert "--api-key" in run("bench", "--url", server.url + "/v1").stderr
        env = proxies | {"no_proxy": "", "NO_PROXY": "", "PYPTO_API_KEY": "secret"}
        assert bench(server, "-n", 1, env=env)["model"] == "qwen3-tiny"


def test_mistakes_are_named_before_any_load(server, closed_port, tmp_path):
    result = run("bench", "--port", closed_port, "--svg", tmp_path / "chart.svg")
    assert result.returncode == 1 and "cannot connect" in result.stderr and not os.listdir(tmp_path)
    result = run("bench", "--port", server.port, "--model", "absent")
    assert result.returncode == 1 and "does not exist" in result.stderr and not result.stdout
    for flags, expected in [
        (["-c", "1,0"], "--concurrency"),
        (["--request-rate", "nan"], "--request-rate"),
        (["-c", "1,2", "--request-rate", "1,2"], "not both"),
        (["--shared-prefix-len", 128], "--input-len"),
        (["--extra-body", '{"stream": true}'], "stream"),
        (["--extra-body", '{"max_tokens": 5}'], "--max-tokens"),
        (["--extra-body", '{"n": 2}'], "--concurrency"),
        (["--svg", tmp_path / "no/folder.svg"], "cannot write"),
    ]:
        assert expected in refusal("bench", "--port", closed_port, *flags)
    assert "expected one like" in refusal("bench", "--url", f"ftp://127.0.0.1:{closed_port}")


def test_the_idle_worker_of_the_routers_benchmark_feeds_many_streams():
    with Server("--internal-idle-step-ms", 0, "--dp", 2) as server:
        assert server.complete([5, 6, 7], max_tokens=4)["token_ids"] == [5, 6, 7, 5]
        assert bench(server, "--stream", "-n", 64, "-c", 64)["runs"][0]["output_tokens"] == 256
