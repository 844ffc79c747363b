"""The export script's own logic, with a mock of the toolchain that hands out a stand-in bundle's parts.

The mock follows our reading of PyPTO's source, so this shows nothing about the real toolchain.
"""

import ctypes
import json
import sys
from pathlib import Path
from types import SimpleNamespace as Mock

import pytest

import export_pypto_bundle as export
from support.bundles import generate, make_bundle

IR_DTYPES = {"f32": "fp32", "bf16": "bfloat16", "i32": "int32"}


@pytest.fixture
def original(tmp_path, monkeypatch):
    """The bundle that the mock toolchain compiles."""
    bundle = make_bundle(tmp_path, REVERSED=1)
    manifest = json.loads((bundle / "bundle.json").read_text())
    stamp = {"runtime_revision": manifest["revisions"]["simpler"], "pto_isa_revision": "abc"}

    def compile_wrapper(config):
        return Mock(output_dir=config.save_kernels_dir, program=Mock(get_function=lambda name: Mock(name=name)))

    def assemble(folder, platform):
        (folder / "cache").mkdir(parents=True)
        (folder / "cache/binary_context.json").write_text(json.dumps(stamp))
        code = (bundle / f"programs/{folder.name}.bin").read_bytes()
        buffer = ctypes.create_string_buffer(code)
        chip = Mock(buffer_ptr=lambda: ctypes.addressof(buffer), buffer_size=lambda: len(code))
        return chip, manifest["runtime"]["flavour"], {"aicpu_thread_num": 4}

    def info(name, dtype, shape, direction):
        return Mock(name=f"{name}__ssa_v0", dtype=IR_DTYPES[dtype], shape=[extent or -1 for extent in shape])

    def infos(function):
        return [info(**parameter) for parameter in manifest["programs"][function.name]["parameters"]], [], []

    paths = {f"{role}_path": bundle / file["path"] for role, file in manifest["runtime"]["files"].items()}
    binaries = Mock(**paths, sim_context_path=None, sdma_warmup_path=None)
    modules = {
        "pypto.runtime": Mock(RunConfig=Mock, __file__=tmp_path / "pypto.py"),
        "pypto.runtime.device_runner": Mock(compile_and_assemble=assemble),
        "pypto.ir.compiled_program": Mock(_extract_func_param_infos=infos),
        "simpler_setup.runtime_builder": Mock(RuntimeBuilder=lambda _: Mock(get_binaries=lambda _: binaries)),
    }
    for name, source in export.SOURCES.items():
        members = manifest["programs"][name]["constants"] | {source.wrapper: Mock(compile=compile_wrapper)}
        modules[source.module] = Mock(**members, __file__=f"{source.module}.py")
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    (tmp_path / "lib/models/qwen3_14b").mkdir(parents=True)
    monkeypatch.setenv("PYPTO_LIB_ROOT", str(tmp_path / "lib"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["export", str(tmp_path / "exported")])
    return bundle


def test_the_exported_bundle_serves(original):
    export.main()
    texts = [generate(bundle) for bundle in (original, Path(sys.argv[1]))]
    assert [text.returncode for text in texts] == [0, 0], texts[1].stderr
    assert texts[0].stdout.splitlines()[0] == texts[1].stdout.splitlines()[0]
    with pytest.raises(SystemExit, match="exists already"):
        export.main()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda patch: patch.delattr(sys.modules["topk_select"], "TOPK"), "topk_select.py does not define TOPK"),
        (lambda patch: patch.setitem(sys.modules, "pypto.runtime", None), "cannot import pypto.runtime"),
        (lambda patch: patch.setattr(sys.modules["decode_fwd"], "MAX_SEQ", 512), "differ in MAX_SEQ"),
        (lambda patch: patch.delenv("PYPTO_LIB_ROOT"), "expected a pypto-lib checkout"),
    ],
)
def test_what_is_missing_is_named_and_nothing_is_written(original, monkeypatch, damage, reason):
    damage(monkeypatch)
    with pytest.raises(SystemExit, match=reason):
        export.main()
    assert not Path(sys.argv[1]).exists()
