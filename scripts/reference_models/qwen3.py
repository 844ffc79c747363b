"""qwen3-tiny, its W8A8 form and its adapter."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import peft
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from .edits import dense_ablations, input_edit, one_scale_for_all_rows, tensors_edit
from .files import Json, Tensors, load_model, read_weights, write_json, write_weights
from .measuring import Subject, expectations
from .number_formats import dequantize, encode_int8, through_int8, w8a8_config
from .random_weights import Random, embedding_and_head
from .text import CHAT, CHAT_TEMPLATE, ordinary_ids, random_cases, templated_case, train_tokenizer

QWEN3_CONFIG: Json = {
    "architectures": ["Qwen3ForCausalLM"], "attention_bias": False, "attention_dropout": 0.0,
    "head_dim": 32, "hidden_act": "silu", "hidden_size": 256, "initializer_range": 0.02,
    "intermediate_size": 384, "max_position_embeddings": 40960, "max_window_layers": 4,
    "model_type": "qwen3", "num_attention_heads": 16, "num_hidden_layers": 4,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-6, "rope_scaling": None, "rope_theta": 1000000,
    "sliding_window": None, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
    "transformers_version": "4.51.0", "use_cache": True, "use_sliding_window": False, "vocab_size": 1024,
}  # fmt: skip
QWEN3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_SPECIAL = [
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>",
    "<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>", "<|vision_start|>",
    "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>",
]  # fmt: skip
QWEN3_MARKERS = [
    "<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<tool_response>", "</tool_response>",
    "<think>", "</think>",
]  # fmt: skip
QWEN3_LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def qwen3_weights(rng: Random, config: Json, ordinary: Tensor) -> Tensors:
    hidden, inner, dims = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q_width, kv_width = config["num_attention_heads"] * dims, config["num_key_value_heads"] * dims
    embedding, head = embedding_and_head(rng, config, ordinary, pull=0.35)
    tensors = {"model.embed_tokens.weight": embedding}
    for i in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": rng.norm(hidden),
            "self_attn.q_proj": rng.linear(q_width, hidden),
            "self_attn.k_proj": rng.linear(kv_width, hidden),
            "self_attn.v_proj": rng.linear(kv_width, hidden),
            "self_attn.o_proj": rng.linear(hidden, q_width, 1.3),
            "self_attn.q_norm": rng.norm(dims, 1.5),
            "self_attn.k_norm": rng.norm(dims, 1.3),
            "post_attention_layernorm": rng.norm(hidden),
            "mlp.gate_proj": rng.linear(inner, hidden, 1.2),
            "mlp.up_proj": rng.linear(inner, hidden),
            "mlp.down_proj": rng.linear(hidden, inner, 0.7),
        }
        tensors |= {f"model.layers.{i}.{name}.weight": w.bfloat16() for name, w in layer.items()}
    return tensors | {"model.norm.weight": rng.norm(hidden), "lm_head.weight": head}


def write_qwen3_tokenizer(folder: Path, tokenizer: Tokenizer, inline_template: bool) -> None:
    flags = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    settings: Json = {
        "add_bos_token": False, "add_prefix_space": False,
        "added_tokens_decoder": {str(i): {f: getattr(t, f) for f in flags} for i, t in added},
        "additional_special_tokens": QWEN3_SPECIAL[1:], "bos_token": None,
        "clean_up_tokenization_spaces": False, "eos_token": "<|im_end|>", "errors": "replace",
        "model_max_length": 131072, "pad_token": "<|endoftext|>", "split_special_tokens": False,
        "tokenizer_class": "Qwen2Tokenizer", "unk_token": None,
    }  # fmt: skip
    template = CHAT_TEMPLATE.read_text(encoding="utf-8")
    write_json(folder / "tokenizer_config.json", settings | ({"chat_template": template} if inline_template else {}))
    if not inline_template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    tokenizer.save(str(folder / "tokenizer.json"))


def write_lora(folder: Path, rng: Random, base: Any) -> None:
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(QWEN3_LINEARS), task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, settings)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.copy_(rng.linear(weight.shape[0], weight.shape[1], 1.0 if "lora_A" in name else 0.15))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    (folder / "adapter_model.safetensors").chmod(0o644)
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved |= {"base_model_name_or_path": "qwen3-tiny", "target_modules": sorted(QWEN3_LINEARS)}
    write_json(folder / "adapter_config.json", saved)


def make_qwen3(out: Path, seed: int, overrides: Json) -> None:
    rng, config = Random(2 * seed), QWEN3_CONFIG | overrides
    added = dict.fromkeys(QWEN3_SPECIAL, True) | dict.fromkeys(QWEN3_MARKERS, False)
    tokenizer = train_tokenizer(config["vocab_size"] - 10, [QWEN3_SPLIT], [], added)
    tokenizer.normalizer = normalizers.NFC()
    pad, end = (tokenizer.get_vocab()[token] for token in ("<|endoftext|>", "<|im_end|>"))
    config |= {"bos_token_id": pad, "eos_token_id": end, "max_window_layers": config["num_hidden_layers"]}
    generation: Json = {
        "bos_token_id": pad, "do_sample": True, "eos_token_id": [end, pad], "pad_token_id": pad,
        "temperature": 0.6, "top_k": 20, "top_p": 0.95,
    }  # fmt: skip
    ordinary = ordinary_ids(tokenizer)
    weights = qwen3_weights(rng, config, ordinary)

    quantized: Tensors = {}
    for name, weight in weights.items():
        quantized[name] = weight
        if name.endswith("_proj.weight"):
            scale = encode_int8(weight)[1].bfloat16()
            quantized[name] = (weight.float() / scale.float()).round().clamp(-128, 127).to(torch.int8)
            quantized[name + "_scale"] = scale
    # The quantized model uses the newer spelling of the same settings.
    newer: Json = {k: v for k, v in config.items() if k not in ("rope_scaling", "rope_theta", "torch_dtype")} | {
        "dtype": "bfloat16",
        "layer_types": ["full_attention"] * config["num_hidden_layers"],
        "rope_parameters": {"rope_theta": config["rope_theta"], "rope_type": "default"},
        "quantization_config": w8a8_config(["lm_head"]),
        "transformers_version": "5.0.0",
    }
    newer["quantization_config"]["config_groups"]["group_0"]["input_activations"]["observer"] = None

    plain, w8a8, lora = out / "qwen3-tiny", out / "qwen3-tiny-w8a8", out / "qwen3-tiny-lora"
    for folder, settings, tensors, shards in ((plain, config, weights, 2), (w8a8, newer, quantized, 1)):
        write_weights(folder, tensors, shards)
        write_json(folder / "config.json", dict(sorted(settings.items())))
        write_json(folder / "generation_config.json", generation)
    for folder in (plain, w8a8, lora):
        write_qwen3_tokenizer(folder, tokenizer, inline_template=folder != w8a8)

    def load_plain(dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(plain, dtype=dtype).eval()

    def load_w8a8(dtype: torch.dtype) -> Any:
        return load_model(newer, dequantize(read_weights(w8a8), ".weight_scale"), dtype)

    def load_lora(dtype: torch.dtype) -> Any:
        return peft.PeftModel.from_pretrained(load_plain(dtype), lora, autocast_adapter_dtype=False).eval()

    write_lora(lora, rng, load_plain(torch.float32))
    dense = dense_ablations(config, qk_norm=True)
    per_tensor = {"one_scale_per_tensor": tensors_edit(r"_proj\.weight", one_scale_for_all_rows)}
    adapter = {
        "adapter_ignored": tensors_edit("lora_B", torch.zeros_like),
        "alpha_over_r_ignored": tensors_edit("lora_B", lambda w: w / 2),
    } | {f"no_adapter_on_{name}": tensors_edit(rf"{name}\.lora_B", torch.zeros_like) for name in QWEN3_LINEARS}
    loaded = AutoTokenizer.from_pretrained(plain)
    prompts = [*random_cases(rng, ordinary), templated_case("chat", loaded, CHAT)]
    for subject in (
        Subject(plain.name, load_plain, dense),
        Subject(w8a8.name, load_w8a8, dense | per_tensor, {"int8": input_edit(r"_proj$", through_int8)}),
        Subject(lora.name, load_lora, adapter),
    ):
        write_json(out / subject.name / "expected.json", expectations(subject, prompts, loaded, [end, pad]))
