"""`/weights`: store, list, describe, download and remove."""

from __future__ import annotations

import logging
import re
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Path, Query, Request
from pydantic import BaseModel

from gemmserve.engine.api.core import Core
from gemmserve.engine.api.weights import WeightsInfo, store_weights
from gemmserve.engine.errors import GemmserveError, invalid, unknown_field
from gemmserve.engine.store.catalog import check_name
from gemmserve.engine.store.record import ALONE
from gemmserve.engine.tensors.dtypes import DTYPES
from gemmserve.engine.tensors.operands import lower_keys, read_tensor
from gemmserve.engine.tensors.safetensors import MAX_HEADER_SIZE, Bytes, header_end
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, description_of
from gemmserve.service.admission import Lane
from gemmserve.service.exchange import Exchange
from gemmserve.service.reply import Reply, json_reply
from gemmserve.service.routes import schemas
from gemmserve.service.wire import answers, json, media, multipart, npy, safetensors

Name = Annotated[
    str, Path(json_schema_extra=schemas.NAME_SCHEMA, openapi_examples={"fc1": {"value": "fc1"}})
]

_BULK_TEXT = 4 << 20
_QUERY = ("scale", "zero_point", "axis", "dtype", "quantize")
_EXAMPLE = {"dtype": "int8", "data": [[1, 2], [3, 4]], "scale": [0.1, 0.2], "axis": 1}
_UPLOAD = {
    media.JSON: {"schema": schemas.reference(schemas.TensorObject), "example": _EXAMPLE},
    media.NPY: schemas.FILE,
    media.SAFETENSORS: schemas.FILE,
}

log = logging.getLogger("gemmserve")


class StoredWeights(schemas.TensorObject):
    """One tensor without its data, or a group of them under `members`."""

    name: str
    digest: str
    members: dict[str, schemas.TensorObject] | None = None


class StoredName(BaseModel):
    name: str


class WeightsList(BaseModel):
    weights: list[StoredName]


def add_routes(app: FastAPI, core: Core) -> None:
    weights = core.weights

    @app.put(
        "/weights/{name:path}",
        tags=["weights"],
        response_model=StoredWeights,
        openapi_extra={"requestBody": {"required": True, "content": _UPLOAD}},
    )
    async def put_weights(
        request: Request,
        name: Name,
        scale: Annotated[str | None, Query(description="A number, or a JSON list.")] = None,
        zero_point: str | None = None,
        axis: str | None = None,
        dtype: Annotated[str | None, Query(description="The type to store it as.")] = None,
        quantize: Annotated[str | None, Query(description="`int8` quantizes floats.")] = None,
    ) -> Reply:
        """Stores a JSON tensor, a `.npy` file, or a safetensors file as a group."""
        exchange = Exchange.of(request, "weights")
        check_name(name)
        query = _read_query(request.query_params.multi_items())
        body = await exchange.spool(core.store.incoming, partial(_check_format, exchange))
        kind = media.sniff(body)
        text = {media.JSON: len(body), media.SAFETENSORS: header_end(body)}.get(kind, 0)
        exchange.reserve(min(text, len(body), MAX_HEADER_SIZE) * json.GROWTH)
        lane = Lane.BULK if text > _BULK_TEXT else Lane.UPLOAD
        if kind != media.JSON:
            copies = await exchange.offload(lane, lambda: _copies(body, kind, "quantize" in query))
            exchange.reserve_at_most(copies)
        stored = await exchange.offload(
            lane, lambda: store_weights(core.catalogs["weights"], name, *_read_upload(body, query))
        )
        log.info("weights were stored", extra={"weights": name, "digest": stored.digest})
        return json_reply(_describe(stored))

    @app.get("/weights", tags=["weights"], response_model=WeightsList)
    async def list_weights(request: Request) -> Reply:
        names = await Exchange.of(request, "weights").offload(Lane.STORE, weights.list)
        return json_reply({"weights": [{"name": name} for name in names]})

    @app.get(
        "/weights/{name:path}",
        tags=["weights"],
        response_model=StoredWeights,
        responses=schemas.BINARY_ANSWERS,
    )
    async def get_weights(request: Request, name: Name) -> Reply:
        """Describes weights, or with a binary `Accept` downloads them. `group/key` works too."""
        exchange = Exchange.of(request, "weights")
        wanted = media.negotiate(exchange.header(b"accept"), media.JSON, media.ANSWERS)
        stored = await exchange.offload(Lane.STORE, lambda: weights.describe(name))
        if wanted == media.JSON:
            return json_reply(_describe(stored))
        infos = stored.contents.values() if isinstance(stored.contents, dict) else [stored.contents]
        exchange.reserve_at_most(sum(info.nbytes for info in infos))
        return await exchange.offload(Lane.STORE, lambda: _download(weights.get(name), wanted))

    @app.delete("/weights/{name:path}", tags=["weights"], response_model=StoredName)
    async def delete_weights(request: Request, name: Name) -> Reply:
        await Exchange.of(request, "weights").offload(Lane.STORE, lambda: weights.delete(name))
        log.info("weights were deleted", extra={"weights": name})
        return json_reply({"name": name})


