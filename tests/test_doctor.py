"""`pypto-serving doctor`, which also holds each operation of each device against the float32 reference."""

import re

import standin
from harness import run


def verdicts(report):
    """Each check's name, and whether it passed."""
    lines = [re.fullmatch(r"  (\S.*?)  .*(ok|FAILED: .*)", line) for line in report.splitlines()]
    return {line[1]: line[2] for line in lines if line}


def test_on_a_cpu_host():
    result = run("doctor")
    assert result.returncode == 0, result.stdout
    assert "cannot load libascendcl.so" in result.stdout
    assert list(verdicts(result.stdout).values()) == ["ok"] * 8


def test_every_path_on_eight_cards_and_nothing_leaks(tmp_path):
    env = standin.environment(STANDIN_LEAK_LOG=tmp_path / "leaks", STANDIN_CALL_LOG=tmp_path / "calls")
    result = run("doctor", env=env)
    assert result.returncode == 0 and result.stderr == "", result.stdout
    checks = verdicts(result.stdout)
    assert set(checks.values()) == {"ok"}
    assert {"int8 linear, NZ against ND", "all-reduce of 1 MB over 8 cards"} <= checks.keys()
    assert re.search(r"runtime version +9\.1\.0", result.stdout) and "card 7" in result.stdout
    calls = standin.calls(tmp_path / "calls")
    used = "FusedInferAttentionScoreV4 ApplyRotaryPosEmb ScatterPaKvCache AddRmsNorm SwiGlu MatmulWeightNz Topk ArgMax"
    assert all(calls[f"aclnn{name}"] for name in used.split()) and calls["aclmdlRIExecuteAsync"]
    assert calls["aclFinalize"] and not (tmp_path / "leaks").exists()


def test_it_names_what_is_missing_or_broken_and_goes_on():
    env = standin.environment(
        STANDIN_CARDS=1,
        STANDIN_SPLIT_LIBRARIES=1,
        STANDIN_WITHOUT="aclnnFusedInferAttentionScoreV4,aclnnMatmulWeightNz,libhccl.so,libhcomm.so",
        STANDIN_FAULT="error,call=aclnnSwiGluGetWorkspaceSize,code=561003",
    )
    result = run("doctor", env=env)
    assert result.returncode == 1
    assert "aclnnFusedInferAttentionScoreV4 (optional)" in result.stdout and "cannot load libhccl.so" in result.stdout
    checks = verdicts(result.stdout)
    (failed,) = [name for name, verdict in checks.items() if verdict != "ok"]
    assert failed == "bfloat16 gated linear" and "561003 (no kernel found" in checks[failed]
    assert checks[f"{failed}, --npu-unfused swiglu"] == checks["attention, 40/8 heads, --npu-graphs"] == "ok"
