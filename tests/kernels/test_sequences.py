"""A sequence's result is right, and the same whatever lies beside it."""

import math

import numpy as np
import pytest

from gemmserve.kernels import transformer_steps as steps
from gemmserve.kernels.backend import NotFiniteError
from gemmserve.kernels.buffers import FLOAT32, INT32, Buffer
from gemmserve.kernels.program import Extent, Program
from gemmserve.kernels.reference import ReferenceBackend
from tests.kernels.cases import FAMILIES
from tests.kernels.harness import compile_or_skip, guarded

TOKENS, TEXTS, HEADS, DEPTH = 256, 16, 2, 32


def attend_and_pool(reach=None):
    """For up to TEXTS sequences, with up to TOKENS rows in all."""
    rows, lengths = Buffer(FLOAT32, (TOKENS, 3, HEADS, DEPTH)), Buffer(INT32, (TEXTS,))
    ends, mixed = Buffer(INT32, (TEXTS,)), Buffer(FLOAT32, (TOKENS, HEADS, DEPTH))
    pooled = Buffer(FLOAT32, (TEXTS, HEADS * DEPTH))
    scale = float(np.float32(math.log2(math.e) / math.sqrt(DEPTH)))
    program = (
        steps.CumulativeSum(input=lengths, output=ends),
        steps.Attention(
            input=rows, ends=ends, longest=100, scale=scale, reach=reach, label="x", output=mixed
        ),
        steps.PoolSequences(
            input=mixed.reshape(TOKENS, -1), ends=ends, pooling=steps.Pooling.MEAN, output=pooled
        ),
    )
    extents = dict.fromkeys((rows.memory, mixed.memory), Extent(TOKENS))
    extents |= dict.fromkeys((lengths.memory, ends.memory, pooled.memory), Extent(TEXTS))
    return Program((rows, lengths), (pooled,), program, extents)


def packed(sequences):
    return [guarded(np.concatenate(sequences)), guarded(np.int32([len(s) for s in sequences]))]


def random_sequences(*lengths):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((length, 3, HEADS, DEPTH), np.float32) for length in lengths]


def test_the_reference_is_softmax_attention():
    [rows] = random_sequences(50)
    queries, keys, values = np.float64(rows).transpose(1, 2, 0, 3)
    weights = np.exp(queries @ keys.swapaxes(1, 2) / math.sqrt(DEPTH))
    weights *= np.abs(np.subtract.outer(range(50), range(50))) <= 7
    expected = (weights @ values / weights.sum(axis=2, keepdims=True)).mean(axis=1)
    [got] = ReferenceBackend().compile(attend_and_pool(reach=7)).run(packed([rows]))
    np.testing.assert_allclose(got, expected.reshape(1, -1), atol=2e-7)


def test_any_company_gives_the_same_bytes(backend):
    program, sequences = attend_and_pool(), random_sequences(17, 1, 100, 64, 3)
    alone = [ReferenceBackend().compile(program).run(packed([rows]))[0] for rows in sequences]
    executable = compile_or_skip(backend, program)
    for order in [0, 1, 2, 3, 4], [1], [4, 2], [2, 3, 3, 0, 4, 4, 4, 1, 1], [1] * TEXTS:
        [got] = executable.run(packed([sequences[index] for index in order]))
        assert got.tobytes() == b"".join(alone[index].tobytes() for index in order)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("part", range(3))
def test_attention_refuses_what_is_not_finite(part, value, backend):
    sequences = random_sequences(5, 40)
    sequences[1][-1, part, 1] = value
    with pytest.raises(NotFiniteError, match="x"):
        compile_or_skip(backend, attend_and_pool(reach=3)).run(packed(sequences))


def test_a_rotation_that_overflows_is_refused(backend):
    cases = map(FAMILIES["quantize_rotated"].case, range(99))
    case = next(c for c in cases if c.program.steps[0].block == 128 and len(c.inputs) == 2)
    with pytest.raises(NotFiniteError, match="x"):
        compile_or_skip(backend, case.program).run([np.full_like(x, 1e19) for x in case.inputs])
