"""The protocol over gRPC, and what it shares with /v2, through Triton's own clients."""

import base64
import queue

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.image_models import LABELS, PHOTOS, encoded, onnx_classifier
from tests.service.grpc.common import CHANNEL, RELU, X, model, refusal, request, stub_for
from tests.service.text_serving import LONG, TEXTS, copy_models
from tests.serving import serving, wait_until

TYPES = {
    "float": (np.float32([[1.5, -2]]), "fp32_contents"),
    "uint8": (np.uint8([[0, 255]]), "uint_contents"),
    "int8": (np.int8([[-128, 127]]), "int_contents"),
    "int16": (np.int16([[-32768, 7]]), "int_contents"),
    "int32": (np.int32([[-(2**31), 7]]), "int_contents"),
    "int64": (np.int64([[-(2**31), 7]]), "int64_contents"),
    "bool": (np.bool_([[True, False]]), "bool_contents"),
    "uint16": (np.uint16([[0, 65535]]), "uint_contents"),
    "float16": (np.float16([[0.1, -65504]]), None),
}


@pytest.fixture(scope="module")
def served(local, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("store"), threads=1, grpc_port=0) as served:
        copy_models(local, served.client)
        served.client.models.put("relu", RELU)
        for name in TYPES:
            text = f"({name}[N, 2] x) => ({name}[N, 2] y) {{ y = Identity(x) }}"
            served.client.models.put(name, model(text))
        yield served
        wait_until(lambda: served.app.pipeline.budget.reserved == 0)


@pytest.fixture(scope="module")
def stub(served):
    with stub_for(served) as stub:
        yield stub


@pytest.fixture(scope="module")
def triton(served):
    with tritonclient.grpc.InferenceServerClient(served.grpc, channel_args=CHANNEL) as client:
        yield client


@pytest.fixture(params=["grpc", "binary", "json"])
def infer(request, served, triton):
    """Runs a model in each of the protocol's three encodings."""
    library = tritonclient.grpc if request.param == "grpc" else tritonclient.http
    how = {} if request.param == "grpc" else {"binary_data": request.param == "binary"}

    def infer(name, output, classes=0, parameters=None, **arrays):
        inputs = []
        for key, array in arrays.items():
            array = np.array(array, object) if isinstance(array, list) else array
            inputs.append(library.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array, **how)
        asked = [library.InferRequestedOutput(output, class_count=classes, **how)]
        return client.infer(name, inputs, outputs=asked, parameters=parameters).as_numpy(output)

    with tritonclient.http.InferenceServerClient(served.url.removeprefix("http://")) as http:
        client = triton if request.param == "grpc" else http
        infer.encoding = request.param
        yield infer


@pytest.mark.parametrize("name", ["relu", "embedder", "reranker"])
def test_descriptions_are_those_of_http(served, triton, name):
    metadata = triton.get_model_metadata(name, "1")
    config = triton.get_model_config(name).config
    assert metadata == type(metadata)(**served.http.get(f"/v2/models/{name}").json())
    assert config == type(config)(**served.http.get(f"/v2/models/{name}/config").json())
    assert config.HasField("dynamic_batching") and config.input[0].dims


