"""make_bundle.py LIBRARY MODEL OUT [CONSTANT=VALUE...], for scripts/standin-bundle.sh."""

import json
import struct
import sys
from pathlib import Path

import pypto_bundle

PREFILL = """input_ids seq_lens chunk_lens chunk_offsets input_rms_weight wq wk wv q_norm_weight k_norm_weight
rope_cos rope_sin block_table slot_mapping k_cache v_cache wo post_rms_weight w_gate w_up w_down final_norm_weight
lm_head_weight embed_weight out"""
DECODE = """input_rms_weight wq wk wv q_norm_weight k_norm_weight seq_lens block_table slot_mapping rope_cos rope_sin
k_cache v_cache wo w_gate w_up w_down post_rms_weight final_norm_weight lm_head_weight out embed_weight sampled_ids_in
sampled_ids_out next_hidden"""
TOP_K = "logits sampling_control topk_values topk_indices"
PROGRAMS = {"prefill_fwd": PREFILL, "decode_fwd": DECODE, "topk_select_fwd": TOP_K}


def constants_for(model, overrides):
    config = json.loads((model / "config.json").read_bytes())
    constants = {
        "NUM_LAYERS": config["num_hidden_layers"],
        "HIDDEN": config["hidden_size"],
        "INTERMEDIATE": config["intermediate_size"],
        "NUM_HEADS": config["num_attention_heads"],
        "NUM_KV_HEADS": config.get("num_key_value_heads") or config["num_attention_heads"],
        "HEAD_DIM": config.get("head_dim") or 128,
        "EPS": config.get("rms_norm_eps", 1e-6),
        "REAL_VOCAB": config["vocab_size"],
    }
    constants |= {"VOCAB_CHUNK": 512, "BLOCK_SIZE": 128, "BATCH_PAD": 16, "MAX_SEQ": 4096}
    constants |= {"SAMPLED_IDS_PAD": 8, "TOPK": 32} | overrides
    return {"VOCAB": constants["REAL_VOCAB"] + -constants["REAL_VOCAB"] % constants["VOCAB_CHUNK"]} | constants


def parameters_for(c):
    layers = c["NUM_LAYERS"]
    hidden = c["HIDDEN"]
    inner = c["INTERMEDIATE"]
    dim = c["HEAD_DIM"]
    queries = c["NUM_HEADS"] * dim
    keys = c["NUM_KV_HEADS"] * dim
    table = [
        ("input_ids seq_lens chunk_lens chunk_offsets block_table slot_mapping", "i32", [None], "in"),
        ("input_rms_weight post_rms_weight", "f32", [layers, hidden], "in"),
        ("q_norm_weight k_norm_weight", "f32", [layers, dim], "in"),
        ("final_norm_weight", "f32", [1, hidden], "in"),
        ("wq", "bf16", [layers * hidden, queries], "in"),
        ("wk wv", "bf16", [layers * hidden, keys], "in"),
        ("wo", "bf16", [layers * queries, hidden], "in"),
        ("w_gate w_up", "bf16", [layers * hidden, inner], "in"),
        ("w_down", "bf16", [layers * inner, hidden], "in"),
        ("embed_weight lm_head_weight", "bf16", [c["VOCAB"], hidden], "in"),
        ("rope_cos rope_sin", "f32", [c["MAX_SEQ"], dim], "in"),
        ("k_cache v_cache", "bf16", [None, dim], "inout"),
        ("out", "f32", [None, c["VOCAB"]], "out"),
        ("sampled_ids_in", "i32", [None, c["SAMPLED_IDS_PAD"]], "in"),
        ("sampled_ids_out", "i32", [None, c["SAMPLED_IDS_PAD"]], "out"),
        ("next_hidden", "bf16", [None, hidden], "out"),
        ("logits", "f32", [c["BATCH_PAD"], c["VOCAB"]], "in"),
        ("sampling_control", "i32", [2], "in"),
        ("topk_values", "f32", [c["BATCH_PAD"], c["TOPK"]], "out"),
        ("topk_indices", "i32", [c["BATCH_PAD"], c["TOPK"]], "out"),
    ]
    return {
        name: {"name": name, "dtype": dtype, "shape": shape, "direction": direction}
        for names, dtype, shape, direction in table
        for name in names.split()
    }


def chip_callable(name, parameters, constants):
    """Returns a ChipCallable with text for the stand-in in place of orchestration code, and one kernel that
    never runs.
    """
    lines = [name, " ".join(p["name"] for p in parameters), *(f"{key} {value}" for key, value in constants.items())]
    text = "\n".join(lines).encode()
    entry = b"aicpu_orchestration_entry"
    storage = text + bytes(-len(text) % 64)
    header = bytearray(9376)
    kernel = bytearray(192)
    for index, parameter in enumerate(parameters):
        struct.pack_into("<i", header, 4 * index, {"in": 1, "out": 2, "inout": 3}[parameter["direction"]])
    struct.pack_into("<iI64sI", header, 1024, len(parameters), len(text), entry, len(entry))
    struct.pack_into("<I", header, 5196, len(storage))
    struct.pack_into("<i", header, 9292, 1)
    struct.pack_into("<I", kernel, 132, 4)
    return bytes(header + storage + kernel + b"code")


def main(library, model, out, *settings):
    overrides = {name: json.loads(value) for name, value in (setting.split("=") for setting in settings)}
    # REVERSED=1 is no constant: it turns each program's parameters around.
    step = -1 if overrides.pop("REVERSED", 0) else 1
    try:
        constants = constants_for(Path(model), overrides)
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"error: {model} has no config.json of a Qwen3 model: {error!r}")
    known = parameters_for(constants)
    programs = {}
    for name, names in PROGRAMS.items():
        parameters = [known[parameter] for parameter in names.split()[::step]]
        programs[name] = pypto_bundle.Program(chip_callable(name, parameters, constants), constants, parameters)

    header = {
        "family": "qwen3",
        "platform": "a2a3",
        "ranks": 1,
        "revisions": {"simpler": "6ebaf77156313aaeb5c9457c57b16c45b84ae7e8"},
        "runtime": {"flavour": "tensormap_and_ringbuffer", "aicpu_threads": 0, "sdma": False},
        "rings": {"heap": [1 << 30] * 4, "task_window": [65536] * 4, "dep_pool": [65536] * 4},
    }
    files = {role: (f"{role}.bin", role.encode()) for role in ("aicpu", "aicore", "dispatcher")}
    pypto_bundle.write(
        Path(out), header, files | {"host": ("libhost_runtime.so", Path(library).read_bytes())}, programs
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
