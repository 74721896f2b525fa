"""`/weights`: store, list, describe, download and remove."""

from __future__ import annotations

import logging
import re
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Path
from pydantic import BaseModel

from gemmserve.engine.api.weights import WeightsInfo, append_rows, store_weights
from gemmserve.engine.errors import GemmserveError, invalid, unknown_field
from gemmserve.engine.store.condition import Condition
from gemmserve.engine.store.names import check_name
from gemmserve.engine.store.record import ALONE
from gemmserve.engine.tensors.dtypes import DTYPES
from gemmserve.engine.tensors.operands import lower_keys, read_tensor
from gemmserve.engine.tensors.safetensors import MAX_HEADER_SIZE, Bytes, header_end
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo, description_of
from gemmserve.service.http import etags, uploads
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.pipeline import Pipeline
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire import answers, json, media, multipart, npy, safetensors
from gemmserve.service.wire.reply import Reply, json_reply

Name = Annotated[
    str, Path(json_schema_extra=schemas.NAME_SCHEMA, openapi_examples={"fc1": {"value": "fc1"}})
]

_BULK_TEXT = 4 << 20
_LONGEST_LIST = 1024  # of scales or zero points, in a description
_QUERY = {
    "scale": "A number, or a JSON list.",
    "zero_point": "Likewise.",
    "axis": "What a list lies along, or what `quantize` gives a scale for each index of.",
    "dtype": "The type to store it as.",
}
_QUANTIZE = "`int8` quantizes floats."
_EXAMPLE = {"dtype": "int8", "data": [[1, 2], [3, 4]], "scale": [0.1, 0.2], "axis": 1}
_FORMATS = {
    media.JSON: {"schema": schemas.reference(schemas.TensorObject), "example": _EXAMPLE},
    media.NPY: schemas.FILE,
    media.SAFETENSORS: schemas.FILE,
}
_UPLOAD = {"requestBody": {"required": True, "content": _FORMATS}}

log = logging.getLogger("gemmserve")


class ListSummary(BaseModel):
    count: int
    min: float
    max: float


class Description(schemas.TensorObject):
    """A tensor without its data."""

    scale: float | list[float] | ListSummary | None = None  # type: ignore[assignment]
    zero_point: int | list[int] | ListSummary = 0  # type: ignore[assignment]


class StoredWeights(Description):
    """One tensor without its data, or a group of them under `members`."""

    name: str
    digest: str
    members: dict[str, Description] | None = None


class WeightsList(BaseModel):
    weights: list[schemas.StoredName]


def add_routes(router: APIRouter, pipeline: Pipeline) -> None:
    weights, catalog = pipeline.core.weights, pipeline.core.catalogs["weights"]
    path = "/weights/{name:path}"
    route = partial(router.api_route, path, tags=["weights"], response_model=StoredWeights)

    @route(methods=["PUT"], openapi_extra=_UPLOAD | schemas.query(**_QUERY, quantize=_QUANTIZE))
    async def put_weights(exchange: Exchange, name: Name) -> Reply:
        """Stores a JSON tensor, a `.npy` file, or a safetensors file as a group."""
        call = exchange.counted_as("weights")
        query, condition = _read_head(exchange, name)
        async with uploads.receive(exchange, partial(_check_format, exchange)) as upload:
            work = await _reserve(call, upload, "quantize" in query)
            stored = await call.offload(
                work,
                lambda: store_weights(
                    catalog, name, *_read_upload(upload.read(), query), condition
                ),
            )
        log.info("weights were stored", extra={"weights": name, "digest": stored.digest})
        return etags.tagged(_describe(stored), stored.digest)

    @route(methods=["PATCH"], openapi_extra=_UPLOAD | schemas.query(**_QUERY))
    async def append_weights(exchange: Exchange, name: Name) -> Reply:
        """Adds rows after the stored ones. Floats that join int8 rows are quantized."""
        call = exchange.counted_as("weights")
        query, condition = _read_head(exchange, name)
        async with uploads.receive(exchange, partial(_check_format, exchange)) as upload:
            work = await _reserve(call, upload, quantized=True)
            record = await call.offload(Work.STORE, partial(catalog.get, name))
            call.reserve_at_most(record.nbytes + 2 * upload.size)
            stored = await call.offload(
                work,
                lambda: append_rows(catalog, name, _read_rows(upload.read(), query), condition),
            )
        log.info("rows were appended", extra={"weights": name, "digest": stored.digest})
        return etags.tagged(_describe(stored), stored.digest)

    @router.get("/weights", tags=["weights"], response_model=WeightsList)
    async def list_weights(exchange: Exchange) -> Reply:
        names = await exchange.counted_as("weights").offload(Work.STORE, weights.list)
        return json_reply({"weights": [{"name": name} for name in names]})

    @route(
        methods=["GET"],
        responses=schemas.BINARY_ANSWERS,
        openapi_extra=schemas.query(scales="`all` gives long lists of scales in full."),
    )
    async def get_weights(exchange: Exchange, name: Name) -> Reply:
        """Describes weights, or with a binary `Accept` downloads them. `group/key` works too."""
        exchange.counted_as("weights")
        wanted = exchange.negotiate(media.JSON, media.ANSWERS)
        if (scales := exchange.query_params.get("scales")) not in (None, "all"):
            raise invalid("scales", "must be all, or be left out")
        if wanted == media.JSON:
            return await etags.get(
                exchange, catalog, name, lambda n: _describe(weights.describe(n), bool(scales))
            )
        exchange.require("store", "a download")
        return await etags.get(
            exchange, catalog, name, lambda n: _download(weights.get(n), wanted), copies=1
        )

    @route(methods=["DELETE"], response_model=schemas.StoredName)
    async def delete_weights(exchange: Exchange, name: Name) -> Reply:
        call = exchange.counted_as("weights")
        await call.offload(Work.STORE, partial(catalog.delete, name, etags.condition_of(exchange)))
        log.info("weights were deleted", extra={"weights": name})
        return json_reply({"name": name})


