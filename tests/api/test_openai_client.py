"""The stock client, against a real model."""

import openai
import pytest

MODEL = "SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(smollm2, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with openai.OpenAI(base_url=f"{smollm2.url}/v1", api_key="none", max_retries=0) as connected:
        yield connected


def test_models(client):
    assert [(model.id, model.owned_by) for model in client.models.list()] == [(MODEL, "pypto")]
    assert client.models.retrieve(MODEL).id == MODEL


def test_chat_whole_and_streamed(client):
    whole = client.chat.completions.create(model=MODEL, messages=QUESTION, logprobs=True, top_logprobs=2)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    *said, _end = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in said).decode() == choice.message.content
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].token == entry.token for entry in said)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())

    options = {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model=MODEL, messages=QUESTION, **options) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.role, streamed.choices[0].message.content) == (
        "assistant",
        choice.message.content,
    )
    assert streamed.choices[0].logprobs.content == choice.logprobs.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_a_second_turn_reuses_the_first(client):
    first = client.chat.completions.create(model=MODEL, messages=QUESTION, max_completion_tokens=30)
    history = [*QUESTION, first.choices[0].message.model_dump(), {"role": "user", "content": "And of Italy?"}]
    second = client.chat.completions.create(model=MODEL, messages=history, max_completion_tokens=30)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= 32


def test_completions_whole_and_streamed(client):
    arguments = {"model": MODEL, "prompt": "1, 2, 3, 4,", "stop": ", 8"}
    assert client.completions.create(**arguments).choices[0].text == " 5, 6, 7"
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**arguments, stream=True)) == " 5, 6, 7"


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model=MODEL, messages=QUESTION, top_p=2)
    assert raised.value.param == "top_p"
