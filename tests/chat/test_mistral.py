"""Tool conversations under a template that is as particular as Mistral's, whose markers are special tokens."""

import json
import re

import pytest

from support import scripted
from support.harness import CHAT, Server
from support.scripted import ANSWER, CALLS, SCHEMA, cue, saying

FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
RULE = {"role": "system", "content": "Rule."}
QUESTION = {"role": "user", "content": "Q"}
# This template demands ids of nine characters, and that user and assistant take turns around the calls. It shows the
# system message only inside a user message that ends the conversation.
TEMPLATE = (
    "{% macro nine(id) %}{{ id if id | length == 9 else raise_exception('An id has nine characters.') }}{% endmacro %}"
    "{% set rule = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if rule else messages %}"
    "{% for turn in turns if turn.role != 'tool' and not turn.tool_calls %}"
    "{{ raise_exception('Out of turn.') if turn.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    "{{ tools | tojson if tools }}{% for turn in turns %}"
    "{% if turn.role == 'user' %}(user {{ rule if loop.last }}{{ turn.content }})"
    "{% elif turn.role == 'tool' %}(result {{ nine(turn.tool_call_id) }} {{ turn.content }})"
    "{% elif turn.tool_calls %}WRITTEN_CALLS<|im_end|>"
    "{% else %}{{ turn.content }}<|im_end|>{% endif %}{% endfor %}"
)
EACH = "{% for call in turn.tool_calls %}"
FIRST, SECOND = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)
LISTED = [{"name": name, "arguments": arguments, "id": f"abcdefgh{at}"} for at, (name, arguments) in enumerate(CALLS)]
# This table says how the template writes calls in each form, and what the model says. A script can hold a token only
# once, so the second call of a series spells its markers out.
FORMS = {
    "list": (
        "[TOOL_CALLS] [" + EACH + '{"name": "{{ call.function.name }}", "arguments": '
        '{{ call.function.arguments | tojson }}, "id": "{{ nine(call.id) }}"}{{ ", " if not loop.last }}{% endfor %}]',
        ["[TOOL_CALLS]", " " + json.dumps(LISTED, ensure_ascii=False)],
    ),
    "series": (
        EACH + "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ nine(call.id) }}"
        "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}",
        ["[TOOL_CALLS]", "weather", "[CALL_ID]", "abcdefgh0", "[ARGS]", f"{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}"],
    ),
}


@pytest.fixture(scope="module", params=FORMS)
def actor(request, tmp_path_factory):
    """Takes the place of the shared scripted server, so that the API clients talk to this one."""
    written, script = FORMS[request.param]
    model = scripted.build(tmp_path_factory.mktemp("actor"), "qwen3", {"calls": script, "answer": ANSWER})
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("WRITTEN_CALLS", written))
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for marker in ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"):
        if marker in script:
            added.append(added[0] | {"id": tokenizer["model"]["vocab"][marker], "content": marker, "special": True})
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server("--served-model-name", "actor", model=model) as running:
        yield running


