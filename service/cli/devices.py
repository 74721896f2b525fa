"""`gemmserve devices`."""

from __future__ import annotations

from typing import Any

import orjson

from gemmserve.engine.api.engine import Engine
from gemmserve.engine.settings import EngineSettings
from gemmserve.service.cli.flags import AsJson, Devices, OptionalUrl
from gemmserve.service.client.blocking import Client
from gemmserve.service.settings import read_settings


def devices(kinds: Devices = None, url: OptionalUrl = None, as_json: AsJson = False) -> None:
    """List this machine's devices, or say why no GPU is used."""
    settings = read_settings(devices=kinds)
    local = settings.model_dump(include=EngineSettings.model_fields.keys() - {"store"})
    with Client(url) if url else Engine(**local) as engine:
        found = engine.devices()
    if as_json:
        print(orjson.dumps(found, option=orjson.OPT_INDENT_2).decode())
        return
    for device in found["devices"]:
        print(f"{device['id']:<10}{device['name']}\n{'':<10}{_state(device)}")
    if "no_gpu" in found:
        print(found["no_gpu"])


def _state(device: dict[str, Any]) -> str:
    if not device["up"]:
        return f"down: {device['problem']}"
    rates = device["rates"]
    threads = f", {device['threads']} threads" if "threads" in device else ""
    return (
        f"{device['path']}{threads}; about {rates['int8_gigaops']:g} GOP/s in int8 "
        f"and {rates['float32_gigaflops']:g} in float32"
    )
