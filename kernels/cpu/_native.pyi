from collections.abc import Iterable, Sequence

from gemmserve.kernels.buffers import Array, Buffer
from gemmserve.kernels.cpu.fields import Fields

def available_isas() -> list[str]: ...
def address_of(array: Array, /) -> int: ...

class Memory:
    @property
    def nbytes(self) -> int: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...
    def close(self) -> None: ...

class Executable:
    def __init__(
        self,
        pool: Pool,
        isa: str,
        arena_size: int,
        inputs: Iterable[Buffer],
        outputs: Iterable[Buffer],
        held: object,
        /,
    ) -> None: ...
    def add_step(self, kind: str, fields: Fields, /) -> str: ...
    def run(self, inputs: Sequence[Array], /) -> list[Array]: ...
    def run_profiled(self, inputs: Sequence[Array], /) -> tuple[list[Array], list[float]]: ...
