"""The two operations that are timed."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gemm:
    """input [m, k] × weights [k, n]."""

    m: int
    k: int
    n: int

    @property
    def input(self) -> tuple[int, ...]:
        return (self.m, self.k)

    @property
    def weights(self) -> tuple[int, ...]:
        return (self.k, self.n)

    @property
    def output(self) -> tuple[int, ...]:
        return (self.m, self.n)

    @property
    def channel_axis(self) -> int:
        return 1

    @property
    def depth(self) -> int:
        return self.k

    def __str__(self) -> str:
        return f"{self.m}x{self.k}x{self.n}"


@dataclass(frozen=True)
class Conv:
    """One square NHWC image, padded by half the kernel. Weights are OIHW."""

    size: int
    channels: int
    filters: int
    kernel: int
    stride: int = 1
    depthwise: bool = False

    @property
    def pad(self) -> int:
        return self.kernel // 2

    @property
    def groups(self) -> int:
        return self.channels if self.depthwise else 1

    @property
    def input(self) -> tuple[int, ...]:
        return (1, self.size, self.size, self.channels)

    @property
    def weights(self) -> tuple[int, ...]:
        return (self.filters, self.channels // self.groups, self.kernel, self.kernel)

    @property
    def output(self) -> tuple[int, ...]:
        side = (self.size + 2 * self.pad - self.kernel) // self.stride + 1
        return (1, side, side, self.filters)

    @property
    def channel_axis(self) -> int:
        return 0

    @property
    def depth(self) -> int:
        return self.kernel**2 * self.channels // self.groups

    def __str__(self) -> str:
        filters = "dw" if self.depthwise else f"o{self.filters}"
        return f"{self.size}x{self.size}x{self.channels}-k{self.kernel}s{self.stride}-{filters}"


Shape = Gemm | Conv
