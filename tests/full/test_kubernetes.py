"""The manifests against Kubernetes' schemas, and their commands on the stand-in for CANN."""

import contextlib
import os

import kubernetes_validate
import pytest
import yaml

from support import hosts, standin
from support.harness import BINARY, FIXTURES, ROOT, TINY, Process, run
from support.hosts import Certificates

MANIFESTS = {path.stem: list(yaml.safe_load_all(path.read_text())) for path in ROOT.glob("deploy/kubernetes/*.yaml")}
GROUP = MANIFESTS["several-hosts"][0]["spec"]["leaderWorkerTemplate"]
SMALL = ["--max-num-batched-tokens=16", "--max-model-len=128", "--host=127.0.0.1", "--port=0", "--grpc-port=0"]


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_the_schemas_accept_the_manifests(version):
    resources = [resource for listed in MANIFESTS.values() for resource in listed]
    # The validator lacks a LeaderWorkerSet's own schema, but has those of its pods.
    resources = [resource for resource in resources if resource["kind"] != "LeaderWorkerSet"]
    for role in ("leaderTemplate", "workerTemplate"):
        resources.append({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": GROUP[role]["spec"]})
    assert len(resources) == 7
    for resource in resources:
        kubernetes_validate.validate(resource, version, strict=True)


@pytest.fixture
def start(tmp_path):
    """Runs a pod's container as the CANN image would, with more arguments."""
    (tmp_path / "pypto-serving").symlink_to(os.path.abspath(BINARY))
    image = {"PATH": f"{tmp_path}:{ROOT}/deploy/container:{os.environ['PATH']}", "HOME": str(tmp_path)}
    image["CANN_SET_ENV"] = standin.environment()["ASCEND_HOME_PATH"] + "/set_env.sh"

    def start(template, *more, **env):
        (container,) = template["spec"]["containers"]
        args = [arg.replace("/tls/", f"{tmp_path}/") for arg in container["args"]]
        program = container.get("command", ["with-cann.sh", "pypto-serving"])
        return stack.enter_context(Process(*args, *more, program=program, env=image | env))

    with contextlib.ExitStack() as stack:
        yield start


def assert_ready(server, rank):
    port = server.wait_log(r"gRPC health on [\d.]+:(\d+)")[1]
    server.wait_log("Application startup complete")
    assert [run("probe", "--grpc-port", port, "--service", name).returncode for name in ("", f"rank-{rank}")] == [0, 0]


def test_the_deployments_pod_becomes_ready(start):
    assert_ready(start(MANIFESTS["one-host"][0]["spec"]["template"], f"--model={TINY}", *SMALL), rank=7)


@pytest.mark.skipif(not hosts.may_make_namespaces(), reason="network namespaces cannot be made here")
@pytest.mark.parametrize("address", ["10.77.0.1", "fd00::1"])
def test_every_pod_is_reached_at_its_address_in_either_family(tmp_path, start, address):
    Certificates(tmp_path, address)
    with hosts.network(0, namespaces=True):
        hosts.ip("address add fd00::1/64 dev lo nodad")
        start(GROUP["workerTemplate"], HCCL_IF_IP=address)
        worker = f"[{address}]:9007" if ":" in address else f"{address}:9007"
        pods = {
            18001: (MANIFESTS["one-host"][0]["spec"]["template"], "--tp=1"),
            18002: (GROUP["leaderTemplate"], f"--workers={worker}", "--dp=1", "--ep=1"),
        }
        env = {"POD_IP": address, "LWS_LEADER_ADDRESS": "localhost.localhost", "LWS_GROUP_SIZE": "2"}
        for port, pod in pods.items():
            server = start(*pod, f"--model={TINY}", *SMALL[:2], "--port=0", f"--grpc-port={port}", **env)
            server.wait_log("Application startup complete")
            assert run("probe", "--host", address, "--grpc-port", port).returncode == 0


def test_the_leader_finds_its_workers(tmp_path, start):
    # No name resolves here, so this shows only whom the leader would dial.
    (tmp_path / "pypto-serving").rename(tmp_path / "real")
    (tmp_path / "pypto-serving").symlink_to("/bin/echo")
    leader = start(GROUP["leaderTemplate"], LWS_LEADER_ADDRESS="g-0.g.space", LWS_GROUP_SIZE=str(GROUP["size"]))
    workers = leader.wait_log(r"--workers=(\S+) --host")[1]
    assert workers.split(",") == [f"g-0-{host}.g.space:{9000 + card}" for host in (1, 2) for card in range(8)]
    (tmp_path / "real").rename(tmp_path / "pypto-serving")

    Certificates(tmp_path, "127.0.0.2", "127.0.0.3")
    pods = [start(GROUP["workerTemplate"], HCCL_IF_IP=f"127.0.0.{host}") for host in (2, 3)]
    workers = workers.replace("g-0-1.g.space", "127.0.0.2").replace("g-0-2.g.space", "127.0.0.3")
    flags = [f"--workers={workers}", f"--model={FIXTURES}/deepseek-v4-tiny", "--quantization=w8a8", *SMALL]
    # The tiny model has too few experts for one group of sixteen.
    args = GROUP["leaderTemplate"]["spec"]["containers"][0]["args"]
    router = start({"spec": {"containers": [{"command": ["pypto-serving"], "args": args}]}}, *flags, "--ep=4")
    assert_ready(router, rank=15)
    pods[0].process.terminate()
    assert pods[0].process.wait() == 0
