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
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from reference_models.deepseek import make_deepseek
from reference_models.qwen3 import make_qwen3
from reference_models.smollm2 import make_smollm2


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
