"""HTTPS, and a server under a proxy's path."""

import contextlib
import http.client
import json
import shutil
import socket
import ssl

import pytest

from support.harness import COMPLETIONS, PATIENCE, TINY, Process, Server, events, refusal
from support.hosts import Certificates


class SecureServer(Server):
    def __init__(self, certificates, *flags):
        files = [
            "--ssl-certfile",
            certificates.folder / "worker.crt",
            "--ssl-keyfile",
            certificates.folder / "worker.key",
        ]
        Process.__init__(self, "serve", TINY, "--port", 0, "--max-model-len", 4096, *files, *flags)
        self.trust(certificates)

    def __enter__(self):
        self.port = int(self.wait_log(r"Listening on https://[\d.]+:(\d+)\D[\s\S]*startup complete")[1])
        return self

    def trust(self, certificates):
        self.context = ssl.create_default_context(cafile=certificates.folder / "ca.crt")
        self.context.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def send(self, path, body=None, method=None, headers=None):
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=PATIENCE, context=self.context)
        connection.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers or {})
        return connection


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("ours"), "127.0.0.1")


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("others"), "127.0.0.1")


def start_handshake(server):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(b"\x16\x03\x01")
    return connection


def test_https_streams_beside_slow_handshakes_and_takes_a_renewed_certificate(tmp_path, server, ours, others):
    current = Certificates(shutil.copytree(ours.folder, tmp_path / "current"), "127.0.0.1")
    body = {"prompt": "a", "max_tokens": 9, "temperature": 0, "ignore_eos": True, "stream": True}
    expected = "".join(event["choices"][0]["text"] for event in server.stream(COMPLETIONS, body))
    with (
        SecureServer(current, "--client-timeout", 600, "--enable-ssl-refresh") as secure,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(40):
            stack.enter_context(start_handshake(secure))
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            secure.context.maximum_version = version
            answer = events(secure.send(COMPLETIONS, body).getresponse())
            assert "".join(event["choices"][0]["text"] for event in answer) == expected
        plain = Server.send(secure, "/health").getresponse()
        assert plain.status == 400 and b"https://" in plain.read()
        secure.wait_log('cause=bad_handshake detail="the client speaks plain HTTP"')

        shutil.copyfile(others.folder / "worker.key", current.folder / "worker.key")
        assert secure.call("/health")[0] == 200 and "goes on with the earlier certificate" in secure.log()
        shutil.copyfile(others.folder / "worker.crt", current.folder / "worker.crt")
        secure.trust(others)
        assert secure.call("/health")[0] == 200
        secure.process.terminate()
        assert secure.process.wait(20) == 0


def test_clients_need_a_certificate_and_may_not_stall(ours, others):
    flags = ["--ssl-cert-reqs", 2, "--ssl-ca-certs", ours.folder / "ca.crt", "--served-model-name", "m" * 20_000]
    with SecureServer(ours, *flags, "--client-timeout", 0.3) as secure:
        for signer in (others, ours):
            with pytest.raises(OSError):
                secure.call("/health")
            secure.context.load_cert_chain(signer.folder / "router.crt", signer.folder / "router.key")
        assert secure.call("/health")[0] == 200
        for detail in ("no certificates", "invalid peer certificate"):
            secure.wait_log(f"cause=bad_handshake detail=.*{detail}")
        with start_handshake(secure) as stalled:
            assert stalled.recv(1) == b""
        endless = {"prompt": ["a"] * 8, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with contextlib.closing(secure.send(COMPLETIONS, endless)):
            secure.wait_log("finish_reason=aborted|status=499")


def test_files_that_cannot_serve_https_are_refused(ours, others):
    cert, key = (["--ssl-certfile", ours.folder / "worker.crt"], ["--ssl-keyfile", ours.folder / "worker.key"])
    for flags, expected in [
        (cert, "no unencrypted private key"),
        (key, "required arguments"),
        ([*cert, "--ssl-keyfile", others.folder / "worker.key"], "cannot be used together"),
        ([*key, "--ssl-certfile", ours.folder / "absent"], "--ssl-certfile: cannot read"),
        ([*cert, *key, "--ssl-cert-reqs", "required"], "needs --ssl-ca-certs"),
    ]:
        assert expected in refusal("serve", TINY, "--port", 0, *flags, timeout=PATIENCE)


def test_routes_answer_with_and_without_the_root_path_under_the_same_keys():
    with Server(
        "--root-path", "a/llm/", "--api-key", "one", "two", "--admin-key", "boss", "--max-model-len", 64
    ) as server:

        def statuses(path, method):
            keys = ("wrong", "one", "two", "boss")
            return [server.call(path, method=method, headers={"Authorization": f"Bearer {key}"})[0] for key in keys]

        for root in ("", "/a/llm"):
            assert statuses(f"{root}/health?a=b", "GET") == [200, 200, 200, 200]
            assert statuses(f"{root}/v1/models", "GET") == [401, 200, 200, 200]
            assert statuses(f"{root}/reset_prefix_cache", "POST") == [401, 403, 403, 200]
        for path in ("/a/llmv1/models", "/a/llm/a/llm/reset_prefix_cache"):
            assert statuses(path, "POST") == [401, 404, 404, 404]
        assert server.send("/a/llm").getresponse().getheader("location") == "/a/llm/"
        assert server.call("/a/llm/openapi.json", headers={"x-api-key": "one"})[1]["servers"] == [{"url": "/a/llm"}]
