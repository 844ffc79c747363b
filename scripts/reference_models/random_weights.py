"""Seeded weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .files import Json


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
