"""What the export script decides and refuses before it needs the toolchain."""

import os
import subprocess
import sys

import pytest

from pypto_export import deepseek_v4, qwen3
from pypto_export.plan import ExportError
from support.harness import ROOT
from support.signatures import real_signatures

DEEPSEEK = ["--family", "deepseek_v4"]
OWN = ["--kernels", ROOT / "examples/pypto/two_ranks", "--program", "round_trip:round_trip_host"]
ALWAYS = {"prefill_fwd", "lm_head_test"}


def export(folder, *args, **env):
    command = [sys.executable, "-B", ROOT / "scripts/export_pypto_bundle.py", *args]
    # No toolchain is found, even if the tests' environment has one.
    unset = {"PYTHONPATH": "", "DSV4_HC_PRE_IMPL": "separate"}
    return subprocess.run(command, cwd=folder, env=os.environ | unset | env, capture_output=True, text=True)


def constants_by_program(plan):
    """Returns the names of the constants that each program of a plan is to state."""
    wrappers = [wrapper for job in plan.jobs for wrapper in job.wrappers]
    return {
        program: {name for names in wrapper.constants.values() for name in names}
        for wrapper in wrappers
        for program in wrapper.programs.values()
    }


def real_constants(family):
    return {name: listing["constants"] for name, listing in real_signatures(family)["programs"].items()}


@pytest.mark.parametrize("make_plan", [qwen3.plan, lambda: deepseek_v4.plan([0, 1, 2, 3])])
def test_the_recorded_signatures_are_of_the_present_plan(make_plan):
    plan = make_plan()
    real = real_signatures(plan.family)
    assert (plan.ranks, plan.rings) == (real["ranks"], real["rings"])
    assert constants_by_program(plan) == {name: set(stated) for name, stated in real_constants(plan.family).items()}


@pytest.mark.parametrize(
    ("drafts", "programs"),
    [
        ([0], {"l2_decode_fwd.8x1"}),
        ([1], {"mtp_prefill_fwd", "l2_decode_fwd.8x2", "l2_decode_mtp.8x2", "l2_decode_fwd_mtp.8x2"}),
        ([2, 3], {"mtp_prefill_fwd", "l2_decode_fwd.4x4", "l2_decode_mtp.4x4"}),
    ],
)
def test_the_drafts_choose_the_programs(drafts, programs):
    plan = deepseek_v4.plan(drafts)
    assert set(constants_by_program(plan)) == ALWAYS | programs and len(plan.jobs) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("compress_ratios", [128, 128, *[4, 128] * 20, 4, 0]),
        ("compress_ratios", [0, 0, *[4, 128] * 20, 4, 4]),
        ("num_hidden_layers", 45),
        ("num_hash_layers", 44),
    ],
)
def test_a_config_that_contradicts_the_kernels_layers_is_refused(name, value):
    constants = real_constants("deepseek_v4")
    deepseek_v4.check_layers(list(constants.values()))
    constants["prefill_fwd"][name] = value
    with pytest.raises(ExportError, match=f"{name} is "):
        deepseek_v4.check_layers(list(constants.values()))


def test_qwen3_programs_that_disagree_are_refused():
    constants = real_constants("qwen3")
    qwen3.check_agreement(list(constants.values()))
    constants["decode_fwd"]["MAX_SEQ"] = 512
    with pytest.raises(ExportError, match=r"differ in MAX_SEQ: \[512, 4096\]"):
        qwen3.check_agreement(list(constants.values()))


@pytest.mark.parametrize(
    ("args", "env", "cause"),
    [
        (["out"], {}, "expected a pypto-lib checkout, with models/qwen3_14b"),
        ([*DEEPSEEK, "out"], {"PYPTO_LIB_ROOT": "."}, "with models/deepseek_v4_flash_mtp in it"),
        ([*DEEPSEEK, "--drafts", "1,4", "out"], {}, "two blocks of the ratio-4 compressor"),
        ([*DEEPSEEK, "--drafts", "-1", "out"], {}, "not whole numbers"),
        ([*DEEPSEEK, "out"], {"DSV4_HC_PRE_IMPL": "syncall"}, "exactly 24 core clusters"),
        (["--drafts", "1", "out"], {}, "only for --family deepseek_v4"),
        (["--family", "llama", "out"], {}, "must be qwen3 or deepseek_v4"),
        (["--kernels", ".", "out"], {}, "there is no prefill_fwd.py in ."),
        (["--ranks", "2", "out"], {}, "--ranks is only for --program"),
        (["--program", "a:b", "out"], {}, "needs --kernels"),
        (["--program", "a.py", "out"], {}, "is not MODULE:WRAPPER"),
        ([*OWN, "--ranks", "0", "out"], {}, "from 1 to 64"),
        ([*OWN, *DEEPSEEK, "out"], {}, "does not go with --program"),
        ([*OWN, str(ROOT)], {}, "exists already"),
        ([*OWN, "--signatures", "missing/file"], {}, "a folder that exists"),
        ([*OWN, "out"], {}, "cannot import simpler_setup"),
        ([*OWN, "--signatures", "file"], {}, "cannot import pypto"),
        ([], {}, "OUT --signatures is required"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, args, env, cause):
    result = export(tmp_path, *args, **env)
    assert result.returncode != 0 and cause in result.stderr and "Traceback" not in result.stderr, result.stderr
    assert not any(tmp_path.iterdir())
