"""The servers that gemmserve is measured against, each on one core with weights in place."""

from __future__ import annotations

import json
import shutil
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.server import HOST, SERVER_CORE, free_port, running

_READY = "/v2/models/gemm/ready"
_TRITON_CONFIG = """backend: "python"
input [{ name: "a", data_type: TYPE_FP32, dims: [-1, -1] }]
output [{ name: "output", data_type: TYPE_FP32, dims: [-1, -1] }]
instance_group [{ kind: KIND_CPU }]
"""
# This Triton needs NumPy 1, from the peers' environment, and ignores PYTHONPATH.
_TRITON_MODEL = """import os, sys
sys.path.insert(0, os.environ["PYTHONPATH"])
import numpy as np, triton_python_backend_utils as pb
WEIGHTS = np.load(os.environ["WEIGHTS"])
class TritonPythonModel:
    def execute(self, requests):
        rows = [pb.get_input_tensor_by_name(request, "a").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("output", a @ WEIGHTS)]) for a in rows]
"""
_MLSERVER_MODEL = """import os, numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
WEIGHTS = np.load(os.environ["WEIGHTS"])
class Model(MLModel):
    async def predict(self, request):
        product = NumpyCodec.decode_input(request.inputs[0]) @ WEIGHTS
        output = NumpyCodec.encode_output("output", product)
        return InferenceResponse(model_name=self.name, outputs=[output])
"""


class Servers(ExitStack):
    """Each method returns the address of a running server. All stop when this exits."""

    def __init__(self, peers: Path | None) -> None:
        super().__init__()
        self.peers = peers
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def app(self, factory: str, weights: NDArray[Any]) -> str:
        port = free_port()
        options = [f"--host={HOST}", f"--port={port}", "--no-access-log", "--lifespan=off"]
        options += ["--no-proxy-headers", "--no-server-header", "--factory"]
        command = [sys.executable, "-m", "uvicorn", *options, f"benchmarks.peers.apps:{factory}"]
        return self._start(command, port, "/ready", weights)

    def triton(self, weights: NDArray[Any]) -> str:
        """With its Python back end, the only one in the nvidia-pytriton wheel."""
        assert self.peers
        [home] = self.peers.glob("lib/*/site-packages/pytriton/tritonserver")
        packages, port = home.parents[1], free_port()
        backends, model = self.folder / "backends", self.folder / "models" / "gemm"
        shutil.copytree(home / "backends", backends)
        version = packages.parent.name.removeprefix("python")
        shutil.copy(
            home / "python_backend_stubs" / version / "triton_python_backend_stub",
            backends / "python",
        )
        (model / "1").mkdir(parents=True)
        (model / "config.pbtxt").write_text(_TRITON_CONFIG)
        (model / "1" / "model.py").write_text(_TRITON_MODEL)
        options = [f"--model-repository={model.parent}", f"--backend-directory={backends}"]
        options += [f"--http-address={HOST}", f"--http-port={port}"]
        options += ["--allow-grpc=false", "--allow-metrics=false", "--exit-timeout-secs=1"]
        libraries = [sysconfig.get_config_var("LIBDIR"), packages / "nvidia_pytriton.libs"]
        environment = {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "PYTHONPATH": str(packages),
        }
        return self._start(
            [str(home / "bin" / "tritonserver"), *options], port, _READY, weights, environment
        )

    def mlserver(self, weights: NDArray[Any]) -> str:
        assert self.peers
        port, folder = free_port(), self.folder / "mlserver"
        folder.mkdir()
        settings = {"host": HOST, "http_port": port, "grpc_port": free_port(), "debug": False}
        settings |= {"metrics_endpoint": None, "parallel_workers": 0, "gzip_enabled": False}
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "model-settings.json").write_text('{"name": "gemm", "implementation": "m.Model"}')
        (folder / "m.py").write_text(_MLSERVER_MODEL)
        command = [str(self.peers / "bin" / "mlserver"), "start", str(folder)]
        return self._start(command, port, _READY, weights, folder=folder)

    def _start(
        self,
        command: list[str],
        port: int,
        ready_path: str,
        weights: NDArray[Any],
        environment: dict[str, str] | None = None,
        folder: Path | None = None,
    ) -> str:
        np.save(file := self.folder / f"{port}.npy", weights)
        variables = {"OPENBLAS_NUM_THREADS": "1", "WEIGHTS": str(file), **(environment or {})}
        self.enter_context(running(command, port, ready_path, SERVER_CORE, variables, folder))
        return f"{HOST}:{port}"
