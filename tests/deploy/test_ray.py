"""deploy/ray/serve.yaml on a local Ray cluster, with SeaweedFS as its store."""

from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from openai import OpenAI

from gemmserve import Client, Engine, Tensor
from tests.deploy.ray_cluster import start_ray
from tests.deploy.rig import BIN, DEPLOY, Rig, answers, http
from tests.deploy.seaweed import VARIABLES
from tests.image_models import PHOTOS, encoded, resnet
from tests.service.test_replicas import factor
from tests.sharing import scaling_model
from tests.text_models import text_model

URL = "http://127.0.0.1:8000"
TEXTS = ["the cat sat on the mat", "", "a good film"]


@pytest.fixture(scope="module")
def cluster(seaweed, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("ray")) as rig:
        env = start_ray(rig, 2, VARIABLES | {"GEMMSERVE_DEVICES": "cpu"})
        command = ["run", "--address=127.0.0.1:6379", DEPLOY / "ray/serve.yaml"]
        serve = rig.start("serve", BIN / "serve", *command, env=env)
        rig.wait(lambda: answers(f"{URL}/health/ready"), process=serve)
        yield rig


@pytest.fixture(scope="module")
def local(cluster, tmp_path_factory):
    """An engine with the same models as the replicas, which gives the right answers."""
    root = tmp_path_factory.mktemp("models")
    folders = {
        "embedder": text_model(root / "embedder"),
        "reranker": text_model(root / "reranker", labels=["relevant"]),
        "sentiment": text_model(root / "sentiment", labels=["NEGATIVE", "POSITIVE"]),
        "photos": resnet(root / "photos"),
    }
    with Engine(devices="cpu", threads=1) as engine, Client(URL, retries=0) as client:
        for name, folder in folders.items():
            engine.models.put(name, folder)
            client.models.put(name, engine.models.get(name))
        yield engine


def ask(method, path, fields):
    """The replica that answered, and its answer."""
    # Offered an id that it cannot use, a replica makes one that starts with a mark of its own.
    headers = {"X-Request-Id": "no good"}
    answer = http.request(method, URL + path, json=fields, headers=headers)
    assert answer.status_code == 200, answer.text
    [id] = set(answer.headers.get_list("x-request-id")) - {"no good"}
    return id.partition("-")[0], answer.json()


def test_either_replica_uses_what_either_stored(cluster):
    routes, numbers = set(), iter(range(10_000))

    def has_taken_every_route():
        number = next(numbers)
        writer, _ = ask("PUT", f"/weights/w{number}", [[number]])
        reader, answer = ask("POST", "/gemm", {"a": [[2]], "b": f"w{number}"})
        assert answer["output"]["data"] == [[2 * number]]
        routes.add((writer, reader))
        return len(routes) == 4

    cluster.wait(has_taken_every_route)
    assert len({writer for writer, _ in routes}) == 2


def test_the_client_works_through_the_proxy(cluster):
    random = np.random.default_rng(0)
    weights = random.integers(-128, 128, (4096, 3000), np.int8)
    inputs = random.integers(0, 256, (32, 2, 4096), np.uint8)
    with Client(URL, retries=0) as client, ThreadPoolExecutor(8) as threads:
        assert client.devices()["devices"][0]["threads"] == 1
        client.weights.put("large", {"w": Tensor(weights)})
        got = list(threads.map(lambda a: client.gemm(a, "large/w").data, inputs))
        assert_array_equal(got, inputs.astype(float) @ weights.astype(float))
        assert_array_equal(client.weights.get("large/w").data, weights)
        client.models.put("triple", scaling_model(3))
        assert factor(client, "triple") == 3


def from_both(cluster, path, fields):
    """The answer, which must be the same from each replica."""
    found = {}

    def both_have_answered():
        replica, answer = ask("POST", path, fields)
        found[replica] = answer
        return len(found) == 2

    cluster.wait(both_have_answered)
    first, second = found.values()
    assert first == second
    return first


def test_both_replicas_serve_the_text_routes(cluster, local):
    vectors = local.embed("embedder", TEXTS).tolist()
    answer = from_both(cluster, "/v1/embeddings", {"model": "embedder", "input": TEXTS})
    assert np.float32([row["embedding"] for row in answer["data"]]).tolist() == vectors
    answer = from_both(cluster, "/embed?model=embedder", {"inputs": TEXTS})
    assert np.float32(answer).tolist() == vectors
    answer = from_both(cluster, "/rerank?model=reranker", {"query": "cat", "texts": TEXTS})
    ranked = [(row["index"], np.float32(row["score"])) for row in answer]
    assert ranked == local.rerank("reranker", "cat", TEXTS)
    answer = from_both(cluster, "/predict?model=sentiment", {"inputs": TEXTS[2]})
    labels = [(row["label"], np.float32(row["score"])) for row in answer]
    assert [labels] == local.classify("sentiment", TEXTS[2])

    with OpenAI(base_url=f"{URL}/v1", api_key="none", max_retries=0) as openai:
        answer = openai.embeddings.create(model="embedder", input=TEXTS)
    assert [row.embedding for row in answer.data] == vectors
    refusal = http.post(f"{URL}/embed?model=embedder", json={"inputs": "cat " * 200})
    assert refusal.status_code == 413 and "truncate" in refusal.text


def test_both_replicas_serve_images(cluster, local):
    files = [encoded(photo) for photo in PHOTOS]
    expected = local.classify("photos", images=files)
    fields = {"images": [b64encode(file).decode() for file in files]}
    rows = from_both(cluster, "/models/photos/classify", fields)["predictions"]
    assert [[(one["label"], np.float32(one["score"])) for one in row] for row in rows] == expected
    with Client(URL, retries=0) as client:
        assert client.classify("photos", images=files) == expected
