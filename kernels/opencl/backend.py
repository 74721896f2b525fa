"""An OpenCL device as a `Backend`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable

from gemmserve.kernels import steps
from gemmserve.kernels.backend import DeviceFaultError, WeightCache
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, Array
from gemmserve.kernels.opencl.planning.executable import OpenClExecutable
from gemmserve.kernels.opencl.planning.limits import excess
from gemmserve.kernels.opencl.runtime.compiler import GroupTooLargeError
from gemmserve.kernels.opencl.runtime.context import Context
from gemmserve.kernels.opencl.runtime.discovery import DeviceInfo
from gemmserve.kernels.opencl.runtime.errors import translated_errors
from gemmserve.kernels.opencl.source.paths import TENSOR_PATHS, paths_offered
from gemmserve.kernels.opencl.source.tiles import Tuning
from gemmserve.kernels.opencl.tuning.choices import default_tunings, ignore_saved, with_saved_tiles
from gemmserve.kernels.opencl.tuning.float_test import EXACT_DIVISION, claims, float_defect
from gemmserve.kernels.opencl.tuning.selftest import open_tested, test_in_subprocess
from gemmserve.kernels.program import Program
from gemmserve.kernels.tensor_steps import Elementwise, Gather, Op
from gemmserve.kernels.transformer_steps import Attention, Normalize, PoolSequences, Rotation

_log = logging.getLogger(__name__)

# One build option makes square roots exact too.
_DIVIDING = (
    *(steps.Quantize, steps.QuantizeRows, steps.Softmax),
    *(Attention, Normalize, PoolSequences, Rotation),
)
_DIVIDING_OPS = {Op.DIVIDE, Op.SQRT, Op.SIGMOID, Op.TANH, Op.GELU_TANH}


class OpenClBackend:
    """Ready to run when constructed: every kernel is built, warmed and tested.

    It takes the fastest path that passes its self-test, or only the `path` that is named. To
    recover a device after a fault, close its backend and construct another. It refuses a program
    whose kernels need more than `scratch_limit` bytes beside its buffers.

    Constructing it may take half a minute, and raises `StoppedError` once it is not wanted.
    """

    def __init__(
        self,
        info: DeviceInfo,
        path: str | None = None,
        scratch_limit: int = sys.maxsize,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self.info, self._scratch_limit, self._is_wanted = info, scratch_limit, is_wanted
        with translated_errors():
            self._divides_exactly = claims(info.handle, EXACT_DIVISION)
            offered = paths_offered(info.handle)
        if path is not None and path not in offered:
            raise DeviceFaultError(
                f"{info.name} has no path {path!r}; choose one of {', '.join(offered)}"
            )
        self.context = self._open_fastest([path] if path else offered)
        self._float_defect = float_defect(self.context)
        if self._float_defect:
            _log.warning("%s %s, and leaves float32 to others", info.name, self._float_defect)

    @property
    def path(self) -> str:
        """How 8-bit values are multiplied: one of `PATHS`."""
        return self.context.tuning.path

    def refusal(self, program: Program) -> str | None:
        for step in program.steps:
            name = type(step).__name__
            if not self._divides_exactly and _divides(step):
                return f"{self.info.name} cannot round the float32 division of {name} exactly"
            if self._float_defect and _rounds_floats(step):
                return f"{name} needs exact float32, and {self.info.name} {self._float_defect}"
        if (nbytes := _largest_block(program)) > (limit := self.context.max_bytes):
            return f"{self.info.name} allocates at most {limit} bytes at once; this needs {nbytes}"
        return excess(self.context, program, min(self._scratch_limit, limit))

    def compile(self, program: Program, cache: WeightCache) -> OpenClExecutable:
        return OpenClExecutable(self.context, program, cache)

    def pinned(self, nbytes: int) -> Array | None:
        """Bytes from which an input reaches the device with no copy, if there is room."""
        return self.context.streams.heap.take(nbytes)

    def is_pinned(self, array: Array) -> bool:
        return self.context.streams.heap.holds(array)

    def close(self) -> None:
        """Later runs raise `DeviceFaultError`. The context goes with the last of its weights."""
        self.context.streams.close()

    def _open_fastest(self, paths: list[str]) -> Context:
        *faster, last = paths
        for path in faster:
            try:
                return self._open(path)
            except DeviceFaultError as error:
                _log.warning("%s cannot use %s: %s", self.info.name, path, error)
        return self._open(last)

    def _open(self, path: str) -> Context:
        *larger, smallest = default_tunings(self.info, path)
        for default in larger:
            try:
                return self._open_tuned(default)
            except GroupTooLargeError as error:
                _log.info("%s takes smaller work-groups: %s", self.info.name, error)
        return self._open_tuned(smallest)

    def _open_tuned(self, default: Tuning) -> Context:
        if (saved := with_saved_tiles(self.info, default)) != default:
            try:
                return self._open_with(saved)
            except DeviceFaultError as error:  # another driver may not take what was tuned on one
                context = self._open_with(default)  # if this fails too, the tiles are not to blame
                ignore_saved(self.info, default.path, error)
                return context
        return self._open_with(default)

    def _open_with(self, tuning: Tuning) -> Context:
        if tuning.path in TENSOR_PATHS:
            test_in_subprocess(self.info, tuning, self._is_wanted)
        return open_tested(self.info, tuning, self._is_wanted)


def _divides(step: steps.Step) -> bool:
    if isinstance(step, steps.Pointwise):
        return step.curve in (steps.Curve.SIGMOID, steps.Curve.TANH, steps.Curve.GELU_TANH)
    if isinstance(step, Elementwise):
        return not _DIVIDING_OPS.isdisjoint(step.code[:, 0].tolist())
    return isinstance(step, _DIVIDING)


def _rounds_floats(step: steps.Step) -> bool:
    """Whether it computes with float32, and does not merely move it."""
    if isinstance(step, steps.Copy | steps.Concat | steps.TopK | Gather):
        return False
    if isinstance(step, Elementwise) and (step.code[:, 0] < Op.INT_ADD).any():
        return True
    return any(buffer.dtype in (FLOAT16, FLOAT32) for buffer in step.reads + step.writes)


def _largest_block(program: Program) -> int:
    """Before any padding."""
    return max((b.nbytes for step in program.steps for b in step.reads + step.writes), default=0)
