"""The libraries that gemmserve is measured against, each in every form that might be fastest."""

from __future__ import annotations

import importlib
import os
import platform
import sys
import warnings
from dataclasses import dataclass, field

from benchmarks.harness.contender import Contender
from benchmarks.harness.problems import Problem

# These report usage to their vendors unless this comes before their import.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", NNCF_CI="1")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
# transformers would take this repository's folder for the package of that name.
sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Peer:
    module: str  # of this package; importing it imports the library
    options: dict[str, object] = field(default_factory=dict)

    def build(self, problem: Problem, threads: int) -> Contender:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(f"{__name__}.{self.module}")
            contender: Contender = module.build(problem, threads, **self.options)
            contender.run()
        return contender


_X86_ONLY = {
    "ort-u8s8-precise": Peer("ort", {"precise": True}),
    "ort-u8u8-precise": Peer("ort", {"unsigned_weights": True, "precise": True}),
    "torch-fbgemm": Peer("pytorch", {"engine": "fbgemm"}),
}
_ARM_ONLY = {"torch-qnnpack": Peer("pytorch", {"engine": "qnnpack"})}

PEERS = {
    "float32": {
        "numpy": Peer("blas"),
        "torch": Peer("pytorch"),
        "torch-packed": Peer("pytorch", {"engine": "mkldnn"}),
        "ort": Peer("ort"),
        "ort-nchw": Peer("ort", {"channels_last": False}),
        "litert": Peer("litert"),
        "openvino": Peer("vino"),
    },
    "int8": {
        "ort-u8s8": Peer("ort"),
        "ort-u8u8": Peer("ort", {"unsigned_weights": True}),
        **(_X86_ONLY if platform.machine() == "x86_64" else _ARM_ONLY),
        "torch-onednn": Peer("pytorch", {"engine": "onednn"}),
        "torch-inductor": Peer("pytorch", {"engine": "inductor"}),
        "litert": Peer("litert"),
        "openvino": Peer("vino"),
    },
}

# The distribution behind each module.
LIBRARIES = {
    "blas": "numpy",
    "litert": "ai-edge-litert",
    "ort": "onnxruntime",
    "pytorch": "torch",
    "vino": "openvino",
}
