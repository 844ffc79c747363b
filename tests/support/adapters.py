"""LoRA adapters derived from the fixture at test time, and calls to the routes that manage them."""

import contextlib
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json
from support.harness import FIXTURES

LORA = FIXTURES / "qwen3-tiny-lora"
WEIGHTS = "adapter_model.safetensors"


def copy(folder, change=dict, **config):
    """Copies the fixture's adapter with a changed config. `change` takes the tensors and returns those to save."""
    folder.mkdir()
    edit_json(shutil.copyfile(LORA / "adapter_config.json", folder / "adapter_config.json"), **config)
    tensors = change(load_file(LORA / WEIGHTS))
    save_file({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, folder / WEIGHTS)
    return folder


def family(folder, count):
    """Writes adapters a0, a1 and so on, which differ in strength and in the modules that they leave alone."""
    untouched = [None, ["q_proj", "up_proj"], ["v_proj", "down_proj", "gate_proj"]]
    return {
        f"a{index}": copy(folder / f"a{index}", lora_alpha=16 + 24 * index, exclude_modules=untouched[index % 3])
        for index in range(count)
    }


def flags(adapters):
    return ["--enable-lora", "--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]


def manage(server, verb, name, **fields):
    """Calls a route that manages adapters, and returns the status and the text of the answer."""
    with contextlib.closing(server.send(f"/v1/{verb}_lora_adapter", {"lora_name": name} | fields)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()
