"""The OpenAPI document: its examples run, and it describes what the Python methods take."""

import json
import re

import pytest

from gemmserve.engine.ops import OPERATORS
from tests.serving import serving


@pytest.mark.parametrize("operator", OPERATORS)
def test_examples_run_and_validate_alike(server, operator):
    route = server.http.get("/openapi.json").json()["paths"][f"/{operator}"]["post"]
    examples = route["requestBody"]["content"]["application/json"]["examples"]
    assert examples
    for example in examples.values():
        response = server.http.post(f"/{operator}", json=example["value"])
        assert response.status_code == 200, response.text
        results = response.json()
        for result in results.values():
            del result["data"]
        path = f"/{operator}/validate"
        assert server.http.post(path, json=example["value"]).json() == results
        described = server.http.post(f"{path}?multipliers=true", json=example["value"]).json()
        assert {name: described.pop(name) for name in results} == results
        assert list(described) in ([], ["multiplier", "shift"])


def test_the_weights_example_is_stored(server):
    route = server.http.get("/openapi.json").json()["paths"]["/weights/{name}"]["put"]
    example = route["requestBody"]["content"]["application/json"]["example"]
    assert server.http.put("/weights/example", json=example).json()["shape"] == [2, 2]


def test_every_reference_resolves(server):
    document = server.http.get("/openapi.json").json()
    names = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert {"Gemm", "TensorObject", "Error"} <= names <= document["components"]["schemas"].keys()


def test_the_page_needs_neither_the_internet_nor_a_key(tmp_path):
    (keys := tmp_path / "keys").write_text("secret")
    with serving(tmp_path / "store", api_key_file=keys) as served:
        page = served.http.get("/", follow_redirects=True).text
        links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
        assert len(links) == 4 and "//" not in "".join(links)
        assert [served.http.get(link).status_code for link in links] == [200] * 4
        assert served.http.get("/openapi.json").json()["security"] == [{"key": []}]