def _read_query(parameters: list[tuple[str, str]]) -> dict[str, Any]:
    query: dict[str, Any] = {}
    for spelling, text in parameters:
        name = spelling.lower()
        if name not in _QUERY:
            raise unknown_field(name, _QUERY)
        if name in query:
            raise invalid(name, "is given twice; write a list as [1,2]")
        text = re.sub(r"(?<=[\d.][eE]) ", "+", text)  # a query reads the + of 1e+00 as a space
        query[name] = multipart.parse_text(text or "null", name)
    return {name: value for name, value in query.items() if value is not None}


def _check_format(exchange: Exchange, start: Bytes, size: int) -> None:
    """Files say what they are, and `curl -T` does not, so the bytes decide."""
    stated, found = media.media_type(exchange.header(b"content-type")), media.sniff(start)
    if found == media.NPZ:
        message = "a .npz or PyTorch archive cannot be stored; save it as safetensors or as .npy"
        raise GemmserveError(message, "unsupported_encoding")
    if stated not in (*media.ANSWERS, media.BINARY):
        raise GemmserveError(
            "weights must be a JSON tensor, a .npy file or a safetensors file, sent as the whole "
            "body: curl -T FILE",
            "unsupported_encoding",
        )
    if found == media.JSON and stated in (media.NPY, media.SAFETENSORS):
        raise GemmserveError(f"the body does not start as {stated} does", "unreadable")
    if found == media.JSON:
        exchange.check_size(size, "max_json_size")


def _copies(file: Bytes, kind: str, quantized: bool) -> int:
    """The bytes that converting a file's tensors takes. Most are stored from where they lie."""
    if kind == media.NPY:
        arrays = [npy.decode(file, "weights")]
    else:
        entries = safetensors.read_header(file).entries.values()
        arrays = [entry._replace(bfloat16=False).view(file) for entry in entries]
    as_needed = (a.dtype in DTYPES and a.flags.c_contiguous and a.flags.aligned for a in arrays)
    return sum(a.size * (4 * (not ok) + quantized) for a, ok in zip(arrays, as_needed, strict=True))


def _read_upload(body: Bytes, query: dict[str, Any]) -> tuple[Any, str | None, int | None]:
    """The weights, and how to quantize them."""
    stated = dict(query)
    quantize = stated.pop("quantize", None)
    has_own_axis = quantize is None and stated.keys() & {"scale", "zero_point"}
    axis = None if has_own_axis else stated.pop("axis", None)
    kind = media.sniff(body)
    if kind == media.SAFETENSORS:
        for name in stated:
            raise invalid(name, "does not go with safetensors; use the metadata key quantization")
        return safetensors.decode_weights(body), quantize, axis
    given = npy.decode(body, "weights") if kind == media.NPY else _read_json(body)
    tensor = lower_keys(given) if isinstance(given, dict) else {"data": given}
    if quantize is None and axis is not None and tensor.keys() & {"scale", "zero_point"}:
        stated["axis"], axis = axis, None
    for name in stated.keys() & tensor.keys():
        raise invalid(name, "is in both the query and the body")
    return read_tensor({**tensor, **stated}, "weights"), quantize, axis


def _read_json(body: Bytes) -> Any:
    """A file of no known format gets here too."""
    try:
        return json.decode_tensor(body, "weights")
    except GemmserveError as error:
        looks_like_json = re.search(rb"^\W{0,8}[\[{]", bytes(body[:9]))
        if looks_like_json or error.code not in ("unreadable", "too_large"):
            raise
        problem = error if error.code == "unreadable" else "weights is not valid JSON"
        cure = "weights may also be .npy or safetensors, and a .onnx file goes to /models"
        raise GemmserveError(f"{problem}; {cure}", "unreadable", error.field) from None


def _describe(stored: WeightsInfo) -> dict[str, Any]:
    identity = {"name": stored.name, "digest": stored.digest}
    if isinstance(stored.contents, TensorInfo):
        return identity | description_of(stored.contents)
    return identity | {"members": answers.describe(stored.contents)}


def _download(contents: Tensor | dict[str, Tensor], wanted: str) -> Reply:
    tensors = {ALONE: contents} if isinstance(contents, Tensor) else contents
    if wanted == media.SAFETENSORS:
        return Reply(safetensors.encode_weights(tensors), wanted)
    return answers.answer(tensors, wanted)
