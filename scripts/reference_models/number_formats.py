"""FP8, MXFP4 and int8, encoded and decoded."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .files import Json, Tensors
from .random_weights import Random

FP4_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def to_e8m0(exponent: Tensor) -> Tensor:
    return (exponent + 127).to(torch.uint8).view(torch.float8_e8m0fnu)


def from_e8m0(scale: Tensor) -> Tensor:
    return torch.exp2(scale.view(torch.uint8).float() - 127)


def spread_blocks(scale: Tensor, shape: torch.Size) -> Tensor:
    return scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def encode_fp8(weight: Tensor, rng: Random) -> tuple[Tensor, Tensor]:
    """E4M3 with one power of two per 128x128 block; random slack makes the scales differ."""
    amax = nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    exponent = torch.log2(amax / 448).ceil() + rng.integers(4, *amax.shape)
    values = weight / spread_blocks(torch.exp2(exponent), weight.shape)
    return values.to(torch.float8_e4m3fn), to_e8m0(exponent)


def encode_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """E2M1 with one power of two per 32 inputs; the even input is the low nibble."""
    groups = weight.unflatten(1, (-1, 32))
    exponent = torch.log2(groups.abs().amax(-1) / 6).ceil()
    values = (groups / torch.exp2(exponent)[..., None]).flatten(1)
    codes = (values.abs()[..., None] - FP4_MAGNITUDES).abs().argmin(-1) + 8 * (values < 0)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return packed.view(torch.int8), to_e8m0(exponent)


def encode_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 along the last axis; the scale keeps that axis with length 1."""
    scale = rows.float().abs().amax(-1, keepdim=True).clamp_min(1e-4) / 127
    return (rows.float() / scale).round().clamp(-127, 127).to(torch.int8), scale


def through_int8(rows: Tensor) -> Tensor:
    values, scale = encode_int8(rows)
    return (values * scale).to(rows.dtype)


def decode_weight(weight: Tensor, scale: Tensor) -> Tensor:
    if weight.dtype == torch.float8_e4m3fn:
        return weight.float() * spread_blocks(from_e8m0(scale), weight.shape)
    if scale.dtype == torch.float8_e8m0fnu:
        packed = weight.view(torch.uint8).long()
        codes = torch.stack((packed % 16, packed // 16), -1).flatten(1)
        values = FP4_MAGNITUDES[codes % 8] * (1 - 2 * (codes // 8))
        return values * from_e8m0(scale).repeat_interleave(32, 1)
    return weight.float() * scale.float().reshape(-1, 1)


def dequantize(tensors: Tensors, scale_suffix: str) -> Tensors:
    result = {}
    for name, tensor in tensors.items():
        scale = tensors.get(name.removesuffix(".weight") + scale_suffix)
        if name.endswith(".weight") and scale is not None:
            result[name] = decode_weight(tensor, scale)
        elif not name.endswith(scale_suffix):
            result[name] = tensor.float() if tensor.is_floating_point() else tensor
    return result


def w8a8_config(ignore: list[str]) -> Json:
    def scheme(strategy: str, dynamic: bool, observer: str) -> Json:
        return {
            "actorder": None, "block_structure": None, "dynamic": dynamic, "group_size": None,
            "num_bits": 8, "observer": observer, "observer_kwargs": {}, "strategy": strategy,
            "symmetric": True, "type": "int",
        }  # fmt: skip

    group = {
        "targets": ["Linear"],
        "input_activations": scheme("token", True, "memoryless"),
        "output_activations": None,
        "weights": scheme("channel", False, "minmax"),
    }
    return {
        "config_groups": {"group_0": group}, "format": "int-quantized",
        "global_compression_ratio": None, "ignore": ignore, "kv_cache_scheme": None,
        "quant_method": "compressed-tensors", "quantization_status": "compressed",
    }  # fmt: skip
