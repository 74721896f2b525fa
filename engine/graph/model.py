"""An imported model: its graph after every pass, and what it takes and gives."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph import fold, norms, quantized, read, residuals, signatures
from gemmserve.engine.graph.graph import DYNAMIC, Refusals, TensorSpec, quoted, unsupported
from gemmserve.engine.graph.walk import Walk
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.store.record import ALONE, Record
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.buffers import Array

# A model is tried with these lengths for a dynamic first axis, and for other dynamic axes.
_FIRST_TRIAL, _SECOND_TRIAL, _LARGE_TRIAL = (1, 224), (2, 256), (1, 600)
_REFUSED = "the model cannot be run"
_importing = threading.Lock()


@dataclass(frozen=True)
class Interface:
    outputs: dict[str, TensorSpec]
    batched: bool  # whether requests that differ only in their first axis can run as one


class Model:
    def __init__(self, stored: Array, limits: EngineSettings) -> None:
        self._limits = limits
        self.graph = graph = read.read(stored)
        quantized.expand(graph, refusals := Refusals())
        signatures.check_nodes(graph, refusals)
        fold.fold_constants(graph, refusals)
        if refusals.labels:
            with suppress(GemmserveError):  # so that those that would fail later are named too
                self._walk(_FIRST_TRIAL)[0].visit(graph.nodes, refusals)
            refusals.raise_any(_REFUSED, "model")
        norms.fold_norms(graph)
        residuals.defer_biases(graph)
        quantized.absorb(graph)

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
        try:
            first = second = self._try(_FIRST_TRIAL)
        except GemmserveError as error:
            if not self.is_blameless(error) or self._fails_alike(error):
                raise
            return Interface(self._declared_outputs(), batched=False)
        if any(DYNAMIC in spec.shape for spec in self.graph.inputs.values()):
            with suppress(GemmserveError):
                second = self._try(_SECOND_TRIAL)
        outputs = {name: _common(one, second.outputs[name]) for name, one in first.outputs.items()}
        return Interface(outputs, first.batched)

    def is_blameless(self, error: GemmserveError) -> bool:
        """Whether a sample may have failed only because its lengths were a guess."""
        guessed = any(DYNAMIC in spec.shape[1:] for spec in self.graph.inputs.values())
        return guessed and error.code in ("invalid", "too_large")

    def _fails_alike(self, error: GemmserveError) -> bool:
        """A complaint that other lengths leave unchanged is not about them."""
        try:
            self._try(_LARGE_TRIAL)
        except GemmserveError as other:
            return str(other) == str(error)
        return False

    def _walk(self, lengths: tuple[int, int]) -> tuple[Walk, Builder]:
        builder, samples = Builder(self._limits, _no_store), self.sample_inputs(lengths)
        inputs = {name: builder.input(info, name) for name, info in samples.items()}
        return Walk(self.graph, builder, inputs), builder

    def _try(self, lengths: tuple[int, int]) -> Interface:
        (walk, builder), names = self._walk(lengths), list(self.graph.outputs)
        results = walk.lower(names, refusals := Refusals())
        refusals.raise_any(_REFUSED, "model")
        builder.finish(results)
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
