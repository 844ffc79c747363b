"""Each flag is honoured, warned about or refused."""

import pytest

from support import checkpoints
from support.harness import CHAT, COMPLETIONS, TINY, Server, refusal, run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--backend", "npu"], "libascendcl.so"),
        (["--platform", "a2a3"], "libascendcl.so"),
        (["--device", "1"], "libascendcl.so"),
        (["--expert-parallel-size", 2], "--ep 2"),
        (["--max-new-tokens", 0], "max_new_tokens"),
        (["--speculative-config", "{}"], "--speculative-config"),
        (["--port", 1, "--grpc-port", 1], "both 1"),
        (["--threads", 0], "--threads"),
        (["--max-num-seqs", 0], "--max-num-seqs"),
        (["--block-size", 24], "multiple of 16"),
        (["--max-model-len", 50_000], "40960"),
        (["--max-model-len", 1000, "--num-kv-blocks", 4], "--num-kv-blocks"),
        (["--num-kv-blocks", 4_000_000_000], "--num-kv-blocks"),
        (["--no-enable-chunked-prefill", "--max-model-len", 99, "--max-num-batched-tokens", 9], "at least"),
        (["--dtype", "float32", "--quantization", "w8a8"], "--quantization"),
        *[(["--step-timeout", value], "positive") for value in (0, -1, "inf", "nan")],
        (["--generate-config", '{"temprature": 1}'], "temprature"),
        (["--generate-config", '{"stop": 5}'], "stop"),
        (["--generate-config", '{"top_p": 5}'], "top_p"),
        (["--temperature", -1], "temperature"),
        (["--prompt", "a", "--prompt", "b", "--generate-config", '{"stream": true}'], "one --prompt"),
        (["--prompt", "a", "--prompt", ""], "prompt 2"),
    ],
    ids=str,
)
def test_bad_settings(flags, expected):
    assert expected in refusal("--model", TINY, "--port", 0, *flags)


def test_a_bad_variable_is_named_and_a_blank_one_is_unset():
    command = ["--model", TINY, "--prompt", "a", "--max-new-tokens", 1]
    assert "SERVING_WORKER_STEP_TIMEOUT" in refusal(*command, env={"SERVING_WORKER_STEP_TIMEOUT": "soon"})
    assert run(*command, env={"SERVING_WORKER_STEP_TIMEOUT": " "}).returncode == 0


def test_an_npu_launch_line_runs_on_the_cpu_with_one_warning():
    flags = "--backend cpu --platform a2a3 --device 3 --dp 1 --tp 1 --dtype bfloat16 --kv-cache-dtype auto"
    flags += " --max-model-len 1024 --block-size 128 --npu-memory-utilization 0.9 --max-num-seqs 16"
    flags += " --max-num-batched-tokens 4096 --long-prefill-token-threshold 128 --ring-heap 1,2,3,0"
    flags += " --no-enable-prefix-caching --enable-prefix-caching --enable-chunked-prefill"
    with Server(*flags.split()) as server:
        (warning,) = [line for line in server.log().splitlines() if "WARN" in line]
        assert all(flag in warning for flag in ("--platform", "--ring-heap", "--npu-memory-utilization"))
        assert "1024 tokens in a sequence, 16 sequences, 4096 tokens in a step" in server.log()
        usages = [server.complete([1] * 200, max_tokens=1)["usage"] for _ in range(2)]
        assert usages[1]["prompt_tokens_details"]["cached_tokens"] == 128


def test_sampling_defaults_come_from_the_request_then_the_flag_then_the_checkpoint(server, tmp_path):
    def sample(server, **fields):
        return server.post(COMPLETIONS, {"prompt": "a", "seed": 1, "max_tokens": 40} | fields)["choices"]

    assert sample(server) == sample(server, temperature=0.6, top_k=20, top_p=0.95) != sample(server, temperature=0)
    with Server("--generate-config", '{"temperature": 3, "max_new_tokens": 5, "ignore_eos": true}') as configured:
        assert sample(configured) == sample(server, temperature=3, ignore_eos=True)
        assert sample(configured, temperature=0) == sample(server, temperature=0)
        assert (
            configured.post(CHAT, {"messages": [{"role": "user", "content": "a"}]})["usage"]["completion_tokens"] == 5
        )
    model = checkpoints.copy(tmp_path)
    checkpoints.edit_json(model / "generation_config.json", do_sample=False)
    with Server(model=model) as greedy:
        assert sample(greedy) == sample(server, temperature=0)


def test_usage_can_be_forced_into_streams():
    with Server("--enable-force-include-usage") as server:
        assert server.stream(COMPLETIONS, {"prompt": "a", "max_tokens": 1})[-1]["usage"]["completion_tokens"] == 1


def test_a_default_length_gives_way_to_min_tokens():
    with Server("--max-new-tokens", 5) as server:
        assert server.complete("a", min_tokens=10)["usage"]["completion_tokens"] == 10


def test_listening_beyond_loopback_gets_a_warning():
    with Server("--host", "0.0.0.0") as server:
        assert "There is no API key" in server.log()


def test_a_seed_makes_a_run_repeatable_and_leaves_its_requests_different():
    def texts(seed):
        flags = ["--prompt", "a", "--prompt", "a", "--temperature", 5, "--max-new-tokens", 9, "--seed", seed]
        return [line for line in run("--model", TINY, *flags).stdout.splitlines() if line.startswith("token_ids")]

    first, second = texts(1)
    assert first != second and texts(1) == [first, second] != texts(2)
