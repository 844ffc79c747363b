"""Starting, stopping, and losing a process."""

import json
import os
import re
import signal

import pytest

import checkpoints
from harness import COMPLETIONS, TINY, Server, events, is_alive, run, wait_for

STREAM = {"prompt": "a", "max_tokens": 20, "ignore_eos": True, "stream": True}


@pytest.fixture
def stuck_model(tmp_path):
    """Its config.json is a pipe that nobody writes to, so loading never gets anywhere."""
    model = checkpoints.copy(tmp_path)
    (model / "config.json").unlink()
    os.mkfifo(model / "config.json")
    return model


def test_the_log_gives_each_phase_and_the_memory(server):
    for line in [
        r"Checked the checkpoint in [\d.]+ s",
        r"Back end: cpu",
        r"Memory: weights 6.2 MiB, scratch up to .*, cache up to",
        r"Loading weights: 100%",
        r"Loaded the weights in [\d.]+ s",
        r"Warmed up in [\d.]+ s",
        r"\[rank-0\] Worker entering busy loop",
    ]:
        assert re.search(f"(?s){line}.*Application startup complete", server.log())
    assert server.send("/health").getresponse().read() == b'{"status":"ok"}'


def test_the_port_answers_503_while_loading_and_a_signal_stops_the_load(stuck_model):
    with Server(model=stuck_model, ready=False) as server:
        assert server.call("/health") == (503, {"status": "unavailable", "reason": "the model is loading"})
        assert server.call(COMPLETIONS, {"prompt": "a"})[0] == 503
        server.process.terminate()
        assert server.process.wait() == 0


def test_a_stalled_load_names_its_setting(stuck_model):
    result = run("--model", stuck_model, "--port", 0, env={"PYPTO_WORKER_INIT_TIMEOUT": "0.5"})
    assert result.returncode == 1 and "--init-timeout" in result.stderr


def test_a_busy_port_is_named(server):
    result = run("--model", TINY, "--port", server.port)
    assert result.returncode == 1 and f"--port {server.port}" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_drains(number):
    with Server() as server:
        worker = server.worker()
        with server.frozen():
            response = server.send(COMPLETIONS, STREAM).getresponse()
            os.killpg(server.process.pid, number)
            wait_for(lambda: server.call("/health")[0] == 503, "draining")
            assert server.call(COMPLETIONS, STREAM)[0] == 503
        assert list(events(response))[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait() == 0 and not is_alive(worker)


@pytest.mark.parametrize(("drain_timeout", "signals"), [(0.1, 1), (1200, 2)])
def test_a_stop_does_not_wait_for_a_stuck_step(drain_timeout, signals):
    with Server("--step-timeout", 1200, "--drain-timeout", drain_timeout) as server, server.frozen():
        worker, response = server.worker(), server.send(COMPLETIONS, STREAM).getresponse()
        for _ in range(signals):
            server.process.terminate()
            server.wait_log("Stopping on SIGTERM")
        (event,) = events(response)
        assert "aborted" in event["error"]["message"]
        assert server.process.wait() == 0 and not is_alive(worker)


def test_a_dead_worker_is_named_to_every_client_and_the_status_is_1():
    with Server() as server, server.frozen():
        streamed = server.send(COMPLETIONS, STREAM).getresponse()
        whole = server.send(COMPLETIONS, STREAM | {"stream": False})
        server.wait_open(2)
        os.kill(server.worker(), signal.SIGKILL)
        response = whole.getresponse()
        assert response.status == 503
        for reply in (*events(streamed), json.load(response)):
            assert re.search("rank 0 exited.*SIGKILL", reply["error"]["message"])
        assert server.process.wait() == 1


def test_a_frozen_worker_fails_at_the_step_timeout():
    with Server(env={"SERVING_WORKER_STEP_TIMEOUT": "0.3"}) as server, server.frozen():
        worker = server.worker()
        status, reply = server.call(COMPLETIONS, {"prompt": "a"})
        assert status == 503 and "--step-timeout" in reply["error"]["message"]
        assert server.process.wait() == 1 and not is_alive(worker)


def test_killing_the_router_leaves_nothing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    with Server(env={"TMPDIR": str(folder)}) as server:
        worker = server.worker()
        server.process.kill()
        wait_for(lambda: not is_alive(worker), "the worker to exit")
    assert list(folder.iterdir()) == []
