"""Checkpoints derived from the fixtures at test time."""

import contextlib
import json
import os
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from support.harness import TINY

BF16 = ml_dtypes.bfloat16
ABSENT = ...


def edit_json(path, **changes):
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ABSENT}))


def copy(folder, source=TINY, **config):
    folder = shutil.copytree(source, folder / "model")
    edit_json(folder / "config.json", **config)
    return folder


def read_tensors(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def write_tensors(folder, tensors):
    """Replaces the weights with one file."""
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file({name: np.ascontiguousarray(t) for name, t in tensors.items()}, folder / "model.safetensors")


@contextlib.contextmanager
def blocked(model, name="config.json"):
    """Makes a file a pipe, so that loads wait. Afterwards those loads fail, and new ones work."""
    file = model / name
    saved = file.rename(model / "saved")
    os.mkfifo(file)
    writer = os.open(file, os.O_RDWR)
    try:
        yield
    finally:
        saved.rename(file)
        os.close(writer)


def with_nan_embedding(folder, token):
    model = copy(folder)
    tensors = read_tensors(model)
    tensors["model.embed_tokens.weight"][token] = np.nan
    write_tensors(model, tensors)
    return model


LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
NEWER = {"rope_theta": ABSENT, "rope_scaling": ABSENT}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
AWKWARD = {"hidden_size": 198, "intermediate_size": 251, "num_attention_heads": 9, "num_key_value_heads": 3}

# Each variant has a stored type and changes to the config. make_variant_expectations.py records what transformers
# computes from it.
VARIANTS = {
    "tied-f32": (np.float32, {"tie_word_embeddings": True, "torch_dtype": "float32"}),
    "biased-f16": (np.float16, {"attention_bias": True, "torch_dtype": "float16"}),
    "yarn-older": (BF16, {"rope_scaling": YARN | {"type": "yarn"}}),
    "yarn-tuned": (
        BF16,
        NEWER
        | {
            "rope_parameters": YARN
            | {"rope_type": "yarn", "rope_theta": 500, "beta_fast": 8, "beta_slow": 2, "truncate": False}
            | {"attention_factor": 0.9}
        },
    ),
    "yarn-mscale": (BF16, {"rope_scaling": YARN | {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "linear": (BF16, LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3-older": (BF16, LLAMA | {"rope_theta": 500000, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}}),
    "llama3-newer": (BF16, LLAMA | NEWER | {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 900}}),
    "llama-awkward": (
        BF16,
        LLAMA | AWKWARD | {"head_dim": ABSENT, "vocab_size": 1019, "attention_bias": True, "mlp_bias": True},
    ),
}
VARIANT_PROMPT = [(index * index + 31 * index) % 980 for index in range(120)]


def variant(folder, name):
    """Writes qwen3-tiny's weights, cut to the shapes of the changed config, with biases taken from the weights."""
    dtype, changes = VARIANTS[name]
    model = copy(folder, **changes)
    config = json.loads((model / "config.json").read_text())
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    vocab = config["vocab_size"]
    dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries = config["num_attention_heads"] * dim
    keys = config["num_key_value_heads"] * dim
    shapes = {
        "embed_tokens": (vocab, hidden),
        "lm_head": (vocab, hidden),
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "down_proj": (hidden, inner),
        "q_norm": (dim,),
        "k_norm": (dim,),
    }
    dropped = {"q_norm", "k_norm"} if config["model_type"] == "llama" else set()
    stored = read_tensors(model)
    tensors = {}
    if config["tie_word_embeddings"]:
        stored["model.embed_tokens.weight"] = stored.pop("lm_head.weight")
    for key, tensor in stored.items():
        module = key.split(".")[-2]
        if module not in dropped:
            tensors[key] = tensor[tuple(map(slice, shapes.get(module, (hidden,))))].astype(dtype)
        if module.endswith("_proj") and config.get("attention_bias" if "self_attn" in key else "mlp_bias"):
            tensors[key.replace(".weight", ".bias")] = tensors[key][:, 0] * dtype(4)
    write_tensors(model, tensors)
    return model


def like_qwen3_14b(folder, layers=2, heads=40, vocab=1024):
    """Writes random weights with Qwen3-14B's heads: 128 channels, and five to each key-value head."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 128, "vocab_size": vocab}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 5}
    queries = heads * 128
    keys = heads // 5 * 128
    model = copy(folder, num_hidden_layers=layers, **sizes)
    shapes = {"q": (queries, 64), "k": (keys, 64), "v": (keys, 64), "o": (64, queries)}
    shapes |= {"gate": (256, 64), "up": (256, 64), "down": (64, 256), "embed": (vocab, 64), "lm": (vocab, 64)}
    random = np.random.default_rng(14)
    tensors = {}
    for name in read_tensors(model):
        *path, module, _ = name.split(".")
        if "layers" in path and int(path[2]) >= layers:
            continue
        if "norm" in module:
            tensors[name] = random.uniform(0.5, 1.5, 128 if module in ("q_norm", "k_norm") else 64)
        else:
            shape = shapes[module.split("_")[0]]
            # Attention outweighs the embedding, so that a mistake in it shows.
            tensors[name] = random.normal(0, (3 if module == "o_proj" else 1) / shape[1] ** 0.5, shape)
    write_tensors(model, {name: tensor.astype(BF16) for name, tensor in tensors.items()})
    return model
