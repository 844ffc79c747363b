"""Expected values, and how far honest arithmetic and broken models stray from them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from .edits import Edit
from .files import Json

NEW_TOKENS = 32
DRIFT_HEADROOM = 2.0  # tolerance = headroom x the worst honest drift
LATE = 128  # from this position on, the window is full and compressed entries matter
# The least each limit may be, which leaves room for another order of float32 sums.
FLOORS = {"median": 5e-4, "p90": 3e-3, "late_median": 1e-3, "top5_median": 1e-3, "top5_p90": 5e-3}
GREEDY_GAP_FLOOR = 0.05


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
