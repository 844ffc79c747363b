"""/v1/messages, through Anthropic's client, in each dialect."""

import anthropic
import pytest

from support.scripted import ANSWER, CALLS, REPORT, SCHEMA, THOUGHT, Weather, cue, saying

TOOL = {"name": "weather", "description": "Looks outside.", "input_schema": SCHEMA}
THINKING = {"model": "actor", "thinking": {"type": "adaptive"}}
LIMITED = THINKING | {"max_tokens": 1000}


def said(message):
    key = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [getattr(block, key[block.type]) for block in message.content]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.fixture
def ask(anthropic_client):
    """Asks for a stream and for the whole answer, checks that they agree, and returns the accumulated one."""

    def both(messages, **fields):
        fields = LIMITED | {"messages": messages} | fields
        with anthropic_client.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        whole = anthropic.types.Message.model_validate(anthropic_client.messages.create(**fields).to_dict())
        summaries = [
            (said(m), m.stop_reason, m.stop_sequence, m.usage.output_tokens, prompt_tokens(m))
            for m in (streamed, whole)
        ]
        assert summaries[0] == summaries[1]
        return streamed

    return both


def test_a_whole_tool_loop(ask, anthropic_client):
    first = ask(saying("weather"), tools=[TOOL])
    assert (said(first), first.stop_reason) == ([THOUGHT, "One moment.", CALLS[0][1], CALLS[1][1]], "tool_use")

    content = [{"type": "text", "text": cue("answer")}]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": content} for use in first.content[2:]]
    history = [
        *saying("weather"),
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = ask(history, tools=[TOOL])
    assert (said(second), second.stop_reason) == ([THOUGHT, ANSWER], "end_turn")
    counted = anthropic_client.messages.count_tokens(**THINKING, messages=history, tools=[TOOL])
    assert counted.input_tokens == prompt_tokens(second)


def test_the_clients_own_tool_runner(anthropic_client):
    asked = []

    @anthropic.beta_tool
    def weather(city: str, days: int) -> str:
        """Looks outside."""
        asked.append(("weather", {"city": city, "days": days}))
        return cue("answer")

    runner = anthropic_client.beta.messages.tool_runner(**LIMITED, messages=saying("weather"), tools=[weather])
    assert (said(runner.until_done()), asked) == ([THOUGHT, ANSWER], CALLS)


def test_the_parse_helper(anthropic_client):
    message = anthropic_client.messages.parse(**LIMITED, messages=saying("report"), output_format=Weather)
    assert message.parsed_output == Weather(**REPORT)


def test_each_way_to_stop(ask):
    stopped = ask(saying("answer"), stop_sequences=["zzz", "Question:"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Question:")
    assert said(stopped) == [THOUGHT, ANSWER.partition("Question:")[0]]
    cut = ask(saying("answer"), max_tokens=3)
    assert (cut.stop_reason, [block.type for block in cut.content]) == ("max_tokens", ["thinking"])
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        assert said(ask(saying("calls"), tools=[TOOL], tool_choice=choice)) == [THOUGHT, CALLS[0][1]]


@pytest.mark.parametrize("in_blocks", [True, False])
def test_a_changing_billing_header_does_not_spoil_the_prefix_cache(anthropic_client, in_blocks):
    for call in ("cch=1", "cch=2222"):
        texts = [f"x-anthropic-billing-header: {call};", f"Be {in_blocks}. " * 30]
        system = [{"type": "text", "text": text} for text in texts] if in_blocks else "\n".join(texts)
        usage = anthropic_client.messages.create(**LIMITED, system=system, messages=saying("answer")).usage
    assert usage.input_tokens <= 32 < usage.cache_read_input_tokens


def test_errors_have_anthropics_shape(anthropic_client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
    for fields, kind, words in [
        ({"model": "other"}, "not_found_error", "other"),
        ({"messages": [{"role": "user", "content": [image]}]}, "invalid_request_error", "only text"),
        ({"messages": [*saying("answer"), use]}, "invalid_request_error", "cannot be continued"),
        ({"messages": [{"role": "user", "content": "中 " * 5000}]}, "invalid_request_error", "tokens > 4095 maximum"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "tools[0]"),
        ({"stop_sequences": ["a" * 100_000]}, "invalid_request_error", "stop_sequences"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as raised:
            anthropic_client.messages.create(**LIMITED | {"messages": saying("answer")} | fields)
        body = raised.value.body
        assert (body["type"], body["error"]["type"]) == ("error", kind) and words in body["error"]["message"]
        assert raised.value.request_id
