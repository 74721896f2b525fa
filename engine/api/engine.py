"""`Engine`: the whole product in process, without HTTP."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self, TypedDict, Unpack

from pydantic import ValidationError

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.function import Function
from gemmserve.engine.api.methods import OperatorMethods
from gemmserve.engine.api.operators import find_operator
from gemmserve.engine.compile.form import Purpose, split
from gemmserve.engine.compile.operator import explain
from gemmserve.engine.errors import unknown_field
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo


class _Settings(TypedDict, total=False):
    store: str | os.PathLike[str] | None
    store_refresh: float
    threads: int | None
    devices: str
    cpu_isa: str | None
    opencl_path: str | None
    memory_budget: int | str
    max_output_size: int | str
    max_scratch_size: int | str
    max_operations: float
    max_queue: int
    max_wait: float
    max_batch: int


class Engine(OperatorMethods):
    """Runs operators on this machine's devices. Any number of threads may share one.

    The keywords are the server's flags. Without a `store`, weights are kept in memory.
    """

    def __init__(self, **settings: Unpack[_Settings]) -> None:
        for name in settings:
            if name not in EngineSettings.model_fields:
                raise unknown_field(name, EngineSettings.model_fields)
        try:
            checked = EngineSettings.model_validate(settings)
        except ValidationError as error:
            raise explain(error) from None
        self._core = Core(checked)
        self.weights = self._core.weights
        self.models = self._core.models

    def configure(self, operator: str, /, **fields: Any) -> Function:
        """Validates, configures and prepares once, for the least overhead in each call.

        Fields given as a `TensorInfo` are the function's inputs; all others are fixed.
        """
        form, _ = split(find_operator(operator), fields, Purpose.CONFIGURE)
        return Function(self._core.plans.uncached(form), self._core.manager)

    def devices(self) -> dict[str, Any]:
        """What `GET /devices` answers."""
        return self._core.describe_devices()

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, operator: str, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return self._core.run(find_operator(operator), fields)

    def _validate(self, operator: str, fields: Mapping[str, Any]) -> dict[str, TensorInfo]:
        return self._core.validate(find_operator(operator), fields)
