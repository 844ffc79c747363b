"""Tensor and data parallelism, through real processes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from support import checkpoints
from support.harness import COMPLETIONS, FIXTURES, SMOLLM2, TINY, TINY_W8A8, Server, refusal
from support.references import FLOAT32_LIMIT, SMOLLM2_EXPECTED, assert_matches, prompt_logprobs


@pytest.mark.parametrize("flags", ["--tp 2", "--tp 4", "--tp 8", "--tp 16", "--dp 2", "--dp 2 --tp 2"])
@pytest.mark.parametrize(
    ("model", "dtype", "tier"), [(TINY, "float32", "float32"), (TINY, "auto", "bfloat16"), (TINY_W8A8, "auto", "int8")]
)
def test_reference(flags, model, dtype, tier):
    with Server("--dtype", dtype, *flags.split(), model=model) as server:
        assert_matches(server, model / "expected.json", tier)


def test_a_real_model_on_three_ranks():
    with Server("--tp", 3, model=SMOLLM2) as server:
        assert_matches(server, SMOLLM2_EXPECTED, "bfloat16")


@pytest.mark.parametrize(("name", "ranks"), [("llama-awkward", 3), ("llama-awkward", 9), ("tied-f32", 4)])
def test_uneven_shards_biases_repeated_heads_and_a_tied_head(tmp_path, name, ranks):
    expected = np.array(json.loads((FIXTURES / "variants.expected.json").read_text())[name])
    actual = prompt_logprobs(checkpoints.variant(tmp_path, name), "--dtype", "float32", "--tp", ranks)
    assert np.abs(actual - expected).max() < FLOAT32_LIMIT


def test_each_rank_reads_and_holds_only_its_shard():
    whole = sum(file.stat().st_size for file in TINY.glob("*.safetensors"))
    with Server("--tp", 8) as server:
        for rank in range(8):
            server.wait_log(rf"\[rank-{rank}\] Memory: weights 800.0 KiB")
            read = int(re.search(r"rchar: (\d+)", Path(f"/proc/{server.worker(rank)}/io").read_text())[1])
            assert read < whole / 7


@pytest.mark.parametrize(("flags", "expected"), [("--tp 3", "1, 2, 4, 8, 16"), ("--tp 20 --dp 20", "256 ranks")])
def test_a_topology_that_does_not_fit(flags, expected):
    assert expected in refusal("--model", TINY, "--port", 0, *flags.split())


def running(server):
    return [server.metric("num_requests_running", engine=str(replica)) for replica in range(2)]


def test_requests_go_where_the_fewest_tokens_are_pending():
    with Server("--dp", 2, "--max-num-batched-tokens", 4096) as server, server.frozen():
        connections = []
        for prompt in ([1] * 9000, [2] * 10, [3] * 10, [4] * 10):
            connections.append(server.send(COMPLETIONS, {"prompt": prompt, "max_tokens": 5}))
            server.wait_open(len(connections))
        waiting = [server.metric("num_requests_waiting", engine=str(replica)) for replica in range(2)]
        assert np.add(running(server), waiting).tolist() == [1, 3]


def test_requests_follow_their_prefix_and_otherwise_take_turns():
    with Server("--dp", 2) as server:
        order = [1, 2, 2, 2, 1, 1]
        usages = [server.complete([token] * 100, max_tokens=1)["usage"] for token in order]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 96, 96, 96, 96]
        assert [server.metric("prompt_tokens_total", engine=engine) for engine in "01"] == [300, 300]
