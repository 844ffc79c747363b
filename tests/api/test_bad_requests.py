"""A bad request gets a 4xx that names the field, before any event, and harms nothing."""

import pytest

from support import checkpoints
from support.harness import CHAT, COMPLETIONS, Server

USER = {"role": "user", "content": "a"}
SHARED = [
    *[("temperature", value) for value in (-1, 1e300, "hot")],
    *[("top_p", value) for value in (-0.1, 1.5)],
    *[("top_k", value) for value in (-2, 1.5)],
    *[("max_tokens", value) for value in (-1, 2.5, "9", 2**64)],
    *[("logit_bias", value) for value in ({"1024": 1}, {"-1": 1}, {"word": 1}, {"1": 101}, [1])],
    *[("stop", value) for value in ([1], ["a"] * 65, "a" * 1025, 5)],
    *[("stop_token_ids", value) for value in ([151645], [1024], [-1], [2**32], 5, [1] * 1025)],
    *[("repetition_penalty", value) for value in (0, 1e-300)],
    *[("n", value) for value in (0, 129)],
    ("min_p", 2),
    ("min_tokens", 99),
    ("presence_penalty", 3),
    ("frequency_penalty", -3),
    ("seed", 1.5),
    ("stream_options", 5),
    ("ignore_eos", "yes"),
    *[("cache_salt", value) for value in (5, "x" * 1025)],
    ("logit_bias", {"0" * zeros + "1": 1 for zeros in range(4097)}),
    ("model", 5),
    *[("response_format", value) for value in ("json", {"type": "xml"}, {"type": "json_schema"})],
    *[("structured_outputs", value) for value in ({"regex": "("}, {"choice": []}, {"regex": "a", "choice": ["a"]})],
    ("priority", "high"),
    ("best_of", 2),
    *[("prompt_logprobs", value) for value in (21, -1)],
    *[("bad_words", value) for value in ([" "], ["a" * 20_000], "a")],
    *[("allowed_token_ids", value) for value in ([], [1024])],
    *[("truncate_prompt_tokens", value) for value in (0, -2)],
    ("thinking_token_budget", -2),
    ("thinking", {"budget_tokens": "many"}),
    ("lora_path", "sql"),
    ("web_search_options", {}),
    ("separate_reasoning", False),
    ("context_management", {"edits": [{"type": "compact_20260112"}]}),
    ("structured_outputs", {"regex": "a", "disable_any_whitespace": True}),
    *[(field, ["a"]) for field in ("logits_processors", "stop_regex", "input_ids", "logprob_token_ids")],
    *[(field, {"a": 1}) for field in ("vllm_xargs", "kv_transfer_params", "session_params", "moderation")],
]
OWN = {
    COMPLETIONS: [
        *[("prompt", value) for value in (None, "", [], [[]], 5, [1024], [-1], [2**32], [1.5], [1, "a"], ["a", 1])],
        *[("prompt", value) for value in ([[1], [1024]], [5] * 2048, "中 " * 2048, "a " * 3_000_000, ["a"] * 3000)],
        *[("logprobs", value) for value in (21, -1, True)],
        ("echo", 1),
        ("suffix", "a"),
    ],
    CHAT: [
        *[("messages", value) for value in (None, [], "a", ["a"], [{"content": "a"}], [{"role": "user"}])],
        *[("messages", [USER | {"content": value}]) for value in (5, [{"type": "image_url"}], "中 " * 2048)],
        ("messages", [USER | {"role": "wizard"}]),
        ("messages", [USER | {"tool_calls": 5}]),
        ("max_completion_tokens", 0),
        ("top_logprobs", 3),
        ("logprobs", 5),
        *[("tools", value) for value in (["a"], [{"type": "custom"}], [{"function": {"name": 'a"'}}])],
        ("tools", [{"function": {"name": "a"}}] * 1025),
        ("messages", [USER | {"content": [{"type": "input_audio"}]}]),
        ("reasoning_effort", "extreme"),
        ("tool_choice", "required"),
        ("continue_final_message", True),
        ("chat_template_kwargs", []),
    ],
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", OWN)
def test_each_bad_field_is_named(server, path, stream):
    for field, value in SHARED + OWN[path]:
        body = {"prompt": "a", "messages": [USER], "max_tokens": 2, "stream": stream, field: value}
        status, reply = server.call(path, body)
        error = reply.get("error", {})
        assert (status, error.get("type")) == (400, "invalid_request_error"), (field, str(value)[:80])
        assert error["param"].startswith(field) and field in error["message"]
    assert server.complete("a", max_tokens=1)["finish_reason"] == "length"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 9999])
def test_a_body_that_is_no_json_object(server, body):
    status, reply = server.call(COMPLETIONS, body)
    assert status == 400 and "JSON" in reply["error"]["message"]


def test_other_statuses(server):
    for status, reply in [
        (404, server.call(COMPLETIONS, {"prompt": "a", "model": "other"})),
        (404, server.call("/v1/models/other")),
        (404, server.call("/v1/nothing")),
        (405, server.call(COMPLETIONS)),
        (413, server.call(COMPLETIONS, b" " * (16 * 2**20 + 1))),
    ]:
        assert (reply[0], set(reply[1]["error"])) == (status, {"message", "type", "param", "code"})


def test_an_error_does_not_repeat_a_huge_value(server):
    _, reply = server.call(COMPLETIONS, {"prompt": "a", "top_k": "中" * 100_000})
    assert len(reply["error"]["message"]) < 300


def test_banning_every_token_harms_nothing(server):
    fields = {"stop_token_ids": list(range(1024)), "min_tokens": 2}
    for temperature in (0, 1):
        assert server.complete("a", temperature=temperature, **fields)["finish_reason"] == "stop"


def test_text_with_a_token_that_the_model_lacks(tmp_path):
    model = checkpoints.copy(tmp_path, vocab_size=1000)
    tensors = checkpoints.read_tensors(model)
    checkpoints.write_tensors(model, {name: t[:1000] if len(t) == 1024 else t for name, t in tensors.items()})
    with Server(model=model) as server:
        status, reply = server.call(COMPLETIONS, {"prompt": "<think>"})
        assert status == 400 and "outside the vocabulary" in reply["error"]["message"]


def test_a_request_that_computes_nan_fails_alone(tmp_path, server, tokenizer):
    with Server("--num-kv-blocks", 2, model=checkpoints.with_nan_embedding(tmp_path, 7)) as damaged:
        status, reply = damaged.call(COMPLETIONS, {"prompt": [7] * 40})
        assert status == 500 and "NaN" in reply["error"]["message"]
        assert "NaN" in damaged.stream(COMPLETIONS, {"prompt": [7]})[-1]["error"]["message"]
        poisoned = [{"role": "user", "content": tokenizer.decode([7])}]
        for path, last in [("/v1/messages", b"event: error"), ("/v1/responses", b"event: response.failed")]:
            answer = damaged.send(path, {"messages": poisoned, "input": poisoned, "stream": True}).getresponse()
            name, data = answer.read().splitlines()[-3:-1]
            assert name == last and b"NaN" in data
        assert damaged.complete([138], max_tokens=32) == server.complete([138], max_tokens=32)


def test_what_real_clients_send_is_read_as_they_mean_it(server):
    plain = server.complete("a", max_tokens=3, seed=5)
    assert server.complete("a", max_tokens=3.0, seed=5.0, top_k=-1.0, n=1.0) == plain
    assert server.complete("a", max_tokens=3, stop="") == server.complete("a", max_tokens=3, stop=[""]) == plain
    assert server.complete("a", max_tokens=3, temperature=50, top_p=0) == plain
