"""What generation_config.json says is honoured, or refused by name."""

import json

import pytest

from support import checkpoints
from support.harness import COMPLETIONS, Server, refusal, run

PROMPT = [138, 7, 500]


def configured(folder, **settings):
    model = checkpoints.copy(folder)
    checkpoints.edit_json(model / "generation_config.json", **settings)
    return model


@pytest.fixture(scope="module")
def plain(server):
    return server.complete(PROMPT, max_tokens=12)


def test_suppressed_tokens_and_bad_words(tmp_path, server, plain):
    first = plain["token_ids"][0]
    without_first = server.complete(PROMPT, max_tokens=12, logit_bias={first: -100})["token_ids"]
    model = configured(tmp_path, suppress_tokens=[first, 10**6], bad_words_ids=[without_first[1:3]])
    with Server(model=model) as limited:
        tokens = limited.complete(PROMPT, max_tokens=12)["token_ids"]
    assert tokens[:2] == without_first[:2] and tokens[2] != without_first[2] and first not in tokens


def test_stop_strings_hold_beside_a_requests_own(tmp_path, plain):
    stop = plain["text"][-4:]
    with Server(model=configured(tmp_path, stop_strings=stop)) as limited:
        choice = limited.complete(PROMPT, max_tokens=12, stop=["never"])
    assert (choice["text"], choice["finish_reason"]) == (plain["text"].partition(stop)[0], "stop")


@pytest.mark.parametrize("settings", [{"max_new_tokens": 4}, {"max_length": 7}])
def test_a_length_is_a_default(tmp_path, settings):
    model = configured(tmp_path, **settings)
    with Server(model=model) as limited:
        assert [len(limited.complete(PROMPT, max_tokens=most)["token_ids"]) for most in (None, 9)] == [4, 9]
        if "max_length" in settings:
            assert "max_length" in limited.error(COMPLETIONS, {"prompt": PROMPT * 3})["message"]
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": PROMPT}))
    run("generate", "--model", model, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", check=True)
    assert len(json.loads((tmp_path / "out.jsonl").read_text())["token_ids"]) == 4


def test_other_keys_are_refused_unless_the_file_is_set_aside(tmp_path, plain):
    model = configured(tmp_path, no_repeat_ngram_size=2, num_beams=4, suppress_tokens=plain["token_ids"])
    message = refusal("--model", model, "--port", 0)
    assert "no_repeat_ngram_size, num_beams" in message and "--generation-config vllm" in message
    with Server("--generation-config", "vllm", model=model) as aside:
        assert aside.complete(PROMPT, max_tokens=12)["token_ids"] == plain["token_ids"]


def test_the_values_that_transformers_saves_by_default_change_nothing(tmp_path, plain):
    neutral = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "max_length": 20, "forced_eos_token_id": None}
    with Server(model=configured(tmp_path, **neutral, length_penalty=2, use_cache=True)) as same:
        tokens = same.complete(PROMPT, ignore_eos=True)["token_ids"]
    assert tokens[:12] == plain["token_ids"] and len(tokens) == 256
