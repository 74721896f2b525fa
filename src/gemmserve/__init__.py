"""Quantized operators and models, with the same bytes on every device.

The names here are the public Python interface. The subpackages are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmserve.engine.api.engine import Engine
    from gemmserve.engine.api.function import Function
    from gemmserve.engine.api.lstm_converter import convert_lstm
    from gemmserve.engine.api.model_info import ModelInfo
    from gemmserve.engine.api.weights import WeightsInfo
    from gemmserve.engine.errors import GemmserveError
    from gemmserve.engine.images.card import ImageCard
    from gemmserve.engine.store.history import ModelVersion
    from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
    from gemmserve.engine.text.card import TextCard
    from gemmserve.engine.text.requests import Prediction, Ranked
    from gemmserve.service.client.asynchronous import AsyncClient
    from gemmserve.service.client.blocking import Client

__all__ = [
    "AsyncClient",
    "Client",
    "Engine",
    "Function",
    "GemmserveError",
    "ImageCard",
    "ModelInfo",
    "ModelVersion",
    "Prediction",
    "Ranked",
    "Tensor",
    "TensorInfo",
    "TextCard",
    "WeightsInfo",
    "convert_lstm",
]

# Imported on first use, so that a client loads no kernels and the kernels load no web stack.
_HOMES = {
    "AsyncClient": "service.client.asynchronous",
    "Client": "service.client.blocking",
    "Engine": "engine.api.engine",
    "Function": "engine.api.function",
    "GemmserveError": "engine.errors",
    "ImageCard": "engine.images.card",
    "ModelInfo": "engine.api.model_info",
    "ModelVersion": "engine.store.history",
    "Prediction": "engine.text.requests",
    "Ranked": "engine.text.requests",
    "Tensor": "engine.tensors.tensor",
    "TensorInfo": "engine.tensors.tensor",
    "TextCard": "engine.text.card",
    "WeightsInfo": "engine.api.weights",
    "convert_lstm": "engine.api.lstm_converter",
}

if TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("gemmserve")
        if name not in _HOMES:
            raise AttributeError(f"module 'gemmserve' has no attribute {name!r}")
        return getattr(import_module(f"gemmserve.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
