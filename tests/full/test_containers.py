"""The Containerfiles in deploy/container."""

import subprocess

from support.harness import ROOT


def test_hadolint_accepts_them():
    # The base images are arguments, and the one package should be the newest list of authorities.
    unpinned = ["--ignore", "DL3006", "--ignore", "DL3008"]
    files = list(ROOT.glob("deploy/container/Containerfile.*"))
    assert len(files) == 2 and subprocess.run(["hadolint", *unpinned, *files]).returncode == 0
