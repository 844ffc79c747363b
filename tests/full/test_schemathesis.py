"""No request that can be made up from /openapi.json, valid or not, gets a 5xx or an answer outside its schema."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.harness import Server


@pytest.mark.timeout(3000)
def test_no_request_is_a_server_error(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Without this hook, nearly every request would be refused for its made-up model name.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_load_schema(context, document):\n"
        "    for methods in document['paths'].values():\n"
        "        for content in methods.get('post', {}).get('requestBody', {}).get('content', {}).values():\n"
        "            del content['schema']['properties']['model']\n"
    )
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")
    with Server("--max-model-len", 256, "--max-new-tokens", 4) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--suppress-health-check", "all"]
        subprocess.run([*command, "--max-examples", "100", "--request-timeout", "240"], check=True, cwd=tmp_path)
        assert "panicked" not in server.log() and server.ranks()[0]["restarts"] == 0
        assert server.metric("generation_tokens_total") > 0
