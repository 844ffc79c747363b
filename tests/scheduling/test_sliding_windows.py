"""A sliding window frees the pages that it has passed, and works with the host tier and with sleep."""

import random

import numpy as np
import pytest

from support import families, standin
from support.harness import COMPLETIONS, Server, refusal
from support.references import assert_close, assert_matches_family
from support.workloads import alone, answer, ask, crowded

# The cache holds 96 tokens, which is the window and two steps with a little to spare.
TIGHT = ["--block-size", 16, "--num-kv-blocks", 6, "--max-num-batched-tokens", 16]


def random_prompt(length):
    return random.Random(length).choices(range(980), k=length)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return families.checkpoint(tmp_path_factory.mktemp("mistral"), "mistral")


@pytest.mark.parametrize("name", ["mistral", "moe-fused-windows"])
def test_a_cache_shorter_than_the_prompt_gives_the_reference(tmp_path, name):
    with Server(*TIGHT, "--dtype", "float32", model=families.checkpoint(tmp_path, name)) as server:
        assert_matches_family(server, name, "float32")
        assert server.call("/v1/models")[1]["data"][0]["max_model_len"] == families.SIZES["max_position_embeddings"]


def test_long_prompts_and_answers_share_a_cache_far_shorter_than_any(mistral):
    requests = [ask("", random_prompt(length)) for length in (1500, 700, 333)]
    requests += [ask("", random_prompt(5), max_tokens=300), ask("", random_prompt(400), echo=True)]
    with Server(model=mistral) as roomy:
        expected = alone(roomy, requests)
    with Server(*TIGHT, "--max-model-len", 2048, model=mistral) as server:
        assert alone(server, requests) == expected
        assert crowded(server, requests) == expected
        assert server.metric("kv_cache_usage_perc") == 0


def test_cards_free_their_pages_too(tmp_path):
    """Fused attention gets a page table whose first pages have been freed. A page holds 128 tokens."""
    model = families.checkpoint(tmp_path, "mistral-wide-heads")
    flags = ["--max-num-seqs", 2, "--max-num-batched-tokens", 48, "--npu-graphs"]
    prompt = random_prompt(635)
    with standin.server(*flags, "--num-kv-blocks", 3, model=model) as server:
        choice = server.complete(prompt, echo=True, logprobs=0, max_tokens=12, ignore_eos=True)
    with Server("--dtype", "float32", model=model) as reference:
        expected = reference.complete(prompt + choice["token_ids"], echo=True, logprobs=0, max_tokens=0)
    errors = np.abs(np.subtract(*(it["logprobs"]["token_logprobs"][1:] for it in (choice, expected))))
    assert_close(errors, "bfloat16")
    assert_close(errors[-12:], "bfloat16")


def test_a_cache_too_small_for_one_window_is_refused(mistral):
    flags = ["--block-size", 16, "--num-kv-blocks", 1, "--max-model-len", 2048]
    assert "--num-kv-blocks" in refusal("--model", mistral, "--prompt", "a", *flags)


def test_layers_without_a_window_still_bound_the_sequence_length(tmp_path):
    with Server(*TIGHT, model=families.checkpoint(tmp_path, "qwen2-tied-windows")) as server:
        assert server.call("/v1/models")[1]["data"][0]["max_model_len"] == 96


@pytest.mark.parametrize(
    ("start", "name", "pages"),
    [
        (Server, "mistral", 3),
        (Server, "qwen2-tied-windows", 4),
        pytest.param(standin.server, "mistral-wide-heads", 3, marks=pytest.mark.full),
    ],
    ids=["cpu-windows", "cpu-mixed", "npu-windows"],
)
def test_a_prefix_comes_back_from_the_host_tier_with_the_same_bits(tmp_path, start, name, pages):
    flags = ["--host-cache-bytes", "64MiB", "--block-size", 128, "--num-kv-blocks", pages, "--max-model-len", 512]
    flags += ["--max-num-batched-tokens", 48, "--max-num-seqs", 2]
    with start(*flags, model=families.checkpoint(tmp_path, name)) as server:
        answer(server, "", random_prompt(270))
        expected = answer(server, "", random_prompt(270))
        for length in (390, 391):
            answer(server, "", random_prompt(length))
        reply = server.post(COMPLETIONS, ask("", random_prompt(270)))
        assert reply["choices"] == expected and reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
        assert server.metric("external_prefix_cache_hits_total") == 256


@pytest.mark.parametrize(
    ("start", "name", "flags"),
    [
        (Server, "qwen2-tied-windows", []),
        (Server, "moe-fused-windows", ["--dp", 2, "--ep", 2]),
        pytest.param(standin.server, "mistral-wide-heads", ["--npu-graphs"], marks=pytest.mark.full),
        pytest.param(standin.server, "moe-fused-windows", ["--tp", 2, "--npu-graphs"], marks=pytest.mark.full),
    ],
    ids=["cpu-mixed", "cpu-moe", "npu-windows", "npu-moe"],
)
def test_tokens_are_the_same_after_sleep(tmp_path, start, name, flags):
    with start("--enable-sleep-mode", "--max-num-seqs", 2, *flags, model=families.checkpoint(tmp_path, name)) as server:
        before = answer(server, "")
        for level in (1, 2):
            assert server.post(f"/sleep?level={level}", b"")["is_sleeping"]
            assert not server.post("/wake_up", b"")["is_sleeping"]
            assert answer(server, "") == before
