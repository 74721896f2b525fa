"""How a step's meaning gets at its operands."""

from collections.abc import Callable

from gemmserve.kernels.buffers import Array, Buffer

Load = Callable[[Buffer], Array]  # the contents of a buffer, in its shape
