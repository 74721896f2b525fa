"""What an engine can be told. Each field is a keyword of `Engine` and a flag of the server."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

Size = Annotated[ByteSize, Field(gt=0)]


def _device_list(text: object) -> object:
    if not isinstance(text, str):
        return text
    kinds = {kind.strip() for kind in text.lower().split(",")}
    return "cpu,opencl" if kinds - {"cpu"} == {"opencl"} else ",".join(kinds)


def _folder(path: object) -> object:
    if isinstance(path, str) and "://" in path:
        raise ValueError("must be a folder")
    return path


StoreLocation = Annotated[Path | None, BeforeValidator(_folder)]


class EngineSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    store: StoreLocation = Field(None, description="The folder that keeps weights and models.")
    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="CPU threads that compute. By default, what affinity and quotas allow.",
    )
    devices: Annotated[Literal["auto", "cpu", "cpu,opencl"], BeforeValidator(_device_list)] = Field(
        "auto",
        description="auto: the CPU and every GPU. cpu: it alone. cpu,opencl: also CPU-type "
        "OpenCL devices, and not ready without an OpenCL device.",
    )
    cpu_isa: str | None = Field(
        None, description="An instruction set to use in place of the best; portable always exists."
    )
    opencl_path: str | None = Field(
        None, description="An OpenCL kernel path to use in place of the best; see docs/devices.md."
    )
    memory_budget: Size = Field(
        ByteSize(2 * GIB), description="Prepared weights and functions kept on each device."
    )
    max_output_size: Size = Field(ByteSize(512 * MIB), description="The results of one request.")
    max_scratch_size: Size = Field(
        ByteSize(2 * GIB), description="The intermediate tensors of all that runs on a device."
    )
    max_operations: float = Field(
        1e13, gt=0, description="The arithmetic of one request; a multiply-add counts as two."
    )
    max_queue: int = Field(256, ge=1, description="Requests that may wait for each device.")
    max_wait: float = Field(
        30.0, gt=0, description="Seconds of work, by forecast, that may wait for each device."
    )
    max_batch: int = Field(
        64, ge=1, description="Waiting requests that may run as one; 1 turns batching off."
    )
