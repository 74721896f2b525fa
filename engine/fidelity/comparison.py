"""Compares a model, tensor by tensor, with another model or with saved tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.fidelity.difference import Difference
from gemmserve.engine.fidelity.files import Loader
from gemmserve.engine.fidelity.pairing import (
    QUANTIZED,
    IncomparableError,
    Order,
    in_one_unit,
    layout_of,
    pair_names,
)
from gemmserve.engine.fidelity.samples import Sample
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.operations.elementwise.activations import Clamp
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.buffers import Array, Shape

_TENSORS_AT_ONCE = 64
_OF_A_TENSOR = ("too_large", "unsupported")  # codes of errors that fewer tensors may not meet


class ModelSide:
    """A model that runs anywhere, and its inputs."""

    def __init__(
        self,
        model: Model,
        samples: Sequence[Sample],
        infer: Callable[[dict[str, Array], list[str]], Mapping[str, Tensor]],
    ) -> None:
        graph = model.graph
        known = graph.data_tensors() & model.tensor_names
        self.writers = {name: node.label for node in graph.nodes for name in node.outputs}
        self.names = [name for name in (*graph.inputs, *self.writers) if name in known]
        self.outputs = [name for name in graph.outputs if name in known]
        alone = graph.read_once()
        clamps = (node for node in graph.nodes if isinstance(node.operation, Clamp))
        self.clamped = {node.input(0): node.output for node in clamps if node.input(0) in alone}
        self.samples = samples
        self._infer = infer

    def tensors(self, index: int, names: list[str]) -> Mapping[str, Tensor | Array]:
        return self._infer(self.samples[index].load(), names)


class SavedSide:
    """Each tensor holds its results for all samples, one after another along its first axis."""

    def __init__(self, loaders: Mapping[str, Loader], samples: int) -> None:
        self.names = list(loaders)
        self.outputs = self.names if len(loaders) == 1 else []
        self.clamped: dict[str, str] = {}
        self._loaders, self._samples = loaders, samples

    def tensors(self, index: int, names: list[str]) -> Mapping[str, Tensor | Array]:
        return {name: self._part(self._loaders[name](), index) for name in names}

    def _part(self, array: Array, index: int) -> Array:
        if self._samples == 1:
            return array
        if not array.ndim or len(array) % self._samples:
            found = f"the reference is {list(array.shape)} for {self._samples} inputs"
            raise IncomparableError(f"{found}; stack their results, or give one input")
        rows = len(array) // self._samples
        return array[index * rows : (index + 1) * rows]


@dataclass
class Row:
    name: str
    partner: str
    shape: Shape = ()  # for one sample
    difference: Difference = field(default_factory=Difference)
    notes: tuple[str, ...] = ()
    problem: str = ""  # why it could not be compared
    _order: Order | None = None

    def add(self, ours: Tensor, theirs: Tensor | Array) -> None:
        values, reference, unit = in_one_unit(ours, theirs)
        if self._order is None or ours.shape != self.shape or values.size != reference.size:
            self._order, layout = layout_of(values, reference)
            self.shape, self.notes = ours.shape, tuple(filter(None, (unit, layout)))
        self.difference.add(values.transpose(self._order), reference)

    def differs(self, tolerance: float) -> bool:
        """`tolerance` is a share of the reference's range."""
        return self.difference.largest > tolerance * self.difference.range


def compare(ours: ModelSide, theirs: ModelSide | SavedSide) -> list[Row]:
    """A row for each tensor that both have, in the order in which our model computes them."""
    rows = [Row(*pair) for pair in _pairs(ours, theirs).items()]
    groups = [rows[at : at + _TENSORS_AT_ONCE] for at in range(0, len(rows), _TENSORS_AT_ONCE)]
    for index in range(len(ours.samples)):
        groups = [part for group in groups for part in _add(ours, theirs, index, group)]
    return rows


def _pairs(ours: ModelSide, theirs: ModelSide | SavedSide) -> dict[str, str]:
    pairs = pair_names(ours.names, theirs.names)
    for name, partner in list(pairs.items()):  # a QOperator file drops a Relu, and clamps before it
        if name.endswith(QUANTIZED) and (later := theirs.clamped.get(partner)) in theirs.names:
            pairs[name] = partner if later in pairs.values() else later
        elif partner.endswith(QUANTIZED) and ours.clamped.get(name, name) not in pairs:
            pairs[ours.clamped[name]] = pairs.pop(name)
    if len(ours.outputs) == len(theirs.outputs):  # whatever they are called
        for name, partner in zip(ours.outputs, theirs.outputs, strict=True):
            if name not in pairs and partner not in pairs.values():
                pairs[name] = partner
    if not any(name in ours.writers for name in pairs):  # inputs alone would always agree
        examples = (", ".join(map(shorten, side.names[-3:])) for side in (ours, theirs))
        found = "the model has {}; the reference has {}".format(*examples)
        raise GemmserveError(f"no result has the same name on both sides: {found}")
    return {name: pairs[name] for name in ours.names if name in pairs}


def _add(
    ours: ModelSide, theirs: ModelSide | SavedSide, index: int, rows: list[Row]
) -> Iterator[list[Row]]:
    """Adds a sample to the rows, in as many requests as that takes, and yields those of each."""
    try:
        references = theirs.tensors(index, [row.partner for row in rows])
        results = ours.tensors(index, [row.name for row in rows])
    except GemmserveError as error:
        blames_request = error.field not in (None, "inputs", "outputs", "model")
        of_a_tensor = isinstance(error, IncomparableError) or error.code in _OF_A_TENSOR
        if blames_request or not of_a_tensor:
            raise
        if len(rows) == 1:
            rows[0].problem = str(error)
            return
        for half in rows[: len(rows) // 2], rows[len(rows) // 2 :]:
            yield from _add(ours, theirs, index, half)
        return
    for row in rows:
        result = results[row.name]
        assert isinstance(result, Tensor)
        try:
            row.add(result, references[row.partner])
        except IncomparableError as error:
            row.problem = str(error)
    yield rows
