"""An operator that is configured and prepared for one device, so that a call only computes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gemmserve.engine.compile.form import Input, Place, places
from gemmserve.engine.compile.operator import tensor_fields
from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import invalid, unknown_field
from gemmserve.engine.runtime.interrupts import LONG, interruptibly
from gemmserve.engine.runtime.manager import DeviceManager
from gemmserve.engine.tensors.operands import read_data
from gemmserve.engine.tensors.tensor import Tensor
from gemmserve.kernels.backend import Executable, StopFlag
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import Signature

_new = object.__new__


class Function:
    """Made by `Engine.configure`. Any number of threads may run it at once.

    It keeps the weights that it was configured with, whatever later becomes of their names.
    """

    def __init__(self, plan: Plan, manager: DeviceManager) -> None:
        self._plan = plan
        self._manager = manager
        self._device, compiled = manager.prepare(plan)
        executable = compiled.executable
        is_long = self._device.forecast(plan).full > LONG
        self._run = partial(_run_interruptibly, executable) if is_long else executable.run
        # The values of a mask must be looked at in every call.
        self._match = self._conform if plan.masks else _matcher(plan)
        info, *others = plan.results.values()
        is_plain = not others and info.dtype == plan.program.outputs[0].dtype
        self._only = info if is_plain else None
        self.device: str = self._device.id
        self.kernel: str = compiled.kernel

    def run(self, **inputs: Any) -> Any:
        """Takes the data of each field that was configured with a `TensorInfo`.

        Returns a `Tensor`, or a dict of them for several results.
        """
        arrays = self._match(inputs)
        if arrays is None:
            arrays = self._conform(inputs)
        try:
            outputs = self._run(arrays)
        except Exception as error:
            raise self._manager.explain(self._device, self._plan, error) from None
        if self._only is not None:
            tensor = _new(Tensor)  # as in tensor_of, whose call a small product would notice
            tensor.data = outputs[0]
            tensor.info = self._only
            return tensor
        results = self._plan.tensors(outputs)
        return results if len(results) > 1 else results.popitem()[1]

    def _conform(self, inputs: dict[str, Any]) -> list[Array]:
        form = self._plan.form
        given: dict[Place, Any] = {}
        fields = {place.field: None for place in self._plan.places}
        for field, value in inputs.items():
            if field not in fields:
                raise unknown_field(field, fields)
            given.update(places(field, tensor_fields(form.operator)[field], value))
        arrays = []
        for place in self._plan.places:
            source = form.sources[place]
            assert isinstance(source, Input)
            if place not in given:
                raise invalid(str(place), "is missing", "missing_field")
            arrays.append(read_data(given.pop(place), source.info, str(place)))
        if given:
            raise invalid(str(next(iter(given))), "was not configured as an input")
        return self._plan.feed(arrays)


def _matcher(plan: Plan) -> Callable[[dict[str, Any]], Sequence[Array] | None]:
    """It gives a call's arrays in order if they can be used as they are, and otherwise None."""
    named = all(isinstance(place.within, str) for place in plan.places)  # as a model's inputs
    names = [sys.intern(str(place.within if named else place)) for place in plan.places]
    match = Signature(names, plan.program.inputs).match
    if not (named and names):
        return match
    field = plan.places[0].field
    return lambda given: (
        match(given[field]) if len(given) == 1 and type(given.get(field)) is dict else None
    )


def _run_interruptibly(executable: Executable, inputs: Sequence[Array]) -> list[Array]:
    stop = StopFlag()
    try:
        return interruptibly(lambda: executable.run_timed(inputs, stop)[0])
    finally:
        stop.set()  # after Ctrl-C, it is still running
