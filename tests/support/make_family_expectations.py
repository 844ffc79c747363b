"""Writes fixtures/families.expected.json: what transformers and PEFT compute from support/families.py's files.

Needs torch and peft besides requirements.txt.
"""

import json
import tempfile
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import adapters, families
from support.families import GREEDY_TOKENS, PREFIX_LENGTHS, PROMPT
from support.harness import FIXTURES


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def load_adapter(model, folder):
    tuned = PeftModel.from_pretrained(model, folder)
    assert get_peft_model_state_dict(tuned).keys() == load_file(folder / adapters.WEIGHTS).keys()
    return tuned


@torch.no_grad()
def logprobs(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)


def greedy(model, prompt):
    ids = []
    values = []
    for _ in range(GREEDY_TOKENS):
        best, runner_up = (row := logprobs(model, prompt + ids)[-1]).topk(2).values
        assert best - runner_up > 1e-4, "float32 rounding could pick either token"
        ids.append(int(row.argmax()))
        values.append(round(float(best), 5))
    return {"ids": ids, "logprobs": values}


def expectations(model):
    rows = logprobs(model, PROMPT)
    return {
        "prompt_logprobs": [round(float(row[token]), 5) for row, token in zip(rows, PROMPT[1:], strict=False)],
        "greedy": [greedy(model, PROMPT[:length]) for length in PREFIX_LENGTHS],
    }


def cases(name, folder):
    model = load(families.checkpoint(folder, name))
    yield name, expectations(model)
    if name in families.WITH_W8A8:
        _, dequantized = families.w8a8_pair(folder, name)
        yield f"{name}/w8a8", expectations(load(dequantized))
    if name in families.WITH_ADAPTER:
        yield f"{name}/lora", expectations(load_adapter(model, families.adapter(folder, name)))


if __name__ == "__main__":
    lines = []
    for name in families.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            for key, values in cases(name, Path(folder)):
                lines.append(f"  {json.dumps(key)}: {json.dumps(values, separators=(',', ':'))}")
    (FIXTURES / "families.expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
