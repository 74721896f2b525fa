"""What a text model says of itself. It is stored with the model, and so is part of the format."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Task = Literal["embed", "rerank", "classify"]

MOST_TOKENS = 32_768  # of one text, whatever its model allows


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Fidelity(_Frozen):
    """How near the model's results on the probe texts are to those in float32."""

    mean_cosine: float | None = None  # these two for embeddings
    worst_cosine: float | None = None
    worst_score_error: float | None = None  # after the sigmoid or softmax


class TextCard(_Frozen):
    task: Task
    dimensions: Annotated[int, Field(ge=1)]  # of an embedding, or the number of labels
    max_tokens: Annotated[int, Field(ge=1, le=MOST_TOKENS)]  # special ones included
    truncate: bool = False  # whether longer texts are cut when a request does not say

    source: str | None = None  # a hub id. A folder's path would make the digest depend on a machine
    revision: str | None = None
    precision: Literal["int8", "mixed", "float32"] = "float32"
    widened: tuple[str, ...] = ()  # the products that stay float32 in a mixed model
    fidelity: Fidelity | None = None  # None in float32

    normalize: bool = False  # whether embeddings have the length 1 by default
    prompts: dict[str, str] = Field(default_factory=dict)
    default_prompt: str | None = None  # a name
    labels: tuple[str, ...] = ()
    token_types: bool = True  # whether the model is told which text of a pair each token is from
    # If set, positions start after this token's id, which is that token's own position.
    padding_token: Annotated[int, Field(ge=0, le=MOST_TOKENS)] | None = None
