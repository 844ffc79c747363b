"""Writes fixtures/variants.expected.json: transformers' log-probabilities for each of checkpoints.VARIANTS.

Needs torch besides requirements.txt.
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from support.checkpoints import VARIANT_PROMPT, VARIANTS, variant
from support.harness import FIXTURES


def logprobs(name):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, report = AutoModelForCausalLM.from_pretrained(
            variant(Path(folder), name), dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        rows = model(torch.tensor([VARIANT_PROMPT])).logits[0].log_softmax(-1)
    return [round(float(row[token]), 5) for row, token in zip(rows, VARIANT_PROMPT[1:], strict=False)]


if __name__ == "__main__":
    lines = [f"  {json.dumps(name)}: {json.dumps(logprobs(name))}" for name in VARIANTS]
    (FIXTURES / "variants.expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
