"""Text models in the Open Inference Protocol: texts are BYTES tensors, and options parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from gemmserve.engine.api.text_model import TextModel, TextWork
from gemmserve.engine.compile.operator import explain
from gemmserve.engine.errors import invalid, nested, shorten, suggest
from gemmserve.engine.graph.graph import DYNAMIC, TensorSpec
from gemmserve.engine.text.card import TextCard
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.service.pipeline.text_fields import EmbedFields, length
from gemmserve.service.wire.inference_protocol import BYTES, Request

Outputs = dict[str, Array]

# Triton's configuration cannot state a batch of scalars, so each text is a row of one.
_TEXTS = TensorSpec(BYTES, (DYNAMIC, 1))
_PARAMETERS = EmbedFields.model_fields.keys() - {"model"}
_FIELD = "inputs.text"


def signature(card: TextCard) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    inputs = ["query", "text"] if card.task == "rerank" else ["text"]
    outputs = ["embedding"] if card.task == "embed" else ["scores", "logits"]
    rows = TensorSpec(FLOAT32, (DYNAMIC, card.dimensions))
    return dict.fromkeys(inputs, _TEXTS), dict.fromkeys(outputs, rows)


def size(request: Request) -> int:
    """The bytes of its texts."""
    arrays = (one for one in request.inputs.values() if isinstance(one, np.ndarray))
    return sum(len(item) for one in arrays if one.dtype == BYTES for item in one.flat)


def read(model: TextModel, request: Request) -> tuple[Callable[[], TextWork[Outputs]], int]:
    """What tokenizes the request, and about how many characters that takes."""
    inputs, outputs = signature(model.card)
    _check_names(request, inputs, outputs)
    fields, task = _read_parameters(request), model.card.task
    texts = _texts(request, "text", pairs=task == "classify")
    if task == "rerank":
        queries = _texts(request, "query")
        if len(queries) not in (1, len(texts)):
            raise invalid("inputs.query", "must hold one query, or one for each text")
        texts = list(zip(queries * (len(texts) // len(queries)), texts, strict=True))

    def prepare() -> TextWork[Outputs]:
        work: TextWork[Any] = (
            fields.embed(model, texts, _FIELD)
            if task == "embed"
            else model.score(texts, fields.options(), field=_FIELD)
        )

        def convert(results: list[Array]) -> Outputs:
            result = work.convert(results)
            named = {"embedding": result} if task == "embed" else result._asdict()
            return {name: named[name] for name in request.outputs or outputs}

        return replace(work, convert=convert)

    return prepare, length(texts)


def _check_names(
    request: Request, inputs: dict[str, TensorSpec], outputs: dict[str, TensorSpec]
) -> None:
    for name in request.inputs.keys() - inputs.keys():
        complaint = f"is not an input of this text model; {suggest(name, inputs)}"
        raise invalid(f"inputs.{name}", complaint, "unknown_field")
    for name in inputs.keys() - request.inputs.keys():
        raise invalid(f"inputs.{name}", "is missing", "missing_field")
    for name in request.outputs.keys() - outputs.keys():
        complaint = f"names {shorten(name)}, which the model lacks; {suggest(name, outputs)}"
        raise invalid("outputs", complaint)


def _read_parameters(request: Request) -> EmbedFields:
    given = {k: v for k, v in request.parameters.items() if k in _PARAMETERS and v is not None}
    try:
        return EmbedFields.model_validate({"normalize": True} | given)  # as /embed does
    except ValidationError as error:
        raise nested("parameters", explain(error)) from None


def _texts(request: Request, name: str, pairs: bool = False) -> list[Any]:
    tensor, field = request.inputs[name], f"inputs.{name}"
    if not isinstance(tensor, np.ndarray) or tensor.dtype != BYTES:
        raise invalid(f"{field}.datatype", "must be BYTES, since this model takes texts")
    is_paired = pairs and tensor.shape[1:] == (2,)
    if not is_paired and tensor.shape[1:] not in ((), (1,)):
        forms = "[N, 1] or [N]" + ", or [N, 2] for pairs" * pairs
        raise invalid(f"{field}.shape", f"is {list(tensor.shape)}, but must be {forms}")
    texts = []
    for index, item in enumerate(tensor.flat):
        try:
            texts.append(item if isinstance(item, str) else str(item, "utf-8"))
        except UnicodeDecodeError:
            row = index // 2 if is_paired else index
            raise invalid(f"{field}.{row}", "is not UTF-8; encode it so") from None
    return list(zip(texts[::2], texts[1::2], strict=True)) if is_paired else texts
