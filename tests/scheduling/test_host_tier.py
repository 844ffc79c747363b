"""The host tier of the prefix cache."""

import random

import pytest

from support import standin
from support.deepseek import FUSED, NARROW, RELEASED, mtp, random_model
from support.harness import COMPLETIONS, TINY, Server, refusal
from support.workloads import ask, crowded

TIER = ["--host-cache-bytes", "256MiB", "--max-model-len", 512, "--block-size", 128, "--num-kv-blocks", 4]
FIRST, SECOND = (random.Random(seed).choices(range(980), k=length) for seed, length in [(1, 270), (2, 390)])


def hit(server, prompt, **fields):
    """Returns a request's number of cached tokens, and its answer."""
    reply = server.post(COMPLETIONS, ask("", prompt, **fields))
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def hits(server):
    return server.metric("prefix_cache_hits_total"), server.metric("external_prefix_cache_hits_total")


@pytest.mark.parametrize(
    ("start", "model", "flags"),
    [
        (Server, TINY, ["--tp", 2]),
        (Server, RELEASED, mtp(2)),
        (standin.server, TINY, ["--tp", 2, "--npu-graphs", "--max-num-seqs", 2]),
        pytest.param(standin.server, RELEASED, ["--max-num-seqs", 2], marks=pytest.mark.full),
    ],
    ids=["cpu", "cpu-deepseek", "npu", "npu-deepseek"],
)
def test_a_prefix_comes_back_with_the_same_bits(start, model, flags):
    with start(*TIER, *flags, model=model) as server:
        hit(server, FIRST)
        _, expected = hit(server, FIRST)
        hit(server, SECOND)
        assert hits(server) == (256, 0)
        assert hit(server, FIRST) == (256, expected) and hits(server) == (256, 256)
        assert server.metric("external_prefix_cache_queries_total") == 3 * 270 + 390 - 256


@pytest.mark.full
def test_the_fused_operators_int8_keys_come_back_with_their_scales(tmp_path):
    flags = [*TIER, "--max-num-seqs", 2, "--max-num-batched-tokens", 32]
    with standin.server(*flags, model=random_model(tmp_path, index_topk=16, **NARROW), **FUSED) as server:
        hit(server, FIRST, max_tokens=1)
        _, expected = hit(server, FIRST, max_tokens=2)
        hit(server, SECOND, max_tokens=1)
        assert hit(server, FIRST, max_tokens=2) == (256, expected) and hits(server) == (256, 256)


@pytest.mark.parametrize(
    ("model", "flags"),
    [(TINY, []), pytest.param(RELEASED, ["--ep", 2], marks=pytest.mark.full)],
    ids=["dp", "dp-with-ep"],
)
def test_a_request_goes_where_its_prefix_is_on_the_host(model, flags):
    with Server(*TIER, "--dp", 2, *flags, model=model) as server:
        _, expected = hit(server, FIRST)
        crowded(server, [ask("", [token, *SECOND], max_tokens=1) for token in range(3)])
        assert hit(server, FIRST) == (256, expected)
        assert sum(server.metric("external_prefix_cache_hits_total", engine=engine) for engine in "01") == 256


@pytest.mark.full
def test_deepseeks_windows_come_back_too():
    """The windows' pools keep the ends of 64 prefixes, and the pool of compressed history here keeps everything."""
    with Server("--host-cache-bytes", "1GiB", "--max-num-seqs", 1, "--num-kv-blocks", 200, model=RELEASED) as server:
        _, expected = hit(server, FIRST)
        server.post(COMPLETIONS, {"prompt": [[token] * 129 for token in range(80)], "max_tokens": 1})
        assert hit(server, FIRST) == (256, expected) and hits(server) == (0, 256)


def test_salts_crowds_resets_and_restarts():
    with Server(*TIER) as server:
        expected = [hit(server, prompt)[1] for prompt in (FIRST, SECOND)]
        assert hit(server, FIRST, cache_salt="other")[0] == 0
        requests = [ask("", prompt) for prompt in (FIRST, FIRST, SECOND, FIRST)]
        assert crowded(server, requests) == [expected[0], *expected, expected[0]] and hits(server)[1] >= 256 + 384

        server.post("/reset_prefix_cache?reset_external=false", b"")
        assert hit(server, SECOND) == (384, expected[1])
        server.post("/reset_prefix_cache?reset_running_requests=true", b"")
        assert [hit(server, prompt)[0] for prompt in (FIRST, SECOND)] == [0, 0]

        server.kill_and_wait(0)
        assert [hit(server, prompt) for prompt in (FIRST, SECOND, FIRST)] == [
            (0, expected[0]),
            (0, expected[1]),
            (256, expected[0]),
        ]


@pytest.mark.parametrize(
    "flags", [["1000"], ["4096TiB"], ["1.5 pages"], ["1GiB", "--no-enable-prefix-caching"]], ids=str
)
def test_a_size_that_cannot_work_is_refused(flags):
    assert "--host-cache-bytes" in refusal("--model", TINY, "--prompt", "a", "--host-cache-bytes", *flags)
