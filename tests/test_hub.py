"""Hugging Face ids, against a hub on loopback that serves qwen3-tiny."""

import hashlib
import os
import pty
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import checkpoints
from harness import BINARY, TINY, Server, refusal, run

COMMIT = "1" * 40
GENERATE = ["--prompt", "a", "--max-new-tokens", "2"]


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path.partition("/resolve/")
        file = self.server.model / rest.partition("/")[2]
        found = repository == "/org/tiny" and file.is_file()
        data = file.read_bytes() if found else b""
        self.send_response(403 if file.name in self.server.forbidden else 200 if found else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.server.downloads.append((self.path.rpartition("/")[2], self.headers["Authorization"]))
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.model, server.downloads, server.forbidden = TINY, [], set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "secret",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def dead_end():
    """A port of ours that refuses connections, until it is told to listen and never answer."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port, {"HF_ENDPOINT": f"http://127.0.0.1:{port.getsockname()[1]}"}


def test_a_model_is_downloaded_once_into_the_standard_cache(hub, tmp_path, dead_end):
    result = run("--model", "org/tiny", *GENERATE, env=hub.env)
    assert result.returncode == 0 and "Downloading model-00002-of-00002.safetensors: 100%" in result.stderr
    cached = tmp_path / "cache/models--org--tiny"
    assert (cached / "refs/main").read_text().strip() == COMMIT
    needed = {file.name for file in TINY.iterdir()} - {"expected.json"}
    assert {file.name for file in (cached / "snapshots" / COMMIT).iterdir()} == needed

    for change in ({}, {"HF_HUB_OFFLINE": "1"}, dead_end[1]):
        assert run("--model", "org/tiny", *GENERATE, env=hub.env | change).returncode == 0
    assert sorted(hub.downloads) == [(name, "Bearer secret") for name in sorted(needed)]


def test_a_named_template_is_downloaded(hub, tmp_path):
    hub.model = checkpoints.copy(tmp_path)
    (hub.model / "additional_chat_templates").mkdir()
    (hub.model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].function.name }}!")
    with Server(model="org/tiny", env=hub.env) as server:
        assert server.prompt([{"role": "user", "content": "a"}], tools=[{"function": {"name": "f"}}]) == "f!"


def test_a_failed_download_names_the_file_and_goes_on_next_time(hub):
    hub.forbidden.add("model-00002-of-00002.safetensors")
    result = run("--model", "org/tiny", *GENERATE, env=hub.env)
    assert result.returncode == 1 and "cannot download org/tiny: model-00002" in result.stderr
    hub.forbidden.clear()
    assert run("--model", "org/tiny", *GENERATE, env=hub.env).returncode == 0
    assert len(hub.downloads) == len(set(hub.downloads))


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.model = checkpoints.copy(tmp_path / "a", model_type="mamba")
    assert "mamba" in refusal("--model", "org/tiny", *GENERATE, env=hub.env)
    hub.model = checkpoints.copy(tmp_path / "b")
    (hub.model / "tokenizer.json").unlink()
    env = hub.env | {"HF_HUB_CACHE": str(tmp_path / "other")}
    assert "no tokenizer.json" in refusal("--model", "org/tiny", *GENERATE, env=env)
    assert {name for name, _ in hub.downloads} == {"config.json"}


def test_a_mistyped_folder_fails_without_asking_the_hub(hub, tmp_path, dead_end):
    port, env = dead_end
    port.listen()
    (tmp_path / "models").mkdir()
    for model in ("tiny", "./org/tiny", "models/tiny", "a/b/c", "~/tiny", tmp_path / "tiny"):
        assert f"{model} does not exist" in refusal("--model", model, *GENERATE, env=hub.env | env, cwd=tmp_path)
    assert "is a file" in refusal("--model", TINY / "config.json", *GENERATE)


def test_an_id_that_cannot_be_had_is_refused(hub, dead_end):
    port, env = dead_end
    for change in ({}, {"HF_HUB_OFFLINE": "1"}, env):
        assert "org/typo is neither a folder" in refusal("--model", "org/typo", *GENERATE, env=hub.env | change)
    port.listen()
    env["HF_HUB_ETAG_TIMEOUT"] = "1"
    assert "did not answer in 1s" in refusal("--model", "org/typo", *GENERATE, env=hub.env | env)


def test_a_terminal_gets_bars(hub):
    screen, terminal = pty.openpty()
    env = os.environ | hub.env | {"TERM": "xterm"}
    with (
        subprocess.Popen([BINARY, "--model", "org/tiny", *GENERATE], stderr=terminal, env=env),
        open(screen, "rb") as file,
    ):
        os.close(terminal)
        shown = b""
        while b"Engine loop started" not in shown:
            shown += file.read1()
    assert any(
        line.startswith("Loading weights") and "░" in line
        for line in shown.decode().replace("\x1b[2K", "\n").splitlines()
    )
