"""The queue, the cache, and clients that leave or stall."""

import contextlib
import json
import resource
import socket

import pytest

from support.harness import COMPLETIONS, Server, events, wait_for

NEVER_ENDING = {"max_tokens": 40_000, "ignore_eos": True}
ENDLESS = {"prompt": "a"} | NEVER_ENDING
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_a_running_or_queued_request_at_once(stream):
    with Server("--max-num-seqs", 1) as server:
        with server.frozen():
            running = server.send(COMPLETIONS, ENDLESS | {"stream": stream})
            server.wait_requests(1)
            queued = server.send(COMPLETIONS, ENDLESS | {"stream": stream, "prompt": ["a", "b"]})
            server.wait_requests(1, 2)
            assert server.metric("kv_cache_usage_perc") > 0
            queued.close()
            server.wait_requests(1, 0)
            running.close()
            server.wait_requests(0, 0)
            assert server.metric("kv_cache_usage_perc") == 0 and server.metric("num_steps_in_flight") == 2
        assert server.complete(**SHORT)["finish_reason"] == "length"
        wait_for(lambda: server.metric("num_steps_in_flight") == 0, "the worker to be idle")
        assert server.metric("request_success_total", finished_reason="aborted") == 3


def test_a_stop_string_ends_the_work_too(tokenizer):
    with Server("--max-num-seqs", 1, "--no-speculation") as server:
        letter = tokenizer.token_to_id("x")
        assert server.complete([letter], **NEVER_ENDING, logit_bias={letter: 100}, stop="xxx")["text"] == ""
        # Had the first request gone on, all of this prompt would be in the prefix cache.
        usage = server.complete([letter] * 4000, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] < 3000


def test_a_stop_string_ends_the_work_of_a_client_that_does_not_read(tokenizer):
    letter = tokenizer.token_to_id("x")
    body = ENDLESS | {"logit_bias": {letter: 100}, "stop": "x" * 300, "stream": True}
    flags = ["--served-model-name", "m" * 50_000, "--no-speculation"]
    with Server(*flags) as server, contextlib.closing(server.send(COMPLETIONS, body)):
        # The chunks before the stop string are 15 MB, which is more than the socket's buffers take.
        server.wait_log("finish_reason=stop .* completion_tokens=300")


def test_a_low_limit_on_open_files_does_not_keep_the_queue_from_filling():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        server = Server("--max-num-seqs", 1, "--max-queued-requests", 199)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with server, server.frozen():
        connections = [server.send(COMPLETIONS, SHORT) for _ in range(200)]
        server.wait_open(len(connections))
        assert server.call(COMPLETIONS, SHORT)[0] == 429


def test_a_client_that_stops_reading_holds_up_no_one_and_loses_nothing():
    body = ENDLESS | {"prompt": ["a"] * 8, "max_tokens": 1000, "logprobs": 20, "stream": True}
    with Server("--max-num-seqs", 8, "--served-model-name", "m" * 2000, "--no-speculation") as server:
        # This request's answer is over 16 MB, which is more than the socket's buffers take.
        stalled = server.send(COMPLETIONS, body)
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        response = stalled.getresponse()
        assert server.complete(**SHORT)["finish_reason"] == "length"
        server.wait_requests(0)
        assert sum(1 for _ in events(response)) == 8000


def test_a_full_queue_answers_429_at_once():
    with Server("--max-num-seqs", 1, "--max-queued-requests", 2) as server:
        with server.frozen():
            accepted = [server.send(COMPLETIONS, SHORT) for _ in range(3)]
            server.wait_requests(1, 2)
            for stream in (False, True):
                response = server.send(COMPLETIONS, SHORT | {"stream": stream}).getresponse()
                assert (response.status, response.getheader("Retry-After")) == (429, "1")
        assert [connection.getresponse().status for connection in accepted] == [200] * 3
        assert len(server.post(COMPLETIONS, SHORT | {"prompt": ["a"] * 3})["choices"]) == 3
        assert server.call(COMPLETIONS, SHORT | {"prompt": ["a"] * 4})[0] == 400


def test_comments_keep_a_waiting_stream_open(server):
    with server.frozen():
        response = server.send(COMPLETIONS, SHORT | {"stream": True}).getresponse()
        assert response.readline().startswith(b":")
    assert len(list(events(response))) == 2


def test_a_small_pool_lowers_the_context_and_never_blocks_the_queue():
    with Server("--num-kv-blocks", 4, "--block-size", 16) as server:
        server.wait_log("Lowered --max-model-len from 40960 to 64")
        status, reply = server.call(COMPLETIONS, {"prompt": [1] * 64})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        reply = server.post(COMPLETIONS, ENDLESS | {"prompt": [[1] * 10, [2] * 63, [3]]})
        assert reply["usage"]["total_tokens"] == 3 * 64


@pytest.mark.parametrize(("flag", "hit"), [("--enable-prefix-caching", 96), ("--no-enable-prefix-caching", 0)])
def test_prefix_hits_show_in_usage_and_the_log(flag, hit):
    with Server(flag) as server:
        usages = [server.complete([1] * 100, max_tokens=1, cache_salt=salt)["usage"] for salt in (None, None, "mine")]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, hit, 0]
        assert f"prefix_cache_hit_tokens={hit} " in server.log()


def test_metrics_count_what_was_served():
    with Server("--no-speculation") as server:
        for _ in range(2):
            server.complete([1] * 40, max_tokens=5, ignore_eos=True)
        expected = {
            "num_requests_running": 0,
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": 0,
            "prompt_tokens_total": 80,
            "prefill_tokens_total": 48,
            "generation_tokens_total": 10,
            "prefix_cache_queries_total": 80,
            "prefix_cache_hits_total": 32,
            "num_preemptions_total": 0,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 8,
            "request_time_per_output_token_seconds_count": 2,
            "e2e_request_latency_seconds_count": 2,
        }
        assert {name: server.metric(name, model_name="qwen3-tiny", engine="0") for name in expected} == expected
        assert server.metric("request_success_total", finished_reason="length") == 2


def test_an_odd_model_name_stays_text():
    name = 'org/a"b\\c\nd}'
    with Server("--served-model-name", name, "--metrics-prefix", "vllm") as server:
        assert {(s.name.split(":")[0], s.labels["model_name"]) for s in server.samples()} == {("vllm", name)}
        assert server.stream(COMPLETIONS, SHORT | {"model": name})[0]["model"] == name
        assert f'"id":{json.dumps(name)}'.encode() in server.send("/v1/models").getresponse().read()
