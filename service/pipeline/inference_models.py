"""The server and its models, as the Open Inference Protocol describes them.

Each description is both an answer's JSON and the fields of its gRPC message.
"""

from __future__ import annotations

from dataclasses import replace
from importlib.metadata import version
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from gemmserve.engine.api.model_info import ModelInfo
from gemmserve.engine.api.models import read_signature
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.store.names import check_reference
from gemmserve.engine.store.record import Record
from gemmserve.service.pipeline import inference_texts
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire.inference_protocol import DATATYPES, VERSION

Description = dict[str, Any]

SERVER: Description = {
    "name": "gemmserve",
    "version": version("gemmserve"),
    "extensions": ["binary_tensor_data", "classification", "model_configuration", "statistics"],
}
_PLATFORM = "onnx_onnxv1"
_LARGEST_BATCH = 1024  # what a configuration states; the real bounds are the server's limits


class InferenceModels:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # Weakly, so that they keep no replaced model alive.
        self._records: WeakValueDictionary[str, Record] = WeakValueDictionary()
        self._infos: WeakKeyDictionary[Record, ModelInfo] = WeakKeyDictionary()

    async def find(self, call: Call, reference: str, version: str = "") -> ModelInfo:
        """A text model has inputs and outputs here, like any other."""
        if version and version != VERSION:
            message = "a model's only version is 1; use that, or none"
            raise GemmserveError(message, "not_found", "version")
        record = self._records.get(reference)
        if record is None or not record.current:
            record, info = await call.offload(Work.PLAN, lambda: self._read(reference))
            self._records[reference], self._infos[record] = record, info
        return self._infos[record]

    async def index(self, call: Call) -> list[Description]:
        names = await call.offload(Work.STORE, self._pipeline.core.models.list)
        return [{"name": name, "version": VERSION, "state": "READY"} for name in names]

    def _read(self, reference: str) -> tuple[Record, ModelInfo]:
        core = self._pipeline.core
        record, _ = core.catalogs["models"].resolve(check_reference(reference), "model")
        info = read_signature(core.models, record)
        if info.text:
            inputs, outputs = inference_texts.signature(info.text)
            info = replace(info, inputs=inputs, outputs=outputs)
        return record, info


def metadata(model: ModelInfo) -> Description:
    def tensors(specs: dict[str, TensorSpec]) -> list[Description]:
        return [
            {"name": name, "datatype": DATATYPES[spec.dtype], "shape": spec.shape}
            for name, spec in specs.items()
        ]

    identity = {"name": model.name, "versions": [VERSION], "platform": _PLATFORM}
    return identity | {"inputs": tensors(model.inputs), "outputs": tensors(model.outputs)}


def configuration(model: ModelInfo) -> Description:
    """In Triton's configuration, a model that is batched leaves that axis out of its `dims`."""

    def tensors(specs: dict[str, TensorSpec]) -> list[Description]:
        return [
            {
                "name": name,
                "data_type": "TYPE_" + DATATYPES[spec.dtype].replace("BYTES", "STRING"),
                "dims": spec.shape[model.batched :],
                **({"optional": True} if spec.optional else {}),
            }
            for name, spec in specs.items()
        ]

    return {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": "gemmserve",
        "max_batch_size": _LARGEST_BATCH if model.batched else 0,
        "input": [each | {"format": "FORMAT_NONE"} for each in tensors(model.inputs)],
        "output": tensors(model.outputs),
        **({"dynamic_batching": {}} if model.batched else {}),
    }
