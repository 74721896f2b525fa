"""What the engine asks of a piece of hardware, and how that can fail."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from gemmserve.kernels.buffers import Array
from gemmserve.kernels.program import Program

NOT_FINITE = "holds NaN or an infinity, which cannot be quantized"


class BadValueError(ValueError):
    """An `Elementwise` step met a value that it refuses. It has that step's label and complaint."""


class NotFiniteError(ValueError):
    """A step met a float that it cannot quantize. The only argument is that step's label."""


class DeviceFaultError(RuntimeError):
    """The device failed, through no fault of the program or its inputs."""


class DeviceMemoryError(MemoryError):
    """The device has no room. The same call may succeed once memory has been freed."""


class StoppedError(Exception):
    """A run ended early, because its `StopFlag` was set. The device is as good as before."""


class StopFlag:
    """Any thread may set it. A run looks at it between tiles or launches, some ms apart."""

    __slots__ = ("byte",)

    def __init__(self) -> None:
        self.byte = np.zeros(1, np.uint8)  # C++ reads it without the interpreter lock

    def set(self) -> None:
        self.byte[0] = 1

    def is_set(self) -> bool:
        return bool(self.byte[0])


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Prepared = TypeVar("Prepared", bound=Sized)


class WeightCache(Protocol):
    """Shares prepared weights among executables. Their memory is freed with the last reference."""

    def get(self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        """The entry for `key`, made by `prepare` if there is none.

        A key is a constant's key with all else that decides the packed bytes: its shape and the
        packing. It never holds an input's scale or zero point, a bias, or a number of rows.
        """

    def has_room(self, key: Hashable, nbytes: int) -> bool:
        """Whether a packing that trades memory for speed is cached, or fits without evicting."""


class KeepingCache:
    """A `WeightCache` that never evicts."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        if key not in self._entries:
            self._entries[key] = prepare()
        return cast(Prepared, self._entries[key])

    def has_room(self, key: Hashable, nbytes: int) -> bool:
        return True


class Timing(NamedTuple):
    """Seconds, by the device's own clock where reading that costs little."""

    transfer: float
    run: float


class Executable(Protocol):
    """A compiled program. Any number of threads may run it at once.

    Inputs are dense, aligned to their element size, possibly read-only, and match the program's
    in type and size. Outputs are new arrays of the program's types and shapes. Those that have an
    `Extent` hold only their live part, so the inputs' sizes tell the live counts.
    """

    @property
    def kernels(self) -> Sequence[str]:
        """The name of the kernel that runs each step, such as `gemm_u8s8_6x16_avx2`."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds, apart from what came from the weight cache."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Blocks until the outputs are ready, without holding the interpreter lock."""

    def run_timed(
        self, inputs: Sequence[Array], stop: StopFlag | None = None
    ) -> tuple[list[Array], Timing]:
        """The same. It raises `StoppedError` soon after `stop` is set."""


class Backend(Protocol):
    def refusal(self, program: Program) -> str | None:
        """Why this hardware cannot give the program's exact results, if it cannot. Quick."""

    def compile(self, program: Program, cache: WeightCache) -> Executable:
        """Picks kernels and prepares weights. Thread-safe, and never waits for a compiler."""
