"""The fields that requests for text models have in every protocol, and reading them from JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from gemmserve.engine.api.text_model import TextModel, TextOptions, TextWork
from gemmserve.engine.compile.operator import explain
from gemmserve.engine.errors import GemmserveError, invalid, unknown_field
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.text.requests import MOST_TEXTS, characters
from gemmserve.kernels.buffers import Array

GROWTH = 10  # the body, and its text twice at up to four bytes a character

_TEXT_COST = 32
_MOST_VALUES = 1 << 20  # each takes time and memory that the size of the body does not show


def _strings(given: object) -> object:
    """The engine checks each item. This refuses only what is no list of texts at all."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list):
        raise ValueError("must be a string, or a list of strings")
    first = texts[0] if texts else None
    if type(first[0] if isinstance(first, list) and first else first) is int:
        cure = (
            "send the texts themselves, which LangChain does with check_embedding_ctx_length=False"
        )
        raise ValueError(f"holds token ids, which belong to another model's vocabulary; {cure}")
    return texts


Texts = Annotated[list[str], PlainValidator(_strings, json_schema_input_type=str | list[str])]
Count = Annotated[int, Field(ge=1)]
AnyCase = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)


class StrictFields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class ModelFields(StrictFields):
    """A whole request. Its names may be in any letter case, and a null is a field left out."""

    example: ClassVar[dict[str, Any]]

    model: str | None = Field(
        None,
        description="A stored name, perhaps with `@sha256:…`, or the hub id that it came from. "
        "It may be left out if only one model fits.",
    )

    @classmethod
    def read(cls, body: Bytes, model: str | None = None) -> Self:
        """`model` is one that was named apart from the body."""
        given, known = _parse(bytes(body)), cls.model_fields
        if not isinstance(given, dict):
            raise GemmserveError("the body must be a JSON object of fields")
        fields: dict[str, Any] = {} if model is None else {"model": model}
        for key, value in given.items():
            if (name := key.lower()) not in known:
                raise unknown_field(key, known)
            if value is not None and fields.setdefault(name, value) != value:
                raise invalid(name, "is given twice, with different values")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise explain(error) from None


class OptionFields(StrictFields):
    """What every route that runs a text model takes, whatever its protocol."""

    prompt_name: str | None = Field(None, description="One of the model's prompts.")
    truncate: bool | None = Field(
        None, description="Cut a text that is over the model's limit, and do not refuse it."
    )
    truncation_direction: Annotated[Literal["right", "left"], AnyCase] = Field(
        "right", description="The end that is cut off."
    )
    device: str | None = Field(None, description="auto, cpu, opencl, or a device's id.")

    def options(self) -> TextOptions:
        return TextOptions(self.prompt_name, self.truncate, self.truncation_direction, self.device)


class RunFields(OptionFields, ModelFields):
    pass


class EmbedFields(RunFields):
    dimensions: Count | None = Field(None, description="Keep so many, before any normalizing.")
    normalize: bool | None = Field(None, description="By default, as the model does.")

    def embed(self, model: TextModel, texts: list[str], field: str) -> TextWork[Array]:
        return model.embed(
            texts, self.options(), dimensions=self.dimensions, normalize=self.normalize, field=field
        )


def length(texts: Sequence[object], query: str = "") -> int:
    """About how many characters are to be tokenized. A text costs some even if it has none."""
    return sum(map(characters, texts[:MOST_TEXTS])) + len(texts) * (len(query) + _TEXT_COST)


def _parse(text: bytes) -> Any:
    """Python's own parser lets half of a surrogate pair through, so that its text can be named."""
    if len(text) > _MOST_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        message = f"the body has over {_MOST_VALUES} commas and brackets; send fewer texts at once"
        raise GemmserveError(message, "too_large")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError:
        reason = "It is not UTF-8"
    except (ValueError, RecursionError):
        reason = "It is nested too deeply, or has too long a number"
    cause = reason[0].lower() + reason[1:] if text else "it is empty"
    raise GemmserveError(f"the body is not valid JSON: {cause}", "unreadable")
