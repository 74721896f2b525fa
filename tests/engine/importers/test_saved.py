"""A graph of our own is stored whole, and what is stored is not trusted."""

import json
import math
from dataclasses import MISSING, fields
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import GemmserveError
from gemmserve.engine.graph.graph import DYNAMIC, Graph, TensorSpec, held
from gemmserve.engine.graph.operations.conversions.quantizing import Quantize
from gemmserve.engine.graph.operations.elementwise.activations import Activate, Clamp
from gemmserve.engine.graph.operations.elementwise.formula_table import DEFINITIONS
from gemmserve.engine.graph.operations.fixed_point.quantization import Quantization
from gemmserve.engine.graph.operations.layers.convolutions import Conv
from gemmserve.engine.graph.operations.movement.rearranging import Concat
from gemmserve.engine.graph.operations.movement.slices import Split
from gemmserve.engine.graph.operations.shared.windows import Same, WindowSpec
from gemmserve.engine.importers import bundles, saved
from gemmserve.engine.importers.formats import read_graph
from gemmserve.kernels.buffers import FLOAT32, INT8
from gemmserve.kernels.steps import Curve
from tests.image_models import CASES, onnx_classifier

PROMISED = Path(__file__).with_name("stored_operations.txt")
CONSTANTS = [
    np.array(2.5, np.float32),
    np.arange(6, dtype=np.int8).reshape(2, 3).T,
    np.array(2**40),
    np.array([[True], [False]]),
    np.float16([1, -np.inf]),
    np.empty((0, 3), np.int64),
]


def awkward_graph():
    graph = Graph({"größe": TensorSpec(FLOAT32, (DYNAMIC, 4))}, {"y": None})
    x = graph.add(Clamp(high=6.0), "größe", None, CONSTANTS[0])
    x = graph.add(Conv(WindowSpec(strides=(2, 1), pads=Same.BEFORE), 2), x, rounding="double")
    x = graph.add(Quantize(dtype=INT8), graph.add(Activate(Curve.LEAKY_RELU, 0.1), x))
    graph.add(Split(1, 2), x, outputs=["a", "b"], label="the split")
    graph.add(Clamp(), "a", np.zeros(99))  # which no output needs
    graph.add(Concat(0), "a", "b", *CONSTANTS, outputs=["y"])
    return graph


def constants(members):
    return {key: held(array) for key, array in members.items()}


def test_every_kind_of_field_and_constant_comes_back():
    graph = awkward_graph()
    file = b"".join(bundles.pack(saved.graph_members(graph)))
    assert file == b"".join(bundles.pack(saved.graph_members(awkward_graph())))
    back = read_graph(constants(bundles.unpack(file)))
    back.sort()
    assert (back.inputs, back.outputs) == (graph.inputs, graph.outputs)
    for got, node in zip(back.nodes, graph.needed_for(["y"]), strict=True):
        assert (got.operation, got.label, got.rounding) == (
            node.operation,
            node.label,
            node.rounding,
        )
    assert back.nodes[0].operation.low == -math.inf and back.nodes[0].inputs[1] == ""
    for name, expected in zip(back.nodes[-1].inputs[2:], CONSTANTS, strict=True):
        assert_array_equal(back.constants[name].load(), expected, strict=True)


def test_a_file_stored_as_a_graph_gives_the_same_bytes(engine):
    graph = read_graph(constants(bundles.unpack(file := onnx_classifier(softmax=True))))
    engine.models.put("as-file", file)
    engine.models.put("as-graph", b"".join(bundles.pack(saved.graph_members(graph))))
    x = np.random.default_rng(0).normal(size=(2, 3, 16, 16))
    [first], [second] = (engine.infer(name, {"x": x}).values() for name in ("as-file", "as-graph"))
    assert_array_equal(first.data, second.data, strict=True)


@pytest.fixture(scope="module")
def members(engine, tmp_path_factory):
    engine.models.put("whole", CASES["vit"](tmp_path_factory.mktemp("saved") / "vit"))
    return bundles.unpack(engine.models.get("whole"))


def node(whole, operation):
    return next(one for one in whole["nodes"] if one["operation"] == operation)


DAMAGE = {
    "operation": lambda whole: node(whole, "Conv").update(operation="Later"),
    "field": lambda whole: node(whole, "Conv")["fields"].update(later=1),
    "type": lambda whole: node(whole, "Conv")["fields"].update(groups="1"),
    "few inputs": lambda whole: node(whole, "Conv")["inputs"].__delitem__(slice(1, 3)),
    "results": lambda whole: node(whole, "Conv")["outputs"].append("more"),
    "cycle": lambda whole: node(whole, "Conv")["inputs"].__setitem__(0, "logits"),
    "ends": lambda whole: node(whole, "SelfAttention")["inputs"].append("pixel_values"),
    "longest": lambda whole: node(whole, "SelfAttention")["fields"].update(longest=16),
    "shape": lambda whole: whole["constants"][0]["shape"].append(2),
    "input": lambda whole: whole["inputs"][0].update(shape=[-1, 3, -32, 32]),
    "card's input": lambda card: card.update(input="absent"),
    "card's logits": lambda card: card.update(logits="absent"),
    "card's labels": lambda card: card["labels"].pop(),
    "card's crop": lambda card: card["preprocessing"].update(crop=[8, 8]),
    "card's field": lambda card: card.update(later=1),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_bundle_is_refused(engine, members, kind):
    key = "image.json" if kind.startswith("card") else saved.GRAPH
    DAMAGE[kind](whole := json.loads(members[key].tobytes()))
    damaged = members | {key: np.frombuffer(json.dumps(whole).encode(), np.uint8)}
    with pytest.raises(GemmserveError) as caught:
        engine.models.put("damaged", b"".join(bundles.pack(damaged)))
    assert caught.value.code in ("invalid", "unsupported")


def signatures():
    def shown(field):
        default = field.default.name if isinstance(field.default, Enum) else field.default
        return field.name if default is MISSING else f"{field.name}={default}"

    kinds = saved.stored_operations() | {"WindowSpec": WindowSpec, "Quantization": Quantization}
    lines = [" ".join([name, *map(shown, fields(kinds[name]))]) for name in sorted(kinds)]
    return lines + [f"Formula: {name}" for name in sorted(DEFINITIONS)]


def test_stored_operations_keep_their_names_fields_and_defaults():
    """Stores hold them for ever. A line may be added, or gain a field with a default: no more."""
    assert signatures() == PROMISED.read_text().splitlines()
