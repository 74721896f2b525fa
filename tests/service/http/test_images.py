"""Images over HTTP, in every form, and from both clients."""

import asyncio
import base64
import io
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import AsyncClient, Engine, GemmserveError
from gemmserve.engine.api.preload import preload
from gemmserve.service.pipeline import image_decoder
from tests.image_models import CASES, LABELS, PHOTOS, encoded, onnx_classifier, photo
from tests.serving import serving

FILES = [encoded(PHOTOS[0], "JPEG"), encoded(PHOTOS[1]), encoded(PHOTOS[2], "WEBP")]
IN_BASE64 = [base64.b64encode(file).decode() for file in FILES]


@pytest.fixture(scope="module", autouse=True)
def stored(engine, server, tmp_path_factory):
    engine.models.put("eye", CASES["vit"](tmp_path_factory.mktemp("images") / "vit"))
    server.client.models.put("eye", engine.models.get("eye"))
    for api in engine, server.client:
        api.models.put("blind", onnx_classifier())
        api.models.put("nameless", onnx_classifier(), mean=0, std=1)
        api.models.put("named", onnx_classifier(), mean=0, std=1, labels=LABELS)


def bodies():
    """Each with the indices of the files that it holds."""
    for stated in "application/x-www-form-urlencoded", "image/png":  # the file is a JPEG
        yield {"content": FILES[0], "headers": {"Content-Type": stated}}, [0]
    yield {"files": [("images", file) for file in FILES]}, [0, 1, 2]
    yield {"files": {"file": ("cat.webp", FILES[2], "image/webp")}}, [2]
    yield {"json": {"images": IN_BASE64}}, [0, 1, 2]
    yield {"json": {"Images": base64.encodebytes(FILES[1]).decode()}}, [1]
    for_url = base64.urlsafe_b64encode(FILES[0]).decode().rstrip("=")
    yield {"json": {"images": [f"data:image/png;base64,{IN_BASE64[1]}", for_url]}}, [1, 0]


def test_every_form_of_body_on_every_route(engine, server):
    labels, vectors = engine.classify("eye", images=FILES), engine.embed("eye", images=FILES)
    logits = engine.infer("eye", images=FILES)["logits"].data
    for body, held in bodies():
        answer = server.http.post("/models/eye/classify", **body)
        assert answer.json() == {"predictions": [[x._asdict() for x in labels[i]] for i in held]}
        assert answer.headers["gemmserve-digest"] == engine.models.describe("eye").digest
        answer = server.http.post("/models/eye/embed", **body).json()
        assert_array_equal(np.float32(answer["embeddings"]), vectors[held])
        body["headers"] = body.get("headers", {}) | {"Accept": "application/x-npy"}
        answer = server.http.post("/models/eye/infer", **body)
        assert_array_equal(np.load(io.BytesIO(answer.content)), logits[held])


def test_options_in_the_url_a_form_or_json(engine, server):
    [expected] = engine.classify("eye", images=FILES[0], top_k=2, raw_scores=True)
    for body in (
        {"content": FILES[0], "params": {"top_k": 2, "raw_scores": "true", "device": "cpu"}},
        {"files": {"images": FILES[0]}, "data": {"top_k": "2", "raw_scores": "True"}},
        {"json": {"images": IN_BASE64[0], "top_k": 2}, "params": {"raw_scores": "true"}},
    ):
        answer = server.http.post("/models/eye/classify", **body).json()
        assert answer == {"predictions": [[one._asdict() for one in expected]]}
    answer = server.http.post("/models/eye/embed?normalize=true", content=FILES[0]).json()
    assert np.linalg.norm(answer["embeddings"]) == pytest.approx(1)


@pytest.mark.parametrize("route", ["classify", "embed", "infer"])
def test_a_string_is_never_a_path_or_a_url(server, tmp_path, route):
    (path := tmp_path / "cat.png").write_bytes(FILES[1])
    for text in str(path), path.as_uri(), f"{server.url}/health":
        for body in {"json": {"images": [text]}}, {"files": {"images": (None, text)}}:
            answer = server.http.post(f"/models/eye/{route}", **body).json()
            assert (answer["code"], answer["field"]) == ("unreadable", "images.0")
            assert "no URL" in answer["error"]


