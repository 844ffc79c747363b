"""PyPTO bundles for the stand-in runtime, and servers that run them."""

import contextlib
import json
import subprocess

from support.harness import ROOT, TINY, Server, refusal, run

SMALL_CARD = {"STANDIN_MEMORY_GB": "0.05", "ASCEND_PROCESS_LOG_PATH": str(ROOT / "target/standin/log")}


def make_bundle(folder, model=TINY, **constants):
    settings = [f"{name}={value}" for name, value in constants.items()]
    subprocess.run([ROOT / "scripts/standin-bundle.sh", model, folder / "bundle", *settings], check=True)
    return folder / "bundle"


@contextlib.contextmanager
def editing(bundle):
    path = bundle / "bundle.json"
    manifest = json.loads(path.read_text())
    yield manifest
    path.write_text(json.dumps(manifest))


def serve(bundle, *args, model=TINY, env=None):
    return Server("--backend", "npu", "--pypto-bundle", bundle, *args, model=model, env=SMALL_CARD | (env or {}))


def generate(bundle, *args, env=None):
    flags = ["--model", TINY, "--prompt", "Hello", "--max-new-tokens", 2, "--pypto-bundle", bundle]
    return run(*flags, *args, env=SMALL_CARD | (env or {}))


def refusal_of(bundle, *args, model=TINY, env=None):
    flags = ["--model", model, "--prompt", "Hello", "--backend", "npu", "--pypto-bundle", bundle]
    return refusal(*flags, *args, env=SMALL_CARD | (env or {}))


class Calls:
    """The stand-in's record of what it was asked to do."""

    def __init__(self, folder):
        self.path = folder / "calls.jsonl"
        self.env = {"STANDIN_SIMPLER_LOG": str(self.path)}

    def all(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    @contextlib.contextmanager
    def during(self):
        """Yields a list that holds the calls made during the block, once the block has ended."""
        made = []
        before = len(self.all())
        yield made
        made += self.all()[before:]
