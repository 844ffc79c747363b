"""Checkpoints in the layout of msModelSlim, made from the fixtures at test time."""

import json

import numpy as np
from safetensors.numpy import save_file

from support import checkpoints
from support.checkpoints import ABSENT
from support.harness import TINY_W8A8

DESCRIPTION = "quant_model_description.json"
NORM_BEFORE = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "input_layernorm") | dict.fromkeys(
    ["gate_proj", "up_proj"], "post_attention_layernorm"
)


def save(model, tensors, kinds, name="quant_model_weights.safetensors"):
    """Writes the quantized weights and their description. The original weights' index stays, as it often does."""
    for file in model.glob("*.safetensors"):
        file.unlink()
    save_file({key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}, model / name)
    described = {key: kinds.get(key.rpartition(".")[0], "FLOAT") for key in tensors}
    (model / DESCRIPTION).write_text(json.dumps({"version": "1.0.0", "metadata": {}, "group_size": 0} | described))
    return model


def layer(kind, weight, scales, bias, largest_input, fp16):
    """Returns the tensors of one quantized linear layer."""
    if kind == "FLOAT":
        return {"weight": weight * scales, "bias": bias}
    dynamic = {"weight": weight, "weight_scale": scales, "weight_offset": np.zeros_like(scales), "bias": bias}
    if kind == "W8A8_DYNAMIC":
        return dynamic
    input_scale = np.float32([largest_input / 120])
    input_offset = np.float32([-7])
    products = input_scale * scales[:, 0]
    return (dynamic if kind == "W8A8_MIX" else {"weight": weight}) | {
        "input_scale": input_scale,
        "input_offset": input_offset,
        "deq_scale": products.view(np.uint32).astype(np.int64) if fp16 else products,
        "quant_bias": np.round(bias / products - weight.sum(axis=1) * input_offset).astype(np.int32),
    }


def qwen3(folder, kind, older=False, down="W8A8_DYNAMIC"):
    """qwen3-tiny-w8a8, smoothed: its norms add a bias that the next layers take away, so its outputs are the same.

    `older` is the layout of earlier releases, for an FP16 model.
    """
    model = checkpoints.copy(folder, TINY_W8A8, quantization_config={"model_quant_type": kind})
    stored = checkpoints.read_tensors(model)
    tensors = {name: tensor for name, tensor in stored.items() if "_proj" not in name}
    random = np.random.default_rng(0)
    shifts = {}
    kinds = {}
    for norm in [name.removesuffix(".weight") for name in tensors if "layernorm" in name]:
        weights = tensors[f"{norm}.weight"]
        shifts[norm] = random.normal(0, 0.2, weights.shape).astype(checkpoints.BF16).astype(np.float32)
        if older:
            tensors |= {f"{norm}.module.weight": weights, f"{norm}.weight": np.zeros_like(weights)}
        tensors[f"{norm}.module.bias" if older else f"{norm}.bias"] = shifts[norm]
    for module in [name.removesuffix(".weight") for name in stored if name.endswith("_proj.weight")]:
        weight = stored[f"{module}.weight"]
        scales = stored[f"{module}.weight_scale"].astype(np.float32)
        block, _, name = module.rsplit(".", 2)
        shift = shifts.get(f"{block}.{NORM_BEFORE.get(name)}", np.zeros(weight.shape[1], np.float32))
        kinds[module] = down if name == "down_proj" else kind
        parts = layer(kinds[module], weight, scales, -(weight * scales) @ shift, 5.0, older)
        tensors |= {f"{module}.{end}": tensor for end, tensor in parts.items()}
    return save(model, tensors, kinds, f"quant_model_weight{'_w8a8' if older else 's'}.safetensors")


def deepseek(folder, w8a8):
    """Writes the DeepSeek fixture in this layout.

    Its draft layer's last norm and head are both negated, so the model's head would not do.
    """
    model = checkpoints.copy(folder, w8a8, quantization_config=ABSENT)
    tensors = checkpoints.read_tensors(model)
    kinds = {}
    for module in [name.removesuffix(".scale") for name in tensors if name.endswith(".scale")]:
        scales = tensors.pop(f"{module}.scale")[:, None]
        kinds[module] = "W8A8_DYNAMIC"
        tensors |= {f"{module}.weight_scale": scales, f"{module}.weight_offset": np.zeros_like(scales)}
    tensors["mtp.0.emb.tok_emb.weight"] = tensors["embed.weight"]
    tensors["mtp.0.head.weight"] = -tensors["head.weight"]
    tensors["mtp.0.norm.weight"] = -tensors["mtp.0.norm.weight"]
    return save(model, tensors, kinds)