def _read_head(exchange: Exchange, name: str) -> tuple[dict[str, Any], Condition | None]:
    """Makes every check of an upload that needs no body, and gives its query and condition."""
    check_name(name)
    query = _read_query(exchange.query_params.multi_items())
    condition = etags.condition_of(exchange)
    _check_stated_format(exchange)
    return query, condition


def _read_query(parameters: list[tuple[str, str]]) -> dict[str, Any]:
    query: dict[str, Any] = {}
    for spelling, text in parameters:
        name = spelling.lower()
        if name not in (known := [*_QUERY, "quantize"]):
            raise unknown_field(name, known)
        if name in query:
            raise invalid(name, "is given twice; write a list as [1,2]")
        text = re.sub(r"(?<=[\d.][eE]) ", "+", text)  # a query reads the + of 1e+00 as a space
        query[name] = multipart.parse_text(text or "null", name)
    return {name: value for name, value in query.items() if value is not None}


def _check_stated_format(exchange: Exchange) -> None:
    stated = exchange.header(b"content-type").lower()
    if media.media_type(stated) not in (*media.ANSWERS, media.NPZ, media.BINARY):
        raise GemmserveError(
            "weights must be a JSON tensor, a .npy file or a safetensors file, sent as the whole "
            "body: curl -T FILE",
            "unsupported_encoding",
        )
    if stated.startswith(media.JSON):
        exchange.check_size(exchange.length, "max_json_size")


def _check_format(exchange: Exchange, start: Bytes, size: int) -> None:
    """Files say what they are, and `curl -T` does not, so the bytes decide."""
    stated, found = media.media_type(exchange.header(b"content-type")), media.sniff(start)
    if media.NPZ in (stated, found):
        message = "a .npz or PyTorch archive cannot be stored; save it as safetensors or as .npy"
        raise GemmserveError(message, "unsupported_encoding")
    if found == media.JSON and stated in (media.NPY, media.SAFETENSORS):
        raise GemmserveError(f"the body does not start as {stated} does", "unreadable")
    if found == media.JSON:
        exchange.check_size(size, "max_json_size")


async def _reserve(call: Call, upload: uploads.Upload, quantized: bool) -> Work:
    """Claims the memory that reading an upload takes, and tells what kind of work that is."""
    kind = media.sniff(upload.start)
    text = {media.JSON: upload.size, media.SAFETENSORS: header_end(upload.start)}.get(kind, 0)
    call.reserve(min(text, upload.size, MAX_HEADER_SIZE) * json.GROWTH)
    work = Work.BULK if text > _BULK_TEXT else Work.UPLOAD
    if kind != media.JSON:
        copies = await call.offload(work, lambda: _copies(upload.read(), kind, quantized))
        call.reserve_at_most(copies)
    return work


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


def _read_rows(body: Bytes, query: dict[str, Any]) -> Tensor:
    rows, quantize, axis = _read_upload(body, query)
    if quantize is not None or axis is not None:
        field = "axis" if quantize is None else "quantize"
        raise invalid(field, "is settled by the stored rows; leave it out")
    if not isinstance(rows, Tensor):
        raise invalid("rows", 'must be one tensor; in safetensors, set the metadata "single"')
    return rows


def _read_json(body: Bytes) -> Any:
    """A file of no known format gets here too."""
    try:
        return json.decode_tensor(body, "weights")
    except GemmserveError as error:
        looks_like_json = re.search(rb"^\W{0,8}[\[{]", bytes(body[:9]))
        if looks_like_json or error.code not in ("unreadable", "too_large"):
            raise
        problem = error if error.code == "unreadable" else "weights is not valid JSON"
        cure = (
            "weights may also be .npy or safetensors, and a .onnx or .tflite file goes to /models"
        )
        raise GemmserveError(f"{problem}; {cure}", "unreadable", error.field) from None


def _describe(stored: WeightsInfo, in_full: bool = False) -> Reply:
    describe = description_of if in_full else _in_short
    identity = {"name": stored.name, "digest": stored.digest}
    if isinstance(stored.contents, TensorInfo):
        return json_reply(identity | describe(stored.contents))
    members = {key: describe(info) for key, info in stored.contents.items()}
    return json_reply(identity | {"members": members})


def _in_short(info: TensorInfo) -> dict[str, Any]:
    fields = description_of(info)
    for name, values in fields.items():
        if isinstance(values, np.ndarray) and values.size > _LONGEST_LIST:
            fields[name] = {"count": values.size, "min": values.min(), "max": values.max()}
    return fields


def _download(contents: Tensor | dict[str, Tensor], wanted: str) -> Reply:
    tensors = {ALONE: contents} if isinstance(contents, Tensor) else contents
    if wanted == media.SAFETENSORS:
        return Reply(safetensors.encode_weights(tensors), wanted)
    return answers.answer(tensors, wanted)
