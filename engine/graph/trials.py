"""Lowers a model before anyone has sent it inputs, to describe it or to refuse it.

The lengths of its dynamic axes can only be guessed, and a guess must never refuse a model. So a
fault counts only if no lengths got past its node, and all that reached it gave the same complaint.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import DYNAMIC, Graph, Node, TensorSpec
from gemmserve.engine.graph.lowering import Lowering
from gemmserve.engine.graph.operation import Refused
from gemmserve.engine.graph.refusals import combined, detached, quoted, unsupported
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.dtypes import EDGE_TYPES
from gemmserve.engine.tensors.tensor import TensorInfo


class Lengths(NamedTuple):
    first: int  # of a dynamic first axis
    other: int


_USUAL = (Lengths(1, 224), Lengths(2, 256))
_LEAST = Lengths(1, 1)
_UNUSUAL = (_LEAST, Lengths(12, 360), Lengths(3, 4099), Lengths(4099, 3))


@dataclass(frozen=True)
class Interface:
    outputs: dict[str, TensorSpec]
    batched: bool  # whether requests that differ only in their first axis can run as one
    sample: dict[str, TensorInfo] | None  # inputs that it is known to take


@dataclass
class _Trial:
    lengths: Lengths
    inputs: dict[str, TensorInfo]
    passed: set[Node | None] = field(default_factory=set)
    faults: dict[Node | None, GemmserveError] = field(default_factory=dict)  # None: of no one node
    likely_faults: dict[Node, GemmserveError] = field(default_factory=dict)
    outputs: dict[str, TensorSpec] = field(default_factory=dict)
    batched: bool = False


def find_interface(graph: Graph, weight_bytes: int, limits: EngineSettings) -> Interface:
    """Raises what is wrong with the model whatever its inputs."""
    trials: list[_Trial] = []
    least = _sample(graph, _LEAST)
    for lengths in (*_USUAL, *_UNUSUAL):
        if lengths in _UNUSUAL and not any(trial.faults for trial in trials):
            break
        inputs = _sample(graph, lengths)
        if all(inputs != trial.inputs for trial in trials):
            trials.append(_try(graph, weight_bytes, limits, _Trial(lengths, inputs)))
            if inputs == least and any(e.code == "too_large" for e in trials[-1].faults.values()):
                break  # longer inputs would only cost more
    good = [trial for trial in trials if not trial.faults]
    if not good:
        _raise_certain(trials, least)
    sure = not any(trial.faults for trial in trials)
    outputs = {}
    for name, declared in graph.outputs.items():
        specs = [trial.outputs[name] for trial in good]
        outputs[name] = (
            specs[0] if sure and len(trials) == 1 else _common(name, specs, declared, sure)
        )
        if declared and declared.scale:
            outputs[name] = replace(declared, shape=outputs[name].shape)
    batched = bool(good) and all(trial.batched for trial in good)
    return Interface(outputs, batched, good[0].inputs if good else None)


def _sample(graph: Graph, lengths: Lengths) -> dict[str, TensorInfo]:
    return {
        name: TensorInfo(
            [lengths[axis > 0] if n == DYNAMIC else n for axis, n in enumerate(spec.shape)],
            EDGE_TYPES[spec.dtype],
        )
        for name, spec in graph.inputs.items()
    }


def _try(graph: Graph, weight_bytes: int, limits: EngineSettings, trial: _Trial) -> _Trial:
    builder, names = Builder(limits), list(graph.outputs)
    for node in graph.nodes:
        if isinstance(node.operation, Refused):
            trial.faults[node] = node.operation.error
    try:
        inputs = {name: builder.input(info, name) for name, info in trial.inputs.items()}
        lowering = Lowering(graph, weight_bytes, builder, inputs)
        lowering.visit(names)
        trial.passed.update(lowering.passed)
        trial.faults.update(lowering.faults.items())
        trial.likely_faults = lowering.likely_faults
        if not trial.faults:
            results = {name: lowering.result(name) for name in names}
            builder.finish(results)
            trial.outputs = {name: TensorSpec(v.dtype, v.shape) for name, v in results.items()}
            trial.batched = lowering.keeps_rows(names)
    except GemmserveError as error:
        trial.faults[None] = detached(error)
    return trial


def _raise_certain(trials: Sequence[_Trial], least: dict[str, TensorInfo]) -> None:
    suspects = dict.fromkeys(node for trial in trials for node in trial.faults)
    faults = {node: error for node in suspects if (error := _certain(node, trials, least))}
    if not faults:
        return
    listed = [(node.label, error) for node, error in faults.items() if node]
    if not listed:
        raise faults[None]
    for node, error in trials[0].likely_faults.items():
        if all(node in trial.likely_faults for trial in trials if None not in trial.faults):
            listed.append((node.label, error))
    raise combined("the model cannot be run", listed, "model")


def _certain(
    node: Node | None, trials: Sequence[_Trial], least: dict[str, TensorInfo]
) -> GemmserveError | None:
    """A node's fault, if other lengths would not cure it."""
    if any(node in trial.passed for trial in trials):
        return None
    failed = [(trial, trial.faults[node]) for trial in trials if node in trial.faults]
    if len(trials) == 1 or (node and isinstance(node.operation, Refused)):
        return failed[0][1]
    for trial, error in failed:
        if error.code == "too_large" and trial.inputs == least:
            return error
    failed = [(trial, error) for trial, error in failed if error.code != "too_large"]
    firsts, others = ({trial.lengths[i] for trial, _ in failed} for i in (0, 1))
    alike = len({str(error).partition(";")[0] for _, error in failed}) == 1  # a cure may differ
    return failed[0][1] if alike and len(firsts) > 1 and len(others) > 1 else None


def _common(
    name: str, found: list[TensorSpec], declared: TensorSpec | None, sure: bool
) -> TensorSpec:
    """An axis is fixed only if the trials agree. If some failed, the model must say so too."""
    if not found:
        if declared is None:
            raise unsupported(f"the model's output {quoted(name)} needs a type")
        return declared
    rank = max(len(spec.shape) for spec in found)  # a batch of one may have been squeezed away
    shapes = [spec.shape for spec in found if len(spec.shape) == rank]
    if declared and len(declared.shape) == rank:
        shapes.append(declared.shape)
    elif not sure:
        shapes.append((DYNAMIC,) * rank)
    shape = tuple(_fixed(lengths) for lengths in zip(*shapes, strict=True))
    if any(len(spec.shape) < rank for spec in found):
        shape = (DYNAMIC, *shape[1:])
    return TensorSpec(found[0].dtype, shape)


def _fixed(lengths: Iterable[int]) -> int:
    [length, *others] = set(lengths)
    return DYNAMIC if others else length
