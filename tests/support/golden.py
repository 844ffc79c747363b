"""Servers whose PyPTO programs are pypto-lib's golden functions, and their comparison with the CPU back end."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from check_reference import p90
from support import bundles
from support.harness import OUTER_ENV, ROOT
from support.workloads import crowded

PYTHON = os.environ.get("GOLDEN_PYTHON", sys.executable)


def require_checkout():
    if not OUTER_ENV.get("PYPTO_LIB_ROOT"):
        pytest.skip("PYPTO_LIB_ROOT does not name a pypto-lib checkout")
    if subprocess.run([PYTHON, "-c", "import torch"], capture_output=True).returncode:
        pytest.skip(f"{PYTHON} has no torch; GOLDEN_PYTHON can name another Python")


class Oracle:
    """A server on the process in tests/golden/oracle."""

    def __init__(self, server, folder):
        self.server = server
        self.folder = folder

    def runs(self):
        path = self.folder / "runs.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def answer(self, requests, fault=None):
        """Returns the choices for requests that are all open before any runs, and the runs that they took."""
        before = len(self.runs())
        if fault:
            (self.folder / "fault").write_text(fault)
            requests = [request | {"cache_salt": fault} for request in requests]
        choices = [choice for (choice,) in crowded(self.server, requests)]
        (self.folder / "fault").unlink(missing_ok=True)
        assert all(rank["restarts"] == 0 for rank in self.server.ranks())
        return choices, self.runs()[before:]


@contextlib.contextmanager
def serve(bundle, model, *args):
    # The path of a socket must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        command = [PYTHON, "-B", "-m", "oracle", bundle, folder]
        env = OUTER_ENV | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests/golden")}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout.readline() == "listening\n"
                socket = {"STANDIN_SIMPLER_ORACLE": f"{folder}/socket"}
                with bundles.serve(bundle, *args, model=model, env=socket) as server:
                    yield Oracle(server, Path(folder))
            finally:
                process.kill()


def request(prompt, max_tokens, **fields):
    fixed = {"temperature": 0, "logprobs": 5, "ignore_eos": True, "return_tokens_as_token_ids": True}
    return {"prompt": prompt, "max_tokens": max_tokens, "return_token_ids": True} | fixed | fields


def compare(cpu, requests, choices):
    """Returns figures of how far the choices are from the CPU back end, which is fed their own tokens.

    The errors are those of the five best tokens at each step. A gap is how far a chosen token is below the CPU's best.
    """
    errors, gaps = [], []
    for asked, choice in zip(requests, choices, strict=True):
        tokens = choice["token_ids"]
        assert len(tokens) == asked["max_tokens"]
        scored = cpu.complete(**request(asked["prompt"] + tokens, 0, echo=True, logprobs=20))["logprobs"]
        expected = scored["top_logprobs"][-len(tokens) :]
        errors.append(
            [
                abs(value - wanted.get(token, min(wanted.values())))
                for top, wanted in zip(choice["logprobs"]["top_logprobs"], expected, strict=True)
                for token, value in top.items()
            ]
        )
        chosen = scored["token_logprobs"][-len(tokens) :]
        gaps += [max(wanted.values()) - value for wanted, value in zip(expected, chosen, strict=True)]
    pooled = [error for each in errors for error in each]
    return {
        "median": statistics.median(pooled),
        "p90": p90(pooled),
        "worst_request": max(map(statistics.median, errors)),
        "gap": max(gaps),
        "other_tokens": statistics.mean(gap > 0 for gap in gaps),
    }


def beyond(figures, limits):
    """Returns the names of the figures that are over their limits."""
    print(", ".join(f"{name} {figures[name]:.2g}/{limit}" for name, limit in limits.items()))
    return {name for name, limit in limits.items() if not figures[name] <= limit}
