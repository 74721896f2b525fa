"""`embed`, `rerank` and `classify` of both clients, which must behave as those of `Engine`."""

import asyncio
import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from gemmserve import AsyncClient, Client, Engine, GemmserveError
from gemmserve.engine.text.requests import MOST_TEXTS
from gemmserve.service.client.blocking import Session
from tests.service.text_serving import LONG, TEXTS, copy_models
from tests.serving import serving

MANY = [f"{index % 50}" for index in range(MOST_TEXTS + 3)]
ODD = ["", " ", "😀 a", "a\0cat", "שלום cat", "\u202ea dog\r\n"]


@pytest.fixture(params=["blocking", "async"])
def ask(request, texts_server):
    async def ask_async(method, *arguments, **options):
        async with AsyncClient(texts_server.url) as client:
            return await getattr(client, method)(*arguments, **options)

    if request.param == "async":
        return lambda *arguments, **options: asyncio.run(ask_async(*arguments, **options))
    return lambda method, *a, **options: getattr(texts_server.client, method)(*a, **options)


@pytest.mark.parametrize("method", ["embed", "rerank", "classify", "models.put"])
def test_signatures_are_those_of_the_engine(local, method):
    def parameters(api):
        for part in method.split("."):
            api = getattr(api, part)
        return [(p.name, p.kind, p.default) for p in inspect.signature(api).parameters.values()]

    assert parameters(local) == parameters(Client()) == parameters(AsyncClient())


def test_results_are_those_of_the_engine(ask, local):
    cutting = {"truncate": np.True_, "truncation_direction": "left"}
    for method, arguments, options in [
        ("embed", ["a cat"], {}),
        ("embed", [[]], {"dimensions": 3}),
        ("embed", [ODD], {"normalize": True, "device": "cpu"}),
        ("embed", [np.array([LONG + "dog"])], {"dimensions": np.int64(9), **cutting}),
        ("embed", [MANY], {"prompt_name": "query"}),
        ("rerank", ["cat", []], {}),
        ("rerank", ["cat", (*ODD, LONG)], {"raw_scores": True, **cutting}),
        ("rerank", ["cat", MANY], {"top_k": 90}),
        ("classify", [[]], {}),
        ("classify", ["a cat"], {"raw_scores": True}),
        ("classify", [["a cat", "a dog"]], {}),
        ("classify", [[("a cat", "a dog"), *MANY]], {}),
    ]:
        found = ask(method, None, *arguments, **options)
        expected = getattr(local, method)(None, *arguments, **options)
        if method == "embed":
            assert_array_equal(found, expected, strict=True)
        else:
            assert repr(found) == repr(expected)


def test_errors_are_those_of_the_engine(ask, local):
    for method, arguments, options in [
        ("embed", [None, [*MANY, LONG]], {}),
        ("embed", [None, ["a", "b\ud83d"]], {}),
        ("embed", [None, ["a", b"bytes"]], {}),
        ("embed", [None, {"a", "b"}], {}),
        ("embed", [None, "a"], {"prompt_name": "question"}),
        ("embed", [None, "a"], {"truncate": object()}),
        ("embed", ["absent", []], {}),
        ("rerank", [None, "cat", [*MANY, LONG]], {}),
        ("rerank", [None, "cat", ["a"]], {"top_k": 0}),
        ("rerank", ["embedder", "cat", ["a"]], {}),
        ("classify", [None, [*MANY, ("a", "b", "c")]], {}),
        ("classify", [None, [["a"]]], {}),
    ]:
        with pytest.raises(GemmserveError) as ours:
            ask(method, *arguments, **options)
        with pytest.raises(GemmserveError) as engines:
            getattr(local, method)(*arguments, **options)
        assert_equal(*((e.value.code, e.value.field, str(e.value)[:12]) for e in (ours, engines)))


@pytest.mark.parametrize("model", ["embedder", None])
def test_a_split_call_never_mixes_two_versions(local, folders, tmp_path, monkeypatch, model):
    send = Session.send

    def replace_after_it(session, call):
        answer = send(session, call)
        served.core.models.put("embedder", folders["embedder"], precision="float32")
        return answer

    with serving(tmp_path) as served:
        copy_models(local, served.client, "embedder")
        monkeypatch.setattr(Session, "send", replace_after_it)
        assert_equal(served.client.embed(model, MANY), local.embed("embedder", MANY))
        assert len(served.core.models.history("embedder")) == 2


def test_a_folder_is_converted_by_the_client(folders, tmp_path):
    async def put(name):
        async with AsyncClient(served.url) as client:
            return await client.models.put(name, folders["embedder"], **options)

    options = {"precision": "int8", "truncate": True}
    with serving(tmp_path) as served, Engine(devices="cpu", threads=1) as engine:
        digest = engine.models.put("m", folders["embedder"], **options)
        assert served.client.models.put("m", folders["embedder"], **options) == digest
        assert asyncio.run(put("n")) == digest
        card = served.client.models.describe("m").text
        assert card == engine.models.describe("m").text and card.truncate and card.fidelity
        assert_array_equal(
            served.client.embed("m", [*TEXTS, LONG]), engine.embed("m", [*TEXTS, LONG])
        )
