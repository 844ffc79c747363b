"""msModelSlim's W8A8 checkpoints give the reference's results, and its other kinds are refused by name."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import checkpoints, msmodelslim, standin
from support.deepseek import mtp
from support.harness import TINY_W8A8, Server, refusal
from support.msmodelslim import DESCRIPTION
from support.references import assert_matches

LAYER = "model.layers.1.self_attn.o_proj"


@pytest.mark.parametrize(
    ("layout", "args", "tier"),
    [
        ({"kind": "W8A8_DYNAMIC"}, [], "int8"),
        ({"kind": "W8A8_DYNAMIC", "down": "FLOAT"}, ["--dtype", "float32"], "float32"),
        ({"kind": "W8A8"}, [], "int8"),
        ({"kind": "W8A8", "older": True}, ["--dtype", "float32", "--tp", 2], "float32"),
        ({"kind": "W8A8_MIX"}, ["--dtype", "float32"], "float32"),
    ],
    ids=str,
)
def test_kinds(tmp_path, layout, args, tier):
    with Server(*args, model=msmodelslim.qwen3(tmp_path, **layout)) as server:
        assert_matches(server, TINY_W8A8 / "expected.json", tier)
        assert ("int8" in server.log()) == (tier == "int8")
        assert "no use for" not in server.log()


@pytest.mark.parametrize(("kind", "ranks"), [("W8A8", 2), pytest.param("W8A8_MIX", 1, marks=pytest.mark.full)])
def test_on_cards(tmp_path, kind, ranks):
    model = msmodelslim.qwen3(tmp_path, kind)
    log = tmp_path / "calls"
    with standin.server("--tp", ranks, model=model, STANDIN_CALL_LOG=log) as server:
        assert_matches(server, TINY_W8A8 / "expected.json", "int8")
    assert bool(standin.calls(log)["aclnnAscendQuantV3"]) == (kind == "W8A8")


def test_deepseek_and_its_draft_layers_own_head(tmp_path, deepseek_w8a8):
    def outcome(model):
        with Server("--dtype", "float32", "--tp", 2, *mtp(2), model=model) as server:
            answer = server.complete(checkpoints.VARIANT_PROMPT, logprobs=0, max_tokens=40, ignore_eos=True)
            assert "no use for" not in server.log()
            return answer, server.total("spec_decode_num_accepted_tokens")

    answer, accepted = outcome(msmodelslim.deepseek(tmp_path, deepseek_w8a8))
    assert (answer, accepted) == outcome(deepseek_w8a8) and accepted > 0


def test_an_index_names_the_shards(tmp_path):
    model = msmodelslim.qwen3(tmp_path, "W8A8")
    index = {"weight_map": {"lm_head.weight": "quant_model_weights-00001-of-00002.safetensors"}}
    (model / "quant_model_weights.safetensors.index.json").write_text(json.dumps(index))
    assert "00001-of-00002.safetensors is missing" in refusal("--model", model, "--port", 0)


@pytest.mark.parametrize(
    ("name", "tensor", "kind", "expected"),
    [
        (f"{LAYER}.weight", ..., "W4A8_DYNAMIC", "W4A8_DYNAMIC"),
        (f"{LAYER}.weight", ..., "FLOAT", "not described as quantized"),
        (f"{LAYER}.weight_offset", np.ones((256, 1), np.float32), "W8A8", "symmetric"),
        (f"{LAYER}.input_scale", np.zeros(1, np.float32), "W8A8", "positive"),
        (f"{LAYER}.deq_scale", None, "W8A8", "missing"),
        (f"{LAYER}.quant_bias", np.zeros(256, np.float32), "W8A8", "expected I32"),
        (f"{LAYER}.heads_rotation", np.eye(4, dtype=np.float32), "FLOAT", "run time"),
    ],
)
def test_what_cannot_be_run(tmp_path, name, tensor, kind, expected):
    model = msmodelslim.qwen3(tmp_path, "W8A8")
    tensors = checkpoints.read_tensors(model) | ({} if tensor is ... else {name: tensor})
    kept = {key: value for key, value in tensors.items() if value is not None}
    save_file(kept, model / "quant_model_weights.safetensors")
    checkpoints.edit_json(model / DESCRIPTION, **{name: kind})
    message = refusal("--model", model, "--port", 0)
    assert name in message and expected in message, message
