"""An imported model: its graph after every pass, and what it takes and gives."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from gemmserve.engine.builder import Builder
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph import fold, norms, quantized, read, signatures
from gemmserve.engine.graph.graph import DYNAMIC, Refusals, TensorSpec, quoted, unsupported
from gemmserve.engine.graph.walk import Walk
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import ALONE, Record
from gemmserve.engine.tensor import TensorInfo
from gemmserve.kernels.buffers import Array

# A model is tried with these lengths for a dynamic first axis, and for other dynamic axes.
_FIRST_TRIAL, _SECOND_TRIAL = (1, 224), (2, 256)
_REFUSED = "the model cannot be run"
_importing = threading.Lock()


@dataclass(frozen=True)
class Interface:
    outputs: dict[str, TensorSpec]
    batched: bool  # whether requests that differ only in their first axis can run as one


class Model:
    def __init__(self, stored: Array, limits: EngineSettings) -> None:
        self._limits = limits
        self._refusals = Refusals()
        self.graph = graph = read.read(stored)
        quantized.expand(graph, self._refusals)
        signatures.check_nodes(graph, self._refusals)
        fold.fold_constants(graph, self._refusals)
        norms.fold_norms(graph)
        quantized.absorb(graph)
        if self._refusals.labels:
            self._try(_FIRST_TRIAL, self._refusals)  # to name those that fail later as well

    @staticmethod
    def of(record: Record, limits: EngineSettings) -> Model:
        """Imports a stored model when it is first used."""
        if record.derived is None:
            with _importing:
                record.derived = record.derived or Model(record.members[ALONE].load(), limits)
        model: Model = record.derived
        return model

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        graph = self.graph
        names = (*graph.inputs, *graph.constants, *(node.output for node in graph.nodes))
        return frozenset(name for name in names if name and name.isprintable())

    def sample_inputs(self, lengths: tuple[int, int] = _FIRST_TRIAL) -> dict[str, TensorInfo]:
        return {
            name: TensorInfo(
                [lengths[axis > 0] if n == DYNAMIC else n for axis, n in enumerate(spec.shape)],
                spec.dtype,
            )
            for name, spec in self.graph.inputs.items()
        }

    @cached_property
    def interface(self) -> Interface:
        """Lowers the whole model, and raises what is wrong with it."""
        first = second = self._try(_FIRST_TRIAL, Refusals())
        if first is None:
            return Interface(self._declared_outputs(), batched=False)
        if any(DYNAMIC in spec.shape for spec in self.graph.inputs.values()):
            with suppress(GemmserveError):
                second = self._try(_SECOND_TRIAL, Refusals())
        others = (second or first).outputs
        outputs = {name: _common(spec, others[name]) for name, spec in first.outputs.items()}
        return Interface(outputs, first.batched)

    def _try(self, lengths: tuple[int, int], refusals: Refusals) -> Interface | None:
        """None if it fails in a way that the guessed lengths may be to blame for."""
        graph, builder = self.graph, Builder(self._limits, _no_store)
        names, known = list(graph.outputs), bool(refusals.labels)
        try:
            samples = self.sample_inputs(lengths).items()
            walk = Walk(graph, builder, {name: builder.input(info, name) for name, info in samples})
            results = walk.lower(names, refusals)
            refusals.raise_any(_REFUSED, "model")
            builder.finish(results)
        except GemmserveError as error:
            if known:
                refusals.raise_any(_REFUSED, "model")
            guessed = any(DYNAMIC in spec.shape[1:] for spec in graph.inputs.values())
            if guessed and error.code != "unsupported":
                return None
            raise
        outputs = {name: TensorSpec(value.dtype, value.shape) for name, value in results.items()}
        return Interface(outputs, walk.keeps_rows(names))

    def _declared_outputs(self) -> dict[str, TensorSpec]:
        outputs = {}
        for name, spec in self.graph.outputs.items():
            if spec is None:
                raise unsupported(f"the model's output {quoted(name)} needs a type and a shape")
            outputs[name] = spec
        return outputs


def _no_store(kind: str, reference: str, field: str) -> NoReturn:
    raise AssertionError("a model names nothing that is stored")


def _common(first: TensorSpec, second: TensorSpec) -> TensorSpec:
    if len(first.shape) != len(second.shape):  # a Squeeze took a batch of one
        return TensorSpec(second.dtype, (DYNAMIC, *second.shape[1:]))
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorSpec(first.dtype, tuple(a if a == b else DYNAMIC for a, b in pairs))
