import os
import shutil

import anthropic
import openai
import pytest
from tokenizers import Tokenizer

from support import deepseek, scripted
from support.harness import SMOLLM2, TINY, Server

SERVER_VARIABLES = ("PYPTO_", "PTO_", "PTO2_", "VLLM_", "OTEL_", "TASK_DEVICE", "TASKQUEUE_", "ASCEND_RT_VISIBLE")


@pytest.fixture(scope="session", autouse=True)
def own_environment():
    """Hides the developer's variables that would change a server, or make it warn."""
    for name in os.environ.keys() - {"PYPTO_SERVING_BIN", "PYPTO_CACHE"}:
        if name.startswith(SERVER_VARIABLES):
            del os.environ[name]


@pytest.fixture(scope="session")
def server():
    """A server of qwen3-tiny, for tests that leave it as they found it."""
    with Server("--max-model-len", 2048) as running:
        yield running


@pytest.fixture(scope="session")
def smollm2():
    """A server of a real model, downloaded as a user's would be."""
    with Server(model=SMOLLM2) as running:
        yield running


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.from_file(str(TINY / "tokenizer.json"))


@pytest.fixture(scope="session", params=scripted.DIALECTS)
def actor(request, tmp_path_factory):
    """A server whose model says the texts of support/scripted.py, in each dialect."""
    model = scripted.build(tmp_path_factory.mktemp("actor"), request.param)
    with Server("--served-model-name", "actor", "--max-model-len", 4096, model=model) as running:
        yield running


@pytest.fixture
def openai_client(actor, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with openai.OpenAI(base_url=f"{actor.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(actor, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with anthropic.Anthropic(base_url=actor.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def deepseek_w8a8(tmp_path_factory):
    """The folder of deepseek-v4-tiny converted to W8A8, with its expected values."""
    folder = tmp_path_factory.mktemp("converted") / "deepseek-v4-tiny-w8a8"
    deepseek.convert(folder)
    shutil.copy(deepseek.W8A8_EXPECTED, folder)
    return folder
