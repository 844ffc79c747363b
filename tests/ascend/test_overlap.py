"""On the stand-in for CANN, each step is queued before the host waits for the last, and no answer changes by that."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import checkpoints, standin
from support.checkpoints import like_qwen3_14b
from support.harness import COMPLETIONS, TINY, events

SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 3}
WAIT = "aclrtSynchronizeEventWithTimeout"


def calls_before_waits(server, logs, **fields):
    """Returns the calls before each wait for tokens, in a request that finds all its graphs captured."""
    for _ in range(2):
        for log in logs:
            log.write_text("")
        server.complete([1, 2, 3], max_tokens=6, ignore_eos=True, **fields)
    return [part.split() for part in logs[0].read_text().split(WAIT)[:-1]]


def is_attention(call):
    return re.fullmatch(r"aclnnFusedInferAttentionScoreV\d", call) is not None


@pytest.mark.parametrize(
    ("flags", "passes"),
    [("", [2, 1, 1, 1, 1, 0]), ("--enforce-eager", [2, 1, 1, 1, 1, 0]), ("--no-async-scheduling", [1] * 6)],
)
def test_the_next_pass_is_queued_before_the_wait_for_tokens(tmp_path, flags, passes):
    log = tmp_path / "calls-0"
    model = like_qwen3_14b(tmp_path, layers=1, heads=5)
    small = ["--max-num-seqs", 2, "--max-num-batched-tokens", 8]
    with standin.server(*small, *flags.split(), model=model, STANDIN_CALL_LOG=tmp_path / "calls-%d") as server:
        for fields in (SAMPLED, {"logprobs": 2, "min_tokens": 6, "bad_words": ["a"]}):
            parts = calls_before_waits(server, [log], **fields)
            assert [sum(map(is_attention, part)) for part in parts] == passes


def test_what_a_sampled_step_costs_on_eight_cards(tmp_path):
    layers = 2
    logs = [tmp_path / "calls-0", tmp_path / "reads-0"]
    settings = {"STANDIN_CALL_LOG": tmp_path / "calls-%d", "STANDIN_READ_LOG": tmp_path / "reads-%d"}
    small = ["--max-num-seqs", 1, "--max-num-batched-tokens", 4]
    with standin.server("--tp", 8, *small, model=like_qwen3_14b(tmp_path, layers), **settings) as server:
        steady = calls_before_waits(server, logs, **SAMPLED, logprobs=20)[2:-1]
    assert steady == [steady[0]] * 3
    operators = [call for call in steady[0] if call.startswith(("aclnn", "Hccl")) and "GetWorkspaceSize" not in call]
    assert len(operators) == layers and all(map(is_attention, operators))
    # A layer's update is 5 calls, and 20 that make and destroy descriptors on the host. The wait is one of the others.
    assert len(steady[0]) + 1 == 25 * layers + 9
    assert [call for call in steady[0] if re.search("Malloc|Free|CreateEvent|Synchronize|aclrtMemcpy$", call)] == []
    reads = [int(size) for size in logs[1].read_text().split()]
    assert len(reads) == 6 and max(reads) < 1024


REQUESTS = [
    {},
    SAMPLED,
    SAMPLED | {"min_p": 0.1, "logprobs": 3, "n": 2},
    {"temperature": 1, "seed": 4, "allowed_token_ids": [5, 6, 7], "stop_token_ids": [7], "min_tokens": 5},
    {"temperature": 1, "seed": 5, "allowed_token_ids": [8, 9, 10], "stop_token_ids": [9]},
    SAMPLED | {"bad_words": ["e", " the"], "max_tokens": 1},
    SAMPLED | {"structured_outputs": {"regex": "[0-9]{5}x"}, "ignore_eos": False},
    SAMPLED | {"repetition_penalty": 1.5, "max_tokens": 6},
    {"logit_bias": {"3": 4}, "max_tokens": 3},
    SAMPLED | {"echo": True, "logprobs": 1, "max_tokens": 4},
]


def mixed_load(server):
    """Sends all the requests at once, beside some that their clients abandon. Returns the tokens and finish reasons."""

    def complete(prompt, fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
        reply = server.post(COMPLETIONS, body | fields)
        return [(choice["token_ids"], choice["finish_reason"]) for choice in reply["choices"]]

    def answer(index):
        return complete([(7 * index + place) % 900 for place in range(3 + 4 * index)], REQUESTS[index])

    def abandon():
        body = {"prompt": [1], "max_tokens": 60, "ignore_eos": True, "stream": True}
        with contextlib.closing(server.send(COMPLETIONS, body)) as connection:
            next(events(connection.getresponse()))

    with ThreadPoolExecutor(len(REQUESTS) + 2) as pool:
        abandoned = [pool.submit(abandon) for _ in range(2)]
        answers = list(pool.map(answer, range(len(REQUESTS))))
    for client in abandoned:
        client.result()
    server.wait_open(0)
    # The order of arrival decides whether those were preempted. These four come together, and need eight pages.
    return [*answers, complete([[index, 1, 2] for index in range(4)], SAMPLED | {"max_tokens": 28})]


# Sequences outgrow these pages, so some are preempted.
TIGHT = ["--max-num-seqs", 4, "--max-num-batched-tokens", 16, "--block-size", 16, "--num-kv-blocks", 6]
TIGHT += ["--max-model-len", 64]


@pytest.fixture(scope="module")
def from_the_host():
    """The answers of one card whose steps go one at a time, and are sampled on the host."""
    with standin.server(*TIGHT, "--no-async-scheduling", "--npu-unfused", "sampling") as server:
        return mixed_load(server)


def test_overlapped_steps_give_the_tokens_of_the_hosts_sampler(from_the_host):
    assert {reason for choices in from_the_host for _, reason in choices} == {"stop", "length"}
    with standin.server(*TIGHT) as server:
        assert mixed_load(server) == from_the_host
        assert server.total("num_preemptions") > 0 and server.ranks()[0]["restarts"] == 0


def test_drafts_are_verified_on_the_card_with_the_same_tokens(from_the_host):
    drafts = json.dumps({"method": "ngram", "prompt_lookup_min": 1})
    with standin.server(*TIGHT, "--speculative-config", drafts) as server:
        assert mixed_load(server) == from_the_host
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0


def test_two_cards_give_the_same_tokens_with_overlap_and_after_a_fault(tmp_path):
    with standin.server(*TIGHT, "--tp", 2, "--no-async-scheduling") as server:
        expected = mixed_load(server)
    trigger = tmp_path / "trigger"
    with standin.server(*TIGHT, "--tp", 2, STANDIN_FAULT=f"kernel,card=1,nth=1500,when={trigger},once") as server:
        assert mixed_load(server) == expected
        assert server.ranks()[0]["restarts"] == 0
        trigger.touch()
        assert mixed_load(server) == expected
        assert not trigger.exists()
        server.wait_recovered(1)


def test_a_request_fails_alone_when_its_pending_token_gives_nan_or_its_lists_leave_none(tmp_path):
    with standin.server("--max-num-seqs", 2, model=checkpoints.with_nan_embedding(tmp_path, 7)) as server:
        sound = {"max_tokens": 12, "allowed_token_ids": [20, 21, 22]} | SAMPLED
        expected = server.complete([138], **sound)["token_ids"]
        with ThreadPoolExecutor(1) as pool:
            beside = pool.submit(server.complete, [138], **sound)
            status, reply = server.call(COMPLETIONS, {"prompt": [138], "allowed_token_ids": [7], "max_tokens": 9})
        assert status == 500 and "NaN" in reply["error"]["message"] and beside.result()["token_ids"] == expected
        body = {"prompt": [138], "allowed_token_ids": [20], "structured_outputs": {"regex": "a+"}}
        assert "leave no token" in server.call(COMPLETIONS, body)[1]["error"]["message"]
        assert server.ranks()[0]["restarts"] == 0


def test_only_the_first_card_needs_to_know_that_thinking_is_cut_short(tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text(
        json.loads((TINY / "tokenizer_config.json").read_text())["chat_template"] + "{{ '<think>\\n' }}"
    )
    with standin.server("--tp", 2, "--max-num-seqs", 1, "--chat-template", template) as server:
        fields = {"max_tokens": 12, "ignore_eos": True, "allowed_token_ids": [64], "return_token_ids": True}
        message = server.chat([{"role": "user", "content": "Hi"}], thinking_token_budget=4, **fields)["message"]
    assert message["reasoning"].startswith("aaaa") and "aaaaa" not in message["reasoning"]
    assert set(message["content"]) == {"a"}


@pytest.mark.full
def test_more_sequences_than_one_call_draws():
    def tokens(*flags):
        with standin.server(
            "--max-num-seqs", 300, "--max-num-batched-tokens", 600, "--block-size", 16, *flags
        ) as server:
            body = {"prompt": [[index, 1] for index in range(300)], "max_tokens": 4, "return_token_ids": True}
            return [choice["token_ids"] for choice in server.post(COMPLETIONS, body | SAMPLED)["choices"]]

    assert tokens() == tokens("--no-async-scheduling", "--npu-unfused", "sampling")