@pytest.mark.parametrize(
    ("path", "body", "code", "field"),
    [
        ("eye/classify", {"content": b""}, "missing_field", "images"),
        ("eye/classify", {"json": {"image": IN_BASE64[0]}}, "unknown_field", "image"),
        ("eye/classify", {"json": {"images": [[1, 2]]}}, "invalid", "images.0"),
        ("eye/classify", {"json": {"images": IN_BASE64[2:] * 257}}, "too_large", "images"),
        ("eye/classify", {"content": FILES[0][:-99]}, "unreadable", "images.0"),
        ("eye/classify", {"content": encoded(PHOTOS[0], "GIF")}, "unreadable", "images.0"),
        ("eye/embed", {"files": {"images": encoded(PHOTOS[0], "GIF")}}, "unreadable", "images.0"),
        ("eye/embed", {"files": {"file": encoded(PHOTOS[0], "GIF")}}, "unreadable", "images.0"),
        ("eye/classify?top_k=0", {"content": FILES[0]}, "invalid", "top_k"),
        ("eye/classify?top_k=1", {"json": {"images": "", "top_k": 1}}, "invalid", "top_k"),
        ("eye/embed?top_k=1", {"content": FILES[0]}, "unknown_field", "top_k"),
        ("eye/embed?images=cat.png", {}, "unknown_field", "images"),
        ("absent/embed", {"content": FILES[0]}, "not_found", "model"),
        (
            "eye/infer",
            {"json": {"images": IN_BASE64, "inputs": {"pixel_values": [1]}}},
            "invalid",
            "inputs.pixel_values",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, path, body, code, field):
    answer = server.http.post(f"/models/{path}", **body).json()
    assert (answer["code"], answer["field"]) == (code, field)


def test_what_curl_makes_of_a_file_by_mistake_names_the_cure(server):
    for body in b"cat.jpg", FILES[0].partition(b"\0")[0], FILES[1].translate(None, b"\0\r\n"):
        error = server.http.post("/models/eye/classify", content=body).json()["error"]
        assert "--data-binary @" in error


def test_each_image_is_read_before_the_next_is_taken(engine, api):
    def frames():  # as a camera gives them
        frame = np.empty_like(photo())
        for seed in range(3):
            frame[:] = photo(seed)
            yield frame

    apart = [photo(seed) for seed in range(3)]
    assert_array_equal(api.embed("eye", images=frames()), engine.embed("eye", images=apart))
    logits = (api.infer("eye", images=one)["logits"].data for one in (frames(), apart))
    assert_array_equal(*logits)


def test_infer_keeps_the_model_that_its_images_were_prepared_for(engine, tmp_path):
    def images():
        yield FILES[0]
        own.models.put("moving", onnx_classifier(), mean=0.5, std=1)

    with Engine(store=tmp_path, devices="cpu") as own:
        own.models.put("moving", engine.models.get("eye"))
        got = own.infer("moving", images=images())["logits"].data
    assert_array_equal(got, engine.infer("eye", images=FILES[0])["logits"].data)


def test_the_async_client_reads_images_off_its_loop(server):
    threads = []

    class Watched(io.BytesIO):
        def read(self):
            threads.append(threading.current_thread())
            return super().read()

    async def ask():
        async with AsyncClient(server.url) as client:
            await client.embed("eye", images=[Watched(FILES[1])] * 18)
            await client.classify("eye", images=Watched(FILES[1]))
            await client.infer("eye", images=Watched(FILES[1]))
            with pytest.raises(GemmserveError, match=r"^images\.16 is truncated"):
                await client.embed("eye", images=[FILES[2]] * 16 + [FILES[1][:200]])

    asyncio.run(ask())
    assert len(threads) == 20 and threading.current_thread() not in threads


def test_an_earlier_model_keeps_its_preprocessing_and_labels(server):
    client = server.client
    first = client.models.put("rolled", client.models.get("named"))
    before = client.classify("rolled", images=FILES)
    client.models.put("rolled", onnx_classifier(), mean=1, std=0.5, labels=list("abcdefg"))
    assert client.classify("rolled", images=FILES) != before
    assert client.classify(f"rolled@{first}", images=FILES) == before
    client.models.rollback("rolled")
    assert client.classify("rolled", images=FILES) == before


def test_the_clients_give_what_the_engine_does(engine, server, tmp_path):
    (path := tmp_path / "cat.jpg").write_bytes(FILES[0])
    images = [path, str(path), FILES[1], np.asarray(PHOTOS[2]), *map(photo, range(15))]
    vectors, labels = engine.embed("eye", images=images), engine.classify("eye", images=images)
    assert vectors.shape == (19, 32) and [len(row) for row in labels] == [5] * 19
    assert_array_equal(server.client.embed("eye", images=iter(images)), vectors, strict=True)
    assert server.client.classify("eye", images=images) == labels

    async def ask():
        async with AsyncClient(server.url) as client:
            return await client.embed("eye", images=path), await client.classify("eye", images=path)

    vector, best = asyncio.run(ask())
    assert_array_equal(vector, vectors[0], strict=True)
    assert best == labels[:1]


def test_no_images_and_errors_past_the_first_request(api):
    assert api.embed("eye", images=[]).shape == (0, 32) and api.classify("eye", images=[]) == []
    with pytest.raises(GemmserveError, match=r"^images\.17 is truncated"):
        api.embed("eye", images=[FILES[2]] * 17 + [FILES[1][:200]])


@pytest.mark.parametrize(
    ("method", "model", "fields", "word"),
    [
        ("classify", "blind", {"images": FILES}, "--mean"),
        ("infer", "blind", {"images": FILES}, "--mean"),
        ("classify", "nameless", {"images": FILES}, "--labels"),
        ("embed", "named", {"images": FILES}, "classify"),
        ("classify", "eye", {"texts": ["cat.jpg"]}, "images="),
        ("embed", "eye", {"texts": "a", "images": FILES}, "texts"),
        ("embed", None, {"images": FILES}, "name"),
    ],
)
def test_a_model_that_does_not_fit_names_the_cure(api, method, model, fields, word):
    with pytest.raises(GemmserveError, match=word):
        getattr(api, method)(model, **fields)


def test_texts_on_the_route_for_images_are_told_their_own(server):
    error = server.http.post("/models/any/embed", json={"input": "a cat"}).json()
    assert (error["code"], error["field"]) == ("unknown_field", "input")
    assert "/v1/embeddings" in error["error"]


def test_decoding_is_off_the_loop_holds_memory_and_keeps_its_model(engine, tmp_path, monkeypatch):
    started, resume, read = threading.Event(), threading.Event(), image_decoder.read_pixels

    def slowly(*arguments):
        started.set()
        assert resume.wait(20)
        return read(*arguments)

    monkeypatch.setattr(image_decoder, "read_pixels", slowly)
    large, got = encoded(photo(0, (1000, 1000)), "JPEG"), []
    with serving(tmp_path) as served:
        served.client.models.put("eye", engine.models.get("eye"))
        asking = threading.Thread(
            target=lambda: got.append(served.client.embed("eye", images=large))
        )
        asking.start()
        assert started.wait(20)
        metrics = served.http.get("/metrics").text
        served.client.models.put("eye", engine.models.get("nameless"))
        resume.set()
        asking.join()
    assert float(metrics.partition("\ngemmserve_in_flight_bytes ")[2].split()[0]) > 8_000_000
    assert_array_equal(got[0], engine.embed("eye", images=large))


def test_the_pixels_of_a_request_are_limited(server, monkeypatch):
    monkeypatch.setattr(image_decoder, "MOST_REQUEST_PIXELS", 61 * 47)
    assert server.client.embed("eye", images=FILES[:1]).shape == (1, 32)
    with pytest.raises(GemmserveError, match="pixels, over the limit"):
        server.client.embed("eye", images=FILES[:2])
    with pytest.raises(GemmserveError, match="pixels, over the limit"):  # once they are resized
        server.client.embed("eye", images=[photo(0, (2, 2))] * 3)


def test_a_preloaded_model_is_ready_for_its_first_photo(engine):
    engine.models.put("early", engine.models.get("eye"))
    preload(engine._core, "early")
    [device] = engine._core.manager.devices
    before = len(device.pool)
    assert (
        engine.classify("early", images=FILES[0]) and engine.embed("early", images=FILES[0]).any()
    )
    assert len(device.pool) == before


def test_a_late_request_is_not_decoded_and_all_memory_comes_back(server, monkeypatch):
    server.client.embed("eye", images=FILES)
    monkeypatch.setattr(image_decoder, "read_pixels", lambda *_: 1 / 0)
    late = {"Gemmserve-Deadline": "0"}
    assert server.http.post("/models/eye/embed", content=FILES[0], headers=late).status_code == 504
    assert "\ngemmserve_in_flight_bytes 0.0" in server.http.get("/metrics").text


def test_open_files_calibrate_like_their_photos(engine):
    photos, model = [photo(seed) for seed in range(5)], engine.models.get("named")
    files = (io.BytesIO(encoded(one)) for one in photos)
    digests = {engine.models.put("8", model, calibrate=x, min_fidelity=0) for x in (photos, files)}
    assert len(digests) == 1
