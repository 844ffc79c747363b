"""The export script on the real PyPTO, which needs neither PTOAS nor Simpler for signatures.

PYPTO_PYTHON names a Python that has PyPTO, and PYPTO_LIB_ROOT a pypto-lib checkout at the commit of docs/pypto.md.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pypto_export import deepseek_v4
from support.harness import OUTER_ENV, ROOT
from support.signatures import FILES, real_signatures

PYTHON = os.environ.get("PYPTO_PYTHON")
LIBRARY = os.environ.get("PYPTO_LIB_ROOT")
pytestmark = [pytest.mark.full, pytest.mark.skipif(not PYTHON, reason="PYPTO_PYTHON does not name a Python with PyPTO")]
needs_library = pytest.mark.skipif(not LIBRARY, reason="PYPTO_LIB_ROOT does not name a pypto-lib checkout")

TWO_RANKS = ROOT / "examples/pypto/two_ranks/round_trip.py"
REPLY = "reply_buffer = pld.alloc_window_buffer([ROWS, COLUMNS], dtype=pl.FP32)"


def export(folder, *args):
    command = [PYTHON, "-B", ROOT / "scripts/export_pypto_bundle.py", "--signatures", folder / "out.json", *args]
    return subprocess.run(command, env=OUTER_ENV, capture_output=True, text=True)


def signatures(folder, *args):
    result = export(folder, *args)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "out.json").read_text())


def assert_refused(folder, cause, *args):
    result = export(folder, *args)
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr, result.stderr
    assert not (folder / "out.json").exists()


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def two_ranks(folder, old, new):
    """Returns the flags that export a changed copy of the two-rank example."""
    edit(Path(shutil.copy(TWO_RANKS, folder)), old, new)
    return ["--kernels", folder, "--program", "round_trip:round_trip_host", "--ranks", "2"]


@needs_library
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("family", FILES)
def test_the_compiler_still_gives_the_recorded_signatures(tmp_path, family):
    made, recorded = signatures(tmp_path, "--family", family), real_signatures(family)
    assert made | {"revisions": None} == recorded | {"revisions": None}


@needs_library
def test_an_edited_config_that_contradicts_the_layers_is_refused(tmp_path):
    kernels = shutil.copytree(Path(LIBRARY, deepseek_v4.FOLDER), tmp_path / "kernels")
    edit(kernels / "config.py", "        0, 0, 4, 128,", "        0, 0, 128, 4,")
    assert_refused(tmp_path, "compress_ratios is [0, 0, 128, 4,", "--family", "deepseek_v4", "--kernels", kernels)


def test_a_window_is_as_large_as_its_wrapper_allocates(tmp_path):
    flags = two_ranks(tmp_path, REPLY, "reply_buffer = pld.alloc_window_buffer(pld.world_size() * 4096)")
    made = signatures(tmp_path, *flags, "--platform", "a2a3sim")
    program = made["programs"]["round_trip"]
    sizes = [(window["name"], window["bytes"]) for window in program["windows"]]
    assert sizes == [("request", 2048), ("requested", 8), ("reply", 8192), ("replied", 8)]
    assert program["scalars"] == [{"name": name, "dtype": "i32"} for name in ("rank", "scale", "shift")]
    assert (made["family"], made["ranks"], made["rings"]["heap"]) == ("custom", 2, [256 << 20] * 4)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (REPLY, "reply_buffer = pld.alloc_window_buffer(64)", "reply has 2048 bytes, but its wrapper allocates 64"),
        ("pl.range(pld.world_size())", "pl.range(1)", "windows on the ranks [0], but a bundle's are on all 2"),
        ("def round_trip_host", "def renamed", "round_trip.py does not define round_trip_host"),
        ("@pl.jit.host", "@pl.jit", "is not a pl.jit.host function"),
        ("RANKS = 2", "RANKS = 2 // 0", "ZeroDivisionError"),
        ("pl.mul(", "pl.no_such_operation(", "no_such_operation"),
    ],
)
def test_what_a_bundle_cannot_hold_or_pypto_cannot_compile_is_named(tmp_path, old, new, cause):
    assert_refused(tmp_path, cause, *two_ranks(tmp_path, old, new))


def test_two_parameters_cannot_share_a_window(tmp_path):
    flags = two_ranks(tmp_path, REPLY, "")
    edit(tmp_path / TWO_RANKS.name, "pld.window(reply_buffer", "pld.window(request_buffer")
    assert_refused(tmp_path, "as two parameters", *flags)
