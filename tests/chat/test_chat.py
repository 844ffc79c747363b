"""Chat prompts are those of transformers, byte for byte."""

import json

import pytest
from transformers import AutoTokenizer

from support import checkpoints, packages
from support.harness import CHAT, TINY, Server, refusal

USER = {"role": "user", "content": "  Hi <b>&'\" 中文\n"}
PARAMETERS = {"type": "object", "properties": {"z": {"minimum": 1e-7, "maximum": 1e22, "default": 1.0}, "a": {}}}
FUNCTION = {"name": "check", "description": "temp > 10 & user's choice, 温度😀", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"z": 2.5, "a": [None, True, "é"]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "fine"}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "check", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def thought(key):
    return {"role": "assistant", "content": "Yes.", key: " Let me see.\n"}


# Each case has what a client sends, and the arguments that give transformers the same prompt.
CASES = [
    ({"messages": [{"role": "system", "content": "Be brief."}, USER]}, {}),
    ({"messages": [USER], "tools": TOOLS}, {"tools": TOOLS}),
    ({"messages": [USER], "tools": TOOLS, "tool_choice": "none"}, {}),
    ({"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
    ({"messages": [USER], "reasoning_effort": "none"}, {"enable_thinking": False}),
    ({"messages": [USER], "add_generation_prompt": False}, {"add_generation_prompt": False}),
    (
        {"messages": [USER, calling(json.dumps(ARGUMENTS, separators=(",", ":"))), RESULT], "tools": TOOLS},
        {"conversation": [USER, calling(ARGUMENTS) | {"content": ""}, RESULT], "tools": TOOLS},
    ),
    (
        {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": None, "refusal": None}, USER]},
        {"conversation": [USER, {"role": "assistant", "content": ""}, USER]},
    ),
    (
        {"messages": [USER, calling("{}") | thought("reasoning"), RESULT, RESULT], "tools": TOOLS},
        {"conversation": [USER, calling({}) | thought("reasoning_content"), RESULT, RESULT], "tools": TOOLS},
    ),
    (
        {"messages": [USER, {"role": "assistant", "content": "It is "}], "continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
    ),
    ({"messages": [USER, thought("reasoning_content")]}, {}),
    ({"messages": [USER, thought("reasoning")]}, {"conversation": [USER, thought("reasoning_content")]}),
    ({"messages": [USER, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, USER]}, {}),
    (
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]}, USER]},
        {"conversation": [{"role": "system", "content": "a\nb"}, USER]},
    ),
]

PYTHON_HABITS = """\
{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ documents }} {{ [1, 'a', none, true, 2.0] }} {{ {'k': false} }}
    {% set state = namespace(count=0) %}
{{ 1e-7 }} {{ [1e22, {'k': 2.5e-9}] }} {{ 1e16 | string }}
{% for message in messages[::-1] if message.role != 'tool' %}
    {% if state.count > 1 %}{% break %}{% endif %}
    {% set state.count = state.count + 1 %}
    {%- generation -%}
  {{ message['content'].strip().split(' ')[-1].upper() }}|{{ message.content.lstrip(' H').startswith(('i', 'x')) }}
    {%- endgeneration %}
  {{ message.get('name', 'nobody').title() }} {{ message.content | trim | length }} {{ 'name' in message }}
{% endfor %}
{% if tools is not none %}
{{ tools | tojson(indent=2) }}{{ tools[0] | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
{% for key, value in tools[0].function.items() %}
{{ key }}={{ value.keys() | list if value is mapping else value }}
{% endfor %}
{% endif %}
{{ strftime_now('%Y') | length }}
"""


def assert_renders_like_transformers(model, tokenizer):
    reference = AutoTokenizer.from_pretrained(model)
    with Server(model=model) as server:
        for body, arguments in CASES:
            arguments = {"conversation": body["messages"], "add_generation_prompt": True} | arguments
            try:
                expected = reference.apply_chat_template(tokenize=False, **arguments)
            except ValueError:
                # The template leaves out the message to continue.
                assert "continue_final_message" in body and server.call(CHAT, body | {"max_tokens": 1})[0] == 400
                continue
            ids = server.post(CHAT, body | {"max_tokens": 1, "return_token_ids": True})["prompt_token_ids"]
            assert tokenizer.decode(ids, skip_special_tokens=False) == expected


def with_template(folder, template, **settings):
    model = checkpoints.copy(folder)
    checkpoints.edit_json(model / "tokenizer_config.json", chat_template=template, **settings)
    return model


def test_the_fixtures_template(tmp_path, tokenizer):
    assert_renders_like_transformers(checkpoints.copy(tmp_path), tokenizer)


def test_the_real_qwen3_template(tmp_path, tokenizer):
    template = packages.qwen3("tokenizer_config.json")["chat_template"]
    assert_renders_like_transformers(with_template(tmp_path, template), tokenizer)


def test_python_habits_and_special_tokens_given_as_objects(tmp_path, tokenizer):
    bos = {"__type": "AddedToken", "content": "<|im_start|>", "special": True}
    assert_renders_like_transformers(with_template(tmp_path, PYTHON_HABITS, bos_token=bos), tokenizer)


def test_named_templates(tmp_path, tokenizer):
    templates = [{"name": name, "template": name + "{{ messages | length }}"} for name in ("tool_use", "default")]
    assert_renders_like_transformers(with_template(tmp_path, templates), tokenizer)


def test_named_templates_as_transformers_saves_them(tmp_path, tokenizer):
    saved = AutoTokenizer.from_pretrained(TINY)
    saved.chat_template = {name: name + "{{ messages | length }}" for name in ("tool_use", "default")}
    model = checkpoints.copy(tmp_path)
    saved.save_pretrained(model)
    assert (model / "additional_chat_templates/tool_use.jinja").exists()
    assert_renders_like_transformers(model, tokenizer)


def test_none_is_not_iterable(tmp_path, tokenizer):
    template = "{% if tools is iterable and tools | length > 0 %}some{% else %}none{% endif %}"
    assert_renders_like_transformers(with_template(tmp_path, template), tokenizer)


@pytest.mark.parametrize("inline", [checkpoints.ABSENT, "the loser"])
def test_a_template_file_wins_and_may_have_windows_line_ends(tmp_path, tokenizer, inline):
    model = with_template(tmp_path, inline)
    (model / "chat_template.jinja").write_bytes(b"{% for m in messages %}\r\n{{ m.role }}\r\n{% endfor %}\r\n")
    assert_renders_like_transformers(model, tokenizer)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (checkpoints.ABSENT, "no chat template"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_template_trouble_is_a_400_and_completions_still_work(tmp_path, template, reason):
    with Server(model=with_template(tmp_path, template)) as server:
        status, reply = server.call(CHAT, {"messages": [USER]})
        assert status == 400 and reason in reply["error"]["message"]
        assert server.complete("a", max_tokens=1)["finish_reason"] == "length"


def test_chat_may_fill_the_context():
    with Server("--max-model-len", 400) as server:
        assert server.post(CHAT, {"messages": [USER], "ignore_eos": True})["usage"]["total_tokens"] == 400


def test_a_template_from_the_command_line(tmp_path, tokenizer):
    (tmp_path / "own.jinja").write_text("\ufeff{{ messages[0].role }}!")
    with Server("--chat-template", tmp_path / "own.jinja") as server:
        assert tokenizer.decode(server.post("/tokenize", {"messages": [USER]})["tokens"]) == "user!"
    for bad in (tmp_path / "missing.jinja", "{% if %}"):
        assert "--chat-template" in refusal("--model", TINY, "--port", 0, "--chat-template", bad)
