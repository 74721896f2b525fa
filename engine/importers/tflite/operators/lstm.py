"""The integer LSTM. Its two states become inputs that may be left out, and further outputs."""

from __future__ import annotations

from dataclasses import replace

from gemmserve.engine.graph.graph import DYNAMIC, TensorSpec, fresh_name
from gemmserve.engine.graph.operations.fixed_point.lstm import FixedLstm
from gemmserve.engine.graph.operations.fixed_point.quantization import Describe
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.importers.tflite.nodes import Declarations, FileNode

OPERATORS = Declarations()

_GATES = ("input", "forget", "cell", "output")
# The field of `qlstm` that each of the operator's inputs is.
_FIELDS = (
    "input",
    *(f"{source}_to_{gate}_weights" for source in ("input", "recurrent") for gate in _GATES),
    *(f"cell_to_{gate}_weights" for gate in _GATES if gate != "cell"),
    *(f"{gate}_gate_bias" for gate in _GATES),
    *("projection_weights", "projection_bias", "output_state_in", "cell_state_in"),
    *(f"{gate}_layer_norm_weights" for gate in _GATES),
)
_PEEPHOLES, _PROJECTION, _STATES, _NORM = (9, 10, 11), 16, (18, 19), 21


@OPERATORS.declare(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    types=("int8",),
    options="UnidirectionalSequenceLSTM",
    inputs=(20, 24),
)
def _sequence(node: FileNode) -> None:
    _lstm(node, batch_first=not node["TimeMajor"])


@OPERATORS.declare("LSTM", types=("int8",), options="LSTM", inputs=(20, 24))
def _single_step(node: FileNode) -> None:
    _lstm(node, batch_first=False)


def _lstm(node: FileNode, batch_first: bool) -> None:
    graph, scaled = node.graph, node.operator.intermediates
    if len(scaled) != 5:
        raise unsupported("it must have an int16 cell and five intermediate tensors")
    if any(map(node.has, _PEEPHOLES)):
        raise unsupported("it has peepholes, which LiteRT rounds differently on each processor")
    hidden, projects = scaled[4].quantization, node.has(_PROJECTION)
    numbers = {"hidden_state_scale": hidden.scale, "cell_clip": max(node["CellClip"], 0.0)}
    if projects and node["ProjClip"] > 0:
        if node.output.quantization.scale != node.levels(_STATES[0]).scale:
            raise unsupported("to be clipped, its output must have the scale of its state")
        numbers["projection_clip"] = node["ProjClip"]
    for gate, sums in zip(_GATES, scaled, strict=False):
        if node.has(_NORM) and node.has(_FIELDS.index(f"{gate}_layer_norm_weights")):
            numbers[f"{gate}_intermediate_scale"] = sums.quantization.scale
    weights = [i for i in range(1, len(_FIELDS)) if node.has(i) and i not in _STATES]
    tensors = tuple(
        (_FIELDS[i], None if _FIELDS[i].endswith("bias") else node.levels(i))
        for i in (0, *_STATES, *weights)
    )
    # With a projection, LiteRT applies this zero point with the opposite sign.
    zero_point = -hidden.zero_point if projects else hidden.zero_point
    layer = FixedLstm(tensors, tuple(numbers.items()), zero_point, batch_first)
    describe, output = Describe(node.output.quantization), fresh_name()
    before, after = zip(*_states(node, batch_first), strict=True)
    inputs = node.input(0), *before, *map(node.input, weights)
    graph.add(layer, *inputs, outputs=[output, *after], label=node.label)
    graph.add(describe, output, outputs=[node.output.name], label=node.label)


def _states(node: FileNode, batch_first: bool) -> list[tuple[str, str]]:
    """Adds each to the model's inputs and outputs, and returns its names there."""
    states, names = [node.tensor(index) for index in _STATES], node.names
    for state in states:
        if (
            not state.is_state
            or len(state.shape) != 2
            or not 0 < state.shape[0] * state.shape[1] < 2**31
        ):
            raise malformed("each of its states must be a variable tensor of two dimensions")
    if not names.states.isdisjoint(states):
        raise unsupported("it shares its state with another node")
    layer, lengths, pairs = f"lstm{len(names.states) // 2}", node.tensor(0).signature, []
    any_batch = lengths[-3 if batch_first and len(lengths) == 3 else -2 :][:1] == (DYNAMIC,)
    names.states.update(states)
    for kind, state in zip(("hidden", "cell"), states, strict=True):
        levels, shape = state.quantization, (DYNAMIC, state.shape[1]) if any_batch else state.shape
        before, after = (names.claim(f"{layer}_{kind}_{end}") for end in ("in", "out"))
        spec = TensorSpec(levels.dtype, shape, levels.scale, levels.zero_point)
        node.graph.inputs[before], node.graph.outputs[after] = replace(spec, optional=True), spec
        pairs.append((before, after))
    return pairs
