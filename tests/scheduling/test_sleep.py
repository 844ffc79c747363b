"""Sleep and wake."""

import json
import os
import signal

import pytest

from support import adapters, checkpoints, standin
from support.checkpoints import VARIANT_PROMPT
from support.deepseek import RELEASED, mtp
from support.harness import COMPLETIONS, Server, wait_for
from support.workloads import answer, ask

SLEEP = ["--enable-sleep-mode", "--host-cache-bytes", "8MiB", *adapters.flags({"tuned": adapters.LORA})]


def asleep_after(server, path):
    assert server.post(path, b"") == (state := server.call("/is_sleeping")[1])
    return state["is_sleeping"]


def states(server):
    samples = [s for s in server.samples() if s.name == "pypto:engine_sleep_state" and s.value]
    return {sample.labels["sleep_state"] for sample in samples}


def answers(server):
    return [answer(server, model, VARIANT_PROMPT[:40]) for model in ("", "tuned")]


@pytest.fixture(scope="module")
def sleeper():
    with Server(*SLEEP, "--tp", 2, "--dp", 2) as running:
        yield running


@pytest.mark.parametrize(("level", "state"), [(1, "weights_offloaded"), (2, "discard_all")])
@pytest.mark.parametrize("tags", [["weights", "kv_cache"], ["kv_cache", "weights"]], ids=str)
def test_tokens_are_the_same_after_waking_by_parts_and_twice(sleeper, level, state, tags):
    before = answers(sleeper)
    assert asleep_after(sleeper, f"/sleep?level={level}") and asleep_after(sleeper, "/sleep")
    assert states(sleeper) == {state} and {rank["state"] for rank in sleeper.ranks()} == {"sleeping"}
    assert [sleeper.call(path)[0] for path in ("/health", "/health/live", "/v1/models")] == [503, 200, 200]
    assert asleep_after(sleeper, f"/wake_up?tags={tags[0]}") and asleep_after(sleeper, f"/wake_up?tags={tags[0]}")
    status, reply = sleeper.call(COMPLETIONS, ask("", stream=True))
    assert status == 503 and "asleep" in reply["error"]["message"]

    assert not asleep_after(sleeper, f"/wake_up?tags={tags[1]}") and not asleep_after(sleeper, "/wake_up")
    assert states(sleeper) == {"awake"} and sleeper.call("/health")[0] == 200
    assert sleeper.complete(VARIANT_PROMPT[:40], max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert answers(sleeper) == before and {rank["restarts"] for rank in sleeper.ranks()} == {0}


def test_open_requests_finish_first_even_if_the_caller_leaves(sleeper):
    expected = answer(sleeper, "tuned")
    with sleeper.frozen():
        request = sleeper.send(COMPLETIONS, ask("tuned"))
        sleeper.wait_open(1)
        caller = sleeper.send("/sleep?level=2", b"")
        wait_for(lambda: sleeper.call("/health")[0] == 503, "sleep to begin")
        caller.close()
        assert sleeper.call(COMPLETIONS, ask(""))[0] == 503 and not sleeper.call("/is_sleeping")[1]["is_sleeping"]
    assert json.load(request.getresponse())["choices"] == expected
    wait_for(lambda: sleeper.call("/is_sleeping")[1]["is_sleeping"], "sleep")
    assert not asleep_after(sleeper, "/wake_up?tags=weights&tags=kv_cache")


def test_bad_arguments_and_a_missing_flag_are_named(sleeper, server):
    for path, word in [("/sleep?level=3", "level"), ("/wake_up?tags=all", "tags")]:
        status, reply = sleeper.call(path, b"")
        assert (status, reply["error"]["param"]) == (400, word)
    status, reply = server.call("/sleep", b"")
    assert status == 404 and "--enable-sleep-mode" in reply["error"]["message"]


def test_a_rank_that_dies_asleep_comes_back_on_waking_but_never_with_other_weights(tmp_path):
    model = checkpoints.copy(tmp_path)
    shard = model / "model-00002-of-00002.safetensors"
    stored = shard.read_bytes()
    with Server(*SLEEP, "--tp", 2, "--max-restarts", 0, model=model) as server:
        before = answers(server)
        assert asleep_after(server, "/sleep?level=1")
        server.kill_and_wait(1)
        assert server.workers() == [None, None] and server.call("/is_sleeping")[1]["is_sleeping"]
        for contents, words in [(stored[:-2] + bytes([stored[-2] ^ 1, stored[-1]]), "changed"), (stored[:99], "short")]:
            shard.write_bytes(contents)
            status, reply = server.call("/wake_up", b"")
            assert status == 500 and words in reply["error"]["message"]
            assert server.call(COMPLETIONS, ask(""))[0] == 503 and states(server) == {"discard_all"}
        shard.write_bytes(stored)
        assert not asleep_after(server, "/wake_up") and answers(server) == before

        assert asleep_after(server, "/sleep?level=2")
        os.kill(server.process.pid, signal.SIGTERM)
        assert server.process.wait() == 0


def test_cards_are_emptied_and_their_graphs_come_back(tmp_path):
    log = tmp_path / "calls-0"
    full = tmp_path / "full"
    flags = [*SLEEP, "--tp", 2, "--npu-graphs", "--max-num-seqs", 2]
    settings = {"STANDIN_CALL_LOG": tmp_path / "calls-%d", "STANDIN_FAULT": f"oom,card=1,when={full}"}
    with standin.server(*flags, STANDIN_LEAK_LOG=tmp_path / "leaks", **settings) as server:
        before = answers(server)
        workers = server.workers()
        assert asleep_after(server, "/sleep?level=1")
        calls = standin.calls(log)
        assert calls["aclrtMalloc"] == calls["aclrtFree"]
        assert asleep_after(server, "/wake_up?tags=weights") and not asleep_after(server, "/wake_up")
        assert answers(server) == before and server.workers() == workers
        assert standin.calls(log)["aclmdlRIExecuteAsync"] > calls["aclmdlRIExecuteAsync"]

        assert asleep_after(server, "/sleep?level=2")
        assert standin.calls(log)["aclrtResetDevice"] == 1 and not (tmp_path / "leaks").exists()
        full.touch()
        status, reply = server.call("/wake_up", b"")
        assert status == 500 and "memory" in reply["error"]["message"]
        full.unlink()
        assert not asleep_after(server, "/wake_up") and answers(server) == before


@pytest.mark.parametrize("start", [Server, pytest.param(standin.server, marks=pytest.mark.full)])
def test_deepseek_on_dp_ranks(start):
    with start("--enable-sleep-mode", "--dp", 2, "--ep", 2, "--max-num-seqs", 2, *mtp(2), model=RELEASED) as server:
        before = answer(server, "")
        for level in (1, 2):
            assert asleep_after(server, f"/sleep?level={level}") and not asleep_after(server, "/wake_up")
            assert answer(server, "") == before
