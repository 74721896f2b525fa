"""What a server can be told. Each field is a flag of `serve`, and a GEMMSERVE_ variable."""

from __future__ import annotations

from pathlib import Path

from platformdirs import user_data_path
from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from gemmserve.engine.settings import GIB, MIB, EngineSettings, Size, StoreLocation


class ServerSettings(BaseSettings, EngineSettings):
    model_config = SettingsConfigDict(env_prefix="GEMMSERVE_", env_ignore_empty=True)

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="0 takes any free port.")
    store: StoreLocation = Field(
        default_factory=lambda: user_data_path("gemmserve") / "store",
        description="The folder that keeps weights and models. By default, in the user's data.",
    )
    api_key_file: Path | None = Field(
        None, description="One key a line. A key followed by `run` cannot change the store."
    )
    max_request_size: Size = Field(ByteSize(256 * MIB), description="The body of one request.")
    max_json_size: Size = Field(ByteSize(32 * MIB), description="The same, if it is JSON.")
    max_upload_size: Size = Field(
        ByteSize(4 * GIB), description="One upload of weights or a model."
    )
    max_in_flight_size: Size = Field(
        ByteSize(2 * GIB), description="The bodies and results of all requests in progress."
    )
    stall_timeout: float = Field(
        30.0, gt=0, description="Seconds that a client may send nothing, or read nothing."
    )
    shutdown_timeout: int = Field(
        30, ge=0, description="Seconds to finish accepted requests after SIGTERM."
    )
