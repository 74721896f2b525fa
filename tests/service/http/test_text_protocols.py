"""OpenAI's, Cohere's and TEI's routes, through those protocols' own clients."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.service.text_serving import LONG, TEXTS
from tests.text_models import HIDDEN, MAX_TOKENS, VOCABULARY

QUERY = "where is the cat?"


@pytest.fixture(autouse=True)
def _keep_clients_on_loopback(monkeypatch):
    for name, value in {
        "no_proxy": "127.0.0.1",
        "LANGSMITH_TRACING": "false",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def openai(texts_server):
    from openai import OpenAI

    with OpenAI(base_url=f"{texts_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def hub(texts_server):
    from huggingface_hub import InferenceClient, close_session

    yield lambda path: InferenceClient(texts_server.url + path, token="none")
    close_session()


def same_bytes(numbers, expected):
    return np.float32(numbers).tobytes() == expected.tobytes()


@pytest.mark.parametrize("more", [{}, {"encoding_format": "float"}, {"dimensions": 5}], ids=str)
def test_openai_embeds(openai, local, more):
    raw = openai.embeddings.with_raw_response.create(model="embedder", input=TEXTS[:3], **more)
    answer, expected = raw.parse(), local.embed(None, TEXTS[:3], dimensions=more.get("dimensions"))
    assert same_bytes([one.embedding for one in answer.data], expected)
    assert [one.index for one in answer.data] == [0, 1, 2]
    assert (answer.model, answer.usage.prompt_tokens) == ("embedder", 7 + 5 + 2)
    assert raw.headers["gemmserve-digest"] == local.models.describe("embedder").digest


def test_openai_lists_models(openai):
    assert [model.id for model in openai.models.list()] == ["embedder", "reranker", "sentiment"]
    assert openai.models.retrieve("reranker").task == "rerank"


@pytest.mark.parametrize(
    ("fields", "status", "code", "param", "cure"),
    [
        ({"model": "text-embedding-3-small"}, 404, "not_found", "model", "embedder"),
        ({"model": "reranker"}, 422, "invalid", "model", "rerank"),
        ({"input": ["a", LONG]}, 413, "too_large", "input.1", "truncate"),
        ({"input": [1, 2]}, 422, "invalid", "input", "check_embedding_ctx_length=False"),
        ({"input": []}, 422, "invalid", "input", "at least one"),
        ({"dimensions": HIDDEN + 1}, 422, "invalid", "dimensions", str(HIDDEN)),
        ({"extra_body": {"dimension": 3}}, 422, "unknown_field", "dimension", "dimensions"),
    ],
)
def test_openai_shows_errors(openai, fields, status, code, param, cure):
    from openai import APIStatusError

    with pytest.raises(APIStatusError, match=cure) as caught:
        openai.embeddings.create(**{"model": "embedder", "input": "a"} | fields)
    error = caught.value
    assert (error.status_code, error.code, error.param) == (status, code, param)


def test_langchain(texts_server, local, monkeypatch):
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    # Its own vocabulary would be downloaded.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r".", mergeable_ranks=ranks, special_tokens={})
    for name in "encoding_for_model", "get_encoding":
        monkeypatch.setattr(tiktoken, name, lambda _: encoding)
    embeddings = OpenAIEmbeddings(base_url=f"{texts_server.url}/v1", api_key="k", model="embedder")
    with embeddings.client._client:
        with pytest.raises(Exception, match="check_embedding_ctx_length=False"):
            embeddings.embed_documents(TEXTS[:2])
        embeddings.check_embedding_ctx_length = False
        assert same_bytes(embeddings.embed_documents(TEXTS), local.embed(None, TEXTS))


def test_cohere(texts_server, local):
    import cohere

    def ranked(answer):
        return [(one.index, one.relevance_score) for one in answer.results]

    with httpx.Client(trust_env=False) as http:
        where = {"base_url": texts_server.url, "api_key": "none", "httpx_client": http}
        first, second = cohere.Client(**where), cohere.ClientV2(**where)
        documents = [{"text": text, "title": "passed over"} for text in TEXTS]
        answer = first.rerank(query=QUERY, documents=documents, return_documents=True)
        assert ranked(answer) == local.rerank(None, QUERY, TEXTS)
        assert all(one.document.text == TEXTS[one.index] for one in answer.results)

        fields = {"model": "reranker", "query": QUERY, "documents": [*TEXTS, LONG]}
        answer = second.rerank(**fields, top_n=5, max_tokens_per_doc=4096)
        assert ranked(answer) == local.rerank(None, QUERY, [*TEXTS, LONG], top_k=5, truncate=True)
        for more, cure in ({}, "documents.5"), ({"max_tokens_per_doc": 9}, f"of {MAX_TOKENS}"):
            with pytest.raises(cohere.core.ApiError, match=cure):
                second.rerank(**fields, **more)
        with pytest.raises(cohere.NotFoundError, match="reranker"):
            second.rerank(**fields | {"model": "rerank-v3.5"})


def test_huggingface_hub(hub, local):
    from huggingface_hub.errors import HfHubHTTPError

    unit = local.embed(None, TEXTS, normalize=True)
    assert same_bytes(hub("").feature_extraction(TEXTS), unit)
    options = {"prompt_name": "query", "truncate": True, "truncation_direction": "left"}
    options |= {"normalize": False, "dimensions": 7}
    vectors = hub("/embed?model=embedder").feature_extraction(LONG + "dog", **options)
    assert same_bytes(vectors, local.embed(None, [LONG + "dog"], **options))

    cosines = hub("/similarity").sentence_similarity(TEXTS[0], TEXTS)
    assert_allclose(cosines, unit @ unit[0], atol=1e-6)
    best = hub("/predict").text_classification(TEXTS[0])  # of TEI's answer, it keeps the first
    assert (best.label, best.score) == local.classify("sentiment", TEXTS[0])[0][0]
    with pytest.raises(HfHubHTTPError, match=r"inputs\.0 has 202 tokens"):
        hub("/embed").feature_extraction(LONG)


def test_tei_reranks(texts_server, local):
    fields = {"query": QUERY, "texts": TEXTS, "raw_scores": True, "return_text": True}
    assert texts_server.http.post("/rerank", json=fields).json() == [
        {"index": index, "score": score, "text": TEXTS[index]}
        for index, score in local.rerank(None, QUERY, TEXTS, raw_scores=True)
    ]


def test_tei_reads_two_strings_as_a_pair(texts_server, local):
    def predict(inputs):
        return texts_server.http.post("/predict", json={"inputs": inputs}).json()

    rows = local.classify(None, ["a cat", ("a cat", "a dog")])
    alone, pair = ([one._asdict() for one in row] for row in rows)
    assert predict("a cat") == predict(["a cat"]) == alone != pair
    assert predict(["a cat", "a dog"]) == pair
    assert predict([["a cat"], ["a cat", "a dog"]]) == [alone, pair]
    for wrong in ["a", "b", "c"], [["a", "b", "c"]], [], [[]], 3, [[3]]:
        error = predict(wrong)
        assert (error["error_type"], error["field"][:6]) == ("Validation", "inputs")


def test_tei_tokenizes(texts_server):
    answer = texts_server.http.post("/tokenize?model=embedder", json={"inputs": "é Cat"})
    assert [list(token.values()) for token in answer.json()[0]] == [
        [0, "[CLS]", True, None, None],
        [VOCABULARY.index("e"), "é", False, 0, 2],
        [VOCABULARY.index("cat"), "Cat", False, 3, 6],
        [2, "[SEP]", True, None, None],
    ]
    assert answer.headers["gemmserve-digest"].startswith("sha256:")


def test_tei_describes_a_model(texts_server):
    info = texts_server.http.get("/info?model=sentiment").json()
    assert info["model_type"]["classifier"]["label2id"] == {"NEGATIVE": 0, "POSITIVE": 1}
    assert (info["max_input_length"], info["model_dtype"]) == (MAX_TOKENS, "int8")
    assert "embedder, reranker, sentiment" in texts_server.http.get("/info").json()["error"]


def test_a_text_has_the_same_bytes_beside_other_clients(texts_server, openai, local):
    texts = [f"the cat {'sat on a mat ' * (index % 17)}{index}" for index in range(96)]
    expected = np.stack([local.embed(None, text) for text in texts])
    http = texts_server.http

    def ask(first):
        part = texts[first : first + 1 + first % 7]
        if first % 3 == 0:
            return [
                one.embedding for one in openai.embeddings.create(model="embedder", input=part).data
            ]
        if first % 3 == 1:
            return http.post("/embed", json={"inputs": part, "normalize": False}).json()
        return texts_server.client.embed(None, part)

    with ThreadPoolExecutor(16) as pool:
        for first, rows in enumerate(pool.map(ask, range(len(texts)))):
            assert same_bytes(rows, expected[first : first + 1 + first % 7])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_curl_sends_it(texts_server, local, encoding):
    fields = {"Input": "é cat", "model": None, "encoding_format": "BASE64"}
    answer = texts_server.http.post(
        "/v1/embeddings",
        content=json.dumps(fields, ensure_ascii=False).encode(encoding),
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )
    [row] = answer.json()["data"]
    assert base64.b64decode(row["embedding"]) == local.embed(None, "é cat").tobytes()


def test_every_example_in_the_schema_runs(texts_server):
    paths = texts_server.http.get("/openapi.json").json()["paths"]
    for path in [
        "/v1/embeddings",
        "/v1/rerank",
        "/v2/rerank",
        "/embed",
        "/rerank",
        "/predict",
        "/similarity",
    ]:
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert texts_server.http.post(path, json=example).is_success, path
    assert {"/tokenize", "/info", "/v1/models"} <= paths.keys()


@pytest.mark.parametrize("path", ["", "/v1/v1", "/v1/embeddings"])
def test_openai_with_a_wrong_base_url_is_told_the_right_one(texts_server, openai, path):
    from openai import NotFoundError

    astray = openai.with_options(base_url=texts_server.url + path)
    with pytest.raises(NotFoundError, match="base URL"):
        astray.embeddings.create(model="embedder", input="a")


def test_a_rerank_route_under_a_wrong_base_url_is_told_the_right_one(texts_server):
    assert "base URL" in texts_server.http.post("/v1/v2/rerank").json()["error"]
