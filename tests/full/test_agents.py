"""Real clients finish real tasks against a scripted model. Each runs with a clean environment, on loopback only."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from support import scripted
from support.harness import ROOT, Server
from support.scripted import ANSWER, CALLS, REPORT, cue

# The patch holds the cue for the answer that follows it.
PATCH = f'*** Begin Patch\n*** Update File: note.txt\n@@\n-old\n+a "new" line {cue("done", 3)}\n*** End Patch\n'


@pytest.fixture(scope="module")
def clients():
    folder = shutil.copytree(ROOT / "tests/full/clients", ROOT / "target/clients", dirs_exist_ok=True)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=folder, check=True)
    return folder


def run_client(command, home, **env):
    env |= {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1"}
    result = subprocess.run(command, cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def recipe(name):
    """Returns the contents that the manual gives for the file with this name."""
    manual = (ROOT / "docs/agents.md").read_text()
    return textwrap.dedent(re.search(rf"`[^`]*{re.escape(name)}`:\n\n((?:    .*\n|\n)+)", manual)[1])


def test_codex_edits_a_file_with_its_own_apply_patch(clients, tmp_path):
    scripts = {"edit": scripted.hermes([("apply_patch", {"input": PATCH})]), "done": "The note has been changed."}
    for folder in ("model", "home/.codex"):
        (tmp_path / folder).mkdir(parents=True)
    home = tmp_path / "home"
    model = scripted.build(tmp_path / "model", "qwen3", scripts)
    (home / "note.txt").write_text("old\n")
    with Server("--served-model-name", "NAME", model=model) as server:
        quiet = "[analytics]\nenabled = false\n[feedback]\nenabled = false\n[features]\nplugins = false\napps = false\n"
        config = recipe("config.toml").replace("http://127.0.0.1:8000", server.url)
        (home / ".codex/config.toml").write_text(f"check_for_update_on_startup = false\n{config}\n{quiet}")
        (home / ".codex/models.json").write_text(recipe("models.json"))
        flags = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
        said = run_client([clients / "node_modules/.bin/codex", "exec", *flags, cue("edit")], home)
    assert said.strip() == scripts["done"]
    assert (home / "note.txt").read_text() == f'a "new" line {cue("done", 3)}\n'


def test_the_ai_sdk_gets_through_a_tool_loop_and_a_second_turn(clients, tmp_path):
    with Server("--served-model-name", "actor", model=scripted.build(tmp_path, "qwen3")) as server:
        said = json.loads(run_client(["node", clients / "vercel.js", f"{server.url}/v1"], tmp_path))
    assert said == {"asked": [arguments for _, arguments in CALLS], "answer": ANSWER, "report": REPORT}


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")])
def test_litellm_recognises_an_overflow(server, tmp_path, provider, path):
    program = f"""
import litellm
litellm.telemetry = False
try:
    messages = [{{"role": "user", "content": "word " * 3000}}]
    litellm.completion("{provider}/qwen3-tiny", messages, api_base="{server.url}{path}", api_key="none")
except litellm.ContextWindowExceededError:
    print("overflow")
"""
    assert "overflow" in run_client([sys.executable, "-c", program], tmp_path, LITELLM_LOCAL_MODEL_COST_MAP="True")