def calls_of(choice):
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def exchange(*ids):
    calls = [{"id": each, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "Sleet."} for each in ids]
    return [{"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_calls_are_understood_with_no_flag(actor, tool_choice, strict):
    tools = [{"type": "function", "function": FUNCTION | {"strict": strict}}]
    fields = {"tools": tools, "tool_choice": tool_choice, "max_tokens": 100}
    choice = actor.chat(saying("calls"), **fields)
    assert (calls_of(choice), choice["message"]["content"], choice["finish_reason"]) == (CALLS, None, "tool_calls")
    chunks = actor.stream(CHAT, {"messages": saying("calls")} | fields)
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    pieces = [delta["function"]["arguments"] for delta in deltas if delta["index"] == 0]
    assert len(pieces) > 2 and json.loads("".join(pieces)) == CALLS[0][1]


def test_a_grammar_lets_the_model_write_the_special_token(actor):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 1, "return_token_ids": True}
    marker = actor.post("/tokenize", {"prompt": "[TOOL_CALLS]"})["tokens"]
    choice = actor.chat(saying("calls"), **fields)
    assert choice["token_ids"] == marker and not choice["message"]["content"]


def test_a_second_call_that_is_not_allowed_leaves_no_text(actor):
    choice = actor.chat(saying("calls"), tools=TOOLS, parallel_tool_calls=False, max_tokens=100)
    assert (calls_of(choice), choice["message"]["content"], choice["finish_reason"]) == (CALLS[:1], None, "tool_calls")


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_ids_that_do_not_fit_are_shortened_alike_in_calls_and_results(actor, tools):
    history = [QUESTION, *exchange("abcDEF123", "call_0123456789_a", "call_0123456789_b", "call_0001", "1")]
    prompt = actor.prompt(history, tools=tools)
    ids = re.findall(r"\(result ([a-zA-Z0-9]{9}) ", prompt)
    assert len(set(ids)) == 5 and ids[0] == "abcDEF123"
    assert re.findall(r'(?:"id": "|\[CALL_ID\])(.{9})', prompt) == ids
    assert actor.prompt(history, tools=tools) == prompt


def test_a_template_that_takes_long_ids_gets_them_as_they_are():
    template = "{% for turn in messages %}{{ turn | tojson }}{% endfor %}"
    with Server("--chat-template", template) as server:
        assert server.prompt([QUESTION, *exchange("call_0123456789")]).count('"call_0123456789"') == 2


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_the_system_message_is_shown_whoever_speaks_last(actor, tools):
    assert actor.prompt([RULE], tools=tools).endswith("(user Rule.\n\n)")
    asked = actor.prompt([RULE, QUESTION], tools=tools)
    assert asked.endswith("(user Rule.\n\nQ)")
    answered = actor.prompt([RULE, QUESTION, *exchange("a")], tools=tools)
    assert answered.startswith(asked) and answered.count("Rule.") == 1


def test_messages_out_of_turn_are_shown(actor):
    assert actor.prompt([QUESTION, QUESTION]) == "(user Q\n\nQ)"
    for role in ("user", "system"):
        prompt = actor.prompt([RULE, QUESTION, *exchange("a"), {"role": role, "content": "More."}], tools=TOOLS)
        assert prompt.endswith("Sleet.)Noted.<|im_end|>(user Rule.\n\nMore.)")


def test_a_tool_loop_of_chat_completions(openai_client):
    fields = {"model": "actor", "tools": TOOLS, "max_tokens": 100}
    history = [RULE, *saying("calls")]
    said = openai_client.chat.completions.create(messages=history, **fields).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": cue("answer")} for call in said.tool_calls]
    reply = openai_client.chat.completions.create(messages=[*history, said, *results], **fields)
    assert reply.choices[0].message.content == ANSWER


def test_a_tool_loop_of_responses(openai_client):
    fields = {"model": "actor", "tools": [{"type": "function"} | FUNCTION], "max_output_tokens": 100}
    calls = openai_client.responses.create(input=saying("calls"), instructions="Rule.", **fields).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": cue("answer")} for call in calls]
    reply = openai_client.responses.create(input=[*saying("calls"), *calls, *results], instructions="Rule.", **fields)
    assert reply.output_text == ANSWER


def test_a_tool_loop_of_anthropics_messages(anthropic_client):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    fields = {"model": "actor", "system": "Rule.", "tools": tools, "max_tokens": 100}
    uses = anthropic_client.messages.create(messages=saying("calls"), **fields).content
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": cue("answer")} for use in uses]
    answered = {"role": "user", "content": [*results, {"type": "text", "text": "Be brief."}]}
    history = [*saying("calls"), {"role": "assistant", "content": uses}, answered]
    assert anthropic_client.messages.create(messages=history, **fields).content[0].text == ANSWER
