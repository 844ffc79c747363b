"""The completions route: input forms, sampling fields, text, log-probabilities and streams."""

import math

import pytest

from support.harness import CHAT, COMPLETIONS

EOS = 990
OTHER_EOS = 988
THINK = 1012
NO_TEXT = 1020


def forcing(ids):
    """Returns fields that make the model say `ids` in order: each id has the highest bias until it has been used."""
    assert len(set(ids)) == len(ids) <= 5
    bias = {token: 100 - 18 * index for index, token in enumerate(ids)}
    return {"prompt": [THINK + 1], "logit_bias": bias, "repetition_penalty": 100, "max_tokens": len(ids)}


def whole_and_streamed(server, **fields):
    """Returns the whole choice and the streamed texts, which must add up to it."""
    body = {"temperature": 0, "return_token_ids": True} | fields
    (whole,) = server.post(COMPLETIONS, body)["choices"]
    chunks = [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, body)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert [token for chunk in chunks for token in chunk["token_ids"]] == whole["token_ids"]
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["finish_reason"]]
    for key, values in (whole["logprobs"] or {}).items():
        assert [value for chunk in chunks for value in chunk["logprobs"][key]] == values
    return whole, [chunk["text"] for chunk in chunks]


def test_the_bodies_that_existing_scripts_send(server):
    reply = server.post(COMPLETIONS, {"prompt": "Huawei is", "max_tokens": 32, "temperature": 0.0})
    assert (reply["object"], reply["model"]) == ("text_completion", "qwen3-tiny")
    assert reply["usage"]["completion_tokens"] == 32
    chunks = server.stream(COMPLETIONS, {"prompt": "Huawei is", "max_tokens": 32, "stream": True})
    assert chunks[-1]["choices"][0]["finish_reason"] in ("length", "stop")
    reply = server.post(CHAT, {"messages": [{"role": "user", "content": "What is 1+1?"}], "max_tokens": 32})
    assert reply["choices"][0]["message"]["role"] == "assistant"


def test_nulls_and_unknown_fields_change_nothing(server):
    nulls = dict.fromkeys(["model", "top_k", "seed", "stop", "n", "logprobs", "stream", "stream_options", "suffix"])
    assert server.complete("a", **nulls, user="me", novelty={}) == server.complete("a")


def test_a_batch_gives_each_prompt_its_own_answer(server, tokenizer):
    texts = ["one", "two words", "中文"]
    ids = [tokenizer.encode(text).ids for text in texts]
    fields = {"max_tokens": 9, "temperature": 1, "seed": 3, "ignore_eos": True}
    expected = [server.complete(text, **fields)["text"] for text in texts]
    for batch in (texts, ids):
        reply = server.post(COMPLETIONS, {"prompt": batch} | fields)
        assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(expected))
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (sum(map(len, ids)), 27)
        chunks = [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, {"prompt": batch} | fields)]
        assert ["".join(c["text"] for c in chunks if c["index"] == index) for index in range(3)] == expected


def test_the_text_is_the_tokenizers_decoding(server, tokenizer):
    for seed in range(5):
        whole, _ = whole_and_streamed(server, prompt="a", temperature=5, top_k=0, top_p=1, seed=seed, max_tokens=60)
        assert whole["text"] == tokenizer.decode(whole["token_ids"])


def test_a_character_across_tokens_arrives_whole(server, tokenizer):
    ids = tokenizer.encode("😀").ids
    whole, texts = whole_and_streamed(server, **forcing(ids), logprobs=1)
    assert texts == ["", "", "", "😀"]
    assert whole["logprobs"]["tokens"][0] == "bytes:\\xf0"


def test_no_part_of_a_stop_string_is_sent(server, tokenizer):
    fields = forcing([tokenizer.token_to_id(letter) for letter in "ADEFZ"])
    whole, texts = whole_and_streamed(server, **fields, stop=["DEF", "never"])
    assert (texts, whole["finish_reason"]) == (["A", "", "", ""], "stop")
    assert whole_and_streamed(server, **fields, stop="DEF", include_stop_str_in_output=True)[0]["text"] == "ADEF"
    assert whole_and_streamed(server, **fields, stop=["DEX", "Z!"])[1] == ["A", "", "", "DEF", "Z"]
    assert whole_and_streamed(server, **fields, stop=["D", "F"], min_tokens=2)[0]["text"] == "ADE"


