"""The models compute what transformers computes."""

import json
import statistics

import numpy as np
import pytest

import perplexity
from check_reference import score
from support import checkpoints
from support.harness import CHAT, FIXTURES, SMOLLM2, TINY, TINY_W8A8, Server
from support.references import FLOAT32_LIMIT, KERNELS, SMOLLM2_EXPECTED, assert_matches, prompt_logprobs


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("model", "dtype", "tier"),
    [
        (TINY, "float32", "float32"),
        (TINY, "auto", "bfloat16"),
        (TINY_W8A8, "auto", "int8"),
        (TINY_W8A8, "float32", "float32"),
    ],
)
def test_tiny_models(model, dtype, tier, kernels):
    with Server("--dtype", dtype, "--cpu-kernels", kernels, model=model) as server:
        server.wait_log(f"{kernels} kernels")
        assert_matches(server, model / "expected.json", tier)


def test_quantizing_at_load_is_as_close_as_a_quantized_checkpoint():
    with Server("--quantization", "w8a8") as server:
        server.wait_log("to run in int8 and bfloat16")
        assert_matches(server, TINY_W8A8 / "expected.json", "int8")


def test_the_cache_may_have_its_own_type():
    with Server("--dtype", "float32", "--kv-cache-dtype", "bfloat16") as server:
        expected = json.loads((TINY / "expected.json").read_text())
        assert [score(server.url, expected, tier)[0] for tier in ("float32", "bfloat16")] == [False, True]


def test_smollm2(smollm2):
    assert_matches(smollm2, SMOLLM2_EXPECTED, "bfloat16")


@pytest.mark.full
def test_quantizing_costs_smollm2_under_3_percent_of_perplexity(smollm2):
    passages = perplexity.manual()
    with Server("--quantization", "w8a8", model=SMOLLM2) as quantized:
        (exact, _), (rounded, _) = (perplexity.perplexity(server.url, passages) for server in (smollm2, quantized))
    assert rounded < 1.03 * exact


def test_smollm2_in_float32():
    with Server("--dtype", "float32", model=SMOLLM2) as server:
        assert_matches(server, SMOLLM2_EXPECTED, "float32")


@pytest.mark.parametrize(("name", "expected"), [("server", TINY / "expected.json"), ("smollm2", SMOLLM2_EXPECTED)])
def test_text_and_messages_give_the_reference_ids(request, name, expected):
    server = request.getfixturevalue(name)
    cases = [case for case in json.loads(expected.read_text())["cases"] if "prompt_text" in case]
    for case in cases:
        assert server.complete(case["prompt_text"], max_tokens=1)["prompt_token_ids"] == case["prompt_ids"]
    (case,) = [case for case in cases if "messages" in case]
    reply = server.post(CHAT, {"messages": case["messages"], "max_tokens": 1, "return_token_ids": True})
    assert reply["prompt_token_ids"] == case["prompt_ids"]


@pytest.mark.parametrize("name", checkpoints.VARIANTS)
def test_config_variants(tmp_path, name):
    expected = np.array(json.loads((FIXTURES / "variants.expected.json").read_text())[name])
    model = checkpoints.variant(tmp_path, name)
    assert np.abs(prompt_logprobs(model, "--dtype", "float32") - expected).max() < FLOAT32_LIMIT
    limit = json.loads((TINY / "expected.json").read_text())["tolerance"]["bfloat16"]["median"]
    assert statistics.median(np.abs(prompt_logprobs(model) - expected)) < limit


def test_one_scale_for_a_tensor_and_layers_left_unquantized(tmp_path):
    model = checkpoints.copy(tmp_path / "a", TINY_W8A8)
    decoded = checkpoints.copy(tmp_path / "b")
    tensors = checkpoints.read_tensors(model)
    floats = {}
    for name in [name for name in tensors if not name.endswith("_scale")]:
        if "down_proj" in name:
            tensors[f"{name}_scale"] = tensors[f"{name}_scale"][0]
        floats[name] = tensors[name].astype(np.float32) * np.float32(tensors.get(f"{name}_scale", 1))
        if "k_proj" in name:
            tensors[name] = floats[name]
            del tensors[f"{name}_scale"]
    checkpoints.write_tensors(model, tensors)
    checkpoints.write_tensors(decoded, floats)
    expected = prompt_logprobs(decoded, "--dtype", "float32")
    assert (prompt_logprobs(model, "--dtype", "float32") == expected).all()
    limit = json.loads((TINY_W8A8 / "expected.json").read_text())["tolerance"]["int8"]["median"]
    assert statistics.median(np.abs(prompt_logprobs(model) - expected)) < limit
