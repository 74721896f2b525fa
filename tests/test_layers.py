"""Imports point one way, and each layer keeps to the libraries of its job."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
OURS = ("tests", "benchmarks", "examples")
PEERS = ("torch", "onnxruntime", "openvino", "ai_edge_litert")
FRAMEWORK = ("fastapi", "starlette", "uvicorn", "httptools")
WEB = (*FRAMEWORK, "gemmserve.service", "typer")
FORBIDDEN = {
    "service": (*OURS, *PEERS, "pyopencl"),
    "service/pipeline": (*FRAMEWORK, "gemmserve.service.http", "gemmserve.service.client"),
    "service/http": ("gemmserve.service.client", "gemmserve.service.cli", "gemmserve.service.app"),
    "service/wire": (
        *FRAMEWORK,
        *(f"gemmserve.service.{name}" for name in ("http", "pipeline", "client")),
    ),
    "service/client": (*FRAMEWORK, "gemmserve.engine.api.core", "gemmserve.service.http", "typer"),
    "engine": (*OURS, *PEERS, *WEB, "pyopencl"),
    "engine/ops": ("gemmserve.engine.runtime", "gemmserve.engine.graph"),
    "engine/graph": ("gemmserve.engine.runtime", "gemmserve.engine.api.core"),
    "engine/store": tuple(f"gemmserve.engine.{name}" for name in ("devices", "functions", "graph")),
    "kernels": (*OURS, *PEERS, *WEB, "gemmserve.engine", "pydantic", "onnx"),
    "kernels/cpu": ("gemmserve.kernels.opencl",),
    "kernels/opencl": ("gemmserve.kernels.cpu",),
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0 and node.module != "gemmserve", f"{path} hides a layer's name"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    prefixes = tuple(f"{name}." for name in FORBIDDEN[folder])
    wrong = [
        (p.name, name) for p in paths for name in imported(p) if f"{name}.".startswith(prefixes)
    ]
    assert paths and not wrong
