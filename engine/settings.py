"""What an engine can be told. Each field is a keyword of `Engine` and a flag of the server."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, PlainValidator

from gemmserve.kernels.host import memory_limit

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_BUCKET = re.compile(r"s3://?([\w.-]+(/.*)?)", re.IGNORECASE)  # a Path keeps only one slash

Size = Annotated[ByteSize, Field(gt=0)]


def memory_share() -> int:
    """The default of each budget: the pool, scratch memory, and a server's requests in progress.

    The three leave a quarter of the container or machine, and at least 256 MiB, for all else.
    """
    limit = memory_limit()
    return max(min(2 * GIB, limit // 4, (limit - 256 * MIB) // 3), 32 * MIB) // MIB * MIB


def _device_list(text: object) -> object:
    if not isinstance(text, str):
        return text
    kinds = {kind.strip() for kind in text.lower().split(",")}
    return "cpu,opencl" if kinds - {"cpu"} == {"opencl"} else ",".join(kinds)


def _location(given: object) -> Path | str | None:
    """A folder's path, or a bucket's URL."""
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        if bucket := _BUCKET.fullmatch(text.strip()):
            return "/".join(["s3:/", *filter(None, bucket[1].split("/"))])
        if "://" not in text and not text.lower().startswith("s3:"):
            return Path(text)
    raise ValueError("must be a folder, or s3://BUCKET/PREFIX with any host in AWS_ENDPOINT_URL")


StoreLocation = Annotated[Path | str | None, PlainValidator(_location)]


class EngineSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    store: StoreLocation = Field(
        None, description="The folder or s3://BUCKET/PREFIX that keeps weights and models."
    )
    store_refresh: float = Field(
        1.0,
        ge=0.01,
        le=86400,
        description="Seconds within which another replica's replacement or deletion is seen.",
    )
    history: int = Field(
        3, ge=0, le=32, description="Earlier models that each name keeps, to pin or return to."
    )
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
        default_factory=lambda: ByteSize(memory_share()),
        description="Prepared weights and compiled plans kept on each device. By default 2 GiB, "
        "or less where there is under 8 GiB of memory.",
    )
    max_output_size: Size = Field(
        default_factory=lambda: ByteSize(memory_share() // 4),
        description="The results of one request. By default 512 MiB, or less where there is under "
        "8 GiB of memory.",
    )
    max_scratch_size: Size = Field(
        default_factory=lambda: ByteSize(memory_share()),
        description="The intermediate tensors of all that runs on a device. By default 2 GiB, or "
        "less where there is under 8 GiB of memory.",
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
