"""The routes of embedding and rerank models, on small random checkpoints."""

import base64
import contextlib
import json
import os
import select
import signal
from pathlib import Path

import jsonschema
import numpy as np
import openai
import pytest

from support import encoders
from support.batches import batch, call, results
from support.collectors import HttpCollector, attributes
from support.harness import CHAT, COMPLETIONS, Server, refusal, run, wait_for
from support.retrieval import embed, ranking, scores, unit

EMBEDDINGS, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
QUERY = "what is a page?"
DOCUMENTS = ["a page holds some tokens.", "no", "the rank is in the cache", "no"]
PAIRS = {"query": QUERY, "documents": DOCUMENTS}
LONG = "a page " * 200


@pytest.fixture(scope="module")
def embedding_model(tmp_path_factory):
    model = encoders.checkpoint(tmp_path_factory.mktemp("embedder"), "bert")
    encoders.write_modules(model, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", {}))
    prompts = {"query": "what: ", "document": "page: "}
    (model / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    return model


@pytest.fixture(scope="module")
def collector():
    with HttpCollector() as collector:
        yield collector


@pytest.fixture(scope="module")
def embedder(embedding_model, collector):
    flags = ["--runner", "pooling", "--otlp-traces-endpoint", f"{collector.url}/v1/traces"]
    with Server(*flags, model=embedding_model) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with Server(model=encoders.checkpoint(tmp_path_factory.mktemp("reranker"), "bert-classifier")) as server:
        yield server


def tokens(server, text):
    return server.post("/tokenize", {"prompt": text})["tokens"]


def cpu_seconds(server):
    """Returns the router's own time, without the workers'."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_the_openai_client_gets_the_same_vectors_from_texts_and_ids_in_both_encodings(embedder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ids = [tokens(embedder, text) for text in DOCUMENTS]
    expected = embed(embedder, DOCUMENTS).astype(np.float32)
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none", max_retries=0) as client:
        for inputs, count in [(DOCUMENTS, 4), (ids, 4), (DOCUMENTS[0], 1), (ids[0], 1)]:
            reply = client.embeddings.create(model="model", input=inputs)
            assert [item.index for item in reply.data] == list(range(count))
            assert (np.array([item.embedding for item in reply.data]) == expected[:count]).all()
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))
    (text,) = embed(embedder, DOCUMENTS[0], encoding_format="base64")
    assert (np.frombuffer(base64.b64decode(text), "<f4") == expected[0]).all()


def test_a_vector_is_cut_before_it_is_normalised(embedder):
    raw = embed(embedder, DOCUMENTS, normalize=False)
    assert np.linalg.norm(raw, axis=1).min() > 2
    np.testing.assert_allclose(embed(embedder, DOCUMENTS), unit(raw), atol=1e-6)
    np.testing.assert_allclose(embed(embedder, DOCUMENTS, dimensions=5), unit(raw[:, :5]), atol=1e-6)


def test_a_prompt_goes_before_the_text(embedder):
    for fields, prompt in [
        ({"prompt_name": "query"}, "what: "),
        ({"input_type": "query"}, "what: "),
        ({"input_type": "search_document"}, "page: "),
        ({"instruction": "some "}, "some "),
        ({"prompt": "some "}, "some "),
    ]:
        assert (embed(embedder, QUERY, **fields) == embed(embedder, prompt + QUERY)).all()


def test_an_embedding_model_scores_by_cosine_and_reranks_with_its_prompts(embedder):
    vectors = embed(embedder, DOCUMENTS)
    np.testing.assert_allclose(scores(embedder, QUERY, DOCUMENTS), vectors @ embed(embedder, QUERY)[0], atol=1e-6)
    np.testing.assert_allclose(
        scores(embedder, DOCUMENTS[::-1], DOCUMENTS), (vectors[::-1] * vectors).sum(1), atol=1e-6
    )
    expected = embed(embedder, DOCUMENTS, prompt_name="document") @ embed(embedder, QUERY, prompt_name="query")[0]
    for result in embedder.post(RERANK, PAIRS)["results"]:
        assert result["relevance_score"] == pytest.approx(expected[result["index"]], abs=1e-6)


def test_rerank_orders_the_scores_at_each_of_its_paths(reranker):
    values = scores(reranker, QUERY, DOCUMENTS)
    np.testing.assert_allclose(
        values, 1 / (1 + np.exp(-scores(reranker, QUERY, DOCUMENTS, use_activation=False))), 1e-6
    )
    expected = [
        {"index": index, "relevance_score": values[index], "document": {"text": DOCUMENTS[index]}}
        for index in ranking(values)
    ]
    for path in (RERANK, "/v2/rerank", "/rerank"):
        assert reranker.post(path, PAIRS)["results"] == expected
    objects = PAIRS | {"documents": [{"text": text, "id": 7} for text in DOCUMENTS]}
    assert [reranker.post(RERANK, objects | {"top_n": n})["results"] for n in (0, 2, 9)] == [
        expected[:n] for n in (4, 2, 4)
    ]
    assert reranker.post(RERANK, PAIRS | {"return_documents": False})["results"][0].keys() == {
        "index",
        "relevance_score",
    }
    for first, second in [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")]:
        reply = reranker.post("/score", {first: [QUERY] * 4, second: DOCUMENTS})
        assert [item["score"] for item in reply["data"]] == values.tolist()


def test_an_input_that_is_too_long_is_named(embedder, reranker):
    for server, path, body, field in [
        (embedder, EMBEDDINGS, {"input": ["a"] * 40 + [LONG] * 40}, "input[40]"),
        (embedder, EMBEDDINGS, {"input": [5] * 257}, "input"),
        (embedder, EMBEDDINGS, {"input": LONG * 100}, "input"),
        (embedder, RERANK, {"query": LONG, "documents": ["a"]}, "query"),
        (reranker, RERANK, {"query": "a " * 127, "documents": ["a " * 126, "a " * 127]}, "documents[1]"),
    ]:
        error = server.error(path, body)
        assert (error["param"], error["code"]) == (field, "context_length_exceeded")


def test_truncation_keeps_the_special_tokens(embedder, reranker):
    text = f"what is {LONG} of"
    ids = tokens(embedder, text)
    for fields, kept in [
        ({"truncation": True}, [*ids[:255], ids[-1]]),
        ({"truncate_prompt_tokens": -1}, [*ids[:255], ids[-1]]),
        ({"truncate_prompt_tokens": 5}, [*ids[:4], ids[-1]]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, [ids[0], *ids[-4:]]),
    ]:
        vectors = embed(embedder, [text, ids, f"what is {LONG * 100} of"], **fields)
        assert (vectors == embed(embedder, kept)).all()
    # The longer text loses tokens first.
    assert scores(reranker, "what is", LONG, truncate_prompt_tokens=8) == scores(reranker, "what is", "a page a")
    assert scores(reranker, LONG, LONG, truncate_prompt_tokens=7) == scores(reranker, "a page", "a page")
    assert scores(reranker, QUERY, LONG, max_tokens_per_doc=3) == scores(reranker, QUERY, "a page a")
    assert scores(reranker, QUERY, LONG, max_tokens_per_doc=4096) == scores(reranker, QUERY, LONG, truncation=True)


def test_voyages_and_teis_names_for_the_fields_count(embedder, reranker):
    assert (embed(embedder, QUERY, output_dimension=5) == embed(embedder, QUERY, dimensions=5)).all()
    last = embed(embedder, QUERY, truncate_prompt_tokens=4, truncation_direction="Left")
    assert (last == embed(embedder, "page?")).all()
    assert len(reranker.post(RERANK, PAIRS | {"top_k": 2})["results"]) == 2
    assert scores(reranker, QUERY, "no", raw_scores=True) == scores(reranker, QUERY, "no", use_activation=False)


def test_a_long_query_costs_no_work_for_each_document(embedder, reranker):
    query = "a page " * 2100
    before = cpu_seconds(reranker) + cpu_seconds(embedder)
    assert reranker.error(RERANK, {"query": query, "documents": ["a"] * 8192})["param"] == "documents[0]"
    values = scores(reranker, query, ["a"] * 512, truncate_prompt_tokens=6)
    assert (values == scores(reranker, "a page", "a")).all()
    assert embedder.error(EMBEDDINGS, {"input": [query] * 512})["param"] == "input[0]"
    body = {"input": ["a"] * 512, "instruction": query, "truncation": True}
    assert embedder.error(EMBEDDINGS, body)["param"] == "instruction"
    # Tokenizing that text for each input takes a debug build minutes, and this takes it about a second.
    assert cpu_seconds(reranker) + cpu_seconds(embedder) - before < 8


@pytest.mark.full
def test_a_call_does_not_wait_until_a_larger_one_is_tokenized(embedder):
    # The last input is refused, so the large call ends as soon as all the others are tokenized.
    large = {"input": ["a page " * 2100] * 1000 + [[128]], "truncation": True}
    start = cpu_seconds(embedder)
    assert embedder.error(EMBEDDINGS, large)["param"] == "input[1000]"
    before = cpu_seconds(embedder)
    # The first call shows what the work costs on this machine, and a tenth of that is well past reading the body.
    under_way = before + (before - start) / 10
    with contextlib.closing(embedder.send(EMBEDDINGS, large)) as connection:
        wait_for(lambda: cpu_seconds(embedder) > under_way, "the tokenizing")
        for text in ("a", "a page " * 100):
            assert len(embed(embedder, [text] * 64)) == 64
        assert not select.select([connection.sock], [], [], 0)[0]
        assert connection.getresponse().status == 400


def test_a_call_is_logged_listed_and_traced_without_the_fields_of_generation(embedder, collector):
    reply = embedder.call(EMBEDDINGS, {"input": DOCUMENTS}, headers={"X-Request-Id": "watched"})[1]
    count = reply["usage"]["prompt_tokens"]
    line = embedder.wait_log(r"\[embd-watched\] POST /v1/embeddings (.*)\n")[1]
    fields = dict(field.split("=") for field in line.split())
    assert (fields["status"], fields["requests"], fields["prompt_tokens"]) == ("200", "4", str(count))
    times = {name: float(value) for name, value in fields.items() if name.endswith("_ms")}
    assert times.keys() == {"total_ms", "prepare_ms", "queue_ms", "prefill_ms"}
    assert times.pop("total_ms") >= sum(times.values()) and times["prefill_ms"] > 0
    assert not fields.keys() & {"completion_tokens", "finish_reason"}

    span = collector.span_of("watched")
    named = attributes(span)
    assert (span.name, named["gen_ai.operation.name"]) == (f"embeddings {reply['model']}", "embeddings")
    assert (named["gen_ai.usage.input_tokens"], named["pypto.inputs"]) == (count, 4)
    assert not [name for name in named if any(word in name for word in ("temperature", "output", "first", "decode"))]
    assert {child.name for child in collector.spans() if child.parent_span_id == span.span_id} == {"queue", "prefill"}

    (listed,) = [call for call in embedder.call("/page/activity")[1]["calls"] if call["id"] == reply["id"]]
    assert listed["generation"]["is_pooling"] and listed["generation"]["prompt_tokens"] == count


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        *((EMBEDDINGS, {"input": value}, "input") for value in (None, [], 5, [5, -1], [5, "a"], [128], ["a"] * 8193)),
        *(
            (EMBEDDINGS, {"input": ["a", value]}, "input[1]")
            for value in (None, [], [1.5], {"image": "x", "text": "a"})
        ),
        (EMBEDDINGS, {"input": [5], "prompt_name": "query"}, "input"),
        *(
            (EMBEDDINGS, {"input": "a", field: value}, field)
            for field, value in [
                ("dimensions", 0),
                ("dimensions", 65),
                ("encoding_format", "int8"),
                ("embed_dtype", "float16"),
                ("output_dimension", 65),
                ("output_dtype", "int8"),
                ("embedding_types", ["binary"]),
                ("prompt_name", "other"),
                ("stream", True),
                ("truncate_prompt_tokens", 0),
                ("truncate_prompt_tokens", 2),
            ]
        ),
        (RERANK, PAIRS | {"query": DOCUMENTS}, "query"),
        (RERANK, PAIRS | {"documents": []}, "documents"),
        (RERANK, PAIRS | {"documents": ["a", {"title": "b"}]}, "documents[1]"),
        (RERANK, PAIRS | {"top_n": -1}, "top_n"),
        (RERANK, PAIRS | {"rank_fields": ["title"]}, "rank_fields"),
        (SCORE, {"text_1": ["a", "b"], "text_2": DOCUMENTS}, "text_1"),
        (SCORE, {"text_1": "a", "queries": "b", "text_2": "c"}, "text_1"),
        (SCORE, {"text_1": "a"}, "documents"),
    ],
)
def test_a_bad_field_is_named(embedder, path, body, field):
    assert embedder.error(path, body)["param"] == field


def test_a_route_that_the_model_cannot_serve_says_so(server, embedder, reranker):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    generating = {COMPLETIONS: {"prompt": "a"}, CHAT: chat, "/v1/messages": chat, "/v1/responses": {"input": "a"}}
    for path, body in generating.items():
        assert "an embedding model" in embedder.error(path, body)["message"]
    assert "a rerank model" in reranker.error(EMBEDDINGS, {"input": "a"})["message"]
    for path in (EMBEDDINGS, RERANK, SCORE):
        assert "generates text" in server.error(path, {"input": "a"} | PAIRS)["message"]
    assert embedder.error(EMBEDDINGS, {"input": "a", "model": "other"}, 404)["code"] == "model_not_found"


def test_the_commands_that_generate_refuse_the_model(embedding_model):
    for command in (["generate", "--prompt", "a"], ["chat"], ["doctor", "--bench"]):
        assert "embedding" in refusal(*command, "--model", embedding_model, input="")
    assert run("doctor", "--model", embedding_model).returncode == 0


def test_the_answers_fit_the_openapi_document(embedder):
    document = embedder.call("/openapi.json")[1]
    for path, body in [
        (EMBEDDINGS, {"input": [[5, 6]], "encoding_format": "base64"}),
        (EMBEDDINGS, {"input": ["a"]}),
        (RERANK, PAIRS),
        (SCORE, {"text_1": QUERY, "text_2": [{"text": "a"}]}),
    ]:
        operation = document["paths"][path]["post"]
        for value, part in [
            (body, operation["requestBody"]),
            (embedder.post(path, body), operation["responses"]["200"]),
        ]:
            schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
            validator = jsonschema.Draft202012Validator(schema)
            assert validator.is_valid(value) and not validator.is_valid(value | {"model": 5})


def test_a_batch_file_gets_the_answers_of_the_routes(embedder, embedding_model, tmp_path):
    bodies = {EMBEDDINGS: {"input": DOCUMENTS}, "/v2/rerank": PAIRS, SCORE: {"text_1": QUERY, "text_2": DOCUMENTS}}
    lines = [call(path, path, **body) for path, body in bodies.items()] + [call("text", COMPLETIONS, prompt="a")]
    run(*batch(tmp_path, lines, "--max-queued-requests", 0, "--max-num-seqs", 2, model=embedding_model), check=True)
    *answers, refused = (line["response"] for line in results(tmp_path))
    for answer, (path, body) in zip(answers, bodies.items(), strict=True):
        assert answer["body"] | {"id": 0} == embedder.post(path, body) | {"id": 0, "created": 0}
    assert refused["status_code"] == 400


def test_the_largest_calls_of_openai_wait_together_and_outlive_a_kill(embedding_model):
    texts = [f"page {number}" for number in range(2048)]
    with Server(model=embedding_model) as server:
        expected = server.post(EMBEDDINGS, {"input": texts, "dimensions": 4})
        with server.frozen():
            connections = [server.send(EMBEDDINGS, {"input": texts, "dimensions": 4}) for _ in range(2)]
            server.wait_open(2 * len(texts))
            os.kill(server.worker(), signal.SIGKILL)
        for connection in connections:
            with contextlib.closing(connection):
                assert json.load(connection.getresponse())["data"] == expected["data"]
        assert server.ranks()[0]["restarts"] == 1
        assert server.total("prompt_tokens") == 3 * expected["usage"]["prompt_tokens"]
        assert server.total("generation_tokens") == 0 and len(server.log().splitlines()) < 100

        with server.frozen():
            with contextlib.closing(server.send(EMBEDDINGS, {"input": texts})):
                server.wait_open(len(texts))
            server.wait_open(0)
