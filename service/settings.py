"""What a server can be told. Each field is a flag of `serve`, and a GEMMSERVE_ variable."""

from __future__ import annotations

import difflib
import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_data_path
from pydantic import BeforeValidator, ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gemmserve.engine.compile.operator import explain
from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.settings import (
    GIB,
    KIB,
    MIB,
    EngineSettings,
    Size,
    StoreLocation,
    memory_share,
)

PREFIX = "GEMMSERVE_"
KEY_VARIABLE = f"{PREFIX}API_KEY"  # it has no flag, which any user of the machine could read
# Kubernetes sets the first two kinds for a Service named gemmserve. The rest are for development.
_NOT_SETTINGS = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_|_TEST_|_SKIP_ISAS")

log = logging.getLogger("gemmserve")


def _listed(given: object) -> object:
    """A variable has commas where a flag is repeated."""
    if not isinstance(given, str):
        return given
    return [item.strip() for item in given.split(",") if item.strip()]


class ServerSettings(BaseSettings, EngineSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True)

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="0 takes any free port.")
    grpc_port: int | None = Field(
        None, ge=0, le=65535, description="Also serve gRPC, on this port. 0 takes any free one."
    )
    store: StoreLocation = Field(
        default_factory=lambda: user_data_path("gemmserve") / "store",
        description="The folder or s3://BUCKET/PREFIX that keeps weights and models. By default, "
        "a folder in the user's data.",
    )
    model: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_listed)] = Field(
        (),
        description="A hub id, a folder or a model's file to import, unless NAME is stored. "
        "NAME is by default its last part. Repeat the flag, or put commas in the variable.",
    )
    preload: str = Field(
        "", description="Names of weights and models, with commas, to load before being ready."
    )
    api_key_file: Path | None = Field(
        None,
        description="One key a line. A key followed by `run` can neither change the store "
        "nor download from it.",
    )
    allowed_hosts: str = Field(
        "",
        description="Public names to answer to, with commas, such as *.example.com. Without keys, "
        "no other is accepted.",
    )
    ssl_certfile: Path | None = Field(None, description="A PEM certificate chain: serve HTTPS.")
    ssl_keyfile: Path | None = Field(None, description="Its private key, if that is apart.")
    ssl_ca_certs: Path | None = Field(
        None, description="Authorities, one of which must have signed each client's certificate."
    )
    access_log: bool = Field(False, description="Log a line for every request.")
    max_header_size: Size = Field(ByteSize(64 * KIB), description="A request's URL and headers.")
    max_request_size: Size = Field(ByteSize(256 * MIB), description="The body of one request.")
    max_json_size: Size = Field(ByteSize(32 * MIB), description="The same, if it is JSON.")
    max_upload_size: Size = Field(
        ByteSize(4 * GIB), description="One upload of weights or a model."
    )
    max_in_flight_size: Size = Field(
        default_factory=lambda: ByteSize(memory_share()),
        description="The bodies and results of all requests in progress. By default 2 GiB, or less "
        "where there is under 8 GiB of memory.",
    )
    max_grpc_size: Size = Field(
        default_factory=lambda given: ByteSize(
            min(given["max_in_flight_size"] // 12 or 1, 64 * MIB)
        ),
        description="One gRPC message. By default a 12th of --max-in-flight-size, up to 64 MiB. "
        "Each open stream claims this much of that.",
    )
    stall_timeout: float = Field(
        30.0,
        gt=0,
        description="Seconds for a client to send a head or 64 KiB, or to read more.",
    )
    idle_timeout: int = Field(
        650,
        ge=1,
        description="Seconds to keep an idle connection. Keep it above your load balancer's.",
    )
    shutdown_delay: int = Field(
        0, ge=0, description="Seconds to go on serving after SIGTERM, with readiness off."
    )
    shutdown_timeout: int = Field(
        30, ge=0, description="Seconds to finish accepted requests after that."
    )

    @property
    def json_limit(self) -> str:
        """The name of the setting that bounds a request in JSON."""
        is_lower = self.max_json_size <= self.max_request_size
        return "max_json_size" if is_lower else "max_request_size"

    @property
    def grpc_limit(self) -> int:
        """The size of the largest gRPC message."""
        return min(self.max_grpc_size, self.max_request_size, self.max_in_flight_size // 2)


def check_variables() -> None:
    """Refuses a variable that is nearly one of ours, and logs any other that only starts so."""
    known = [*(name.upper() for name in ServerSettings.model_fields), "API_KEY"]
    for variable, value in os.environ.items():
        name = variable.upper().removeprefix(PREFIX)
        is_ours = name != variable.upper() and not _NOT_SETTINGS.search(variable)
        if not is_ours or not value or value.startswith("tcp://"):
            continue
        if variable == KEY_VARIABLE or name in known[:-1]:
            continue
        meant = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        if meant or "KEY" in name or "TOKEN" in name:  # or the server would start open to all
            cure = f"did you mean {PREFIX}{meant[0] if meant else 'API_KEY'}?"
            raise invalid(variable, f"is not a setting; {cure}", "unknown_field")
        log.warning("a variable is not a setting, and is ignored", extra={"variable": variable})


def read_settings(**flags: str | list[str] | None) -> ServerSettings:
    """From the flags that were given, and the environment."""
    try:
        given: dict[str, Any] = {name: text for name, text in flags.items() if text is not None}
        return ServerSettings(**given)
    except ValidationError as error:
        reason = explain(error)
        name = str(reason.field)
        raise GemmserveError(
            f"--{name.replace('_', '-')}{str(reason).removeprefix(name)}"
        ) from None
