"""OpenCL devices: every GPU, and on request those that run on the CPU, such as PoCL."""

from __future__ import annotations

from typing import Any, cast

from gemmserve.engine.compile.plan import Plan
from gemmserve.engine.errors import invalid, shorten
from gemmserve.engine.runtime.device import Device, OpenBackend
from gemmserve.engine.settings import EngineSettings
from gemmserve.kernels import opencl
from gemmserve.kernels.buffers import Array
from gemmserve.kernels.cpu import concatenate

_SLOTS = 2  # one job's transfers overlap with another's kernels
_LEAST_PINNED = 1 << 19  # bytes. Fewer are quickly copied
_LARGEST_TO_BATCH = 4 << 20  # bytes. Copying more takes longer than the launches that it saves


class OpenClDevice(Device):
    kind = "opencl"

    def __init__(self, index: int, info: opencl.DeviceInfo, settings: EngineSettings) -> None:
        # The rest is for the tensors of running jobs.
        budget = min(settings.memory_budget, info.memory_bytes // 2)
        super().__init__(f"opencl:{index}", info.name, _SLOTS, budget)
        self._info = info
        self._wanted_path = settings.opencl_path
        # For padded copies of operands. A short job may run beside those that hold the slots.
        self._scratch_limit = settings.max_scratch_size // (_SLOTS + 1)
        self._path: str | None = None
        self.starts_later = settings.devices == "auto"

    def open(self) -> OpenBackend:
        backend = opencl.OpenClBackend(
            self._info, self._wanted_path, self._scratch_limit, self.is_wanted
        )
        self._path = backend.path
        return backend

    def batch_share(self, plan: Plan) -> float:
        return 1.0 if plan.io_bytes > _LARGEST_TO_BATCH else super().batch_share(plan)

    def allocate(self, nbytes: int) -> Array:
        backend = cast("opencl.OpenClBackend | None", self.backend)
        pinned = backend.pinned(nbytes) if backend and nbytes >= _LEAST_PINNED else None
        return super().allocate(nbytes) if pinned is None else pinned

    def staged(self, data: Array) -> Array:
        backend = cast("opencl.OpenClBackend | None", self.backend)
        if not backend or data.nbytes < _LEAST_PINNED or backend.is_pinned(data):
            return data
        if (pinned := backend.pinned(data.nbytes)) is None:
            return data
        concatenate([data], pinned)
        return pinned.view(data.dtype).reshape(data.shape)

    def details(self) -> dict[str, Any]:
        info = self._info
        return {
            "path": self._path,
            "gpu": info.is_gpu,
            "vendor": info.vendor,
            "platform": info.platform,
            "driver_version": info.driver_version,
            "memory_bytes": info.memory_bytes,
        }


def discover_allowed(settings: EngineSettings) -> opencl.Discovery:
    if settings.opencl_path not in (None, *opencl.PATHS):
        given = shorten(str(settings.opencl_path), 24)
        raise invalid("opencl_path", f"is {given}; use one of {', '.join(opencl.PATHS)}")
    if settings.devices == "cpu":
        return opencl.Discovery((), "No GPU is used, since --devices is cpu; set it to auto.")
    return opencl.discover(gpus_only=settings.devices == "auto")


def find_opencl_devices(settings: EngineSettings) -> tuple[list[Device], str | None]:
    """The devices that the settings allow, and why there is no GPU if there is none."""
    found = discover_allowed(settings)
    devices: list[Device] = [OpenClDevice(*pair, settings) for pair in enumerate(found.devices)]
    return devices, found.problem
