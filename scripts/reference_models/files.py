"""Checkpoints on disk, and loading them into transformers."""

from __future__ import annotations

import copy
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM

Json = dict[str, Any]
Tensors = dict[str, Tensor]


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