@pytest.mark.parametrize("eos", [EOS, OTHER_EOS])
def test_either_end_token_stops_unless_ignored_or_early(server, eos):
    fields = {"logit_bias": {eos: 100}, "max_tokens": 6}
    choice = server.complete("a", **fields)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [eos], "stop")
    choice = server.complete("a", **fields, ignore_eos=True)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [eos] * 6, "length")
    assert server.complete("a", **fields, min_tokens=3)["token_ids"].index(eos) == 3


def test_stop_token_ids_end_the_text_even_when_eos_is_ignored(server, tokenizer):
    ids = [tokenizer.token_to_id(letter) for letter in "ABC"]
    choice = server.complete(**forcing(ids), stop_token_ids=[ids[1]], ignore_eos=True)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("A", ids[:2], "stop")


def test_special_tokens_are_skipped_but_markers_are_not(server):
    fields = forcing([989, THINK, NO_TEXT])
    assert server.complete(**fields)["text"] == "<think>"
    assert server.complete(**fields, skip_special_tokens=False)["text"] == "<|im_start|><think>"


def test_filters_that_leave_one_token_are_greedy(server):
    greedy = server.complete("a", max_tokens=20)["token_ids"]
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-30}):
        assert server.complete("a", max_tokens=20, **{"temperature": 2} | narrow)["token_ids"] == greedy


def test_a_seed_repeats_and_no_seed_does_not(server):
    def sample(seed):
        return tuple(server.complete("a", temperature=2, seed=seed, max_tokens=40, ignore_eos=True)["token_ids"])

    assert sample(-1) == sample(-1)
    assert len({sample(seed) for seed in (0, 1, 2**63, None, None)}) == 5


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 2}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_penalties_reduce_repeats(server, penalty):
    plain, penalised = (server.complete([138], max_tokens=32, **fields)["token_ids"] for fields in ({}, penalty))
    assert len(set(penalised)) > len(set(plain))


def test_logprobs_list_the_best_and_the_chosen(server):
    logprobs = server.complete("a", logprobs=5, max_tokens=1, logit_bias={NO_TEXT: 100})["logprobs"]
    (top,) = logprobs["top_logprobs"]
    assert len(top) == 6 and top[f"token_id:{NO_TEXT}"] == logprobs["token_logprobs"][0]
    assert list(top.values()) == sorted(top.values(), reverse=True)
    assert sum(map(math.exp, top.values())) < 1


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_whatever_the_cache_holds(server, tokenizer, max_tokens):
    text = f"{max_tokens} the quick brown fox, 中文 " * 12
    count = len(tokenizer.encode(text).ids)
    first, _ = whole_and_streamed(server, prompt=text, echo=True, logprobs=1, max_tokens=max_tokens)
    assert server.complete(text, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    again = server.complete(first["prompt_token_ids"], echo=True, logprobs=1, max_tokens=max_tokens)
    logprobs = first["logprobs"]
    assert (again["text"], again["logprobs"]) == (first["text"], logprobs)
    assert first["text"].startswith(text) and first["finish_reason"] == "length"
    assert again["usage"]["completion_tokens"] == max_tokens
    assert [value is None for value in logprobs["token_logprobs"]] == [True] + [False] * (count - 1 + max_tokens)
    assert logprobs["top_logprobs"][0] is None
    for token, offset in zip(logprobs["tokens"][:count], logprobs["text_offset"], strict=False):
        assert token.startswith("bytes:") or text[offset:].startswith(token)


def test_a_stop_string_in_the_echoed_prompt_does_not_count(server):
    choice = server.complete("Question: why", echo=True, stop="Question:", max_tokens=2)
    assert choice["text"].startswith("Question: why") and choice["finish_reason"] == "length"


def test_max_tokens_is_a_ceiling(server):
    assert server.complete("a", ignore_eos=True)["usage"]["completion_tokens"] == 256
    choice = server.complete([5] * 2040, max_tokens=2**63, ignore_eos=True)
    assert (choice["usage"]["total_tokens"], choice["finish_reason"]) == (2048, "length")
    assert server.complete([5] * 2048, max_tokens=0)["text"] == ""


def test_usage_is_streamed_only_when_asked_for(server):
    body = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
    for options in (None, {}, {"include_usage": False}):
        chunks = server.stream(COMPLETIONS, body | {"stream_options": options})
        assert [(len(chunk["choices"]), chunk.get("usage")) for chunk in chunks] == [(1, None)] * 3
    *chunks, last = server.stream(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert (len(chunks), last["choices"], last["usage"]) == (3, [], server.post(COMPLETIONS, body)["usage"])
