"""What an installed binary offers besides serving."""

import re
import shutil
import subprocess

import pytest

from support.harness import ROOT, run


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the sources are not a clone")
def test_the_version_names_a_commit():
    commit = re.fullmatch(r"pypto-serving \d+\.\d+\.\d+ \(([0-9a-f]{12})\)\n", run("--version").stdout)[1]
    assert subprocess.check_output(["git", "-C", ROOT, "cat-file", "-t", commit], text=True) == "commit\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("gen", "generate"), ("--max-num-s", "--max-num-seqs"), ("worker --li", "--listen"), ("serve --backend n", "npu")],
)
def test_bash_completes(typed, offered):
    press_tab = f"""
        COMP_WORDS=(pypto-serving {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        read -ra spec < <(complete -p pypto-serving)
        "${{spec[-2]}}" pypto-serving "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}"
    """
    script = run("completions", "bash").stdout + press_tab
    assert subprocess.check_output(["bash"], input=script, text=True).split() == [offered]


@pytest.mark.parametrize("shell", ["fish", "zsh"])
def test_other_shells_get_a_script(shell):
    script = run("completions", shell).stdout
    assert "max-num-seqs" in script
    if shutil.which(shell):
        subprocess.run([shell, "-n"], input=script, text=True, check=True)
