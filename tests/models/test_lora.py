"""LoRA adapters: their maths, their slots, and the routes that manage them."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from check_reference import score
from support import adapters, checkpoints, standin
from support.adapters import LORA, manage
from support.deepseek import RELEASED
from support.harness import CHAT, COMPLETIONS, TINY, TINY_W8A8, Server, refusal, run
from support.references import KERNELS
from support.workloads import answer, ask, crowded

EXPECTED = json.loads((LORA / "expected.json").read_text())
PROMPT = checkpoints.VARIANT_PROMPT
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def scores(server, model):
    return np.array(answer(server, model, echo=True, max_tokens=0)[0]["logprobs"]["token_logprobs"][1:])


def assert_matches(server, tier):
    holds, figures = score(server.url, EXPECTED, tier, "tuned")
    assert holds, figures


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def family(folder):
    return adapters.family(folder, 4)


@pytest.fixture(scope="module")
def managed(folder, family):
    with Server(*adapters.flags(family), "--lora-dir", folder, "--max-loras", 2, "--max-lora-rank", 8) as running:
        yield running


@pytest.mark.parametrize(
    ("tier", "flags"),
    [("bfloat16", []), ("float32", ["--tp", 8])]
    + [pytest.param("bfloat16", ["--tp", 2, "--cpu-kernels", name], marks=pytest.mark.full) for name in KERNELS],
    ids=str,
)
def test_reference(tier, flags):
    with Server(*adapters.flags({"tuned": LORA}), "--dtype", tier, *flags) as server:
        assert_matches(server, tier)


@pytest.mark.parametrize("flags", [["--tp", 2, "--npu-graphs"], pytest.param(["--tp", 8], marks=pytest.mark.full)])
def test_reference_on_cards_after_other_adapters_had_the_slots(family, flags):
    with standin.server(
        *adapters.flags(family | {"tuned": LORA}), "--max-loras", 2, "--max-num-seqs", 4, *flags
    ) as npu:
        requests = [ask(model, PROMPT[:9]) for model in ("a3", "qwen3-tiny", "a1", "a2")]
        alone = [npu.post(COMPLETIONS, request)["choices"] for request in requests]
        assert crowded(npu, requests) == alone and len({json.dumps(choices) for choices in alone}) == 4
        assert_matches(npu, "bfloat16")


@pytest.mark.parametrize("start", [Server, pytest.param(standin.server, marks=pytest.mark.full)])
def test_an_int8_base_takes_adapters(managed, family, start):
    expected = scores(managed, "a0")
    base = scores(managed, "qwen3-tiny")
    with start(*adapters.flags(family), model=TINY_W8A8) as server:
        assert np.median(abs(scores(server, "a0") - expected)) < np.median(abs(base - expected)) / 2


def test_the_config_gives_the_same_as_merging_by_its_rules(tmp_path):
    """The sizes and LoRA ranks fill no SIMD vector, and are sharded unevenly."""
    base = checkpoints.variant(tmp_path / "base", "llama-awkward")
    weights = {name: tensor.astype(np.float32) for name, tensor in checkpoints.read_tensors(base).items()}
    config = {"r": 5, "lora_alpha": 3, "use_rslora": True, "target_modules": r".*\.(q|v|o|up|down)_proj"}
    config |= {"rank_pattern": {"v_proj": 1, r"layers\.2\.mlp\..*": 18}, "alpha_pattern": {"o_proj": 7}}
    config |= {"exclude_modules": ["1.mlp.up_proj"]}
    random = np.random.default_rng(0)
    tensors = {}
    for module in [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]:
        outputs, inputs = weights[f"{module}.weight"].shape
        rank = 1 if "v_proj" in module else 18 if "layers.2.mlp" in module else 5
        down, up = (random.normal(0, 0.03, shape).astype(np.float16) for shape in [(rank, inputs), (outputs, rank)])
        tensors |= {f"base_model.model.{module}.lora_{side}.weight": it for side, it in [("A", down), ("B", up)]}
        if not module.endswith(("k_proj", "gate_proj", "1.mlp.up_proj")):
            scale = (7 if "o_proj" in module else 3) / rank**0.5
            weights[f"{module}.weight"] += scale * up.astype(np.float32) @ down.astype(np.float32)
    save_file(tensors, tmp_path / adapters.WEIGHTS)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    merged = checkpoints.copy(tmp_path / "merged", base)
    checkpoints.write_tensors(merged, weights)

    with Server("--dtype", "float32", model=merged) as server:
        expected = scores(server, "model")
    flags = [*adapters.flags({"tuned": tmp_path}), "--max-lora-rank", 18, "--dtype", "float32", "--tp", 3]
    with Server(*flags, model=base) as server:
        assert abs(scores(server, "tuned") - expected).max() < 1e-3
        assert abs(scores(server, "model") - expected).max() > 0.1


def test_mixed_batches_give_each_its_own_bits_through_few_slots_and_a_restart(managed, family):
    models = [*family, "qwen3-tiny"] * 2
    requests = [ask(model, PROMPT[: 5 + 11 * index], echo=index == 1) for index, model in enumerate(models)]
    alone = [managed.post(COMPLETIONS, request)["choices"] for request in requests]
    flags = ["--max-loras", 2, "--dp", 2, "--max-num-batched-tokens", 23, "--threads", 6]
    with Server(*adapters.flags(family), *flags) as server:
        assert crowded(server, requests) == alone
        assert crowded(server, requests, meanwhile=lambda: server.kill_and_wait(0)) == alone


def test_the_base_model_is_as_it_was(managed, server):
    assert answer(managed, "qwen3-tiny") == answer(server, "qwen3-tiny")


def test_prefixes_are_shared_only_by_equal_weights_and_salts(managed, family):
    def cached(model, salt="prefixes"):
        return managed.complete(PROMPT, model=model, cache_salt=salt, max_tokens=1)["usage"]["prompt_tokens_details"]

    assert manage(managed, "load", "twin", lora_path=str(family["a0"]))[0] == 200
    hits = [cached("qwen3-tiny"), cached("a0"), cached("a1"), cached("a0", "other"), cached("a0"), cached("twin")]
    assert manage(managed, "load", "twin", lora_path="a2", load_inplace=True)[0] == 200
    assert [hit["cached_tokens"] for hit in [*hits, cached("twin")]] == [0, 0, 0, 0, 96, 96, 0]
    assert manage(managed, "unload", "twin")[0] == 200


def test_requests_in_flight_keep_their_adapter(managed, folder):
    name = 'in "flight" \\ 中'
    files = adapters.copy(folder / "passing")
    assert manage(managed, "load", name, lora_path="passing") == (
        200,
        f"Success: LoRA adapter '{name}' added successfully.",
    )
    shutil.rmtree(files)
    expected = {model: answer(managed, model) for model in ("a0", "a1", "a2")}

    def replace():
        (info,) = [sample.labels for sample in managed.samples() if sample.name == "pypto:lora_requests_info"]
        assert (info["running_lora_adapters"], info["waiting_lora_adapters"], info["max_lora"]) == ("a1,a2", name, "2")
        assert manage(managed, "load", name, lora_path="a3", load_inplace=True)[0] == 200
        assert manage(managed, "unload", name)[0] == 200

    batch = ask("a1", max_tokens=1), ask("a2"), ask(name)
    assert crowded(managed, batch, replace)[1:] == [expected["a2"], expected["a0"]]
    assert managed.call(COMPLETIONS, ask(name))[0] == manage(managed, "unload", name)[0] == 404


def test_listing_and_pinning(managed, family):
    assert manage(managed, "pin", "a1")[0] == 200
    status, text = manage(managed, "pin", "a2")
    assert status == 400 and "--max-loras" in text and manage(managed, "pin", "none")[0] == 404
    base, *cards = managed.call("/v1/models")[1]["data"]
    assert base["id"] == "qwen3-tiny" and managed.call("/v1/models/a1")[1] == cards[1]
    assert [(card["id"], card["parent"], card["root"], card["pinned"]) for card in cards] == [
        (name, "qwen3-tiny", str(path), name == "a1") for name, path in family.items()
    ]
    assert len(crowded(managed, [ask(model) for model in family])) == 4
    assert manage(managed, "pin", "a1", pinned=False)[0] == 200
    chat = {"model": "a2", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert managed.post(CHAT, chat)["model"] == managed.post("/v1/messages", chat)["model"] == "a2"


def changing(name, change):
    return lambda tensors: tensors | {name: change(tensors[f"{QUERY}.lora_A.weight"])}


@pytest.mark.parametrize(
    ("change", "config", "words"),
    [
        *[(dict, {key: True}, key) for key in ("use_dora", "lora_bias", "fan_in_fan_out", "some_future_key")],
        (dict, {"bias": "all"}, "bias"),
        (dict, {"peft_type": "IA3"}, "peft_type"),
        (dict, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (dict, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        (dict, {"rank_pattern": {"(": 2}}, "rank_pattern"),
        (dict, {"r": 4}, "shape [8, 256]"),
        (dict, {"r": 9}, "--max-lora-rank"),
        (dict, {"target_modules": ["c_attn"]}, "target_modules"),
        (lambda tensors: {name.replace("layers", "h"): it for name, it in tensors.items()}, {}, "model.h.0.mlp"),
        (changing("base_model.model.lm_head.lora_A.weight", np.copy), {}, "lm_head"),
        (changing(f"{QUERY}.lora_A.weight", lambda it: it[:, :200]), {}, "shape [8, 200]"),
        (changing(f"{QUERY}.lora_A.weight", lambda it: np.full_like(it, np.nan)), {}, "NaN"),
        (lambda tensors: {name: it for name, it in tensors.items() if "q_proj.lora_B" not in name}, {}, "missing"),
    ],
)
def test_a_bad_adapter_is_refused_and_replaces_nothing(managed, folder, tmp_path, change, config, words):
    path = adapters.copy(folder / tmp_path.name, change, **config)
    status, text = manage(managed, "load", "a0", lora_path=str(path), load_inplace=True)
    assert status == 400 and words in text.replace(str(path), "")
    assert managed.call("/v1/models/a0")[1]["root"] == str(folder / "a0")


def test_a_load_stays_inside_the_folder_and_takes_no_name_twice(managed, folder, tmp_path):
    outside = adapters.copy(tmp_path / "outside")
    linked = folder / "linked"
    piped = folder / "piped"
    (folder / "link").symlink_to(outside)
    shutil.copytree(outside, linked, copy_function=os.symlink)
    for path in (outside, os.path.relpath(outside, folder), "link", "linked", tmp_path / "none", "none/../../x"):
        status, text = manage(managed, "load", "new", lora_path=str(path))
        assert status == 400 and "--lora-dir" in text, path
    (adapters.copy(piped) / adapters.WEIGHTS).unlink()
    os.mkfifo(piped / adapters.WEIGHTS)
    assert [manage(managed, "load", "new", lora_path=path)[0] for path in ("none", "piped")] == [404, 404]
    assert {manage(managed, "load", name, lora_path="a0")[0] for name in ("a1", "qwen3-tiny", "", "a,b")} == {400}


def test_routes_and_settings_name_what_they_need(server, tmp_path):
    status, text = manage(server, "pin", "a")
    assert status == 404 and "--enable-lora" in text
    with Server("--enable-lora") as fixed:
        status, text = manage(fixed, "load", "a", lora_path=str(LORA))
        assert status == 404 and "--lora-dir" in text
    start = ["--prompt", "a", "--enable-lora", "--model"]
    assert "takes no adapters" in refusal(*start, RELEASED)
    assert "adapter_config.json" in refusal(*start, TINY, "--lora-modules", f"a={tmp_path}")


def test_a_batch_file_picks_adapters_by_line(managed, family, tmp_path):
    requests = [ask(model, logprobs=None) for model in ("a1", "qwen3-tiny")]
    (tmp_path / "in").write_text("".join(json.dumps(request) + "\n" for request in requests))
    run("generate", "--model", TINY, "--input", tmp_path / "in", "--output", tmp_path / "out", *adapters.flags(family))
    written = [json.loads(line)["token_ids"] for line in (tmp_path / "out").read_text().splitlines()]
    assert written == [managed.post(COMPLETIONS, request)["choices"][0]["token_ids"] for request in requests]
    assert written[0] != written[1]
