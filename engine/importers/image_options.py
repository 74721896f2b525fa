"""Gives a model of any format its preprocessing and its labels, from its owner's options."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import ValidationError

from gemmserve.engine.errors import GemmserveError, invalid, shorten
from gemmserve.engine.graph.graph import DYNAMIC, Graph, held
from gemmserve.engine.graph.operations.conversions.quantizing import Dequantize, Quantize
from gemmserve.engine.graph.operations.fixed_point.quantization import Describe, QuantizeAway
from gemmserve.engine.graph.operations.fixed_point.tables import FixedFunction
from gemmserve.engine.images.card import ImageCard, Layout, Preprocessing
from gemmserve.engine.images.stored import card_member, image_card
from gemmserve.engine.importers.formats import as_bundle, read_graph
from gemmserve.engine.importers.hub.folder import Settings
from gemmserve.engine.importers.hub.preprocessors import from_transformers
from gemmserve.engine.importers.options import IMAGE_OPTIONS, File, ImportOptions
from gemmserve.kernels.buffers import FLOAT32, Array
from gemmserve.kernels.steps import Curve

T = TypeVar("T")

_CONVERSIONS = Quantize, QuantizeAway, Dequantize, Describe, FixedFunction
_SPELLINGS = {"gray": "grey", "linear": "bilinear", "cubic": "bicubic"}


def with_image_card(members: dict[str, Array], options: ImportOptions) -> dict[str, Array]:
    """The options change the card that the model has, or that its shapes suggest."""
    graph = read_graph({key: held(array) for key, array in members.items()})
    card = image_card(members)
    name, layout = (card.input, card.layout) if card else _image_input(graph, options)
    fields: dict[str, Any] = card.model_dump() if card else {"input": name, "layout": layout}
    fields["preprocessing"] = _preprocessing(graph, name, layout, card, options)
    output = next(iter(graph.outputs))
    if options.labels is not None:
        fields["labels"] = _labels(options.labels)
        if not fields.get("logits"):
            usual = "sigmoid" if len(fields["labels"]) == 1 else "softmax"
            scores = "identity" if _gives_scores(graph, output) else usual
            fields |= {"logits": output, "scores": scores}
    elif card is None:
        fields["embedding"] = output
    return as_bundle(members) | card_member(ImageCard.model_validate(fields))


def _image_input(graph: Graph, options: ImportOptions) -> tuple[str, Layout]:
    """The first input with four axes, of which the second or the last has 3 channels, or 1."""
    places: dict[Layout, int] = {"NCHW": 1, "NHWC": 3}
    for channels in 3, 1:
        for name, spec in graph.inputs.items():
            for layout, axis in places.items():
                if len(spec.shape) == 4 and spec.shape[axis] == channels:
                    return name, layout
    for name, spec in graph.inputs.items():
        if spec.shape == (DYNAMIC,) * 4:  # as transformers' models are exported
            return name, "NCHW"
    wanted = "an input of four axes, with 1 or 3 channels"
    raise invalid(options.given(IMAGE_OPTIONS)[0], f"is for a model with {wanted}")


def _preprocessing(
    graph: Graph, name: str, layout: Layout, card: ImageCard | None, options: ImportOptions
) -> Preprocessing:
    spec = graph.inputs[name]
    channels, *size = spec.shape[1:] if layout == "NCHW" else (spec.shape[3], *spec.shape[1:3])
    channels = 1 if channels == 1 else 3
    fields: dict[str, Any] = {"channels": "grey" if channels == 1 else "rgb"}
    if options.preprocessor is not None:
        file = Settings(_json(_text(options.preprocessor, "preprocessor")), "preprocessor")
        fields = from_transformers(file, channels).model_dump()
    elif card:
        fields = card.preprocessing.model_dump()
    elif DYNAMIC not in size:
        fields["crop"] = tuple(size)
    fields |= _given(options, channels)
    if "crop" not in fields and "resize" not in fields:
        raise invalid("resize", "is missing, and the model takes any size", "missing_field")
    crop = fields.get("crop") or fields["resize"]
    fields["crop"] = (crop, crop) if isinstance(crop, int) else crop
    fields.setdefault("resize", fields["crop"])
    if spec.dtype == FLOAT32 or options.given(("rescale", "mean", "std")):
        for key in ("mean", "std"):
            if not fields.get(key):
                cure = "give --mean and --std as in training; 0 and 1 leave values from 0 to 1"
                raise invalid(key, f"is missing; {cure}", "missing_field")
    if options.rescale is None and fields.get("rescale", 0) < 1:
        for key in options.given(("mean", "std")):
            if max(fields[key]) > 1:
                cure = "add --rescale 1 if it is for pixels up to 255, or else --rescale 1/255"
                raise invalid(key, f"is over 1; {cure}")
    try:
        return Preprocessing(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if first["loc"]:
            raise invalid(str(first["loc"][0]), cause) from None
        raise GemmserveError(cause, "invalid", cause.partition(" ")[0]) from None


def _given(options: ImportOptions, channels: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key in options.given(("interpolation", "channels")):
        word = str(getattr(options, key)).strip().lower()
        fields[key] = _SPELLINGS.get(word, word)
    for key in options.given(("resize", "crop")):
        sides = _numbers(options, key, int, (1, 2), "a size such as 224, or HEIGHTxWIDTH")
        fields[key] = sides if len(sides) > 1 else sides[0]
    for key in options.given(("mean", "std")):
        numbers = _numbers(options, key, _real, (1, channels), "a number, or one for each channel")
        fields[key] = numbers * (channels // len(numbers))
    if options.rescale is not None:
        [fields["rescale"]] = _numbers(options, "rescale", _real, (1,), "a number such as 1/255")
    return fields


def _numbers(
    options: ImportOptions, key: str, read: Callable[[str], T], counts: Iterable[int], wanted: str
) -> tuple[T, ...]:
    """From a number, a list, or either of them as it would be typed."""
    value = getattr(options, key)
    is_list = not isinstance(value, str) and getattr(value, "ndim", isinstance(value, Iterable))
    words = re.findall(r"[^\s,x×()\[\]]+", " ".join(map(str, value)) if is_list else str(value))
    try:
        if len(words) in counts:
            return tuple(map(read, words))
    except (ValueError, ArithmeticError):
        pass
    raise invalid(key, f"must be {wanted}")


def _real(word: str) -> float:
    above, _, below = word.partition("/")
    return float(above) / float(below or 1)


def _labels(given: File | Iterable[str]) -> tuple[str, ...]:
    """A file has a label on each line, or is JSON: a list, labels by index, or a config.json."""
    labels: Any = given
    if isinstance(given, str | os.PathLike):
        text = _text(given, "labels")
        if Path(given).suffix.lower() == ".json":
            labels = _json(text, "labels")
        else:
            labels = [line.strip() for line in text.rstrip().split("\n")] if text.strip() else []
    if isinstance(labels, dict):
        by_index = labels.get("id2label", labels)
        named = {str(key): one for key, one in by_index.items()} if type(by_index) is dict else {}
        labels = [named.get(str(index)) for index in range(len(named))]
    labels = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, Set) else []
    if not labels or not all(isinstance(label, str) for label in labels):
        raise invalid("labels", "must hold a string for each class, in order or by index from 0")
    if re.search("[\ud800-\udfff]", "".join(labels)):  # as a file's name may have
        raise invalid("labels", "holds a string that is not valid Unicode; correct it")
    return tuple(map(str, labels))


def _text(path: File, field: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise invalid(field, "must be saved as UTF-8", "unreadable") from None
    except (OSError, TypeError, ValueError) as error:
        raise invalid(field, f"cannot be read: {shorten(str(error), 300)}", "unreadable") from None


def _json(text: str, field: str = "preprocessor") -> Any:
    try:
        return orjson.loads(text)
    except ValueError as error:
        raise invalid(field, f"is not JSON: {error}", "unreadable") from None


def _gives_scores(graph: Graph, output: str) -> bool:
    """Whether the model ends in a softmax or a sigmoid of its own."""
    graph.sort()
    for node in reversed(graph.nodes):
        operation = node.operation
        if output in node.outputs:
            if isinstance(operation, FixedFunction) and operation.function != "requantize":
                return operation.function == "sigmoid"
            if not (operation.keeps_values or isinstance(operation, _CONVERSIONS)):
                name = type(operation).__name__
                is_softmax = name.endswith("Softmax") and not name.startswith("Log")
                return is_softmax or getattr(operation, "curve", None) == Curve.SIGMOID
            output = node.input(0)
    return False
