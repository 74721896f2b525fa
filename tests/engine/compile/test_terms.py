"""Expressions, the functions that are made of them, and how they merge."""

import math

import numpy as np
import pytest

from gemmserve.engine.compile import functions, merging, terms
from gemmserve.engine.compile.assembly import disassemble, on_host
from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.compile.extents import with_extents
from gemmserve.engine.compile.terms import Term, where
from gemmserve.engine.ops.parts import convert, pointwise
from gemmserve.engine.settings import EngineSettings
from gemmserve.engine.tensors.tensor import Tensor, TensorInfo
from gemmserve.kernels.backend import BadValueError
from gemmserve.kernels.buffers import FLOAT32, INT32, UINT8, Buffer, Constant
from gemmserve.kernels.program import Extent, Program
from gemmserve.kernels.reference import evaluate
from gemmserve.kernels.stage import FloatStage
from gemmserve.kernels.steps import Curve, Gemm, Pointwise
from tests.kernels.harness import compile_or_skip

SPECIAL = np.float32(
    [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan, 1e-45, 3e38]
)


def of(array):
    return Term.of(Constant.of(array))


def last_places_off(ours, exact):
    rounded = np.float32(exact)
    assert np.array_equal(np.isnan(ours), np.isnan(rounded))
    finite = np.isfinite(rounded)
    assert np.array_equal(ours[~finite], rounded[~finite], equal_nan=True)
    return np.max(np.abs(ours - exact)[finite] / np.spacing(np.abs(rounded[finite])))


@pytest.mark.parametrize(
    ("name", "exact", "most"),
    [
        ("exp", np.exp, 1),
        ("expm1", np.expm1, 4),
        ("log", np.log, 1),
        ("log1p", np.log1p, 2),
        ("erf", np.vectorize(math.erf), 2),
        ("floor", np.floor, 0),
        ("ceil", np.ceil, 0),
    ],
)
@np.errstate(all="ignore")
def test_a_function_is_within_its_stated_error(name, exact, most):
    rng = np.random.default_rng(0)
    anything = rng.integers(2**32, size=20_000, dtype=np.uint32).view(FLOAT32)
    usual = np.float32(rng.uniform(-1, 1, 20_000) * rng.choice([1, 4, 110], 20_000))
    x = np.concatenate([SPECIAL, anything, usual])
    ours = on_host(getattr(functions, name)(of(x)), FLOAT32)
    assert last_places_off(ours, exact(np.float64(x))) <= most


@np.errstate(all="ignore")
def test_powers_are_close_and_have_the_special_cases_of_c():
    rng = np.random.default_rng(1)
    x = np.concatenate([SPECIAL, np.float32(np.exp(rng.normal(0, 3, 200)))])[:, None]
    y = np.concatenate([SPECIAL, np.float32(rng.uniform(-8, 8, 100))])
    ours, exact = on_host(functions.power(of(x), of(y)), FLOAT32), np.float64(x) ** np.float64(y)
    assert last_places_off(ours, exact) <= 6
    assert np.array_equal(np.signbit(ours)[exact == 0], np.signbit(exact)[exact == 0])


def test_operators_mean_what_they_do_in_numpy():
    a, b = np.int32([[-7], [0], [5]]), np.int32([2, -3, 5])
    for make in (
        lambda a, b: 3 - a * b + (a << 2) - (b >> 1),
        lambda a, b: (a <= b) ^ (a >= b) | (a > 0) & (b < 5),
        lambda a, b: abs(-a),
    ):
        assert np.array_equal(on_host(make(of(a), of(b)), INT32), make(a, b))
    x = SPECIAL[:, None]
    assert np.array_equal(on_host(of(x) <= of(SPECIAL), UINT8), x <= SPECIAL)
    assert np.array_equal(on_host(of(x) >= of(SPECIAL), UINT8), x >= SPECIAL)


def finished(builder, buffer):
    """The program as it was emitted, and as it was merged."""
    plain = Program(tuple(builder.inputs), (buffer,), tuple(builder.steps))
    return plain, builder.finish({"y": Value(buffer, TensorInfo(buffer.shape, buffer.dtype))})


def same_bytes(plain, merged, inputs):
    first, second = (evaluate(one, inputs)(one.outputs[0]).tobytes() for one in (plain, merged))
    return first == second


def kinds(program):
    return [type(step).__name__ for step in program.steps]


def bytes_of(shape, scale=0.05, zero_point=100):
    return Tensor(np.zeros(shape, UINT8), scale=scale, zero_point=zero_point).info


