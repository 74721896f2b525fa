"""Runs a graph on this machine's CPU, where there may be no engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from gemmserve.engine.compile.builder import Builder
from gemmserve.engine.graph.graph import Graph
from gemmserve.engine.graph.model import Model
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.dtypes import EDGE_TYPES, convert
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.kernels.backend import Backend, Executable, KeepingCache
from gemmserve.kernels.buffers import Array, Shape

# These are not the server's limits, on which a model's digest must not depend.
LIMITS = EngineSettings.model_validate(
    {"max_output_size": 1 << 36, "max_scratch_size": 1 << 36, "max_operations": 1e15}
)


def copy_of(graph: Graph) -> Graph:
    """One that passes may change."""
    return replace(graph, nodes=list(graph.nodes), constants=dict(graph.constants))


class Runner:
    def __init__(
        self,
        graph: Graph,
        names: Iterable[str],
        backend: Backend,
        packed: KeepingCache | None = None,
    ) -> None:
        self._model = Model(copy_of(graph), LIMITS)
        self._names = list(dict.fromkeys(names))
        self._backend = backend
        self._packed = packed or KeepingCache()
        self._last: tuple[list[Shape], Executable] | None = None

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The named tensors, in the types that devices hold."""
        arrays = {
            name: convert(inputs[name], EDGE_TYPES[spec.dtype], name)
            for name, spec in self._model.graph.inputs.items()
            if name in inputs
        }
        shapes = [array.shape for array in arrays.values()]
        if self._last is None or self._last[0] != shapes:
            self._last = shapes, self._compile(arrays)
        return dict(zip(self._names, self._last[1].run(list(arrays.values())), strict=True))

    def _compile(self, arrays: Mapping[str, Array]) -> Executable:
        builder = Builder(LIMITS)
        inputs = {
            name: builder.input(TensorInfo(array.shape, array.dtype), name)
            for name, array in arrays.items()
        }
        lowering = self._model.lower(builder, inputs, self._names)
        program = builder.finish({name: lowering.result(name) for name in self._names})
        return self._backend.compile(program, self._packed)
