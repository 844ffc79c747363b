import pytest
from tokenizers import Tokenizer

from harness import SMOLLM2, TINY, Server


@pytest.fixture(scope="session")
def server():
    """qwen3-tiny, for tests that leave it as they found it."""
    with Server("--max-model-len", 2048) as running:
        yield running


@pytest.fixture(scope="session")
def smollm2():
    """A real model, downloaded as a user's would be."""
    with Server(model=SMOLLM2) as running:
        yield running


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.from_file(str(TINY / "tokenizer.json"))
