"""`gemmserve tune`."""

from __future__ import annotations

from typing import Annotated

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.runtime.opencl import discover_allowed
from gemmserve.kernels import opencl
from gemmserve.kernels.backend import DeviceFaultError, DeviceMemoryError
from gemmserve.service.cli.flags import Devices, flag
from gemmserve.service.cli.progress import progress_bar
from gemmserve.service.settings import read_settings


def tune(
    kinds: Devices = None,
    opencl_path: Annotated[
        str | None, flag("NAME", "The path to tune. By default, the one that would serve.")
    ] = None,
) -> None:
    """Find and save the best tile sizes for each GPU.

    The GPU should be idle. This user's servers read the choice when they start.
    """
    settings = read_settings(devices=kinds, opencl_path=opencl_path)
    found = discover_allowed(settings)
    if not found.devices:
        raise GemmserveError(f"there is nothing to tune. {found.problem}")
    for info in {info.name: info for info in found.devices}.values():  # twins share a file
        try:
            _tune_one(info, settings.opencl_path)
        except (DeviceFaultError, DeviceMemoryError) as error:
            raise GemmserveError(f"{info.name} could not be tuned: {error}") from None


def _tune_one(info: opencl.DeviceInfo, path: str | None) -> None:
    from gemmserve.kernels.opencl.tuning import search

    with progress_bar() as bar:
        task = bar.add_task(f"Testing {info.name}", total=None)
        backend = opencl.OpenClBackend(info, path)
        backend.close()
        outcome = search.tune(
            info,
            backend.context.tuning,
            lambda doing, done, total: bar.update(
                task, description=doing, completed=done, total=total
            ),
        )
    print(f"{info.name}, path {backend.path}")
    for dtype, tiles in outcome.choice.items():
        sizes = ", ".join("×".join(name.split("x")[:2]) for name in tiles)
        print(f"  {dtype:<8} {outcome.speedups[dtype]:.2f} times the default's speed, with {sizes}")
    print(f"  Saved in {search.save(info, backend.path, outcome.choice)}")
