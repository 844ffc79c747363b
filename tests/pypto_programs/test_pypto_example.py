"""examples/pypto/qwen3, compiled by the real PyPTO and served on Simpler's own simulator.

PYPTO_PYTHON names a Python that has the toolchain of docs/pypto.md. GCC 15's libstdc++ must be the one that is loaded.
"""

import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from check_reference import p90
from support.harness import COMPLETIONS, OUTER_ENV, ROOT, TINY, Server
from support.traces import Trace

PYTHON = os.environ.get("PYPTO_PYTHON")
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not PYTHON, reason="PYPTO_PYTHON does not name a Python with PyPTO, PTOAS and Simpler"),
    pytest.mark.timeout(1800),
]

EXPECTED = json.loads((TINY / "expected.json").read_text())
CASES = {case["name"]: case for case in EXPECTED["cases"]}
NEW_TOKENS = 8
GENERATE = {"max_tokens": NEW_TOKENS, "ignore_eos": True}
SCORED = GENERATE | {"logprobs": 5, "return_tokens_as_token_ids": True}


def export(model, out):
    script, kernels = ROOT / "scripts/export_pypto_bundle.py", ROOT / "examples/pypto/qwen3"
    command = [PYTHON, "-B", script, "--platform", "a2a3sim", "--kernels", kernels, out]
    return subprocess.run(command, env=OUTER_ENV | {"QWEN3_MODEL": str(model)}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    out = tmp_path_factory.mktemp("example") / "bundle"
    result = export(TINY, out)
    assert result.returncode == 0, result.stderr
    return out


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def simulated(bundle, traces):
    programs = ["--backend", "npu", "--platform", "a2a3sim", "--pypto-bundle", bundle]
    limits = ["--max-model-len", 320, "--max-num-seqs", 4, "--max-num-batched-tokens", 100]
    rings = ["--ring-heap", 64 << 20, "--ring-task-window", 1024, "--ring-dep-pool", 4096]
    profile = ["--profile", "--profile-output", traces]
    with Server(*programs, *limits, *rings, *profile, env={"SIMPLER_SCHEDULER_TIMEOUT_MS": "200000"}) as running:
        yield running
        assert running.ranks()[0]["restarts"] == 0


@pytest.fixture
def runs(simulated, traces):
    """Returns a function that ends the test's trace, and gives the runs of one program in it."""
    simulated.post("/start_profile", b"")

    def of(program):
        simulated.post("/stop_profile", b"")
        return [run["args"] for run in Trace(traces / "trace.json").named(f"kernel.{program}")]

    return of


def assert_matches_the_reference(choices, cases):
    errors = []
    for choice, case in zip(choices, cases, strict=True):
        assert choice["token_ids"] == case["greedy_ids"][:NEW_TOKENS], case["name"]
        for top, expected in zip(choice["logprobs"]["top_logprobs"], case["top5_logprobs"][:NEW_TOKENS], strict=True):
            errors += [abs(a - b) for a, b in zip(sorted(top.values(), reverse=True), expected, strict=True)]
    limits = EXPECTED["tolerance"]["bfloat16"]
    figures = {"top5_median": statistics.median(errors), "top5_p90": p90(errors)}
    print(figures)
    assert all(value <= limits[name] for name, value in figures.items()), (figures, limits)


@pytest.mark.parametrize("name", ["len-1", "len-5"])
def test_the_programs_pick_the_greedy_tokens(simulated, name):
    case = CASES[name]
    assert simulated.complete(case["prompt_ids"], **GENERATE)["token_ids"] == case["greedy_ids"][:NEW_TOKENS]


def test_several_sequences_at_once(simulated, runs):
    cases = [CASES[name] for name in ["len-1", "len-5", "chat", "len-127"]]
    with ThreadPoolExecutor(len(cases)) as pool:
        with simulated.frozen():
            futures = [pool.submit(simulated.complete, case["prompt_ids"], **SCORED) for case in cases]
            simulated.wait_open(len(cases))
        choices = [future.result() for future in futures]
    assert max(run["sequences"] for run in runs("decode_fwd")) == len(cases)
    assert_matches_the_reference(choices, cases)


def test_a_chunked_prompt_crosses_a_page_and_is_then_cached(simulated, runs):
    case = CASES["len-250"]
    first, again = (simulated.complete(case["prompt_ids"], **SCORED) for _ in range(2))
    assert [run["tokens"] for run in runs("prefill_fwd")] == [100, 100, 50, 100, 22]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    assert_matches_the_reference([first, again], [case, case])


def test_top_k_sampling_draws_what_the_whole_row_would(simulated):
    prompts = [CASES[name]["prompt_ids"] for name in ["len-1", "len-5"]]
    request = GENERATE | {"prompt": prompts, "temperature": 5, "top_k": 32, "seed": 1, "return_token_ids": True}

    def draw(**fields):
        return [choice["token_ids"] for choice in simulated.post(COMPLETIONS, request | fields)["choices"]]

    # Log-probabilities need the whole row of logits, so the host then does the top-k program's work.
    assert draw() == draw(logprobs=1)


def test_top_k_sampling_draws_the_best_tokens_of_the_reference(simulated):
    case = CASES["len-1"]
    request = {"prompt": case["prompt_ids"], "max_tokens": 1, "temperature": 5, "top_k": 3, "seed": 1, "n": 12}
    choices = simulated.post(COMPLETIONS, request | {"return_token_ids": True})["choices"]
    assert {choice["token_ids"][0] for choice in choices} == set(case["top5_ids"][0][:3])


def test_a_size_that_cannot_be_tiled_is_named(tmp_path):
    config = json.loads((TINY / "config.json").read_text()) | {"intermediate_size": 400}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = export(tmp_path, tmp_path / "bundle")
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert "intermediate_size is 400, but the kernels need a multiple of 128" in result.stderr
