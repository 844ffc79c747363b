"""The expected values of a real model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from .edits import dense_ablations
from .files import Json, write_json
from .measuring import Subject, expectations
from .text import templated_case, text_case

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
