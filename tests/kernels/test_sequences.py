"""A sequence's result is right, and the same whatever lies beside it."""

import itertools
import math

import numpy as np
import pytest

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import FLOAT16, FLOAT32, INT32, Buffer, Constant
from gemmserve.kernels.program import Extent, Program
from gemmserve.kernels.reference import ReferenceBackend
from gemmserve.kernels.reference.floats import short_gelu
from gemmserve.kernels.tensor_steps import CumulativeSum
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import compile_or_skip, guarded

TOKENS, TEXTS, HEADS, DEPTH = 256, 16, 2, 32
KINDS = {FLOAT32: steps.FloatAttention, FLOAT16: steps.IntegerAttention}
both_kinds = pytest.mark.parametrize("dtype", KINDS, ids=str)


def attention(dtype, reach=None):
    """For up to TEXTS sequences, with up to TOKENS rows in all."""
    rows, lengths = Buffer(dtype, (TOKENS, 3, HEADS, DEPTH)), Buffer(INT32, (TEXTS,))
    ends, mixed = Buffer(INT32, (TEXTS,)), Buffer(dtype, (TOKENS, HEADS, DEPTH))
    scale = float(np.float32(math.log2(math.e) / math.sqrt(DEPTH)))
    program = (
        CumulativeSum(input=lengths.reshape(1, -1, 1), output=ends.reshape(1, -1, 1)),
        KINDS[dtype](
            input=rows, ends=ends, longest=100, scale=scale, reach=reach, label="x", output=mixed
        ),
    )
    extents = dict.fromkeys((rows.memory, mixed.memory), Extent(TOKENS))
    extents |= dict.fromkeys((lengths.memory, ends.memory), Extent(TEXTS))
    return Program((rows, lengths), (mixed,), program, extents)


def packed(sequences):
    return [guarded(np.concatenate(sequences)), guarded(np.int32([len(s) for s in sequences]))]


def random_sequences(dtype, *lengths):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((length, 3, HEADS, DEPTH)).astype(dtype) for length in lengths]


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 2e-6), (FLOAT16, 0.04)], ids=str)
def test_the_reference_is_softmax_attention(dtype, tolerance):
    [rows] = random_sequences(dtype, 50)
    rows[:, 1:] += 3  # which costs the integers nothing
    queries, keys, values = np.float64(rows).transpose(1, 2, 0, 3)
    weights = np.exp(queries @ keys.swapaxes(1, 2) / math.sqrt(DEPTH))
    weights *= np.abs(np.subtract.outer(range(50), range(50))) <= 7
    expected = weights @ values / weights.sum(axis=2, keepdims=True)
    [got] = ReferenceBackend().compile(attention(dtype, reach=7)).run(packed([rows]))
    np.testing.assert_allclose(got, expected.swapaxes(0, 1), atol=tolerance)


def test_the_short_gelu_is_near_the_true_one():
    x = np.linspace(-9, 9, 2001, dtype=FLOAT32)
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(short_gelu(x), expected, atol=2e-4)


@both_kinds
def test_any_company_gives_the_same_bytes(dtype, backend):
    program, sequences = attention(dtype), random_sequences(dtype, 17, 1, 100, 64, 3)
    alone = [ReferenceBackend().compile(program).run(packed([rows]))[0] for rows in sequences]
    executable = compile_or_skip(backend, program)
    for order in [0, 1, 2, 3, 4], [1], [4, 2], [2, 3, 3, 0, 4, 4, 4, 1, 1], [1] * TEXTS:
        [got] = executable.run(packed([sequences[index] for index in order]))
        assert got.tobytes() == b"".join(alone[index].tobytes() for index in order)


@both_kinds
def test_attention_refuses_what_is_not_finite(dtype, backend):
    executable = compile_or_skip(backend, attention(dtype, reach=3))
    for part, value in itertools.product(range(3), [np.nan, np.inf]):
        sequences = random_sequences(dtype, 5, 40)
        sequences[1][-1, part, 1] = value
        with pytest.raises(NotFiniteError, match="x"):
            executable.run(packed(sequences))


@pytest.mark.parametrize(
    ("name", "value"),
    [("quantize_rotated", 3e38), ("quantize_activated", np.inf), ("quantize_normalized", np.nan)],
)
def test_a_rotation_that_overflows_is_refused(name, value, backend):
    def suits(step):
        is_input = not isinstance(step.input, Constant)
        return is_input and step.block == 128 and (name != "quantize_activated" or step.gelu)

    case = next(c for c in map(FAMILIES[name].case, range(99)) if suits(c.program.steps[0]))
    with pytest.raises(NotFiniteError, match="x"):
        compile_or_skip(backend, case.program).run([np.full_like(x, value) for x in case.inputs])
