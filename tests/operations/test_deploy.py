"""systemd and task-submit."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support import checkpoints, standin
from support.harness import BINARY, COMPLETIONS, PATIENCE, ROOT, TINY, Process, Server, events, refusal, run
from support.hosts import Certificates

UNIT = ROOT / "deploy/systemd/pypto-serving.service"
NPU_UNIT = UNIT.with_stem("pypto-serving-npu")
WORKER_UNIT = UNIT.with_stem("pypto-serving-worker@")
ROUTER_DROP_IN = UNIT.with_name("workers.conf")


@pytest.mark.parametrize("abstract", [False, True])
def test_the_notify_protocol(tmp_path_factory, abstract):
    name = "@" * abstract + str(tmp_path_factory.mktemp("n") / "s")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name.replace("@", "\0"))
        systemd.settimeout(PATIENCE)

        def until(text):
            messages = []
            while not messages or text not in messages[-1]:
                messages.append(systemd.recv(4096).decode())
            return messages

        env = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "30000"}
        model = checkpoints.copy(tmp_path_factory.mktemp("m"))
        with checkpoints.blocked(model, "tokenizer.json"), Server(model=model, env=env, ready=False):
            messages = until("STATUS=Loading weights: 100%")
            assert not any("READY" in message for message in messages)
            assert "EXTEND_TIMEOUT_USEC=60000000" in messages or until("EXTEND_TIMEOUT_USEC=60000000")
        with Server("--tp", 2, env=env, ready=False) as server:
            until("READY=1\nSTATUS=Serving on 2 of 2 ranks")
            assert server.call("/health")[0] == 200
            assert b"NOTIFY_SOCKET" not in Path(f"/proc/{server.worker()}/environ").read_bytes()
            until("WATCHDOG=1")
            with server.frozen():
                _open = server.send(COMPLETIONS, {"prompt": "a", "stream": True}).getresponse()
                server.process.terminate()
                until("STOPPING=1")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    # The router of other hosts' workers is the plain unit with a drop-in.
    copies = {source.name: source for source in (UNIT, NPU_UNIT, WORKER_UNIT)}
    copies |= {"pypto-router.service": UNIT, "pypto-router.service.d/workers.conf": ROUTER_DROP_IN}
    for name, source in copies.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source.read_text().replace("/usr/local/bin/pypto-serving", BINARY))
    units = [tmp_path / name.replace("@", "@3") for name in copies if name.endswith(".service")]
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert result.returncode == 0 and "pypto" not in result.stderr, result.stderr


def command_of(unit, env):
    """Returns a unit's last ExecStart, in words.

    As in systemd, `${NAME}` stays within its word, and `$$` is a dollar sign.
    """
    text = unit.read_text().replace("\\\n", " ").replace("/usr/local/bin/pypto-serving", BINARY)
    line = re.findall(r"^ExecStart=(.*)$", text, re.M)[-1].replace("%i", "3").replace("%L", env["HOME"])
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda m: env[m[1]] if m[1] else "$", word) for word in shlex.split(line)]


def test_the_units_for_several_hosts_find_each_other(tmp_path):
    Certificates(tmp_path, "127.0.0.1")
    env = {"CREDENTIALS_DIRECTORY": str(tmp_path), "HOST": "127.0.0.1", "FIRST_PORT": "-3", "HOME": str(tmp_path)}
    env["CANN_SET_ENV"] = standin.environment()["ASCEND_HOME_PATH"] + "/set_env.sh"
    with Process(program=command_of(WORKER_UNIT, env), env=env) as worker:
        address = worker.wait_log(r"Listening on (\S+) for a router to use npu:3")[1]
        flags = f"--workers {address} --max-num-batched-tokens 8 --max-model-len 64 --prompt a --max-new-tokens 1"
        env |= {"MODEL": str(TINY), "FLAGS": flags + ' --generate-config {"seed":1}'}
        subprocess.run(command_of(ROUTER_DROP_IN, env), env=env, check=True)
    assert "Back end: npu, card 3" in (tmp_path / "pypto-serving/rank-0.log").read_text()


def test_the_units_flags_start_a_server():
    (flags,) = [line[6:] for line in UNIT.with_suffix(".env").read_text().splitlines() if line.startswith("FLAGS=")]
    with Server(*flags.split(), "--port", 0, "--grpc-port", 0) as server:
        assert "WARN" not in server.log()


@pytest.mark.parametrize("unit", [UNIT, NPU_UNIT], ids=["cpu", "npu"])
@pytest.mark.parametrize("config", ['{"max_new_tokens":2}', '{"max_new_tokens": 2}', """'{"max_new_tokens": 2}'"""])
def test_json_in_a_units_flags_keeps_its_quotes(tmp_path, unit, config):
    flags = f'--max-num-batched-tokens 8 --max-model-len 64 --prompt "a b" --temperature 0 --generate-config {config}'
    env = {"MODEL": str(TINY), "FLAGS": flags, "HOME": str(tmp_path), "LOGS_DIRECTORY": str(tmp_path)}
    env["CANN_SET_ENV"] = standin.environment()["ASCEND_HOME_PATH"] + "/set_env.sh"
    result = subprocess.run(command_of(unit, env), env=env, capture_output=True, text=True)
    assert re.search(r"token_ids: \[\d+, \d+\]", result.stdout), result.stderr


@pytest.mark.parametrize("unit", [UNIT, NPU_UNIT, WORKER_UNIT], ids=["cpu", "npu", "worker"])
def test_no_unit_gives_up_on_a_late_driver_or_network(unit):
    assert re.findall(r"^StartLimit.*", unit.read_text(), re.M) == ["StartLimitIntervalSec=0"]


def test_the_npu_units_command_finds_cann_and_cannot_be_talked_onto_the_cpu(tmp_path):
    flags = re.search(r"^FLAGS=(.*) --port", NPU_UNIT.with_suffix(".env").read_text(), re.M)[1]
    flags += " --backend cpu --max-num-batched-tokens 8 --max-model-len 64 --prompt * --max-new-tokens 1"

    def start(set_env):
        env = {"CANN_SET_ENV": set_env, "MODEL": str(TINY), "FLAGS": flags, "LOGS_DIRECTORY": str(tmp_path)}
        return subprocess.run(command_of(NPU_UNIT, {"HOME": ""}), env=env, capture_output=True, text=True)

    result = start(standin.environment()["ASCEND_HOME_PATH"] + "/set_env.sh")
    assert result.returncode == 0 and "Back end: npu, card 7" in (tmp_path / "rank-7.log").read_text(), result.stderr
    assert start(str(tmp_path / "absent")).returncode == 2


def test_the_launch_script_under_a_stand_in_for_task_submit(tmp_path):
    queue = tmp_path / "task-submit"
    queue.write_text(
        '#!/bin/bash\necho "${*:1:$#-1}"\nline=${!#}\nTASK_DEVICE=1,3 exec bash -c "${line//\\{\\}/1,3}"\n'
    )
    queue.chmod(0o755)
    (tmp_path / "pypto-serving").symlink_to(BINARY)
    flags = [
        "--model",
        TINY,
        "--backend",
        "cpu",
        "--generate-config",
        "{}",
        "--tp=2",
        "--prompt",
        "it's\n{} $HOME",
        "--prompt",
        "b",
        "--max-new-tokens",
        "2",
    ]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run([ROOT / "deploy/task-submit.sh", "2", *flags], capture_output=True, text=True, env=env)
    assert result.stdout.startswith("--device auto --device-num 2 --max-time 0 --run\n-- prompt 1/2 --"), result.stderr
    assert run(*flags).stdout.partition("[generate]")[0] in result.stdout
    assert result.returncode == 0 and "[rank-1]" in result.stderr


def test_the_launch_script_keeps_a_key_out_of_the_queue():
    result = subprocess.run([ROOT / "deploy/task-submit.sh", "2", "--api-key=s3cret"], capture_output=True, text=True)
    assert result.returncode == 2 and "PYPTO_API_KEY" in result.stderr and "s3cret" not in result.stderr


def test_granted_cards_never_fall_back_to_the_cpu_unasked():
    assert "libascendcl.so" in refusal("--model", TINY, "--tp", 2, env={"TASK_DEVICE": "1,3"})
    assert "libascendcl.so" in refusal("--model", TINY, "--tp", 2, "--devices", 0, "--device", "1,3")


@pytest.mark.parametrize(
    ("env", "limit"), [({"TASKQUEUE_INSIDE": "1"}, "2s"), ({"PYPTO_GRACEFUL_SHUTDOWN_TIMEOUT": "0.25"}, "250ms")]
)
def test_a_task_drains_within_the_queues_three_seconds(env, limit):
    with Server("--tp", 2, env=env | {"TASKQUEUE_TASK_ID": "7"}) as server, server.frozen():
        assert b"TASKQUEUE_TASK_ID=7" in Path(f"/proc/{server.worker(1)}/environ").read_bytes()
        response = server.send(COMPLETIONS, {"prompt": "a", "stream": True}).getresponse()
        os.killpg(server.process.pid, signal.SIGTERM)
        assert "aborted" in next(events(response))["error"]["message"]
        assert server.process.wait() == 0 and f"open requests have {limit} to finish" in server.log()
