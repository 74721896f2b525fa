"""Installs PoCL, an OpenCL driver that runs on the CPU, into the virtual environment.

It comes from conda-forge, since those of PyPI and Debian are too old to know recent processors.
Failing to get it is no error: the tests then try the system's drivers, or say what they left out.
"""

import asyncio
from pathlib import Path

import rattler

from tests.kernels.opencl.devices import POCL_FOLDER, POCL_VENDORS

PACKAGE = "pocl-cpu 7.1.*"
SYSTEM_VENDORS = Path("/etc/OpenCL/vendors")


async def install():
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [PACKAGE], virtual_packages=machine)
    await rattler.install(records, POCL_FOLDER, show_progress=False)


def list_drivers():
    """This PoCL and the system's other drivers. Two versions of PoCL cannot share a process."""
    drivers = [*POCL_FOLDER.glob("etc/OpenCL/vendors/*.icd")]
    drivers += [file for file in SYSTEM_VENDORS.glob("*.icd") if "pocl" not in file.name]
    POCL_VENDORS.mkdir(exist_ok=True)
    for file in POCL_VENDORS.iterdir():
        file.unlink()
    for file in drivers:
        (POCL_VENDORS / file.name).symlink_to(file)


def main():
    if not POCL_VENDORS.is_dir():
        print(f"Installing {PACKAGE} into {POCL_FOLDER}", flush=True)
        try:
            asyncio.run(install())
        except Exception as error:  # rattler's errors have no common base
            print(f"PoCL could not be installed, so the system's drivers must serve: {error}")
            return
    list_drivers()


if __name__ == "__main__":
    main()
