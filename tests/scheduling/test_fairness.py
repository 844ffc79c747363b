"""No client holds up another. The rules themselves are in the scheduler's property tests."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from support.deepseek import RELEASED, mtp
from support.harness import COMPLETIONS, TINY, Server, events

ENDLESS = {"prompt": "a", "max_tokens": 40_000, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 2, "ignore_eos": True}
# Each mask of this grammar costs more than the one before.
AMBIGUOUS = {"prompt": "a", "ebnf": "root ::= e\ne ::= e e | [a-z ]", "min_tokens": 8, "max_tokens": 8, "seed": 1}


def test_a_short_request_passes_a_long_prompt():
    with Server() as server:
        with server.frozen():
            long = server.send(COMPLETIONS, {"prompt": [1] * 40_000, "max_tokens": 1})
            server.wait_requests(1)
            short = server.send(COMPLETIONS, SHORT)
            server.wait_open(2)
        assert short.getresponse().status == 200 and "prompt_tokens=40000" not in server.log()
        long.close()


@pytest.mark.parametrize(
    ("calls", "urgency"), [([{"n": 6}], {}), ([{}] * 4, {"priority": -1})], ids=["choices", "priority"]
)
def test_a_full_batch_makes_room(calls, urgency):
    with Server("--max-num-seqs", 4) as server, contextlib.ExitStack() as stack:
        for fields in calls:
            stack.enter_context(contextlib.closing(server.send(COMPLETIONS, ENDLESS | fields)))
        server.wait_requests(4, sum(fields.get("n", 1) for fields in calls) - 4)
        assert server.complete(**SHORT, **urgency)["finish_reason"] == "length"
        assert server.metric("request_success_total", finished_reason="length") == 1


def test_calls_with_many_prompts_leave_some_of_the_queue():
    with Server("--max-num-seqs", 4, "--max-queued-requests", 252) as server, server.frozen():
        held = [server.send(COMPLETIONS, SHORT | {"n": 128})]
        server.wait_open(128)
        assert server.call(COMPLETIONS, SHORT | {"n": 128})[0] == 429
        held.append(server.send(COMPLETIONS, SHORT | {"n": 126}))
        server.wait_open(254)
        held.append(server.send(COMPLETIONS, SHORT))
        server.wait_open(255)


@pytest.mark.parametrize(("model", "flags"), [(TINY, ["--tp", 2]), (RELEASED, mtp(2))], ids=["two ranks", "drafts"])
def test_sitting_out_for_a_late_mask_changes_no_token(model, flags):
    def guided():
        choices = server.post(COMPLETIONS, AMBIGUOUS | {"n": 2, "temperature": 1, "logprobs": 1})["choices"]
        return [choice["logprobs"] for choice in choices]

    with Server(*flags, model=model) as server:
        plain = ENDLESS | {"temperature": 0, "stream": True, "return_token_ids": True}
        with contextlib.closing(server.send(COMPLETIONS, plain)) as neighbour:
            tokens = (token for chunk in events(neighbour.getresponse()) for token in chunk["choices"][0]["token_ids"])
            crowded = guided()
            beside = list(islice(tokens, 20))
        assert (crowded, beside) == (guided(), server.complete("a", max_tokens=20, ignore_eos=True)["token_ids"])


def test_a_long_regular_expression_is_replayed_to_the_same_tokens():
    body = {"prompt": "a", "regex": r"(\w+ ?){1,500}", "temperature": 1, "seed": 1}
    body |= {"min_tokens": 560, "max_tokens": 560, "return_token_ids": True}
    with Server() as server, contextlib.closing(server.send(COMPLETIONS, body | {"stream": True})) as connection:
        tokens = (token for chunk in events(connection.getresponse()) for token in chunk["choices"][0]["token_ids"])
        seen = list(islice(tokens, 525))
        server.kill_and_wait(0)
        assert seen + list(tokens) == server.post(COMPLETIONS, body)["choices"][0]["token_ids"]


def test_a_crowd_with_one_new_schema_waits_for_it(server):
    schema = {"properties": {f"crowd{at}": {"type": "number", "minimum": 0.5, "maximum": at + 1.5} for at in range(60)}}
    with ThreadPoolExecutor(64) as pool:
        answers = pool.map(lambda _: server.call(COMPLETIONS, SHORT | {"json_schema": schema})[0], range(64))
        assert set(answers) == {200}


def test_large_schemas_that_are_compiling_hold_up_no_other_request():
    def schema(index):
        bounds = {"type": "number", "minimum": index + 0.123, "maximum": 98765.4321}
        return {"properties": {f"field{at}": bounds | {"maximum": at + 99.5} for at in range(1000)}}

    with ThreadPoolExecutor(8) as pool, Server() as server:
        bodies = [json.dumps(SHORT | {"json_schema": schema(index)}).encode() for index in range(8)]
        answers = [pool.submit(server.call, COMPLETIONS, body) for body in bodies]
        assert server.complete("a" + " " * 20_000, max_tokens=0, truncate_prompt_tokens=1)["finish_reason"] == "length"
        assert server.complete("a", regex="yes")["text"] == "yes"
        assert not all(answer.done() for answer in answers)
