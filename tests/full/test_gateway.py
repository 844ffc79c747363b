"""deploy/gateway.sh in front of two servers."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.harness import CHAT, COMPLETIONS, PATIENCE, ROOT, Process, Server, events, wait_for

pytestmark = pytest.mark.skipif(
    not (shutil.which("nginx") or shutil.which("/usr/sbin/nginx")), reason="nginx is not installed"
)

SCRIPT = ROOT / "deploy/gateway.sh"
KEY = "s3cret-key"
PAGE = "https://app.example"
BEARER = {"Authorization": f"Bearer {KEY}"}
HELLO = [{"role": "user", "content": "a"}]
APIS = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
CLIENTS = 6
MOST_REQUESTS = 5000


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Gateway(Server):
    def __init__(self, *args):
        self.port = free_port()
        Process.__init__(self, *args, "--port", self.port, program=[SCRIPT])
        wait_for(lambda: self.process.poll() is not None or self.is_open(), "the gateway")
        assert self.process.poll() is None, self.log()

    def __exit__(self, *_):
        # SIGKILL would leave the gateway's folder behind.
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        super().__exit__()

    def is_open(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def answer(self, *args, **options):
        with contextlib.closing(self.send(*args, **options)) as connection:
            response = connection.getresponse()
            response.read()
            return response


@pytest.fixture(scope="module")
def servers():
    flags = ("--api-key", KEY, "--allowed-origins", PAGE, "--threads", 1)
    with Server(*flags) as first, Server(*flags) as second:
        yield first, second


@pytest.fixture(scope="module")
def gateway(servers):
    with Gateway(*(server.url for server in servers), "--busy=2") as running:
        yield running


@pytest.fixture
def recorded():
    """A gateway, and the requests that it has passed to a server that only takes note of them."""
    requests = []

    class Recorder(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0))))
            self.send_response(200)
            self.end_headers()

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # The first server is down, so that some requests arrive at the second try.
        with Gateway(f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{server.server_port}/") as gateway:
            yield gateway, requests
        server.shutdown()


def test_only_the_serving_routes_are_exposed(recorded):
    gateway, requests = recorded
    hidden = "add_worker?url=http://127.0.0.1:1 remove_worker workers list_workers flush_cache metrics health/ranks"
    hidden += " reset_prefix_cache sleep wake_up start_profile stop_profile v1/load_lora_adapter v1/pin_lora_adapter"
    hidden += " v1/unload_lora_adapter v1/models/../../sleep v1/models/%2e%2e/%2e%2e/sleep sleep?/v1/models /sleep"
    for path in hidden.split():
        for method in ("GET", "POST"):
            assert gateway.call(f"/{path}", method=method, headers=BEARER)[0] == 404, path
    assert requests == []


def test_a_request_arrives_byte_for_byte(recorded):
    gateway, requests = recorded
    headers = BEARER | {"x-api-key": KEY, "Origin": PAGE, "X-Request-Id": "r1", "Host": "llm.example:1"}
    headers |= {"anthropic-beta": "a,b", "session_id": "s", "Cookie": "c" * 50_000}
    body = b'{"tools": [{"type": "function", "function": {"name": "f", "strict": true}}], "unknown": 1.0}'
    for path, size in [*((f"{path}?beta=true", 0) for path in APIS), ("/v1/models/a%2Fb", 0), (CHAT, 16 << 20)]:
        assert gateway.answer(path, body.ljust(size), headers=headers).status == 200
        got_path, got_headers, got_body = requests.pop()
        assert (got_path, {name: got_headers[name] for name in headers}) == (path, headers)
        assert got_body == body.ljust(size) and got_headers["X-Forwarded-For"] == "127.0.0.1"


@pytest.mark.parametrize("path", APIS)
def test_keys_pages_and_request_ids_work_on_every_api(gateway, path):
    for key in (BEARER, {"x-api-key": KEY}):
        answer = gateway.answer(path, APIS[path], headers=key | {"X-Request-Id": "r1", "Origin": PAGE})
        assert answer.status == 200
        assert (answer.getheader("X-Request-Id"), answer.getheader("Access-Control-Allow-Origin")) == ("r1", PAGE)
    assert gateway.answer(path, APIS[path]).status == 401
    assert gateway.answer(path, APIS[path], headers=BEARER | {"Origin": "https://other.example"}).status == 403
    assert gateway.answer(path, method="OPTIONS", headers={"Origin": PAGE}).status == 200
    assert KEY not in gateway.log()


def test_strict_reaches_the_server(gateway):
    def status(strict):
        # No grammar can enforce a back-reference, which only a strict tool is refused for.
        schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": r"^(a+)b\1$"}}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]
        return gateway.call(CHAT, APIS[CHAT] | {"tools": tools, "tool_choice": "required"}, headers=BEARER)[0]

    assert (status(False), status(True)) == (200, 400)


def test_streams_flow_spill_over_from_a_busy_server_and_end_with_their_client(gateway, servers):
    def running():
        return sorted(server.metric("num_requests_running") for server in servers)

    stored = [server.call("/v1/responses", APIS["/v1/responses"], headers=BEARER)[1]["id"] for server in servers]
    with contextlib.ExitStack() as stack:
        for expected in ([0, 1], [0, 2], [1, 2], [2, 2], [2, 3]):
            connection = stack.enter_context(contextlib.closing(gateway.send(COMPLETIONS, ENDLESS, headers=BEARER)))
            assert next(events(stack.enter_context(connection.getresponse())))["choices"]
            wait_for(lambda expected=expected: running() == expected, f"{expected} running")
            assert [gateway.call(f"/v1/responses/{id}", headers=BEARER)[0] for id in stored] == [200, 200]
    wait_for(lambda: running() == [0, 0], "the aborts")


def test_a_stored_response_is_found_on_whichever_server_has_it(gateway, servers):
    turn = APIS["/v1/responses"]
    for server in servers * 4:
        first = server.call("/v1/responses", turn, headers=BEARER)[1]
        path = f"/v1/responses/{first['id']}"
        assert gateway.call(path, headers=BEARER) == (200, first)
        assert gateway.call("/v1/responses", turn | {"previous_response_id": first["id"]}, headers=BEARER)[0] == 200
        assert gateway.call(path, method="DELETE", headers=BEARER)[0] == 200
        status, reply = gateway.call("/v1/responses", turn | {"previous_response_id": first["id"]}, headers=BEARER)
        assert (status, reply["error"]["code"]) == (404, "previous_response_not_found")


def test_what_clients_see_while_servers_are_down(server):
    down = f"http://127.0.0.1:{free_port()}"
    with Gateway(down, server.url) as gateway:
        assert {gateway.call(f"/v1/responses/{number}")[0] for number in range(8)} == {404}
        assert gateway.call("/health")[0] == 200
        assert gateway.call("/v1/models", headers={"Host": "rebound.example"})[0] == 403
    with Gateway(down) as gateway:
        answer = gateway.answer(CHAT, APIS[CHAT])
        assert (answer.status, answer.getheader("Retry-After")) == (503, "1")


def test_a_gateway_that_is_stopped_finishes_its_requests(server):
    with Gateway(server.url) as gateway:
        with server.frozen():
            waiting = gateway.send(CHAT, APIS[CHAT])
            server.wait_open(1)
            gateway.process.terminate()
            wait_for(lambda: not gateway.is_open(), "the port to close")
        assert waiting.getresponse().status == 200
        waiting.close()
        assert gateway.process.wait() == 0


def test_a_wrong_argument_is_refused_and_not_repeated():
    for wrong in (["--api-key", KEY], [f"http://u:{KEY}@a"], [f"--host=a;{KEY}"], ["--port", KEY], ["--busy"]):
        result = subprocess.run([SCRIPT, "http://127.0.0.1:1", *wrong], capture_output=True, text=True)
        assert result.returncode == 2 and "usage" in result.stderr and KEY not in result.stderr


def ask(port, client):
    """Returns one client's text and cached tokens.

    Each client has its own prompt, and its own mix of route and streaming.
    """
    prompt = f"{client} is the number of this conversation. " * 6
    stream = client % 2 == 0
    chat = client % 3 == 0
    body = {"model": "qwen3-tiny", "max_tokens": 16, "temperature": 0, "ignore_eos": True, "stream": stream}
    body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request(
            "POST", CHAT if chat else COMPLETIONS, json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        assert response.status == 200, response.read()
        parts = list(events(response)) if stream else [json.load(response)]
    choices = [choice.get("delta") or choice.get("message") or choice for part in parts for choice in part["choices"]]
    text = "".join(choice.get(key) or "" for choice in choices for key in ("text", "reasoning", "content"))
    assert parts[-1]["usage"]["completion_tokens"] == 16
    return text, parts[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_rolling_restart_loses_no_request():
    with contextlib.ExitStack() as stack:
        # The ports are fixed, since a client's own end might take an ephemeral one while the server is away.
        ports = [19100, 19101]
        servers = [stack.enter_context(Server("--port", own, "--threads", 1)) for own in ports]
        expected = [ask(servers[0].port, client)[0] for client in range(CLIENTS)]
        servers[0].post("/reset_prefix_cache", {})
        port = stack.enter_context(Gateway(*(server.url for server in servers))).port
        for client in range(CLIENTS):
            ask(port, client)
            assert ask(port, client)[1] > 0, "a prompt goes back to where it is cached"

        done = threading.Event()
        waits = [[] for _ in range(CLIENTS)]

        def keep_asking(client):
            while not done.is_set():
                began = time.monotonic()
                assert ask(port, client)[0] == expected[client] and len(waits[client]) < MOST_REQUESTS
                waits[client].append(time.monotonic() - began)

        def wait_all_answered():
            marks = [len(own) + 3 for own in waits]

            def is_past():
                return all(len(own) >= mark for own, mark in zip(waits, marks, strict=True))

            wait_for(lambda: is_past() or any(client.done() for client in clients), "answers for every client")

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(keep_asking, client) for client in range(CLIENTS)]
            try:
                for index in (0, 1):
                    wait_all_answered()
                    servers[index].process.terminate()
                    assert servers[index].process.wait() == 0
                    wait_all_answered()
                    servers[index] = stack.enter_context(Server("--port", ports[index], "--threads", 1))
            finally:
                done.set()
            for client in clients:
                client.result()
        print(f"{sum(map(len, waits))} requests were answered, the slowest in {max(map(max, waits)):.1f} s")
