"""Ways to break one component of a model."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .files import Json

# Changes a private copy of a model. Patches outside the model go on the stack.
Edit = Callable[[Any, ExitStack], None]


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
