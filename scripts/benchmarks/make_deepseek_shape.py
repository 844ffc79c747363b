#!/usr/bin/env python3
"""Write a DeepSeek V4 Flash W8A8 checkpoint with the real widths and no real weights.

By default it has one layer of each kind, the draft layer, few experts and a small vocabulary, with seeded random
weights: it costs what those layers really cost. With --full-size it has every tensor of the real model, as sparse
files of zeros that take no disk space: enough for the start-up checks and the memory plan.

Needs: numpy.
"""

from __future__ import annotations

import argparse
import json
import math
import shutil
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Json = dict[str, Any]

TINY = Path(__file__).resolve().parents[2] / "tests/fixtures/deepseek-v4-tiny"
BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "BF16": 2, "F32": 4, "I64": 8}
FLASH: Json = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 1048576,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "quantization_config": {"quant_method": "compressed-tensors", "format": "int-quantized"},
}
FEW_LAYERS: Json = {
    "vocab_size": 1024,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "n_routed_experts": 16,
    "compress_ratios": [0, 4, 128, 0],
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def size(self) -> int:
        return math.prod(self.shape) * BYTES[self.dtype]


def int8(module: str, rows: int, columns: int) -> dict[str, Tensor]:
    return {f"{module}.weight": Tensor("I8", (rows, columns)), f"{module}.scale": Tensor("F32", (rows,))}


def bf16(module: str, *shape: int) -> dict[str, Tensor]:
    return {f"{module}.weight": Tensor("BF16", shape)}


def connection(config: Json, name: str, factors: int, parts: int) -> dict[str, Tensor]:
    shapes = {"fn": (factors, config["hc_mult"] * config["hidden_size"]), "base": (factors,), "scale": (parts,)}
    return {f"{name}_{part}": Tensor("F32", shape) for part, shape in shapes.items()}


def compressor(module: str, ratio: int, dim: int, hidden: int) -> dict[str, Tensor]:
    width = 2 * dim if ratio == 4 else dim
    tensors = bf16(f"{module}.wkv", width, hidden) | bf16(f"{module}.wgate", width, hidden)
    return tensors | bf16(f"{module}.norm", dim) | {f"{module}.ape": Tensor("F32", (ratio, width))}


def attention(config: Json, ratio: int) -> dict[str, Tensor]:
    hidden = config["hidden_size"]
    dim = config["head_dim"]
    rank = config["q_lora_rank"]
    heads = config["num_attention_heads"]
    groups = config["o_groups"]
    grouped = groups * config["o_lora_rank"]
    tensors = bf16("attn.wq_a", rank, hidden) | bf16("attn.q_norm", rank) | int8("attn.wq_b", heads * dim, rank)
    tensors |= bf16("attn.wkv", dim, hidden) | bf16("attn.kv_norm", dim) | {"attn.attn_sink": Tensor("F32", (heads,))}
    tensors |= bf16("attn.wo_a", grouped, heads * dim // groups) | int8("attn.wo_b", hidden, grouped)
    if ratio:
        tensors |= compressor("attn.compressor", ratio, dim, hidden)
    if ratio == 4:
        heads = config["index_n_heads"]
        dim = config["index_head_dim"]
        tensors |= int8("attn.indexer.wq_b", heads * dim, rank) | bf16("attn.indexer.weights_proj", heads, hidden)
        tensors |= compressor("attn.indexer.compressor", ratio, dim, hidden)
    return tensors


def layer(config: Json, index: int) -> dict[str, Tensor]:
    hidden = config["hidden_size"]
    inner = config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
    tensors = attention(config, config["compress_ratios"][index]) | bf16("ffn.gate", experts, hidden)
    for sublayer in ("attn", "ffn"):
        tensors |= connection(config, f"hc_{sublayer}", (2 + config["hc_mult"]) * config["hc_mult"], 3)
        tensors |= bf16(f"{sublayer}_norm", hidden)
    if index < config["num_hash_layers"]:
        tensors["ffn.gate.tid2eid"] = Tensor("I64", (config["vocab_size"], config["num_experts_per_tok"]))
    else:
        tensors["ffn.gate.bias"] = Tensor("F32", (experts,))
    for expert in ["ffn.shared_experts", *(f"ffn.experts.{number}" for number in range(experts))]:
        tensors |= int8(f"{expert}.w1", inner, hidden) | int8(f"{expert}.w3", inner, hidden)
        tensors |= int8(f"{expert}.w2", hidden, inner)
    return tensors


def as_released(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    released = dict(tensors)
    for name, (dtype, shape) in tensors.items():
        module = name.removesuffix(".weight")
        if dtype == "I8" and ".experts." in name:
            released[name] = Tensor("I8", (shape[0], shape[1] // 2))
            released[f"{module}.scale"] = Tensor("F8_E8M0", (shape[0], shape[1] // 32))
        elif dtype == "I8" or module.endswith(("attn.wq_a", "attn.wkv", "attn.wo_a")):
            released[name] = Tensor("F8_E4M3", shape)
            released[f"{module}.scale"] = Tensor("F8_E8M0", (shape[0] // 128, shape[1] // 128))
    return released


def shards(config: Json) -> list[dict[str, Tensor]]:
    hidden = config["hidden_size"]
    vocab = config["vocab_size"]
    layers = config["num_hidden_layers"]
    ending = connection(config, "hc_head", config["hc_mult"], 1) | bf16("norm", hidden)
    drafter = layer(config, layers) | ending | bf16("enorm", hidden) | bf16("hnorm", hidden)
    drafter |= int8("e_proj", hidden, hidden) | int8("h_proj", hidden, hidden)
    parts = {"": ending | bf16("embed", vocab, hidden) | bf16("head", vocab, hidden), "mtp.0.": drafter}
    parts |= {f"layers.{index}.": layer(config, index) for index in range(layers)}
    return [{prefix + name: tensor for name, tensor in part.items()} for prefix, part in parts.items()]


def random_bytes(rng: np.random.Generator, config: Json, name: str, tensor: Tensor) -> bytes:
    """Returns random contents for a tensor, with values that keep activations near 1."""
    if tensor.dtype == "I8":
        return rng.integers(-127, 128, tensor.shape, dtype=np.int8).tobytes()
    if tensor.dtype == "I64":
        orders = rng.random((tensor.shape[0], config["n_routed_experts"])).argsort()
        return orders[:, : tensor.shape[1]].astype("<i8").tobytes()
    values = rng.standard_normal(tensor.shape, dtype=np.float32)
    if name.endswith(".scale"):
        values = np.full_like(values, 2e-4)
    elif name.endswith(("norm.weight", "_scale")):
        values /= 10
        values += 1
    else:
        values *= 0.01
    return (values if tensor.dtype == "F32" else (values.view(np.uint32) >> 16).astype("<u2")).tobytes()


def write(folder: Path, config: Json, sparse: bool, released: bool = False) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    places = {}
    for number, served in enumerate(shards(config)):
        tensors = as_released(served) if released else served
        path = folder / f"model-{number:05}.safetensors"
        header = {}
        end = 0
        for name, tensor in tensors.items():
            header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size()]}
            places[name] = path.name
            end = end + tensor.size()
        text = json.dumps(header).encode()
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            if not sparse:
                file.writelines(random_bytes(rng, config, name, tensor) for name, tensor in tensors.items())
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    shutil.copyfile(TINY / "tokenizer.json", folder / "tokenizer.json")


def make_config(full_size: bool) -> Json:
    config: Json = json.loads((TINY / "config.json").read_text()) | FLASH | ({} if full_size else FEW_LAYERS)
    config["rope_scaling"]["original_max_position_embeddings"] = 65536
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--full-size", nargs="?", choices=["w8a8", "released"], const="w8a8")
    args = parser.parse_args()
    full_size = args.full_size is not None
    write(args.out, make_config(full_size), sparse=full_size, released=args.full_size == "released")


if __name__ == "__main__":
    main()
