"""Daily work on a server's store, without curl."""

from importlib.metadata import version

import numpy as np
import pytest

import gemmserve
from gemmserve import Tensor
from tests.image_models import LABELS, onnx_classifier
from tests.serving import serving
from tests.sharing import scaling_model


@pytest.fixture
def there(run, tmp_path):
    with serving(tmp_path / "store", threads=1) as served:
        yield served.client, lambda *arguments: run(*arguments, "--url", served.url)


def test_list_describe_and_remove(there):
    client, run = there
    assert run("list") == "" and "gemmserve push" in run("describe", "m")
    digest = client.models.put("m", scaling_model(2))
    client.weights.put("m", Tensor(np.int8([[1, 2]]), 0.1, 3))
    client.weights.put("layer", {"w": Tensor(np.int8([1, 2]), [1, 2], axis=0), "b": [0.5]})
    assert run("list") == "model    m\nweights  layer\nweights  m\n"
    assert run("list", "--kind", "Model") == "model  m\n"
    both = run("describe", "m")
    assert digest in both and "x  float32 [-1, 1]" in both
    assert "int8 [1, 2], scale 0.1, zero point 3" in both
    assert "w  int8 [2], quantized along axis 0" in run("describe", "layer")
    assert "int8 [2]" in run("describe", "layer/w") and "acme/m" in run("describe", "acme/m")
    assert "no model named layer" in run("history", "layer") == run("rollback", "layer")
    assert "did you mean layer?" in run("remove", "layer", "layers")
    assert "--kind" in run("remove", "layer", "m")
    assert run("remove", "m", "layer", "--kind", "weights").count("Removed") == 2
    assert run("remove", "m") == "Removed the model m\n" and run("list") == ""


def test_a_text_model_shows_its_card(run, texts_server):
    shown = run("describe", "sentiment", "--url", texts_server.url)
    rows = dict(line.split(maxsplit=1) for line in shown.splitlines())
    assert (rows["task"], rows["labels"]) == ("classify", "NEGATIVE, POSITIVE")


def test_an_image_model_shows_its_input_once_and_its_labels_apart(there):
    client, run = there
    client.models.put("m", onnx_classifier(), mean=0, std=1, labels=["a, b", *LABELS[1:]])
    shown = run("describe", "m")
    assert shown.count("\ninput ") == 1 and "a, b; dog; " in shown


def test_history_and_rollback(there):
    client, run = there
    one = client.models.put("m", scaling_model(1))
    assert "no earlier model" in run("rollback", "m")
    two, three = (client.models.put("m", scaling_model(factor)) for factor in (2, 3))
    rows = [line.split()[:2] for line in run("history", "m").splitlines()]
    assert rows == [[three, "current"], [two, "replaced"], [one, "replaced"]]
    assert run("rollback", "m") == f"{two}\n"
    assert run("rollback", f"m@{three}") == f"{three}\n"
    assert run("rollback", "m", one) == f"{one}\n" == f"{client.models.describe('m').digest}\n"


def test_the_version(run):
    assert run("--version").split() == ["gemmserve", gemmserve.__version__]
    assert gemmserve.__version__ == version("gemmserve")
