"""The config and tensors of deepseek-v4-tiny, as released and converted."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from .files import Json, Tensors
from .number_formats import dequantize, encode_fp8, encode_int8, encode_mxfp4, w8a8_config
from .random_weights import Random, embedding_and_head

V4_CONFIG: Json = {
    "architectures": ["DeepseekV4ForCausalLM"], "attention_bias": False, "attention_dropout": 0.0,
    "bos_token_id": 0, "eos_token_id": 1, "expert_dtype": "fp4", "hc_eps": 1e-6, "hc_mult": 4,
    "hc_sinkhorn_iters": 20, "head_dim": 96, "hidden_act": "silu", "hidden_size": 256,
    "index_head_dim": 64, "index_n_heads": 32, "index_topk": 24, "initializer_range": 0.02,
    "max_position_embeddings": 8192, "model_type": "deepseek_v4", "moe_intermediate_size": 64,
    "n_routed_experts": 16, "n_shared_experts": 1, "norm_topk_prob": True, "num_attention_heads": 16,
    "num_experts_per_tok": 6, "num_hidden_layers": 5, "num_hash_layers": 2, "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1, "o_groups": 8, "o_lora_rank": 48, "q_lora_rank": 160,
    "qk_rope_head_dim": 32,
    "quantization_config": {
        "activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "beta_fast": 32, "beta_slow": 1, "factor": 16, "original_max_position_embeddings": 512, "type": "yarn",
    },
    "rope_theta": 10000, "routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus",
    "sliding_window": 128, "swiglu_limit": 10.0, "tie_word_embeddings": False, "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16", "transformers_version": "4.57.1", "use_cache": True, "vocab_size": 1024,
    "compress_rope_theta": 160000, "compress_ratios": [0, 4, 128, 4, 128, 0],
}  # fmt: skip
V4_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
V4_BOS, V4_EOS, V4_PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"
V4_MARKERS = [
    "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜", "<｜latest_reminder｜>",
    "<｜action｜>", "<｜query｜>", "<｜authority｜>", "<｜domain｜>", "<｜title｜>", "<｜read_url｜>",
]  # fmt: skip
V4_INT8 = re.compile(r"\.(wq_b|wo_b|w[123]|[eh]_proj)\.weight$")


class V4Weights:
    """Draws a checkpoint in the released format."""

    def __init__(self, rng: Random, config: Json, ordinary: Tensor) -> None:
        self.rng, self.config, self.hidden = rng, config, config["hidden_size"]
        embedding, head = embedding_and_head(rng, config, ordinary, pull=0.36)
        self.tensors: Tensors = {"embed.weight": embedding}
        for i in range(config["num_hidden_layers"]):
            self.block(f"layers.{i}.", i)
        self.output("")
        self.tensors["head.weight"] = head
        self.block("mtp.0.", config["num_hidden_layers"])
        self.output("mtp.0.")
        self.tensors |= {"mtp.0.enorm.weight": rng.norm(self.hidden), "mtp.0.hnorm.weight": rng.norm(self.hidden)}
        # Mostly the identity, so the draft sees which successors the token favours.
        self.fp8("mtp.0.e_proj", 0.8 * torch.eye(self.hidden) + rng.linear(self.hidden, self.hidden, 0.3))
        self.fp8("mtp.0.h_proj", rng.linear(self.hidden, self.hidden, 0.5))

    def fp8(self, name: str, weight: Tensor) -> None:
        self.tensors[f"{name}.weight"], self.tensors[f"{name}.scale"] = encode_fp8(weight, self.rng)

    def fp4(self, name: str, weight: Tensor) -> None:
        self.tensors[f"{name}.weight"], self.tensors[f"{name}.scale"] = encode_mxfp4(weight)

    def output(self, prefix: str) -> None:
        rng, n = self.rng, self.config["hc_mult"]
        self.tensors |= {
            f"{prefix}hc_head_fn": rng.linear(n, n * self.hidden),
            f"{prefix}hc_head_base": torch.linspace(-5.0, 0.0, n)[rng.permutation(n)],
            f"{prefix}hc_head_scale": torch.tensor([1.7]),
            f"{prefix}norm.weight": rng.norm(self.hidden),
        }

    def block(self, prefix: str, index: int) -> None:
        rng, n = self.rng, self.config["hc_mult"]
        for part in ("attn", "ffn"):
            # A strong cyclic shift keeps the streams distinct and the matrix asymmetric.
            mix = rng.normal(n, n) + 3 * torch.eye(n).roll(1, 1)
            post = torch.linspace(-2.0, 1.5, n)[rng.permutation(n)] + 0.2 * rng.normal(n)
            self.tensors |= {
                f"{prefix}hc_{part}_fn": rng.linear((2 + n) * n, n * self.hidden),
                f"{prefix}hc_{part}_base": torch.cat((rng.normal(n), post, mix.flatten())),
                f"{prefix}hc_{part}_scale": torch.tensor([0.7, 0.4, 1.0]) + 0.05 * rng.normal(3),
                f"{prefix}{part}_norm.weight": rng.norm(self.hidden),
            }
        self.attention(f"{prefix}attn.", self.config["compress_ratios"][index])
        self.experts(f"{prefix}ffn.", hashed=index < self.config["num_hash_layers"])

    def attention(self, prefix: str, ratio: int) -> None:
        rng, c = self.rng, self.config
        heads, dims, rank = c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
        low = c["o_groups"] * c["o_lora_rank"]
        self.tensors |= {
            f"{prefix}attn_sink": 5.5 + 1.5 * rng.normal(heads),
            f"{prefix}q_norm.weight": rng.norm(rank),
            f"{prefix}kv_norm.weight": rng.norm(dims, 1.8),
        }
        self.fp8(f"{prefix}wq_a", rng.linear(rank, self.hidden))
        self.fp8(f"{prefix}wq_b", rng.linear(heads * dims, rank, 0.5))
        self.fp8(f"{prefix}wkv", rng.linear(dims, self.hidden, 0.5))
        self.fp8(f"{prefix}wo_a", rng.linear(low, heads * dims // c["o_groups"]))
        self.fp8(f"{prefix}wo_b", rng.linear(self.hidden, low, 0.5))
        if ratio:
            # The few ratio-128 entries must be large to compete with a full window.
            self.compressor(f"{prefix}compressor.", ratio, dims, 2.2 if ratio == 4 else 3.0)
        if ratio == 4:
            self.compressor(f"{prefix}indexer.compressor.", ratio, c["index_head_dim"], 1.0)
            self.fp8(f"{prefix}indexer.wq_b", rng.linear(c["index_n_heads"] * c["index_head_dim"], rank))
            self.tensors[f"{prefix}indexer.weights_proj.weight"] = rng.linear(
                c["index_n_heads"], self.hidden
            ).bfloat16()

    def compressor(self, prefix: str, ratio: int, dims: int, level: float) -> None:
        rng, width = self.rng, 2 * dims if ratio == 4 else dims
        self.tensors |= {
            f"{prefix}ape": 1.2 * rng.normal(ratio, width),
            f"{prefix}wkv.weight": rng.linear(width, self.hidden).bfloat16(),
            f"{prefix}wgate.weight": rng.linear(width, self.hidden).bfloat16(),
            f"{prefix}norm.weight": rng.norm(dims, level),
        }

    def experts(self, prefix: str, hashed: bool) -> None:
        rng, c = self.rng, self.config
        count, inner = c["n_routed_experts"], c["moe_intermediate_size"]
        self.tensors[f"{prefix}gate.weight"] = rng.linear(count, self.hidden, 2.5).bfloat16()
        if hashed:
            order = rng.normal(c["vocab_size"], count).argsort(-1)
            self.tensors[f"{prefix}gate.tid2eid"] = order[:, : c["num_experts_per_tok"]].contiguous()
        else:
            self.tensors[f"{prefix}gate.bias"] = 0.7 * rng.normal(count)
        size = 0.7 * c["swiglu_limit"]  # the clamp then bites on about one value in six
        routed = [(f"experts.{e}", self.fp4, 1.0) for e in range(count)]
        for name, store, gain in [*routed, ("shared_experts", self.fp8, 0.5)]:
            store(f"{prefix}{name}.w1", rng.linear(inner, self.hidden, size))
            store(f"{prefix}{name}.w2", rng.linear(self.hidden, inner, gain / size**2))
            store(f"{prefix}{name}.w3", rng.linear(inner, self.hidden, size))


def v4_to_w8a8(config: Json, released: Tensors) -> tuple[Json, Tensors]:
    """The released format converted to the served one (specs/deepseek-v4.md, section 3)."""
    tensors: Tensors = {}
    for name, value in dequantize(released, ".scale").items():
        stem = name.removesuffix(".weight")
        if V4_INT8.search(name):
            tensors[name], scale = encode_int8(value)
            tensors[f"{stem}.scale"] = scale[:, 0].contiguous()
        else:
            tensors[name] = value.bfloat16() if f"{stem}.scale" in released else released[name]
    floats = [
        n.removesuffix(".weight")
        for n, t in tensors.items()
        if ".attn." in n and t.ndim == 2 and t.dtype == torch.bfloat16
    ]
    scheme = w8a8_config([*floats, "mtp.0.head", "head"])
    scheme |= {"global_compression_ratio": 1, "li_cache_scheme": {"type": "int", "num_bits": 8}}
    scheme["config_groups"]["group_0"]["activation_use_clip"] = False
    return config | {"quantization_config": scheme}, tensors
