"""Health over gRPC and HTTP, with the stock clients."""

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from support import checkpoints
from support.harness import Server, run

SERVING = HealthCheckResponse.SERVING
NOT_SERVING = HealthCheckResponse.NOT_SERVING


def grpc_port(server):
    return server.wait_log(r"gRPC health on \S+:(\d+)")[1]


def channel(server):
    return grpc.insecure_channel(f"127.0.0.1:{grpc_port(server)}", [("grpc.enable_http_proxy", 0)])


def test_check_watch_and_probe_follow_a_restart(tmp_path):
    model = checkpoints.copy(tmp_path)
    with Server("--dp", 2, "--grpc-port", 0, model=model) as server, channel(server) as connected:
        health = HealthStub(connected)

        def statuses():
            return [health.Check(HealthCheckRequest(service=name)).status for name in ("", "rank-0", "rank-1")]

        def probe(*flags):
            result = run("probe", "--grpc-port", grpc_port(server), *flags)
            return result.returncode, result.stdout

        watch = health.Watch(HealthCheckRequest())
        assert (statuses(), next(watch).status, probe()) == ([SERVING] * 3, SERVING, (0, "SERVING\n"))
        with checkpoints.blocked(model):
            server.kill_and_wait(1)
            assert statuses() == [SERVING, SERVING, NOT_SERVING]
            assert probe("--service", "rank-1") == (1, "NOT_SERVING\n")
            server.kill_and_wait(0)
            assert (statuses(), next(watch).status) == ([NOT_SERVING] * 3, NOT_SERVING)
        assert next(watch).status == SERVING


def test_unknown_services_and_reflection():
    with Server("--grpc-port", 0) as server, channel(server) as connected:
        for name in ("rank-1", "other"):
            with pytest.raises(grpc.RpcError) as raised:
                HealthStub(connected).Check(HealthCheckRequest(service=name))
            assert raised.value.code() == grpc.StatusCode.NOT_FOUND
        watched = next(HealthStub(connected).Watch(HealthCheckRequest(service="other")))
        assert watched.status == HealthCheckResponse.SERVICE_UNKNOWN
        database = ProtoReflectionDescriptorDatabase(connected)
        assert "grpc.health.v1.Health" in database.get_services()
        assert database.FindFileContainingSymbol("grpc.health.v1.Health").package == "grpc.health.v1"
        assert server.ranks() == [
            {"rank": 0, "pid": server.worker(), "device": "cpu", "state": "serving", "restarts": 0}
        ]
        port = grpc_port(server)
    result = run("probe", "--grpc-port", port)
    assert result.returncode == 1 and "cannot probe" in result.stderr


def test_while_loading_the_server_is_live_but_not_serving(tmp_path):
    model = checkpoints.copy(tmp_path)
    with checkpoints.blocked(model), Server("--grpc-port", 0, model=model, ready=False) as server:
        assert (server.call("/health/live")[0], server.ranks()[0]["state"]) == (200, "loading")
        assert run("probe", "--grpc-port", grpc_port(server)).stdout == "NOT_SERVING\n"
