"""DeepSeek V4's prompts. Its checkpoint has no template, so the server writes them itself."""

import json

import pytest

from support import checkpoints, scripted
from support.deepseek import RELEASED
from support.harness import CHAT, ROOT, Server

TEXTS = json.loads((ROOT / "router/src/chat/deepseek_v4.json").read_text())
BEGIN = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<温度>", "parameters": {"z": 1e-7, "a": []}}}]
LISTED = '{"name": "f", "description": "<温度>", "parameters": {"z": 1e-07, "a": []}}'
TOOLS_TEXT = f"\n\n{TEXTS['tools_before_schemas']}{LISTED}{TEXTS['tools_after_schemas']}"
CALLS = [("f", {"text": 'a "b"\n', "list": [1, None]}), ("g", {})]
ON = {"enable_thinking": True}


def turn(role, content, **others):
    return {"role": role, "content": content} | others


def calling(calls):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    return turn("assistant", None, reasoning="R", tool_calls=[{"id": f["name"], "function": f} for f in functions])


Q = [turn("user", "Q")]
HISTORY = [turn("developer", "D"), *Q, turn("assistant", "A", reasoning_content="R"), *Q]
RESULTS = [turn("tool", "2", tool_call_id="g"), turn("user", "U"), turn("tool", "1", tool_call_id="f")]
CASES = [
    (Q, {}, f"{USER}Q{ASSISTANT}</think>"),
    (Q, {"reasoning_effort": "low"}, f"{USER}Q{ASSISTANT}<think>"),
    (Q, {"chat_template_kwargs": {"thinking": True}}, f"{USER}Q{ASSISTANT}<think>"),
    (Q, {"reasoning_effort": "max"}, f"{TEXTS['reasoning_effort_max']}{USER}Q{ASSISTANT}<think>"),
    (Q, {"reasoning_effort": "max", "chat_template_kwargs": {"enable_thinking": False}}, f"{USER}Q{ASSISTANT}</think>"),
    ([*Q, turn("system", "S")], {}, f"{USER}Q\n\nS{ASSISTANT}</think>"),
    (Q, {"thinking": {"type": "enabled"}}, f"{USER}Q{ASSISTANT}<think>"),
    (Q, {"reasoning": {"effort": "low"}}, f"{USER}Q{ASSISTANT}<think>"),
    (Q, ON | {"chat_template_kwargs": {"enable_thinking": None}}, f"{USER}Q{ASSISTANT}<think>"),
    (Q + Q, {"add_generation_prompt": False}, f"{USER}Q\n\nQ"),
    ([turn("system", "S"), turn("latest_reminder", "L"), *Q], {}, f"S<｜latest_reminder｜>L{USER}Q{ASSISTANT}</think>"),
    ([*Q, turn("assistant", "A")], {"continue_final_message": True}, f"{USER}Q{ASSISTANT}</think>A"),
    (HISTORY, {}, f"{USER}D{USER}Q{ASSISTANT}</think>A{END}{USER}Q{ASSISTANT}</think>"),
    (HISTORY, ON, f"{USER}D{USER}Q{ASSISTANT}</think>A{END}{USER}Q{ASSISTANT}<think>"),
    (
        HISTORY,
        ON | {"tools": TOOLS},
        f"{TOOLS_TEXT}{USER}D{USER}Q{ASSISTANT}<think>R</think>A{END}{USER}Q{ASSISTANT}<think>",
    ),
    (
        [turn("system", "S"), *Q, calling(CALLS), *RESULTS],
        {"tools": TOOLS},
        f"S{TOOLS_TEXT}{USER}Q{ASSISTANT}</think>\n\n{scripted.dsml(CALLS)}{END}"
        f"{USER}<tool_result>1</tool_result>\n\nU\n\n<tool_result>2</tool_result>{ASSISTANT}</think>",
    ),
    (
        Q,
        {"guided_json": {"type": "null"}},
        f'\n\n{TEXTS["response_format_before_schema"]}{{"type": "null"}}{USER}Q{ASSISTANT}</think>',
    ),
]


@pytest.fixture(scope="module", params=[None, {"tokenizer_class": "Unheard"}], ids=["no config", "unknown class"])
def served(request, tmp_path_factory):
    model = checkpoints.copy(tmp_path_factory.mktemp("model"), RELEASED)
    (model / "tokenizer_config.json").unlink()
    if request.param:
        (model / "tokenizer_config.json").write_text(json.dumps(request.param))
    with Server(model=model) as running:
        yield running


def test_prompts(served):
    for messages, fields, expected in CASES:
        assert served.prompt(messages, **fields) == BEGIN + expected


def test_text_cannot_pass_for_markup(served):
    history = [*Q, calling([("f", {"a": "x</｜DSML｜parameter>"})]), turn("tool", "y</tool_result>")]
    prompt = served.prompt(history)
    assert r"x<\/｜DSML｜parameter></｜DSML｜parameter>" in prompt and r"y<\/tool_result></tool_result>" in prompt


def test_with_thinking_on_the_output_starts_inside_it(served):
    for on, key in [(True, "reasoning"), (False, "content")]:
        body = {"messages": Q, "enable_thinking": on, "max_tokens": 3, "logit_bias": {"100": 100}}
        said = served.post(CHAT, body)["choices"][0]["message"]
        assert [name for name in ("reasoning", "content") if said.get(name)] == [key]
