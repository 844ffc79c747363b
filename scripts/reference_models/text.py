"""Small tokenizers, and the prompts that every model is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics as PYTHON_MANUAL
from typing import Any

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor

from .files import Json
from .random_weights import Random

PROMPT_LENGTHS = (1, 5, 127, 129, 250, 300, 700)
SHARED_PREFIX = 260  # the last two prompts begin with the same tokens
CHAT_TEMPLATE = Path(__file__).resolve().parents[2] / "tests/fixtures/chat_template.jinja"
CHAT = [
    {"role": "system", "content": "You answer in one line."},
    {"role": "user", "content": "What is 12 + 345? 请用中文回答。"},
]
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
