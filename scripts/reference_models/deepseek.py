"""deepseek-v4-tiny and its expected values, with those of its draft layer."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoTokenizer
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as hf_v4

from .deepseek_edits import v4_ablations, v4_int8
from .deepseek_weights import V4_BOS, V4_CONFIG, V4_EOS, V4_MARKERS, V4_PAD, V4_SPLITS, V4Weights, v4_to_w8a8
from .edits import input_edit, one_scale_for_all_rows, tensors_edit
from .files import Json, Tensors, load_model, read_weights, write_json, write_weights
from .measuring import NEW_TOKENS, Subject, assess, chosen, expectations, log_probs, rounded, significant
from .number_formats import dequantize
from .random_weights import Random
from .text import CHAT, ordinary_ids, random_cases, text_case, train_tokenizer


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