def test_the_server_describes_itself(served, triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.get_server_metadata(as_json=True) == served.http.get("/v2").json()
    index = triton.get_model_repository_index(as_json=True)["models"]
    assert index == served.http.post("/v2/repository/index").json()
    assert triton.is_model_ready("relu")
    assert not triton.is_model_ready("absent") and not triton.is_model_ready("relu", "2")


@pytest.mark.parametrize("name", TYPES)
def test_each_type_comes_back_as_it_went(infer, name):
    for _ in range(2):  # the second may skip validation
        assert_array_equal(infer(name, "y", x=TYPES[name][0]), TYPES[name][0], strict=True)


def typed(name, x, place, values=None):
    message = request(name, x, raw_input_contents=[])
    getattr(message.inputs[0].contents, place).extend(values or x.ravel().tolist())
    return message


@pytest.mark.parametrize("name", [name for name in TYPES if TYPES[name][1]])
def test_typed_contents(stub, name):
    answer = stub.ModelInfer(typed(name, *TYPES[name]))
    assert answer.raw_output_contents == [TYPES[name][0].tobytes()]


def test_requests_with_one_description_keep_their_own_id_and_data(stub):
    for n in (1, 2):
        answer = stub.ModelInfer(request(x=np.abs(X) * n, id=str(n)))
        assert (answer.id, answer.raw_output_contents) == (str(n), [(np.abs(X) * n).tobytes()])
    assert "takes 24" in refusal(stub.ModelInfer, request(raw_input_contents=[bytes(28)]))[1]


def test_a_value_is_checked_in_a_request_like_one_that_passed(stub):
    for name, bad in (("bool", np.uint8([[2, 0]])), ("int64", np.int64([[2**31, 0]]))):
        good = TYPES[name][0].astype(bad.dtype)
        assert stub.ModelInfer(request(name, good)).outputs[0].shape == [1, 2]
        assert "range" in refusal(stub.ModelInfer, request(name, bad))[1]


@pytest.mark.parametrize("id", ["", "a", "ab", "ünï"])  # which shift the data's alignment
def test_messages_over_four_megabytes(stub, id):
    x = np.arange(-550_000, 550_000, dtype=np.float32).reshape(1100, 1000)
    answer = stub.ModelInfer(request(x=x, id=id))
    assert (answer.id, answer.model_name, answer.model_version) == (id, "relu", "1")
    assert answer.raw_output_contents[0] == np.maximum(x, 0).tobytes()


@pytest.mark.parametrize(
    ("message", "status", "word"),
    [
        (request("absent"), "NOT_FOUND", "absent"),
        (request(""), "INVALID_ARGUMENT", "name"),
        (request(model_version="2"), "NOT_FOUND", "version"),
        (request("relu@sha256:" + "0" * 64), "FAILED_PRECONDITION", "digest"),
        (request(inputs=[]), "INVALID_ARGUMENT", "inputs"),
        (request(raw_input_contents=[]), "INVALID_ARGUMENT", "no data"),
        (request(raw_input_contents=[bytes(23)]), "INVALID_ARGUMENT", "takes 24"),
        (request(raw_input_contents=[bytes(24)] * 2), "INVALID_ARGUMENT", "more entries"),
        (request(inputs=[*request().inputs] * 2), "INVALID_ARGUMENT", "twice"),
        (request(outputs=[{"name": "é" * 9000}]), "INVALID_ARGUMENT", "lacks"),
        (request(parameters={"device": {"string_param": "tpu"}}), "INVALID_ARGUMENT", "device"),
        (request(x=X[0]), "INVALID_ARGUMENT", "batch axis"),
        (typed("relu", X, "fp64_contents"), "INVALID_ARGUMENT", "fp32_contents"),
        (typed("relu", X, "fp32_contents", [1]), "INVALID_ARGUMENT", "1 values"),
        (typed("int8", np.int8([[0, 0]]), "int_contents", [0, 128]), "INVALID_ARGUMENT", "range"),
        (request("embedder"), "INVALID_ARGUMENT", "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(stub, message, status, word):
    found, details = refusal(stub.ModelInfer, message)
    assert found == status and word in details, details


def test_an_answer_tells_what_ran_and_is_counted(served, stub, triton):
    def counts():
        line = 'gemmserve_requests_total{code="200",device="cpu",operator="infer"} '
        [stats] = triton.get_inference_statistics("relu").model_stats
        assert stats in triton.get_inference_statistics().model_stats
        total = served.http.get("/metrics").text.partition(line)[2].partition("\n")[0]
        return np.array([float(total or 0), stats.inference_count])

    before = counts()
    answer, call = stub.ModelInfer.with_call(request(), metadata=[("x-request-id", "mine")])
    assert dict(call.trailing_metadata()) == {"x-request-id": "mine"}
    told = {name: value.string_param for name, value in answer.parameters.items()}
    digest = served.client.models.describe("relu").digest
    assert told == {"gemmserve_digest": digest, "gemmserve_device": "cpu"}
    assert (counts() - before).tolist() == [1, 2]


def test_a_replaced_model_is_described_and_run_anew(served, stub, triton):
    for operator, y in (("Relu", np.maximum(X, 0)), ("Identity", X)):
        text = f"(float[N, 3] x) => (float[N, 3] {operator}) {{ {operator} = {operator}(x) }}"
        served.client.models.put("changing", model(text))
        assert triton.get_model_metadata("changing").outputs[0].name == operator
        for _ in range(2):
            assert stub.ModelInfer(request("changing")).raw_output_contents == [y.tobytes()]


def test_an_earlier_model_runs_until_its_name_is_deleted(served, stub):
    pinned = request(f"pinned@{served.client.models.put('pinned', RELU)}")
    served.client.models.put("pinned", model("(float[N, M] x) => (float[N, M] y) { y = Neg(x) }"))
    for _ in range(2):
        assert stub.ModelInfer(pinned).raw_output_contents == [np.maximum(X, 0).tobytes()]
    served.client.models.delete("pinned")
    assert refusal(stub.ModelInfer, pinned)[0] == "NOT_FOUND"


def test_a_stream_answers_in_order_and_outlives_errors(stub):
    sent = [request("absent" if n == 3 else "relu", X * n, id=str(n)) for n in range(100)]
    answers = list(stub.ModelStreamInfer(iter(sent)))
    assert [one.infer_response.id for one in answers] == [one.id for one in sent]
    for n, one in enumerate(answers):
        assert ("absent" in one.error_message) == bool(one.error_message) == (n == 3)
        wanted = [] if n == 3 else [(np.maximum(X, 0) * n).tobytes()]
        got = [np.abs(np.frombuffer(y, np.float32)) for y in one.infer_response.raw_output_contents]
        assert [y.tobytes() for y in got] == wanted


def test_tritons_stream_and_compression(triton):
    x, answers = tritonclient.grpc.InferInput("x", X.shape, "FP32"), queue.Queue()
    x.set_data_from_numpy(X)
    triton.start_stream(lambda result, error: answers.put(error or result))
    triton.async_stream_infer("relu", [x])
    assert_array_equal(answers.get(timeout=30).as_numpy("y"), np.maximum(X, 0))
    triton.stop_stream()
    for algorithm in ("gzip", "deflate"):
        answer = triton.infer("relu", [x], compression_algorithm=algorithm)
        assert_array_equal(answer.as_numpy("y"), np.maximum(X, 0))


def test_bfloat16_is_read_as_float32(served, stub):
    x = np.float32([[1.5, 2.0**100, 2.0**-130]])
    tensor = {"name": "x", "datatype": "BF16", "shape": x.shape}
    message = request(inputs=[tensor], raw_input_contents=[x.astype(ml_dtypes.bfloat16).tobytes()])
    for _ in range(2):
        assert stub.ModelInfer(message).raw_output_contents == [x.tobytes()]
    body = {"inputs": [tensor | {"data": [1.5, -2, 3]}]}
    [y] = served.http.post("/v2/models/relu/infer", json=body).json()["outputs"]
    assert y["data"] == [1.5, 0, 3]


def test_image_files_are_bytes_too(served, infer):
    served.client.models.put("eye", onnx_classifier(), mean=0, std=1, labels=LABELS)
    files = [encoded(PHOTOS[0], "JPEG"), encoded(PHOTOS[1])]
    [(name, wanted)] = served.client.infer("eye", images=files).items()
    sent = [*map(base64.b64encode, files)] if infer.encoding == "json" else files
    assert_array_equal(infer("eye", name, images=sent), wanted.data, strict=True)
    best = infer("eye", "image.scores", 1, images=sent).astype(str)
    labels = [row[0].label for row in served.client.classify("eye", images=files)]
    assert [one.split(":", 2)[2] for [one] in best] == labels
    with pytest.raises(InferenceServerException, match="the input images"):
        infer("eye", name, photos=sent)


def test_classification(infer):
    assert infer("relu", "y", 1, x=X).astype(str).tolist() == [["3.0:2"], ["5.0:1"]]


@pytest.mark.parametrize(
    "options", [{}, {"normalize": False, "dimensions": 8, "prompt_name": "query", "truncate": True}]
)
def test_embeddings_are_those_of_embed(served, infer, options):
    texts = [*TEXTS, "naïve 猫 [nan]", *[LONG] * bool(options)]
    wanted = np.float32(served.http.post("/embed", json={"inputs": texts} | options).json())
    for shaped in (texts, [[text] for text in texts]):
        vectors = infer("embedder", "embedding", parameters=options, text=shaped)
        assert_array_equal(vectors, wanted, strict=True)


def test_a_reranker_scores_texts_in_their_order(local, infer):
    for output, queries in (("scores", ["a cat"]), ("logits", ["a cat"] * len(TEXTS))):
        ranked = sorted(local.rerank("reranker", "a cat", TEXTS, raw_scores=output == "logits"))
        scores = infer("reranker", output, query=queries, text=TEXTS)
        assert scores.tolist() == [[one.score] for one in ranked]


@pytest.mark.parametrize("texts", [["a good film", "a"], [["a cat", "the dog"]]])
def test_a_classifier_scores_every_label_and_names_the_best(local, infer, texts):
    rows = local.classify("sentiment", texts)
    wanted = [[score for _, score in sorted(row)] for row in rows]
    assert infer("sentiment", "scores", text=texts).tolist() == wanted
    best = infer("sentiment", "scores", 1, text=texts).astype(str)
    assert [one.split(":")[2] for [one] in best] == [row[0].label for row in rows]


@pytest.mark.parametrize(
    ("name", "output", "given", "word"),
    [
        ("embedder", "embedding", {"texts": ["a"]}, "did you mean text"),
        ("embedder", "embeddings", {"text": ["a"]}, "did you mean embedding"),
        ("embedder", "embedding", {"text": X}, "BYTES"),
        ("embedder", "embedding", {"text": [["a", "b"]]}, "shape"),
        ("embedder", "embedding", {"text": ["a", LONG]}, "inputs.text.1"),
        ("embedder", "embedding", {"text": ["a"] * 5000}, "limit"),
        ("embedder", "embedding", {"text": ["a"], "parameters": {"dimensions": 0}}, "dimensions"),
        ("reranker", "scores", {"text": ["a"]}, "query is missing"),
        ("reranker", "scores", {"text": ["a"] * 3, "query": ["a"] * 2}, "one for each"),
        ("relu", "y", {"x": [["a"]]}, "takes numbers"),
    ],
)
def test_bad_texts(infer, name, output, given, word):
    with pytest.raises(InferenceServerException, match=word):
        infer(name, output, **given)


def test_texts_as_typed_contents_as_a_raw_body_and_damaged(served, stub):
    def send(contents=None, raw=()):
        tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "contents": contents}
        return request("embedder", inputs=[tensor], raw_input_contents=raw)

    wanted = np.float32(served.http.post("/embed", json={"inputs": "a cat"}).json()).tobytes()
    assert stub.ModelInfer(send({"bytes_contents": [b"a cat"]})).raw_output_contents == [wanted]
    headers = {"inference-header-content-length": "0"}
    answer = served.http.post("/v2/models/embedder/infer", content="a cat", headers=headers)
    assert answer.content.endswith(wanted)
    assert "UTF-8" in refusal(stub.ModelInfer, send({"bytes_contents": [b"\xff"]}))[1]
    for raw in (b"", b"a cat", b"\x01\0", b"\x01\0\0\0ab", b"\x03\0\0\0ab"):
        assert "its length" in refusal(stub.ModelInfer, send(raw=[raw]))[1]
