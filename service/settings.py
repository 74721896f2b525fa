"""What a server can be told. Each field is a flag of `serve`, and a GEMMSERVE_ variable."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from platformdirs import user_data_path
from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from gemmserve.engine.compile.operator import explain
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.settings import GIB, KIB, MIB, EngineSettings, Size, StoreLocation


class ServerSettings(BaseSettings, EngineSettings):
    model_config = SettingsConfigDict(env_prefix="GEMMSERVE_", env_ignore_empty=True)

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="0 takes any free port.")
    store: StoreLocation = Field(
        default_factory=lambda: user_data_path("gemmserve") / "store",
        description="The folder or s3://BUCKET/PREFIX that keeps weights and models. By default, "
        "a folder in the user's data.",
    )
    preload: str = Field(
        "", description="Names of weights and models, with commas, to load before being ready."
    )
    api_key_file: Path | None = Field(
        None, description="One key a line. A key followed by `run` cannot change the store."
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
        ByteSize(2 * GIB), description="The bodies and results of all requests in progress."
    )
    stall_timeout: float = Field(
        30.0,
        gt=0,
        description="Seconds for a client to send a head or 64 KiB, or to read more.",
    )
    shutdown_delay: int = Field(
        0, ge=0, description="Seconds to go on serving after SIGTERM, with readiness off."
    )
    shutdown_timeout: int = Field(
        30, ge=0, description="Seconds to finish accepted requests after that."
    )


def read_settings(**flags: str | None) -> ServerSettings:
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
