"""DeepSeek V4 in int8, and with each of its components broken."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as hf_v4

from .edits import Edit, all_of, attribute_edit, input_edit, matching, output_edit, skip, tensors_edit
from .files import Json
from .number_formats import through_int8


def hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def v4_int8(config: Json, output_scales: int) -> Edit:
    """Int8 inputs wherever the served kernels use them; `output_scales` per token for wo_b."""
    rotation = hadamard(config["index_head_dim"])

    def rotated(x: Tensor) -> Tensor:
        return through_int8((x.float() @ rotation).to(x.dtype))

    def rest(model: Any, _: ExitStack) -> None:
        for scorer in matching(model, r"scorer$"):
            scorer.register_forward_pre_hook(lambda _, args: (rotated(args[0]), rotated(args[1]), args[2]))
        for experts in matching(model, r"\.experts$"):
            experts._apply_gate = lambda x, inner=experts._apply_gate: through_int8(inner(x))

    return all_of(
        input_edit(r"(q_b_proj|\.experts|shared_experts|down_proj|^draft\.[eh]_proj)$", through_int8),
        input_edit(r"o_b_proj$", lambda x: through_int8(x.unflatten(-1, (output_scales, -1))).flatten(-2)),
        rest,
    )


def v4_ablations(config: Json) -> dict[str, Edit]:
    dims, rope, ratios = config["head_dim"], config["qk_rope_head_dim"], config["compress_ratios"][:-1]
    csa, hca = (
        rf"layers\.({'|'.join(str(i) for i, r in enumerate(ratios) if r == n)})\.self_attn\.compressor"
        for n in (4, 128)
    )
    powers = torch.arange(0, rope, 2) / rope

    def patched(name: str, wrap: Callable[[Any], Any]) -> Edit:
        def edit(_: Any, stack: ExitStack) -> None:
            stack.enter_context(patch.object(hf_v4, name, wrap(getattr(hf_v4, name))))

        return edit

    def no_inverse(rotate: Any) -> Any:
        return lambda x, c, s, unsqueeze_dim=1: (
            x if (unsqueeze_dim, x.shape[-1]) == (2, dims) else rotate(x, c, s, unsqueeze_dim)
        )

    def half_split(rotate: Any) -> Any:
        def run(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            kept = x.shape[-1] - rope
            order = torch.cat((torch.arange(kept), kept + torch.arange(rope).view(2, -1).T.flatten()))
            return rotate(x[..., order], *args, **kwargs)[..., order.argsort()]

        return run

    def at_block_end(compress: Any) -> Any:
        def run(kv: Tensor, gate: Tensor, ape: Tensor, *args: Any, **kwargs: Any) -> Any:
            entries, positions, *others = compress(kv, gate, ape, *args, **kwargs)
            return entries, positions + len(ape) - 1, *others

        return run

    def window(size: int) -> Edit:
        return lambda model, _: setattr(model.config, "sliding_window", size)

    def hidden_entries(_: Any, args: Any, output: Any) -> Any:
        return output[0], torch.zeros_like(output[1])

    def biased_weights(gate: Any, _: Any, output: Any) -> Any:
        logits, weights, picks = output
        if hasattr(gate, "e_score_correction_bias"):
            scores = (gate.score_fn(logits) + gate.e_score_correction_bias).gather(1, picks)
            weights = gate.routed_scaling_factor * scores / scores.sum(-1, keepdim=True)
        return logits, weights, picks

    def without_relu(scorer: Any, args: Any, _: Any) -> Tensor:
        return torch.einsum("bshd,btd,bsh->bst", args[0], args[1], scorer.weights_proj(args[2]))

    return {
        "hc_mix_transposed": output_edit(r"(attn|ffn)_hc$", lambda _, a, o: (o[0], o[1].mT, o[2])),
        "hc_post_not_doubled": output_edit(r"(attn|ffn)_hc$", lambda _, a, o: (o[0] / 2, o[1], o[2])),
        "hc_input_independent": tensors_edit(r"_hc\.fn", torch.zeros_like),
        "hc_base_ignored": tensors_edit(r"_hc\.base", torch.zeros_like),
        "hc_one_sinkhorn_round": attribute_edit(r"(attn|ffn)_hc$", "hc_sinkhorn_iters", 1),
        "hc_head_is_mean": output_edit(r"hc_head$", lambda _, a, o: a[0].mean(2)),
        "layer_norm_weights_ignored": tensors_edit(r"layernorm\.weight", torch.ones_like),
        "q_head_norm_off": skip(r"q_b_norm$"),
        "q_kv_norm_weights_flat": tensors_edit(r"(q_a|kv)_norm\.weight", lambda w: w.mean().expand_as(w)),
        "sinks_off": tensors_edit(r"sinks", lambda s: s - 1e4),
        "rope_half_split": patched("apply_rotary_pos_emb", half_split),
        "inverse_rope_off": patched("apply_rotary_pos_emb", no_inverse),
        "yarn_off": tensors_edit(r"compress_inv_freq", lambda _: config["compress_rope_theta"] ** -powers),
        "yarn_magnitude_applied": attribute_edit(r"rotary_emb$", "compress_attention_scaling", 1 + 0.1 * math.log(16)),
        "swa_uses_compress_theta": tensors_edit(r"main_inv_freq", lambda _: config["compress_rope_theta"] ** -powers),
        "window_unbounded": window(1 << 20),
        "window_one_short": window(config["sliding_window"] - 1),
        "csa_entries_hidden": output_edit(csa + "$", hidden_entries),
        "csa_overlap_off": tensors_edit(csa + r"\.position_bias", lambda b: b - 1e4 * (torch.arange(2 * dims) < dims)),
        "csa_ape_off": tensors_edit(csa + r"\.position_bias", torch.zeros_like),
        "hca_entries_hidden": output_edit(hca + "$", hidden_entries),
        "hca_ape_off": tensors_edit(hca + r"\.position_bias", torch.zeros_like),
        "compressor_gate_off": tensors_edit(r"compressor\.gate_proj", torch.zeros_like),
        "entry_rope_at_block_end": patched("compress_kv", at_block_end),
        "indexer_keeps_all": attribute_edit(r"indexer$", "index_topk", 1 << 20),
        "indexer_keeps_newest": output_edit(r"scorer$", lambda _, a, o: torch.arange(o.shape[-1]).float().expand_as(o)),
        "indexer_relu_off": output_edit(r"scorer$", without_relu),
        "indexer_ape_off": tensors_edit(r"indexer\.position_bias", torch.zeros_like),
        "output_groups_shifted": input_edit(r"o_a_proj$", lambda x: x.roll(1, -2)),
        "hash_table_shifted": tensors_edit(r"tid2eid", lambda t: t.roll(1, 0)),
        "router_bias_off": tensors_edit(r"correction_bias", torch.zeros_like),
        "router_bias_in_weights": output_edit(r"mlp\.gate$", biased_weights),
        "router_sigmoid": attribute_edit(r"mlp\.gate$", "score_fn", nn.Sigmoid()),
        "route_scale_off": attribute_edit(r"mlp\.gate$", "routed_scaling_factor", 1.0),
        "routed_clamp_off": attribute_edit(r"\.experts$", "limit", math.inf),
        "shared_clamp_off": attribute_edit(r"shared_experts$", "limit", math.inf),
        "shared_expert_off": tensors_edit(r"shared_experts\.down_proj", torch.zeros_like),
        "one_eighth_of_experts_off": tensors_edit(
            r"\.experts\.down_proj", lambda w: w * (torch.arange(len(w)) >= len(w) // 8)[:, None, None]
        ),
    }
