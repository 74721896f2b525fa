"""Lowers a text model's graph, whose inputs are the fields of `Tokens`."""

from __future__ import annotations

from collections.abc import Mapping

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.graph.lowering import Lowering
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.refusals import malformed
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.engine.text.card import TextCard
from gemmserve.kernels.buffers import FLOAT32, INT32
from gemmserve.kernels.program import Program
from gemmserve.kernels.transformer_steps import Attention, CumulativeSum, PoolSequences

BY_TOKEN, BY_TEXT = ("tokens", "positions", "types"), ("lengths", "skipped")
# Each is [texts, dimensions]. OUTPUT is embeddings before any normalizing, or logits. Only a model
# with labels has SCORES.
OUTPUT, SCORES = "output", "scores"


def input_infos(tokens: int, texts: int) -> dict[str, TensorInfo]:
    counts = dict.fromkeys(BY_TOKEN, tokens) | dict.fromkeys(BY_TEXT, texts)
    return {name: TensorInfo((count,), INT32) for name, count in counts.items()}


def lower_text(model: Model, builder: Builder, inputs: Mapping[str, Value]) -> Lowering:
    """Emits the steps of all its outputs. The inputs must come from a `Tokenizer`."""
    lowering = model.lower(builder, inputs, list(model.graph.outputs))
    # Kernels trust the ends of sequences, and an uploaded graph could have wired in anything.
    lengths, skipped = (inputs[name].buffer.memory for name in BY_TEXT)
    sums = (step for step in builder.steps if isinstance(step, CumulativeSum))
    ends = {step.output.memory for step in sums if step.input.memory is lengths}
    for step in builder.steps:
        if isinstance(step, Attention | PoolSequences):
            skips = step.skipped if isinstance(step, PoolSequences) else None
            if (
                step.ends.memory not in ends
                or step.input.shape[0] != inputs["tokens"].shape[0]
                or (skips and skips.memory is not skipped)
            ):
                raise malformed("the model's sequences are not those of its texts")
    return lowering


def fixed_program(model: Model, limits: EngineSettings, tokens: int, texts: int) -> Program:
    """For these counts alone, with the inputs in the order of `Tokens`."""
    builder = Builder(limits)
    inputs = {name: builder.input(info, name) for name, info in input_infos(tokens, texts).items()}
    lowering = lower_text(model, builder, inputs)
    return builder.finish({name: lowering.result(name) for name in model.graph.outputs})


def check_against_card(model: Model, card: TextCard, limits: EngineSettings) -> None:
    names = [OUTPUT] if card.task == "embed" else [OUTPUT, SCORES]
    labels = 0 if card.task == "embed" else card.dimensions
    for tokens, texts in (7, 3), (11, 2):  # so that no fixed length passes for one of these
        found = [(b.dtype, b.shape) for b in fixed_program(model, limits, tokens, texts).outputs]
        expected = [(FLOAT32, (texts, card.dimensions))] * len(names)
        if list(model.graph.outputs) != names or found != expected or len(card.labels) != labels:
            raise malformed("the model's outputs are not those that it describes")
