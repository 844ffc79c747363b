#!/usr/bin/env python3
"""Write tiny checkpoints in the real on-disk formats, each with an expected.json.

Expected values come from Hugging Face transformers in float32, run on the weights
as read back from the written files. See tests/fixtures/README.md for the schema.

    make_reference_models.py --out DIR --seed N
    make_reference_models.py --out DIR --seed N --only qwen3 --set qwen3.hidden_size=192
    make_reference_models.py --out DIR --only smollm2

Needs torch, transformers (5.27 or later), peft, tokenizers and safetensors.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics as PYTHON_MANUAL
from typing import Any
from unittest.mock import patch

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as hf_v4

Json = dict[str, Any]
Tensors = dict[str, Tensor]
# Changes a private copy of a model. Patches outside the model go on the stack.
Edit = Callable[[Any, ExitStack], None]

NEW_TOKENS = 32
PROMPT_LENGTHS = (1, 5, 127, 129, 250, 300, 700)
SHARED_PREFIX = 260  # the last two prompts begin with the same tokens
DRIFT_HEADROOM = 2.0  # tolerance = headroom x the worst honest drift
LATE = 128  # from this position on, the window is full and compressed entries matter
# The least each limit may be, which leaves room for another order of float32 sums.
FLOORS = {"median": 5e-4, "p90": 3e-3, "late_median": 1e-3, "top5_median": 1e-3, "top5_p90": 5e-3}
GREEDY_GAP_FLOOR = 0.05
CHAT_TEMPLATE = Path(__file__).resolve().parent.parent / "tests/fixtures/chat_template.jinja"
CHAT = [
    {"role": "system", "content": "You answer in one line."},
    {"role": "user", "content": "What is 12 + 345? 请用中文回答。"},
]


# --------------------------------------------------------------------------- files


def write_json(path: Path, value: Any) -> None:
    """Indented JSON, with every list of numbers kept on one line."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    numbers = re.compile(r"\[\n(?:\s*(?:-?[\d.e+-]+|null),?\n)+\s*\]")
    text = numbers.sub(lambda m: json.dumps(json.loads(m.group())), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")


def save_tensors(path: Path, tensors: Tensors) -> None:
    save_file(tensors, path, {"format": "pt"})
    path.chmod(0o644)


def write_weights(folder: Path, tensors: Tensors, shards: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if shards == 1:
        save_tensors(folder / "model.safetensors", tensors)
        return
    names = list(tensors)
    weight_map: dict[str, str] = {}
    step = math.ceil(len(names) / shards)
    for i in range(shards):
        file = f"model-{i + 1:05d}-of-{shards:05d}.safetensors"
        part = {name: tensors[name] for name in names[i * step : (i + 1) * step]}
        save_tensors(folder / file, part)
        weight_map |= dict.fromkeys(part, file)
    size = sum(t.numel() * t.element_size() for t in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def read_weights(folder: Path) -> Tensors:
    return {k: v for f in sorted(folder.glob("model*.safetensors")) for k, v in load_file(f).items()}


def load_model(config: Json, tensors: Tensors, dtype: torch.dtype, **options: str) -> Any:
    """Load float tensors under their checkpoint names; transformers maps and checks the names."""
    with tempfile.TemporaryDirectory() as tmp:
        plain = {k: v for k, v in config.items() if k not in ("quantization_config", "expert_dtype")}
        write_json(Path(tmp) / "config.json", plain)
        write_weights(Path(tmp), tensors, shards=1)
        model, report = AutoModelForCausalLM.from_pretrained(tmp, dtype=dtype, output_loading_info=True, **options)
        if any(report.values()):
            raise RuntimeError(f"transformers did not accept the tensors: {report}")
        return copy.deepcopy(model).eval()  # the copy does not map the temporary file


# --------------------------------------------------------------------------- number formats

FP4_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def to_e8m0(exponent: Tensor) -> Tensor:
    return (exponent + 127).to(torch.uint8).view(torch.float8_e8m0fnu)


def from_e8m0(scale: Tensor) -> Tensor:
    return torch.exp2(scale.view(torch.uint8).float() - 127)


def spread_blocks(scale: Tensor, shape: torch.Size) -> Tensor:
    return scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def encode_fp8(weight: Tensor, rng: Random) -> tuple[Tensor, Tensor]:
    """E4M3 with one power of two per 128x128 block; random slack makes the scales differ."""
    amax = nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    exponent = torch.log2(amax / 448).ceil() + rng.integers(4, *amax.shape)
    values = weight / spread_blocks(torch.exp2(exponent), weight.shape)
    return values.to(torch.float8_e4m3fn), to_e8m0(exponent)


def encode_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """E2M1 with one power of two per 32 inputs; the even input is the low nibble."""
    groups = weight.unflatten(1, (-1, 32))
    exponent = torch.log2(groups.abs().amax(-1) / 6).ceil()
    values = (groups / torch.exp2(exponent)[..., None]).flatten(1)
    codes = (values.abs()[..., None] - FP4_MAGNITUDES).abs().argmin(-1) + 8 * (values < 0)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return packed.view(torch.int8), to_e8m0(exponent)


def encode_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 along the last axis; the scale keeps that axis with length 1."""
    scale = rows.float().abs().amax(-1, keepdim=True).clamp_min(1e-4) / 127
    return (rows.float() / scale).round().clamp(-127, 127).to(torch.int8), scale


def through_int8(rows: Tensor) -> Tensor:
    values, scale = encode_int8(rows)
    return (values * scale).to(rows.dtype)


def decode_weight(weight: Tensor, scale: Tensor) -> Tensor:
    if weight.dtype == torch.float8_e4m3fn:
        return weight.float() * spread_blocks(from_e8m0(scale), weight.shape)
    if scale.dtype == torch.float8_e8m0fnu:
        packed = weight.view(torch.uint8).long()
        codes = torch.stack((packed % 16, packed // 16), -1).flatten(1)
        values = FP4_MAGNITUDES[codes % 8] * (1 - 2 * (codes // 8))
        return values * from_e8m0(scale).repeat_interleave(32, 1)
    return weight.float() * scale.float().reshape(-1, 1)


def dequantize(tensors: Tensors, scale_suffix: str) -> Tensors:
    result = {}
    for name, tensor in tensors.items():
        scale = tensors.get(name.removesuffix(".weight") + scale_suffix)
        if name.endswith(".weight") and scale is not None:
            result[name] = decode_weight(tensor, scale)
        elif not name.endswith(scale_suffix):
            result[name] = tensor.float() if tensor.is_floating_point() else tensor
    return result


def w8a8_config(ignore: list[str]) -> Json:
    def scheme(strategy: str, dynamic: bool, observer: str) -> Json:
        return {
            "actorder": None, "block_structure": None, "dynamic": dynamic, "group_size": None,
            "num_bits": 8, "observer": observer, "observer_kwargs": {}, "strategy": strategy,
            "symmetric": True, "type": "int",
        }  # fmt: skip

    group = {
        "targets": ["Linear"],
        "input_activations": scheme("token", True, "memoryless"),
        "output_activations": None,
        "weights": scheme("channel", False, "minmax"),
    }
    return {
        "config_groups": {"group_0": group}, "format": "int-quantized",
        "global_compression_ratio": None, "ignore": ignore, "kv_cache_scheme": None,
        "quant_method": "compressed-tensors", "quantization_status": "compressed",
    }  # fmt: skip


# --------------------------------------------------------------------------- random weights


class Random:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def integers(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self.generator)

    def permutation(self, n: int) -> Tensor:
        return torch.randperm(n, generator=self.generator)

    def gains(self, n: int, level: float = 1.0) -> Tensor:
        """Uneven positive factors whose root mean square is `level`."""
        values = torch.exp(0.3 * self.normal(n))
        return level * values / values.square().mean().sqrt()

    def norm(self, n: int, level: float = 1.0) -> Tensor:
        return self.gains(n, level).bfloat16()

    def linear(self, rows: int, columns: int, gain: float = 1.0) -> Tensor:
        """Maps inputs of unit RMS to outputs of RMS `gain`; rows differ in size."""
        return self.normal(rows, columns) * self.gains(rows, gain)[:, None] / math.sqrt(columns)


def embedding_and_head(rng: Random, config: Json, ordinary: Tensor, pull: float) -> tuple[Tensor, Tensor]:
    """An untied pair in which every ordinary token has two favoured successors.

    The context decides between the two, or overrides both. That keeps greedy text
    from looping and lets a draft layer guess right part of the time. Special and
    padding ids get small head rows, so greedy decoding never emits them.
    """
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    embedding, noise = rng.normal(vocab, hidden), rng.normal(vocab, hidden)
    ring = ordinary[rng.permutation(len(ordinary))]  # successors lie 1 and 7 steps ahead
    favoured = embedding[ring.roll(1)] + embedding[ring.roll(7)]
    head = 0.1 * noise
    head[ring] = pull * favoured + math.sqrt(1 - 2 * pull**2) * noise[ring]
    return embedding.bfloat16(), (2 * head / math.sqrt(hidden)).bfloat16()


# --------------------------------------------------------------------------- tokenizers

CHINESE = "你好，世界。今天天气很好，我们一起学习语言模型的推理。请用中文回答这个问题。服务器正在生成下一个词。"


def train_tokenizer(size: int, splits: Sequence[str], first: Sequence[str], last: Mapping[str, bool]) -> Tokenizer:
    """Byte-level BPE. `first` take the lowest ids; `last` (text -> special) the highest."""
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(s), "isolated") for s in splits]
    bytes_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytes_step])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(last),
        special_tokens=list(first),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*sorted(PYTHON_MANUAL.values()), *[CHINESE] * 100], trainer)
    for text, special in last.items():
        tokenizer.add_tokens([AddedToken(text, special=special, normalized=False)])
    return tokenizer


def ordinary_ids(tokenizer: Tokenizer) -> Tensor:
    added = tokenizer.get_added_tokens_decoder()
    return torch.tensor([i for i in range(tokenizer.get_vocab_size()) if i not in added])


def random_cases(rng: Random, ordinary: Tensor) -> list[Json]:
    prompts = [ordinary[rng.integers(len(ordinary), n)].tolist() for n in PROMPT_LENGTHS]
    prompts[-1][:SHARED_PREFIX] = prompts[-2][:SHARED_PREFIX]
    return [{"name": f"len-{len(ids)}", "prompt_ids": ids} for ids in prompts]


def text_case(name: str, tokenizer: Any, text: str, messages: list[Json] | None = None) -> Json:
    case: Json = {"name": name} | ({"messages": messages} if messages else {})
    return case | {"prompt_text": text, "prompt_ids": tokenizer.encode(text, add_special_tokens=False)}


def templated_case(name: str, tokenizer: Any, messages: list[Json]) -> Json:
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return text_case(name, tokenizer, text, messages)


# --------------------------------------------------------------------------- measuring


@dataclass
class Subject:
    """One checkpoint: how to load it, how to run it with int8 inputs, how to break it."""

    name: str
    load: Callable[[torch.dtype], Any]
    ablations: Mapping[str, Edit]
    int8_variants: Mapping[str, Edit] = field(default_factory=dict)


def log_probs(model: Any, ids: Sequence[int], chunk: int | None = None) -> Tensor:
    """[len(ids), vocab]; row i is the distribution of token i + 1."""
    if chunk is None:
        return model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)
    cache, rows = None, []
    for piece in torch.tensor([ids]).split(chunk, dim=1):
        output = model(piece, cache=cache, use_cache=True)
        cache = output.cache
        rows.append(output.logits[0])
    return torch.cat(rows).float().log_softmax(-1)


def greedy(model: Any, prompt: Sequence[int]) -> list[int]:
    cache, ids, result = None, list(prompt), []
    for _ in range(NEW_TOKENS):
        output = model(torch.tensor([ids]), cache=cache, use_cache=True)
        cache, ids = output.cache, [int(output.logits[0, -1].argmax())]
        result += ids
    return result


def chosen(rows: Tensor, ids: Sequence[int]) -> Tensor:
    """Log-probabilities of the trailing tokens of `ids`, one per row."""
    return rows.gather(1, torch.tensor(ids[len(ids) - len(rows) :])[:, None])[:, 0]


def significant(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def rounded(values: Tensor) -> list[float]:
    return [round(v, 5) for v in values.tolist()]


def distance(actual: Sequence[Tensor], wanted: Sequence[Tensor], sequences: Sequence[list[int]]) -> Json:
    errors = [(chosen(a, s) - chosen(w, s)).abs() for a, w, s in zip(actual, wanted, sequences, strict=True)]
    every = torch.cat(errors)
    late = torch.cat([e[max(0, LATE - (len(s) - len(e))) :] for e, s in zip(errors, sequences, strict=True)])
    top5 = torch.cat(
        [
            (a[-NEW_TOKENS:].topk(5).values - w[-NEW_TOKENS:].topk(5).values).abs()
            for a, w in zip(actual, wanted, strict=True)
        ]
    )
    a, w = torch.cat(list(actual)), torch.cat(list(wanted))
    gap = w.amax(-1) - w.gather(1, a.argmax(-1, keepdim=True))[:, 0]
    figures = {
        "median": every.median(), "p90": every.quantile(0.9), "late_median": late.median(),
        "top5_median": top5.median(), "top5_p90": top5.quantile(0.9), "max": every.max(),
        "greedy_gap": gap.max(), "top1_agreement": (gap == 0).float().mean(),
    }  # fmt: skip
    return {name: significant(float(value)) for name, value in figures.items()}


def limits(drifts: Sequence[Json]) -> Json:
    floors = FLOORS | {"greedy_gap": GREEDY_GAP_FLOOR}
    return {k: significant(max(least, *(DRIFT_HEADROOM * d[k] for d in drifts)), 2) for k, least in floors.items()}


def assess(
    subject: Subject,
    score: Callable[[Any, int | None], list[Tensor]],
    wanted: Sequence[Tensor],
    sequences: Sequence[list[int]],
) -> Json:
    """Measure honest drift, derive the tolerances, and see which ablations break them."""

    def measure(model: Any, edit: Edit | None = None, chunk: int | None = None) -> Json:
        with ExitStack() as stack:
            if edit is not None:
                model = copy.deepcopy(model)
                edit(model, stack)
            return distance(score(model, chunk), wanted, sequences)

    full, half = subject.load(torch.float32), subject.load(torch.bfloat16)
    drift = {"float32_chunked": measure(full, chunk=50), "bfloat16": measure(half)}
    tolerance = {"float32": limits([drift["float32_chunked"]]), "bfloat16": limits([drift["bfloat16"]])}
    int8 = {f"bfloat16_{name}": measure(half, edit) for name, edit in subject.int8_variants.items()}
    if int8:
        tolerance["int8"] = limits(list(int8.values()))
    ablations = {}
    for name, edit in subject.ablations.items():
        moved = measure(full, edit)
        fails = [t for t, most in tolerance.items() if any(moved[k] > most[k] for k in FLOORS)]
        if not fails:
            raise RuntimeError(f"{subject.name} does not depend on {name!r}: {moved}")
        ablations[name] = {k: moved[k] for k in FLOORS} | {"fails": fails}
    return {"tolerance": tolerance, "drift": drift | int8, "ablations": ablations}


def expectations(subject: Subject, prompts: Sequence[Json], tokenizer: Any, eos: list[int]) -> Json:
    model = subject.load(torch.float32)
    cases = [case | {"greedy_ids": greedy(model, case["prompt_ids"])} for case in prompts]
    sequences = [case["prompt_ids"] + case["greedy_ids"] for case in cases]

    def score(candidate: Any, chunk: int | None) -> list[Tensor]:
        return [log_probs(candidate, ids[:-1], chunk) for ids in sequences]

    wanted = score(model, None)
    for case, ids, rows in zip(cases, sequences, wanted, strict=True):
        top = rows[-NEW_TOKENS:].topk(5)
        if top.indices[:, 0].tolist() != case["greedy_ids"]:
            raise RuntimeError(f"{subject.name} {case['name']}: cached and uncached decoding differ")
        case["greedy_text"] = tokenizer.decode(case["greedy_ids"])
        case["token_logprobs"] = [None, *rounded(chosen(rows, ids))]
        case["top5_ids"] = top.indices.tolist()
        case["top5_logprobs"] = [rounded(row) for row in top.values]
    source = f"transformers {transformers.__version__}, torch {torch.__version__.split('+')[0]}, float32"
    header = {"schema": 1, "model": subject.name, "reference": source, "eos_token_ids": eos}
    return header | assess(subject, score, wanted, sequences) | {"cases": cases}


# --------------------------------------------------------------------------- edits


def matching(model: Any, pattern: str) -> list[Any]:
    found = [module for name, module in model.named_modules() if re.search(pattern, name)]
    if not found:
        raise LookupError(f"no module matches {pattern}")
    return found


def tensors_edit(pattern: str, change: Callable[[Tensor], Tensor]) -> Edit:
    def edit(model: Any, _: ExitStack) -> None:
        named = [*model.named_parameters(), *model.named_buffers()]
        found = [tensor for name, tensor in named if re.search(pattern, name)]
        if not found:
            raise LookupError(f"no tensor matches {pattern}")
        for tensor in found:
            tensor.copy_(change(tensor.clone()))

    return edit


def attribute_edit(pattern: str, name: str, value: Any) -> Edit:
    def edit(model: Any, _: ExitStack) -> None:
        for module in matching(model, pattern):
            getattr(module, name)  # fail loudly if transformers renames it
            setattr(module, name, value)

    return edit


def output_edit(pattern: str, change: Callable[[Any, tuple[Any, ...], Any], Any]) -> Edit:
    def edit(model: Any, _: ExitStack) -> None:
        for module in matching(model, pattern):
            module.register_forward_hook(change)

    return edit


def input_edit(pattern: str, change: Callable[[Tensor], Tensor]) -> Edit:
    def edit(model: Any, _: ExitStack) -> None:
        for module in matching(model, pattern):
            module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))

    return edit


def all_of(*edits: Edit) -> Edit:
    def edit(model: Any, stack: ExitStack) -> None:
        for one in edits:
            one(model, stack)

    return edit


def skip(pattern: str) -> Edit:
    return output_edit(pattern, lambda _, args, output: args[0])


def other_rope_pairing(dims: int) -> Callable[[Tensor], Tensor]:
    """Reorders each head so that half-split RoPE acts on neighbouring pairs."""
    return lambda w: w.unflatten(0, (-1, dims // 2, 2)).transpose(1, 2).flatten(0, 2)


def dense_ablations(config: Json, qk_norm: bool) -> dict[str, Edit]:
    dims, kv_heads = config["head_dim"], config["num_key_value_heads"]
    base = r"(\.base_layer)?\.weight"
    edits = {
        "rope_off": tensors_edit(r"\.inv_freq", torch.zeros_like),
        "rope_theta_10000": tensors_edit(r"\.inv_freq", lambda _: 1e4 ** -(torch.arange(0, dims, 2) / dims)),
        "rope_interleaved": tensors_edit(rf"[qk]_(proj|norm){base}", other_rope_pairing(dims)),
        "kv_heads_misassigned": tensors_edit(rf"[kv]_proj{base}", lambda w: w.roll(len(w) // kv_heads, 0)),
        "softmax_scale_halved": attribute_edit(r"self_attn$", "scaling", 0.5 * dims**-0.5),
        "layer_norm_weights_ignored": tensors_edit(r"layernorm\.weight", torch.ones_like),
        "final_norm_weight_ignored": tensors_edit(r"model\.norm\.weight", torch.ones_like),
        "gelu_for_silu": attribute_edit(r"mlp$", "act_fn", nn.GELU()),
        "last_attention_dropped": tensors_edit(
            rf"\.{config['num_hidden_layers'] - 1}\..*o_proj{base}", torch.zeros_like
        ),
        "one_eighth_of_mlp_dropped": input_edit(
            r"down_proj$", lambda x: x * (torch.arange(x.shape[-1]) >= x.shape[-1] // 8)
        ),
    }
    if qk_norm:
        edits["qk_norm_off"] = skip(r"[qk]_norm$")
        edits["qk_norm_weights_flat"] = tensors_edit(r"[qk]_norm\.weight", lambda w: w.mean().expand_as(w))
    return edits


def one_scale_for_all_rows(weight: Tensor) -> Tensor:
    amax = weight.abs().amax(-1, keepdim=True)
    return weight / amax * amax.mean()


# --------------------------------------------------------------------------- Qwen3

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


# --------------------------------------------------------------------------- DeepSeek V4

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


def load_v4(config: Json, tensors: Tensors, dtype: torch.dtype) -> Any:
    return load_model(config, tensors, dtype, attn_implementation="eager", experts_implementation="eager")


class Drafter(nn.Module):
    """The MTP layer, which transformers lacks, as a one-layer transformers model.

    Only the input projections are written here; they replace the layer's input streams.
    """

    def __init__(self, config: Json, tensors: Tensors, dtype: torch.dtype) -> None:
        super().__init__()
        own = {k.removeprefix("mtp.0."): v for k, v in tensors.items() if k.startswith("mtp.0.")}
        hidden, eps = config["hidden_size"], config["rms_norm_eps"]
        self.enorm, self.hnorm = (hf_v4.DeepseekV4RMSNorm(hidden, eps) for _ in range(2))
        self.e_proj, self.h_proj = (nn.Linear(hidden, hidden, bias=False, dtype=dtype) for _ in range(2))
        self.load_state_dict({name: own.pop(name) for name in self.state_dict()})
        renamed = {k if k.startswith(("hc_head", "norm.")) else f"layers.0.{k}": v for k, v in own.items()}
        single = config | {"num_hidden_layers": 1, "num_hash_layers": 0, "compress_ratios": [0]}
        self.body = load_v4(single, renamed | {k: tensors[k] for k in ("embed.weight", "head.weight")}, dtype)

    def forward(self, streams: Tensor, next_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        embedded = self.body.model.embed_tokens(torch.tensor([next_ids]))
        mixed = self.e_proj(self.enorm(embedded))[:, :, None] + self.h_proj(self.hnorm(streams))
        with self.body.model.layers[0].register_forward_pre_hook(lambda _, args: (mixed, *args[1:])):
            return with_streams(self.body, next_ids)


def with_streams(model: Any, ids: Sequence[int], chunk: int | None = None) -> tuple[Tensor, Tensor]:
    """Log-probabilities, and the streams that enter the hc head."""
    seen: list[Tensor] = []
    with model.model.hc_head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        return log_probs(model, ids, chunk), torch.cat(seen, 1)


def hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def v4_int8(config: Json, output_scales: int) -> Edit:
    """Int8 inputs wherever the served kernels use them; `output_scales` per token for wo_b."""
    rotation = hadamard(config["index_head_dim"])

    def rotated(x: Tensor) -> Tensor:
        return through_int8((x.float() @ rotation).to(x.dtype))

    def rest(model: Any, _: ExitStack) -> None:
        for scorer in matching(model, r"scorer$"):
            scorer.register_forward_pre_hook(lambda _, args: (rotated(args[0]), rotated(args[1]), args[2]))
        for experts in matching(model, r"\.experts$"):
            experts._apply_gate = lambda x, inner=experts._apply_gate: through_int8(inner(x))

    return all_of(
        input_edit(r"(q_b_proj|\.experts|shared_experts|down_proj|^draft\.[eh]_proj)$", through_int8),
        input_edit(r"o_b_proj$", lambda x: through_int8(x.unflatten(-1, (output_scales, -1))).flatten(-2)),
        rest,
    )


def v4_ablations(config: Json) -> dict[str, Edit]:
    dims, rope, ratios = config["head_dim"], config["qk_rope_head_dim"], config["compress_ratios"][:-1]
    csa, hca = (
        rf"layers\.({'|'.join(str(i) for i, r in enumerate(ratios) if r == n)})\.self_attn\.compressor"
        for n in (4, 128)
    )
    powers = torch.arange(0, rope, 2) / rope

    def patched(name: str, wrap: Callable[[Any], Any]) -> Edit:
        def edit(_: Any, stack: ExitStack) -> None:
            stack.enter_context(patch.object(hf_v4, name, wrap(getattr(hf_v4, name))))

        return edit

    def no_inverse(rotate: Any) -> Any:
        return lambda x, c, s, unsqueeze_dim=1: (
            x if (unsqueeze_dim, x.shape[-1]) == (2, dims) else rotate(x, c, s, unsqueeze_dim)
        )

    def half_split(rotate: Any) -> Any:
        def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            kept = x.shape[-1] - rope
            order = torch.cat((torch.arange(kept), kept + torch.arange(rope).view(2, -1).T.flatten()))
            return rotate(x[..., order], *args, **kwargs)[..., order.argsort()]

        return run

    def at_block_end(compress: Any) -> Any:
        def run(kv: Tensor, gate: Tensor, ape: Tensor, *args: Any, **kwargs: Any) -> Any:
            entries, positions, *others = compress(kv, gate, ape, *args, **kwargs)
            return entries, positions + len(ape) - 1, *others

        return run

    def window(size: int) -> Edit:
        return lambda model, _: setattr(model.config, "sliding_window", size)

    def hidden_entries(_: Any, args: Any, output: Any) -> Any:
        return output[0], torch.zeros_like(output[1])

    def biased_weights(gate: Any, _: Any, output: Any) -> Any:
        logits, weights, picks = output
        if hasattr(gate, "e_score_correction_bias"):
            scores = (gate.score_fn(logits) + gate.e_score_correction_bias).gather(1, picks)
            weights = gate.routed_scaling_factor * scores / scores.sum(-1, keepdim=True)
        return logits, weights, picks

    def without_relu(scorer: Any, args: Any, _: Any) -> Tensor:
        return torch.einsum("bshd,btd,bsh->bst", args[0], args[1], scorer.weights_proj(args[2]))

    return {
        "hc_mix_transposed": output_edit(r"(attn|ffn)_hc$", lambda _, a, o: (o[0], o[1].mT, o[2])),
        "hc_post_not_doubled": output_edit(r"(attn|ffn)_hc$", lambda _, a, o: (o[0] / 2, o[1], o[2])),
        "hc_input_independent": tensors_edit(r"_hc\.fn", torch.zeros_like),
        "hc_base_ignored": tensors_edit(r"_hc\.base", torch.zeros_like),
        "hc_one_sinkhorn_round": attribute_edit(r"(attn|ffn)_hc$", "hc_sinkhorn_iters", 1),
        "hc_head_is_mean": output_edit(r"hc_head$", lambda _, a, o: a[0].mean(2)),
        "layer_norm_weights_ignored": tensors_edit(r"layernorm\.weight", torch.ones_like),
        "q_head_norm_off": skip(r"q_b_norm$"),
        "q_kv_norm_weights_flat": tensors_edit(r"(q_a|kv)_norm\.weight", lambda w: w.mean().expand_as(w)),
        "sinks_off": tensors_edit(r"sinks", lambda s: s - 1e4),
        "rope_half_split": patched("apply_rotary_pos_emb", half_split),
        "inverse_rope_off": patched("apply_rotary_pos_emb", no_inverse),
        "yarn_off": tensors_edit(r"compress_inv_freq", lambda _: config["compress_rope_theta"] ** -powers),
        "yarn_magnitude_applied": attribute_edit(r"rotary_emb$", "compress_attention_scaling", 1 + 0.1 * math.log(16)),
        "swa_uses_compress_theta": tensors_edit(r"main_inv_freq", lambda _: config["compress_rope_theta"] ** -powers),
        "window_unbounded": window(1 << 20),
        "window_one_short": window(config["sliding_window"] - 1),
        "csa_entries_hidden": output_edit(csa + "$", hidden_entries),
        "csa_overlap_off": tensors_edit(csa + r"\.position_bias", lambda b: b - 1e4 * (torch.arange(2 * dims) < dims)),
        "csa_ape_off": tensors_edit(csa + r"\.position_bias", torch.zeros_like),
        "hca_entries_hidden": output_edit(hca + "$", hidden_entries),
        "hca_ape_off": tensors_edit(hca + r"\.position_bias", torch.zeros_like),
        "compressor_gate_off": tensors_edit(r"compressor\.gate_proj", torch.zeros_like),
        "entry_rope_at_block_end": patched("compress_kv", at_block_end),
        "indexer_keeps_all": attribute_edit(r"indexer$", "index_topk", 1 << 20),
        "indexer_keeps_newest": output_edit(r"scorer$", lambda _, a, o: torch.arange(o.shape[-1]).float().expand_as(o)),
        "indexer_relu_off": output_edit(r"scorer$", without_relu),
        "indexer_ape_off": tensors_edit(r"indexer\.position_bias", torch.zeros_like),
        "output_groups_shifted": input_edit(r"o_a_proj$", lambda x: x.roll(1, -2)),
        "hash_table_shifted": tensors_edit(r"tid2eid", lambda t: t.roll(1, 0)),
        "router_bias_off": tensors_edit(r"correction_bias", torch.zeros_like),
        "router_bias_in_weights": output_edit(r"mlp\.gate$", biased_weights),
        "router_sigmoid": attribute_edit(r"mlp\.gate$", "score_fn", nn.Sigmoid()),
        "route_scale_off": attribute_edit(r"mlp\.gate$", "routed_scaling_factor", 1.0),
        "routed_clamp_off": attribute_edit(r"\.experts$", "limit", math.inf),
        "shared_clamp_off": attribute_edit(r"shared_experts$", "limit", math.inf),
        "shared_expert_off": tensors_edit(r"shared_experts\.down_proj", torch.zeros_like),
        "one_eighth_of_experts_off": tensors_edit(
            r"\.experts\.down_proj", lambda w: w * (torch.arange(len(w)) >= len(w) // 8)[:, None, None]
        ),
    }


def add_mtp(expected: Json, subject: Subject, load_draft: Callable[[torch.dtype], Drafter]) -> Json:
    """Draft references. Row i joins the target's streams at position i with token i + 1."""
    cases = expected["cases"]
    sequences = [case["prompt_ids"] + case["greedy_ids"] for case in cases]

    def load(dtype: torch.dtype) -> nn.ModuleDict:
        return nn.ModuleDict({"target": subject.load(dtype), "draft": load_draft(dtype)})

    def score(pair: Any, chunk: int | None) -> list[Tensor]:
        return [pair.draft(with_streams(pair.target, ids[:-2], chunk)[1], ids[1:-1])[0] for ids in sequences]

    pair = load(torch.float32)
    wanted, hits = score(pair, None), 0
    for case, ids, rows in zip(cases, sequences, wanted, strict=True):
        top = rows[1 - NEW_TOKENS :].topk(2)
        drafts = top.indices[:, 0].tolist()
        hits += sum(a == b for a, b in zip(drafts, case["greedy_ids"][1:], strict=True))
        streams = with_streams(pair.target, case["prompt_ids"])[1]
        chain: list[int] = []
        for _ in range(3):
            more, own = pair.draft(streams, [*case["prompt_ids"][1:], case["greedy_ids"][0], *chain])
            streams = torch.cat((streams, own[:, -1:]), 1)
            chain.append(int(more[-1].argmax()))
        case["mtp"] = {
            "draft_ids": drafts,
            "draft_margins": rounded(top.values[:, 0] - top.values[:, 1]),
            "first_chain": chain,
            "token_logprobs": [None, None, *rounded(chosen(rows, ids))],
        }
    ablations = {
        "streams_ignored": tensors_edit(r"^draft\.h_proj", torch.zeros_like),
        "streams_averaged": input_edit(r"^draft\.hnorm$", lambda x: x.mean(2, keepdim=True).expand_as(x)),
        "streams_one_position_late": input_edit(r"^draft\.hnorm$", lambda x: x.roll(1, 1)),
        "input_norm_weights_ignored": tensors_edit(r"^draft\.[eh]norm", torch.ones_like),
        "attention_off": tensors_edit(r"^draft\..*o_b_proj", torch.zeros_like),
        "routed_experts_off": tensors_edit(r"^draft\..*\.experts\.down_proj", torch.zeros_like),
        "target_hc_head_used": lambda p, _: setattr(
            p.draft.body.model, "hc_head", copy.deepcopy(p.target.model.hc_head)
        ),
        "target_norm_used": lambda p, _: setattr(p.draft.body.model, "norm", p.target.model.norm),
    }
    summary = {
        "reference": "derived: a transformers decoder layer wired like DeepSeek's MTP block",
        "draft_agreement": significant(hits / (len(cases) * (NEW_TOKENS - 1))),
    } | assess(Subject(f"{subject.name} mtp", load, ablations, subject.int8_variants), score, wanted, sequences)
    return {k: v for k, v in expected.items() if k != "cases"} | {"mtp": summary, "cases": cases}


def write_v4(folder: Path, config: Json, tensors: Tensors, tokenizer: Tokenizer) -> None:
    def token(text: str) -> Json:
        return {
            "__type": "AddedToken",
            "content": text,
            "lstrip": False,
            "normalized": True,
            "rstrip": False,
            "single_word": False,
        }

    settings = {
        "add_bos_token": False, "add_eos_token": False, "bos_token": token(V4_BOS),
        "clean_up_tokenization_spaces": False, "eos_token": token(V4_EOS), "legacy": True,
        "model_max_length": config["max_position_embeddings"], "pad_token": token(V4_EOS),
        "sp_model_kwargs": {}, "unk_token": None, "tokenizer_class": "PreTrainedTokenizerFast",
    }  # fmt: skip
    generation = {"bos_token_id": 0, "eos_token_id": 1, "do_sample": True, "temperature": 1.0, "top_p": 1.0}
    write_weights(folder, tensors, shards=3)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation)
    write_json(folder / "tokenizer_config.json", settings)
    tokenizer.save(str(folder / "tokenizer.json"))


def v4_expectations(folder: Path, prompts: list[Json], int8: bool) -> Json:
    config = json.loads((folder / "config.json").read_text())
    tensors = dequantize(read_weights(folder), ".scale")
    ablations, variants = v4_ablations(config), {}
    if int8:
        variants = {"int8": v4_int8(config, 1), "int8_per_group": v4_int8(config, config["o_groups"])}
        ablations["one_scale_per_tensor"] = tensors_edit(r"_b_proj|experts", one_scale_for_all_rows)
    else:
        ablations["fp4_nibbles_swapped"] = tensors_edit(
            r"\.experts\.", lambda w: w.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        )
    subject = Subject(folder.name, lambda dtype: load_v4(config, tensors, dtype), ablations, variants)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = f"{V4_BOS}{CHAT[0]['content']}<｜User｜>{CHAT[1]['content']}<｜Assistant｜></think>"
    expected = expectations(subject, [*prompts, text_case("chat", tokenizer, text, CHAT)], tokenizer, [1])
    return add_mtp(expected, subject, lambda dtype: Drafter(config, tensors, dtype))


def make_deepseek(out: Path, seed: int, overrides: Json) -> None:
    rng, config = Random(2 * seed + 1), V4_CONFIG | overrides
    tokenizer = train_tokenizer(
        config["vocab_size"], V4_SPLITS, [V4_BOS, V4_EOS, V4_PAD], dict.fromkeys(V4_MARKERS, False)
    )
    ordinary = ordinary_ids(tokenizer)
    released = V4Weights(rng, config, ordinary).tensors
    prompts = random_cases(rng, ordinary)
    write_v4(out / "deepseek-v4-tiny", config, released, tokenizer)
    write_v4(out / "deepseek-v4-tiny-w8a8", *v4_to_w8a8(config, released), tokenizer)
    for name, int8 in (("deepseek-v4-tiny", False), ("deepseek-v4-tiny-w8a8", True)):
        write_json(out / name / "expected.json", v4_expectations(out / name, prompts, int8))


# --------------------------------------------------------------------------- SmolLM2

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_PROMPTS: Json = {
    "short": "Huawei is",
    "code": 'def merge_sorted(left, right):\n    """Merge two sorted lists into one."""\n    result = []\n',
    "chinese": "长江是中国最长的河流，它从青藏高原出发，一路向东，最后流入",
    "long": (
        "The harbour town woke early on market days. Before sunrise the fishing boats came in one after "
        "another, and their crews stacked crates of herring, mackerel and crab along the stone quay. The "
        "baker on the corner had already sold 48 loaves by six o'clock, most of them to sailors who ate "
        "them standing up. A little later the farmers arrived from the hills with cheese, apples and "
        "honey, and set up their stalls in the same places their parents had used. The harbour master "
        "walked between the rows with a notebook, writing down who owed rent and who had paid. By nine "
        "the square was so full that the postman had to leave his bicycle at the church and carry his "
        "bag on foot. Nobody in the town could remember a market day being cancelled, not even during "
        "the great storm of 1953, when"
    ),
    "chat": [{"role": "user", "content": "Explain in two sentences why the sky is blue."}],
}


def make_smollm2(out: Path, overrides: Json) -> None:
    def load(dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).eval()

    tokenizer, config = AutoTokenizer.from_pretrained(SMOLLM2), transformers.AutoConfig.from_pretrained(SMOLLM2)
    prompts = [
        text_case(name, tokenizer, prompt) if isinstance(prompt, str) else templated_case(name, tokenizer, prompt)
        for name, prompt in (SMOLLM2_PROMPTS | overrides).items()
    ]
    subject = Subject(SMOLLM2, load, dense_ablations(config.to_dict(), qk_norm=False))
    write_json(out / "smollm2-135m.expected.json", expectations(subject, prompts, tokenizer, [config.eos_token_id]))


# --------------------------------------------------------------------------- entry point


def overrides_for(family: str, settings: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for setting in settings:
        key, value = setting.split("=", 1)
        if key.startswith(f"{family}."):
            yield key.removeprefix(f"{family}."), json.loads(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--only", nargs="+", choices=("qwen3", "deepseek", "smollm2"), default=("qwen3", "deepseek"))
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FAMILY.KEY=JSON",
        help="replace a config value or a smollm2 prompt",
    )
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # keeps the order of float sums the same on every run
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for family in args.only:
        overrides = dict(overrides_for(family, args.set))
        if family == "qwen3":
            make_qwen3(args.out, args.seed, overrides)
        elif family == "deepseek":
            make_deepseek(args.out, args.seed, overrides)
        else:
            make_smollm2(args.out, overrides)


if __name__ == "__main__":
    main()
