"""The request fields of vLLM, SGLang and Anthropic that change an answer."""

import json
import re

import pytest

from support import scripted
from support.harness import CHAT, COMPLETIONS, TINY, Server
from support.scripted import ANSWER, THOUGHT, cue, saying

PROMPT = [138, 7, 500, 41, 900, 12]
MESSAGES = "/v1/messages"


def test_bad_words_are_never_completed(server, tokenizer):
    ids = tokenizer.encode(" the").ids
    fields = {"logit_bias": {ids[0]: 100}, "max_tokens": 3}
    assert server.complete("a", **fields)["text"] == " the the the"
    assert " the" not in server.complete("a", bad_words=["the"], **fields)["text"]
    twice = server.complete("a", bad_words=["the the"], **fields)["token_ids"]
    assert twice[0] == twice[2] == ids[0] != twice[1]


def test_allowed_token_ids(server):
    assert set(server.complete(PROMPT, allowed_token_ids=[5, 9], temperature=50, seed=1)["token_ids"]) == {5, 9}


def test_prompt_logprobs_are_the_scores_of_an_echo(server):
    echoed = server.complete(PROMPT, echo=True, logprobs=2, max_tokens=0, return_tokens_as_token_ids=True)["logprobs"]
    choice = server.complete(PROMPT, prompt_logprobs=2, logprobs=0, max_tokens=1)
    assert choice["prompt_logprobs"][0] is None and len(choice["logprobs"]["top_logprobs"][0]) == 1
    for token, scores, best in list(zip(PROMPT, choice["prompt_logprobs"], echoed["top_logprobs"], strict=True))[1:]:
        assert {f"token_id:{key}": entry["logprob"] for key, entry in scores.items()} == best
        ranks = [entry["rank"] for entry in sorted(scores.values(), key=lambda entry: -entry["logprob"])]
        assert ranks[:2] == [1, 2] and ranks == sorted(set(ranks)) and next(iter(scores)) == str(token)
    reply = server.post(CHAT, {"messages": saying("a"), "prompt_logprobs": 0, "max_tokens": 1})
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"] and reply["choices"][0]["logprobs"] is None
    assert (
        server.error(COMPLETIONS, {"prompt": "a", "prompt_logprobs": 1, "stream": True})["param"] == "prompt_logprobs"
    )


def test_truncation(server):
    def kept(prompt, **fields):
        return server.complete(prompt, max_tokens=8, **fields)["prompt_token_ids"]

    assert kept(PROMPT, truncate_prompt_tokens=2) == PROMPT[-2:]
    assert kept(PROMPT, truncate_prompt_tokens=2, truncation_side="right") == PROMPT[:2]
    assert kept(PROMPT, truncate_prompt_tokens=99) == PROMPT
    assert len(kept("中 " * 9000, truncate_prompt_tokens=-1)) == 2048 - 8


def test_sglangs_names(server):
    assert re.fullmatch("[ab]{3}", server.complete("a", regex="[ab]{3}")["text"])
    assert server.complete("a", ebnf='root ::= "yes"')["text"] == "yes"
    assert server.complete("a", json_schema=json.dumps({"const": 7}))["text"] == "7"
    assert server.complete("a", regex="abc", stop="b", no_stop_trim=True)["text"] == "ab"


@pytest.mark.parametrize(
    "budget", [{"thinking_token_budget": 4}, {"thinking": {"type": "enabled", "budget_tokens": 4}}], ids=str
)
def test_a_thinking_budget_closes_the_thinking_and_the_answer_follows(actor, budget):
    def message(**fields):
        choice = actor.chat(saying("answer"), enable_thinking=True, structured_outputs={"choice": [ANSWER]}, **fields)
        return choice["message"]

    cut = message(**budget)
    assert cut["content"] == ANSWER and THOUGHT.startswith(cut["reasoning"]) and 0 < len(cut["reasoning"]) <= 20
    assert message(thinking_token_budget=500)["reasoning"] == THOUGHT


def test_a_special_token_as_a_stop_string(tmp_path):
    scripts = {"runs on": ["That is all.\n", "<|im_start|>", "user and so on"]}
    with Server(model=scripted.build(tmp_path, "qwen3", scripts)) as server:
        for stop, expected in [
            ("<|im_start|>", "That is all.\n"),
            ("\n<|im_start|>user", "That is all."),
            ("<|im_start|>system", "That is all.\nuser and so on"),
        ]:
            assert server.chat(saying("runs on"), stop=[stop])["message"]["content"] == expected
            assert server.complete(cue("runs on"), stop=[stop])["text"] == expected


def test_an_overflow_is_told_in_the_words_that_clients_look_for(server):
    body = {"messages": [{"role": "user", "content": "中 " * 900}], "max_tokens": 1}
    assert re.search(r"This model's maximum context length is 2048 tokens", server.error(CHAT, body)["message"])
    assert re.match(r"prompt is too long: \d+ tokens > \d+ maximum", server.error(MESSAGES, body)["message"])


def test_messages_tells_a_full_context_from_max_tokens():
    with Server("--max-model-len", 64) as server:
        body = {"messages": saying("a"), "ignore_eos": True}
        replies = [server.post(MESSAGES, body | {"max_tokens": most}) for most in (0, 3, 64)]
    assert [reply["stop_reason"] for reply in replies] == ["max_tokens", "max_tokens", "model_context_window_exceeded"]
    assert (replies[0]["content"], replies[0]["usage"]["output_tokens"]) == ([], 0)


def test_omitted_thinking_is_not_sent_and_comes_back_to_the_model(anthropic_client):
    tools = [{"name": "weather", "input_schema": scripted.SCHEMA}]

    def turn(display):
        fields = {"model": "actor", "tools": tools, "thinking": {"type": "adaptive", "display": display}}
        with anthropic_client.messages.stream(**fields, messages=saying("calls"), max_tokens=999) as stream:
            content = stream.get_final_message().content
        results = [{"type": "tool_result", "tool_use_id": block.id} for block in content[1:]]
        history = [*saying("calls"), {"role": "assistant", "content": content}, {"role": "user", "content": results}]
        return content[0].thinking, anthropic_client.messages.count_tokens(**fields, messages=history).input_tokens

    (shown, count) = turn("summarized")
    omitted = turn("omitted")
    assert (shown, omitted) == (THOUGHT, ("", count))


def test_thinking_between_tools_does_not_start_with_thinking(server):
    def count(kind):
        return server.post(f"{MESSAGES}/count_tokens", {"messages": saying("a"), "thinking": {"type": kind}})

    assert count("between_tools") == count("disabled") != count("adaptive")


def test_a_model_answers_to_what_it_was_started_with(server, smollm2):
    for served, name in [(server, str(TINY)), (smollm2, "HuggingFaceTB/SmolLM2-135M-Instruct")]:
        for asked in (name, name.rpartition("/")[2]):
            assert served.post(COMPLETIONS, {"model": asked, "prompt": "a", "max_tokens": 1})["model"] == asked
            assert served.call(f"/v1/models/{asked}")[0] == 200
