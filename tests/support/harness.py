"""Runs the real binary and talks to it over HTTP. Every wait is on an observable state."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from prometheus_client.openmetrics.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("PYPTO_SERVING_BIN", str(ROOT / "target/debug/pypto-serving"))
FIXTURES = ROOT / "tests/fixtures"
TINY = FIXTURES / "qwen3-tiny"
TINY_W8A8 = FIXTURES / "qwen3-tiny-w8a8"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PATIENCE = 240
# The PyPTO toolchain needs the whole environment, of which conftest.py hides a part from servers.
OUTER_ENV = dict(os.environ)


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


def run(*args, env=None, **options):
    """Runs the binary to its end."""
    command = [BINARY, *map(str, args)]
    return subprocess.run(command, capture_output=True, env=os.environ | (env or {}), encoding="utf-8", **options)


def refusal(*args, **options):
    """Returns the one error message of a run that must exit with status 2."""
    result = run(*args, **options)
    assert result.returncode == 2, result.stderr
    (message,) = [line for line in result.stderr.splitlines() if "ERROR" in line or line.startswith("error:")]
    return message


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def is_alive(pid):
    return process_state(pid) not in ("gone", "Z")


def events(response):
    """Yields the JSON events of a stream, which must end with [DONE]."""
    assert response.status == 200, response.read()
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])
    raise AssertionError("the stream ended without [DONE]")


class Process:
    """The binary in its own process group, with its log in a file."""

    def __init__(self, *args, env=None, program=(BINARY,)):
        descriptor, self.log_path = tempfile.mkstemp(suffix=".log")
        self.process = subprocess.Popen(
            [*program, *map(str, args)],
            stdout=descriptor,
            stderr=descriptor,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
        os.close(descriptor)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log()[-4000:])
        os.unlink(self.log_path)

    def log(self):
        return Path(self.log_path).read_text(errors="replace")

    def wait_log(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log())
            assert match or not exited, self.log()
            return match

        return wait_for(found, pattern)

    def children(self):
        tasks = Path(f"/proc/{self.process.pid}/task")
        return [int(pid) for children in tasks.glob("*/children") for pid in children.read_text().split()]


class Server(Process):
    def __init__(self, *args, model=TINY, env=None, ready=True, program=(BINARY,)):
        super().__init__("--model", model, "--port", 0, *args, env=env, program=program)
        try:
            self.port = int(self.wait_log(r"Listening on http://[\d.]+:(\d+)\D")[1])
            self.url = f"http://127.0.0.1:{self.port}"
            if ready:
                self.wait_log("Application startup complete")
        except BaseException:
            self.__exit__()
            raise

    def send(self, path, body=None, method=None, headers=None):
        """Sends a request and returns its connection, without waiting for the answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, path, body=None, method=None, headers=None):
        with contextlib.closing(self.send(path, body, method, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def post(self, path, body):
        status, reply = self.call(path, body)
        assert status == 200, reply
        return reply

    def complete(self, prompt, **fields):
        """Returns the first choice of a completion, with its usage.

        Sampling is greedy unless `fields` say otherwise.
        """
        reply = self.post(COMPLETIONS, {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields)
        return reply["choices"][0] | {"usage": reply["usage"]}

    def chat(self, messages, **fields):
        """Returns the first choice of a chat completion."""
        return self.post(CHAT, {"messages": messages} | fields)["choices"][0]

    def prompt(self, messages, **fields):
        """Returns the text of a conversation's prompt."""
        return self.post("/detokenize", self.post("/tokenize", {"messages": messages} | fields))["prompt"]

    def error(self, path, body, status=400):
        """Returns the error of a request that must be refused."""
        got, reply = self.call(path, body)
        assert got == status, reply
        return reply["error"]

    def stream(self, path, body):
        with contextlib.closing(self.send(path, body | {"stream": True})) as connection:
            return list(events(connection.getresponse()))

    def ranks(self):
        return self.call("/health/ranks")[1]["ranks"]

    def workers(self):
        return [rank["pid"] for rank in self.ranks()]

    def worker(self, rank=0):
        return self.workers()[rank]

    def has_leftover_steps(self):
        """Returns whether steps are in flight though no request is open. The step that releases one follows its end."""
        busy = {sample.name.partition(":")[2] for sample in self.samples() if sample.value}
        return "num_steps_in_flight" in busy and not busy & {"num_requests_running", "num_requests_waiting"}

    @contextlib.contextmanager
    def frozen(self):
        """Stops every worker, so that requests stay where they are. An idle server first ends its steps."""
        wait_for(lambda: not self.has_leftover_steps(), "the last requests' steps to be answered")
        workers = self.workers()
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        threads = [task.name for worker in workers for task in Path(f"/proc/{worker}/task").iterdir()]
        wait_for(lambda: all(process_state(thread) == "T" for thread in threads), "the workers to stop")
        try:
            yield
        finally:
            for worker in workers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGCONT)

    def kill_and_wait(self, rank):
        """Kills a rank, and waits until the server knows."""
        pid = self.worker(rank)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: self.worker(rank) != pid, f"rank {rank} to be missed")

    def wait_recovered(self, restarts):
        wait_for(lambda: all(r["state"] == "serving" and r["restarts"] >= restarts for r in self.ranks()), "recovery")

    def samples(self):
        with contextlib.closing(self.send("/metrics")) as connection:
            text = connection.getresponse().read().decode()
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = [s.value for s in self.samples() if s.name == f"pypto:{name}" and labels.items() <= s.labels.items()]
        return value

    def total(self, name):
        """Returns a counter's sum over all its labels."""
        return sum(sample.value for sample in self.samples() if sample.name == f"pypto:{name}_total")

    def wait_requests(self, running, waiting=0):
        def counts():
            return self.metric("num_requests_running"), self.metric("num_requests_waiting")

        wait_for(lambda: counts() == (running, waiting), f"{running} running and {waiting} waiting")

    def wait_open(self, count):
        gauges = ("pypto:num_requests_running", "pypto:num_requests_waiting")
        wait_for(lambda: sum(s.value for s in self.samples() if s.name in gauges) == count, f"{count} open requests")
