"""Installing from git, as docs/install.md says to."""

import subprocess

import pytest

from support.harness import ROOT, TINY


@pytest.mark.timeout(3600)
def test_the_installed_binary_names_its_commit_and_generates_elsewhere(tmp_path):
    commit = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True).strip()
    install = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "--rev", commit, "--root", tmp_path]
    # In a shared target folder, cargo would reuse the build under test, and then move its binary away.
    subprocess.run([*install, "--target-dir", tmp_path / "target"], cwd=tmp_path, check=True)
    (binary,) = (tmp_path / "bin").iterdir()
    assert commit[:12] in subprocess.check_output([binary, "--version"], text=True)
    subprocess.run([binary, "--model", TINY, "--tp", "2", "--prompt", "a"], cwd=tmp_path, check=True)
