#!/usr/bin/env python3
"""Compile the Qwen3 programs of your pypto-lib into a bundle for `pypto-serving --pypto-bundle`.

    PYPTO_LIB_ROOT=~/pypto-lib export_pypto_bundle.py --platform a2a3 qwen3-14b-bundle

Run it in the Python environment that has PyPTO, Simpler and PTOAS, with CANN's compilers for
hardware. It needs no card and no weights. See docs/pypto.md.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pypto_bundle
from pypto_bundle import Json, Program

SHAPE = ["NUM_LAYERS", "HIDDEN", "INTERMEDIATE", "NUM_HEADS", "NUM_KV_HEADS", "HEAD_DIM", "EPS"]
LIMITS = ["VOCAB", "BLOCK_SIZE", "BATCH_PAD", "MAX_SEQ"]
DTYPES = {"fp32": "f32", "fp16": "f16", "bfloat16": "bf16", "int8": "i8", "uint8": "u8"}
DTYPES |= {"int16": "i16", "int32": "i32", "int64": "i64"}
DIRECTIONS = {1: "in", 2: "out", 3: "inout"}
# The ring sizes that the kernels' makers recommend for concurrent load.
RINGS = {"heap": [4 << 30] * 4, "task_window": [1 << 20] * 4, "dep_pool": [1 << 20] * 4}


class Source(NamedTuple):
    module: str
    wrapper: str  # A `pl.jit.host` function with full annotations, so that it compiles without tensors.
    constants: list[str]


SOURCES = {
    "prefill_fwd": Source("prefill_fwd", "qwen3_prefill_host", SHAPE + LIMITS),
    "decode_fwd": Source("decode_fwd", "qwen3_decode_host", [*SHAPE, *LIMITS, "REAL_VOCAB", "SAMPLED_IDS_PAD"]),
    "topk_select_fwd": Source(
        "topk_select", "qwen3_topk_select_host", ["VOCAB", "REAL_VOCAB", "VOCAB_CHUNK", "BATCH_PAD", "TOPK"]
    ),
}


class Compiled(NamedTuple):
    program: Program
    config: Json  # The compiled program's `RUNTIME_CONFIG`.
    built_with: Json  # The compiled program's `binary_context.json`.


def fail(message: str) -> SystemExit:
    return SystemExit(f"error: {message}")


def load(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise fail(f"cannot import {name} ({error}); docs/pypto.md lists the toolchain") from error


def load_source(source: Source) -> ModuleType:
    module = load(source.module)
    if missing := [name for name in [source.wrapper, *source.constants] if not hasattr(module, name)]:
        raise fail(f"{module.__file__} does not define {', '.join(missing)}")
    return module


def compile_program(name: str, module: ModuleType, platform: str, work: Path) -> Compiled:
    config = load("pypto.runtime").RunConfig(platform=platform, save_kernels_dir=str(work / name))
    compiled = getattr(module, SOURCES[name].wrapper).compile(config=config)
    chip_dir = Path(compiled.output_dir) / "next_levels" / name
    chip, flavour, runtime_config = load("pypto.runtime.device_runner").compile_and_assemble(chip_dir, platform)
    code = ctypes.string_at(int(chip.buffer_ptr()), int(chip.buffer_size()))

    stamp = chip_dir / "cache/binary_context.json"
    if not stamp.exists():
        raise fail("PyPTO cannot tell the revisions of Simpler and pto-isa; are their checkouts clean?")
    constants = {constant: getattr(module, constant) for constant in SOURCES[name].constants}
    program = Program(code, constants, parameters(compiled.program.get_function(name), code))
    return Compiled(program, runtime_config | {"runtime": flavour}, json.loads(stamp.read_text()))


def parameters(function: Any, code: bytes) -> list[Json]:
    """Returns the chip program's parameters, whose order is not its wrapper's, with the directions that the
    runtime will see.
    """
    infos = load("pypto.ir.compiled_program")._extract_func_param_infos(function)[0]
    (count,) = struct.unpack_from("<i", code, 1024)
    if count != len(infos) or any(info.shape is None for info in infos):
        raise fail(f"{function.name} has {len(infos)} parameters but takes {count} tensors; scalars are not supported")
    return [
        {
            "name": re.sub(r"__ssa_v\d+$", "", info.name),
            "dtype": DTYPES.get(str(info.dtype), str(info.dtype)),
            "shape": [None if extent < 0 else extent for extent in info.shape],
            "direction": DIRECTIONS[direction],
        }
        for info, direction in zip(infos, struct.unpack_from(f"<{count}i", code), strict=True)
    ]


def runtime_files(platform: str, flavour: str) -> dict[str, tuple[str, bytes]]:
    binaries = load("simpler_setup.runtime_builder").RuntimeBuilder(platform).get_binaries(flavour)
    roles = ["host", "aicpu", "aicore", "dispatcher", "sim_context", "sdma_warmup"]
    paths = {role: getattr(binaries, f"{role}_path") for role in roles}
    return {role: (path.name, path.read_bytes()) for role, path in paths.items() if path}


def revision(folder: Path) -> str:
    """Returns a checkout's revision. It is only recorded, since the kernels are yours to change."""
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def agreed(what: str, values: set[Any]) -> Any:
    if len(values) > 1:
        raise fail(f"the programs differ in {what}: {sorted(values)}")
    return values.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--platform", default="a2a3", choices=["a2a3", "a2a3sim", "a5", "a5sim"])
    args = parser.parse_args()
    pypto_bundle.check_free(args.out)
    root = os.environ.get("PYPTO_LIB_ROOT", "")
    kernels = Path(root, "models/qwen3_14b")
    if not root or not kernels.is_dir():
        raise fail(f"PYPTO_LIB_ROOT is {root!r}; expected a pypto-lib checkout, with models/qwen3_14b in it")

    pypto = Path(str(load("pypto.runtime").__file__)).parent
    sys.path[:0] = [str(kernels), root]
    modules = {name: load_source(source) for name, source in SOURCES.items()}
    for constant in SHAPE + LIMITS:
        agreed(constant, {getattr(modules[name], constant) for name in SOURCES if constant in SOURCES[name].constants})
    compiled = {}
    with tempfile.TemporaryDirectory() as work:
        for name, module in modules.items():
            print(f"Compiling {name} for {args.platform}", file=sys.stderr)
            compiled[name] = compile_program(name, module, args.platform, Path(work))

    configs = [c.config for c in compiled.values()]
    stamps = [c.built_with for c in compiled.values()]
    flavour = agreed("their runtime", {config["runtime"] for config in configs})
    header = {
        "family": "qwen3",
        "platform": args.platform,
        "ranks": 1,
        "revisions": {
            "simpler": agreed("their Simpler", {stamp["runtime_revision"] for stamp in stamps}),
            "pto_isa": agreed("their pto-isa", {stamp["pto_isa_revision"] for stamp in stamps}),
            "pypto": revision(pypto),
            "pypto_lib": revision(kernels),
        },
        "runtime": {
            "flavour": flavour,
            "aicpu_threads": agreed("aicpu_thread_num", {config.get("aicpu_thread_num", 0) for config in configs}),
            "sdma": any(config.get("enable_sdma") for config in configs),
        },
        "rings": RINGS,
    }
    programs = {name: each.program for name, each in compiled.items()}
    pypto_bundle.write(args.out, header, runtime_files(args.platform, flavour), programs)
    print(f"Wrote {args.out}, with Simpler {stamps[0]['runtime_revision']}. To check it:", file=sys.stderr)
    print(f"  pypto-serving doctor --model MODEL --platform {args.platform} --pypto-bundle {args.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