@pytest.mark.parametrize("seed", range(40))
def test_a_merged_chain_keeps_its_bytes(seed):
    rng, builder = np.random.default_rng(seed), Builder(EngineSettings())
    shapes = [(4, 6, 5), (24, 5), (2, 2, 30), (120,), (6, 20), (5, 24)]
    made = [builder.input(TensorInfo(shapes[0]), "x").buffer]
    for _ in range(6):
        shape = shapes[rng.integers(len(shapes))]
        x, other = (made[i].reshape(*shape) for i in (-1, rng.integers(len(made))))
        small = np.float32(rng.normal(size=[rng.choice([1, n]) for n in shape]))
        match rng.integers(5):
            case 0:
                y = builder.compute(where(Term.of(x) < 0, of(small), Term.of(other) / 3), FLOAT32)
            case 1:
                operands = (Value(x, TensorInfo(shape)), Value.constant(Tensor(small)))
                y = pointwise.affine(builder, *operands, Value(other, TensorInfo(shape))).buffer
            case 2:
                fields = {"curve": Curve(rng.integers(len(Curve))), "slope": 0.25, "high": 2.0}
                x = x.reshape(1, -1)
                y = builder.emit(Pointwise(input=x, output=Buffer(FLOAT32, x.shape), **fields))
            case 3:
                levels = convert.quantize(builder, x, bytes_of(shape), "")
                y = convert.dequantize(builder, levels).buffer
            case 4:  # so long that a short reader takes it in only in the second pass
                y = builder.compute(functions.erf(Term.of(x)), FLOAT32)
        made.append(y)
    plain, merged = finished(builder, made[-1])
    x = np.float32(rng.normal(size=120))
    x[: len(SPECIAL)] = SPECIAL
    assert len(merged.steps) < len(plain.steps)
    assert same_bytes(plain, merged, [x])


def test_a_chain_from_bytes_to_bytes_is_one_table():
    builder, info = Builder(EngineSettings()), bytes_of((256,))
    levels = builder.input(info, "x")
    halved = pointwise.look_up(builder, levels, np.uint8(np.arange(256) // 2), info)
    x, half = (Term.of(convert.dequantize(builder, one).buffer) for one in (levels, halved))
    y = builder.compute(x * functions.erf(half), FLOAT32)
    plain, merged = finished(builder, convert.quantize(builder, y, info, "x").buffer)
    assert kinds(merged) == ["Lookup"]
    assert same_bytes(plain, merged, [np.arange(256, dtype=UINT8)])


def test_a_chain_that_is_too_long_for_one_step_takes_several():
    builder = Builder(EngineSettings())
    x = builder.input(TensorInfo((7,)), "x").buffer
    for _ in range(30):
        x = builder.compute(functions.erf(Term.of(x)), FLOAT32)
    plain, merged = finished(builder, x)
    assert 1 < len(merged.steps) < 15
    assert same_bytes(plain, merged, [SPECIAL[:7]])


@pytest.mark.parametrize("dtype", [FLOAT32, UINT8])
def test_a_long_chain_is_not_rewritten_for_each_of_its_steps(monkeypatch, dtype):
    def counted(step, inputs):
        rewritten.append(len(step.code))
        return disassemble(step, inputs)

    monkeypatch.setattr(merging, "disassemble", counted)
    builder, rewritten = Builder(EngineSettings()), []
    x, y = (builder.input(TensorInfo((7,), dtype), name).buffer for name in "xy")
    for _ in range(400):
        a, b = Term.of(x), Term.of(y)
        x = builder.compute(a - b if dtype == FLOAT32 else a ^ b, dtype)
    plain, merged = finished(builder, x)
    assert len(merged.steps) == 3 and sum(rewritten) < 400 * 20  # step by step, it is 400 * 93
    assert same_bytes(plain, merged, list(np.arange(14, dtype=dtype).reshape(2, 7)))


@pytest.mark.parametrize("after_a_product", [False, True])
@pytest.mark.parametrize("high", [2.0, -1.0])
def test_a_lower_bound_and_then_an_upper_one_keep_their_bytes(after_a_product, high):
    builder = Builder(EngineSettings())
    x = builder.input(TensorInfo((len(SPECIAL), 1)), "x").buffer
    raised, lowered = (Buffer(FLOAT32, x.shape) for _ in range(2))
    if after_a_product:
        rows, results = (one.reshape(1, -1, 1) for one in (x, raised))
        one = Constant.of(np.ones((1, 1, 1), FLOAT32))
        builder.emit(Gemm(input=rows, weights=one, stage=FloatStage(low=1.0), output=results))
    else:
        builder.emit(Pointwise(input=x, low=1.0, output=raised))
    plain, merged = finished(
        builder, builder.emit(Pointwise(input=raised, high=high, output=lowered))
    )
    assert same_bytes(plain, merged, [SPECIAL])


def test_a_requirement_fails_by_its_message_and_only_on_live_elements(backend):
    builder = Builder(EngineSettings())
    x = builder.input(TensorInfo((4, 101), INT32), "x").buffer
    checked = terms.require(Term.of(x), Term.of(x) > 0, "inputs.x", "must be positive")
    _, program = finished(
        builder, builder.compute(checked + of(np.arange(101, dtype=INT32)), INT32)
    )
    executable = compile_or_skip(backend, with_extents(program, {x.memory: Extent(4)}))
    values = np.ones((3, 101), INT32)
    assert np.array_equal(executable.run([values])[0], values + np.arange(101))
    values[2, 100] = 0
    with pytest.raises(BadValueError) as refusal:
        executable.run([values])
    assert refusal.value.args == ("inputs.x", "must be positive")


def test_rows_are_not_followed_past_a_constant_that_differs_by_row():
    builder = Builder(EngineSettings())
    x = builder.input(TensorInfo((4, 3)), "x").buffer
    _, program = finished(builder, builder.compute(Term.of(x) + of(SPECIAL[:4, None]), FLOAT32))
    assert with_extents(program, {x.memory: Extent(4)}) is None


def test_a_term_of_constants_costs_no_step():
    builder = Builder(EngineSettings())
    result = builder.compute(functions.sqrt(of(np.float32([4, 9]))), FLOAT32, (2, 2))
    assert not builder.steps
    assert result.load().tolist() == [[2, 3], [2, 3]]
