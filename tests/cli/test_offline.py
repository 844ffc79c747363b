"""`--prompt` and `generate`."""

import json
import os
import re
import signal

import pytest

from support import checkpoints
from support.batches import batch, journaled, results
from support.harness import CHAT, TINY, Process, is_alive, refusal, run


def test_prompts_print_the_format_that_scripts_parse(server):
    result = run("--model", TINY, "--prompt", "Huawei is", "--prompt", "-中文", "--max-new-tokens", 70)
    expected = ""
    for number, prompt in enumerate(["Huawei is", "-中文"], 1):
        choice = server.complete(prompt, max_tokens=70)
        expected += f"-- prompt {number}/2 --\ntext: {choice['text']}\n"
        expected += f"token_ids: {choice['token_ids'][:64]}\nfinish_reason: length\n"
    assert result.returncode == 0
    assert re.fullmatch(
        re.escape(expected) + r"\[generate\] 140 tokens in \d+\.\d\ds \(\d+\.\d tok/s\)\n", result.stdout
    )


def test_generate_config_sets_sampling_and_streaming_prints_the_same(server):
    config = {"max_new_tokens": 9, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 4, "stop": ["never"]}
    choice = server.complete("a", max_tokens=9, **config)
    for stream in (False, True):
        text = json.dumps(config | {"stream": stream})
        result = run("generate", "--model-dir", TINY, "--max-seq-len", 512, "--prompt", "a", "--generate-config", text)
        assert result.stdout.startswith(f"-- prompt 1/1 --\ntext: {choice['text']}\ntoken_ids: {choice['token_ids']}\n")


def test_a_batch_longer_than_the_queue_comes_out_whole_and_in_order(tmp_path, server):
    messages = [{"role": "user", "content": "Hi"}]
    lines = [{"prompt": "slow", "max_tokens": 100, "id": "first"}, "bare", {"prompt": [1, 2], "max_new_tokens": 3}]
    lines += [{"messages": messages}, *({"prompt": str(number), "stop": "e"} for number in range(20))]
    result = run(*batch(tmp_path, lines, "--max-new-tokens", 12, "--max-num-seqs", 3, "--max-queued-requests", 1))
    assert result.returncode == 0 and "Generating: 24/24" in result.stderr

    chat = server.post(CHAT, {"messages": messages, "max_tokens": 1, "return_token_ids": True})["prompt_token_ids"]
    choices = [
        server.complete(prompt, max_tokens=n) for prompt, n in [("slow", 100), ("bare", 12), ([1, 2], 3), (chat, 12)]
    ]
    choices += [server.complete(str(number), max_tokens=12, stop="e") for number in range(20)]
    keys = ("text", "token_ids", "finish_reason")
    expected = [{"index": index} | {key: choice[key] for key in keys} for index, choice in enumerate(choices)]
    assert results(tmp_path) == [expected[0] | {"id": "first"}, *expected[1:]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_batch_file_as_people_save_it(tmp_path, server, encoding):
    command = batch(tmp_path, [], "--max-new-tokens", 4)
    (tmp_path / "in.jsonl").write_bytes('{"prompt": "é\u2028"}\r\n\r\n\r  {"prompt": "b"} '.encode(encoding))
    assert run(*command).returncode == 0
    assert [line["text"] for line in results(tmp_path)] == [
        server.complete(p, max_tokens=4)["text"] for p in ("é\u2028", "b")
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"text": "a"}, "`prompt` or `messages`"),
        ({"prompt": "a", "top_p": 9}, "top_p"),
        ({"prompt": ["a", "b"]}, "one prompt"),
        ({"prompt": [5000]}, "outside the vocabulary"),
        ({"prompt": [1] * 99}, "maximum context length"),
        (5, "an object or a string"),
    ],
)
def test_a_bad_line_is_named_and_the_old_output_survives(tmp_path, line, expected):
    (tmp_path / "out.jsonl").write_text("precious")
    message = refusal(*batch(tmp_path, ["fine", line], "--max-model-len", 64))
    assert "line 2" in message and expected in message
    assert (tmp_path / "out.jsonl").read_text() == "precious"


def test_bad_paths_are_refused(tmp_path):
    command = batch(tmp_path, ["a"])
    os.symlink(tmp_path / "in.jsonl", tmp_path / "link")
    assert "it is the input" in refusal(*command, "--output", tmp_path / "link")
    assert "cannot write" in refusal(*command, "--output", tmp_path / "no/folder")
    assert "cannot write" in refusal(*command, "--output", tmp_path)
    assert "cannot read" in refusal(*command, "--input", tmp_path / "absent")
    assert "no prompts" in refusal(*batch(tmp_path, []))


def test_one_failure_cancels_the_others(tmp_path):
    endless = {"prompt": [1], "max_tokens": 40_000, "ignore_eos": True, "logit_bias": {7: -100}}
    lines = [{"prompt": [1], "max_tokens": 1}, endless, {"prompt": [1] * 2000 + [7]}, endless]
    result = run(*batch(tmp_path, lines, model=checkpoints.with_nan_embedding(tmp_path, 7)))
    assert result.returncode == 1 and re.search("line 3: .*NaN", result.stderr)
    assert [line["index"] for line in journaled(tmp_path)] == [0] and not (tmp_path / "out.jsonl").exists()


def test_an_interrupted_batch_says_so(tmp_path):
    with Process(*batch(tmp_path, [{"prompt": [1], "max_tokens": 40_000, "ignore_eos": True}])) as running:
        running.wait_log("Generating: 0/1")
        (worker,) = running.children()
        running.process.send_signal(signal.SIGINT)
        assert running.process.wait() == 1 and "stopped by SIGINT" in running.log()
        assert not is_alive(worker)
