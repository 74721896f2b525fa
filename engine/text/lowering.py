"""Lowers a text model's graph, whose inputs are the fields of `Tokens`."""

from __future__ import annotations

from collections.abc import Mapping

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.extents import with_extents
from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.graph.lowering import Lowering
from gemmserve.engine.graph.model import Model
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.tensor import TensorInfo
from gemmserve.engine.text.card import TextCard
from gemmserve.kernels.buffers import FLOAT32, INT32
from gemmserve.kernels.program import Extent, Program
from gemmserve.kernels.tensor_steps import CumulativeSum
from gemmserve.kernels.transformer_steps import Attention, PoolSequences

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
    sums = {s.output.memory: s.input.memory for s in builder.steps if isinstance(s, CumulativeSum)}
    for step in builder.steps:
        if isinstance(step, Attention | PoolSequences):
            skips = step.skipped if isinstance(step, PoolSequences) else None
            if (
                sums.get(step.ends.memory) is not lengths
                or step.input.shape[0] != inputs["tokens"].shape[0]
                or (skips and skips.memory is not skipped)
            ):
                raise malformed("the model's sequences are not those of its texts")
        elif any(buffer.memory in sums for buffer in step.reads):  # they count earlier texts
            raise mixes_texts()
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
        program = fixed_program(model, limits, tokens, texts)
        found = [(buffer.dtype, buffer.shape) for buffer in program.outputs]
        expected = [(FLOAT32, (texts, card.dimensions))] * len(names)
        if list(model.graph.outputs) != names or found != expected or len(card.labels) != labels:
            raise malformed("the model's outputs are not those that it describes")
        extents = [Extent(tokens)] * len(BY_TOKEN) + [Extent(texts)] * len(BY_TEXT)
        memory = (buffer.memory for buffer in program.inputs)
        if with_extents(program, dict(zip(memory, extents, strict=True))) is None:
            raise mixes_texts()


def mixes_texts() -> GemmserveError:
    return unsupported("the model's steps do not keep the tokens of its texts apart")
