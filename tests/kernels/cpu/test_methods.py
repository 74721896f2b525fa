"""The quick methods: when each is chosen, and that it holds at the very edge of its conditions."""

from dataclasses import replace

import numpy as np
import pytest

from gemmserve.kernels.buffers import UINT8, Buffer, Constant
from gemmserve.kernels.cpu import CpuBackend, available_isas
from gemmserve.kernels.program import Program
from gemmserve.kernels.reference.fixed_point import rescale_by
from gemmserve.kernels.stage import FloatStage, IntegerStage, QuantizedSum, Residual, Rule
from gemmserve.kernels.steps import Concat, Conv, Window
from tests.kernels.cpu.programs import checked_kernel, conv, gaussian_bytes, gemm, product, run
from tests.kernels.harness import Cache, Expectation

each_isa = pytest.mark.parametrize("isa", available_isas())
needs_avx2 = pytest.mark.skipif("avx2" not in available_isas(), reason="no AVX2")
# These have no product of bytes that is quicker than the one of words.
WINOGRAD_ISAS = [isa for isa in available_isas() if isa in ("portable", "avx2", "avx512")]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("isa", WINOGRAD_ISAS)
@pytest.mark.parametrize(("total", "method"), [(2**18 - 1, "winograd4"), (2**18, "winograd2")])
def test_integer_winograd_is_exact_up_to_its_largest_sum(isa, total, method):
    taps = np.clip(total - 127 * np.arange(9 * 232), 0, 127).astype(np.int8).reshape(3, 3, 232)
    x = np.zeros((1, 16, 16, 232), np.uint8)
    x[:, 8:] = 255
    case = conv(x, np.stack([taps, -taps] * 8), input_zero_point=255)
    assert method in checked_kernel(CpuBackend(1, isa), case)


@pytest.mark.parametrize("isa", WINOGRAD_ISAS)
@pytest.mark.parametrize(("reach", "method"), [(227, "winograd4"), (228, "winograd2")])
def test_integer_winograd_is_exact_up_to_its_largest_operands(isa, reach, method, rng):
    x = rng.choice(np.int8([-128, 127]), (1, 16, 16, 32))
    weights = np.full((32, 3, 3, 32), 255, np.uint8)
    case = conv(x, weights, weight_zero_point=np.full(32, 255 - reach, np.int32))
    assert method in checked_kernel(CpuBackend(1, isa), case)


@pytest.mark.parametrize("isa", WINOGRAD_ISAS)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("height", [2, 13, 14, 15, 16])
@pytest.mark.parametrize("width", [25, 26, 27, 28])
def test_winograd_spares_only_what_overhangs_the_output(isa, threads, height, width, rng):
    """The first channels meet the signs that make a half tile's operands largest."""
    x = rng.integers(0, 256, (3, height, width, 32), np.uint8)
    signs = np.resize([-1, 1, 1, -1], 28)
    x[..., :2] = np.where(np.outer(signs[:height], signs[:width])[..., None] == [1, -1], 255, 0)
    case = conv(x, gaussian_bytes(rng, (72, 3, 3, 32)), input_zero_point=255)
    kernel = checked_kernel(CpuBackend(threads, isa), case)
    assert ("winograd2" if height == 2 else "winograd4") in kernel


@each_isa
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(1, 15, 13, 67, 70), (2, 23, 42, 32, 24), (3, 7, 7, 64, 40)])
def test_three_by_three_on_ragged_tiles(isa, threads, shape, rng):
    x = rng.integers(0, 256, shape[:4], np.uint8)
    weights = gaussian_bytes(rng, (shape[4], 3, 3, shape[3]))
    backend = CpuBackend(threads, isa)
    checked_kernel(backend, conv(x, weights, input_zero_point=7))
    checked_kernel(backend, conv(np.float32(x), np.float32(weights)))


@each_isa
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (7, 2)])
@pytest.mark.parametrize(("dtype", "channels"), [(np.float32, 3), (np.uint8, 36)])
def test_borders_of_every_window(isa, size, stride, dtype, channels, rng):
    x = rng.integers(0, 256, (2, 23, 81, channels)).astype(dtype)
    weights = gaussian_bytes(rng, (70, size, size, channels))
    if dtype == np.uint8:
        checked_kernel(CpuBackend(3, isa), conv(x, weights, stride, input_zero_point=7))
    else:
        case = conv(x, weights[:20] / dtype(7), stride)
        assert "bordered" in checked_kernel(CpuBackend(3, isa), case)


@each_isa
@pytest.mark.parametrize("dilations", [(2, 2), (6, 1), (5, 12)])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_dilated_windows_skip_their_padding(isa, dilations, dtype, rng):
    x = rng.integers(0, 256, (1, 11, 14, 32)).astype(dtype)
    weights = gaussian_bytes(rng, (20, 3, 3, 32))
    case = (
        conv(x, weights, input_zero_point=7) if dtype == np.uint8 else conv(x, weights / dtype(7))
    )
    [step] = case.program.steps
    step = replace(step, window=replace(step.window, dilations=dilations, padding=dilations))
    case = replace(case, program=replace(case.program, steps=(step,)))
    kernel = checked_kernel(CpuBackend(2, isa), case)
    assert "bordered" in kernel or (dtype == np.uint8 and "vnni" not in isa)


@each_isa
@pytest.mark.parametrize("filters", [32, 80, 85])
def test_a_bordered_bias_keeps_its_place_in_the_float_stage(isa, filters, rng):
    """The kernel adds it, if it writes whole vectors and nothing comes before the bias."""
    x = rng.standard_normal((2, 7, 130, 3), np.float32)
    x[0, :3], x[1, 3, 3], x[1, 5, 9] = -1e-45, np.inf, np.nan  # the first makes sums of -0
    weights = rng.uniform(0, 0.4, (filters, 3, 3, 3)).astype(np.float32)
    bias = rng.standard_normal(filters, np.float32)
    bias[-4:] = -0.0, 0.0, -np.inf, -np.nan
    for fields in ({}, {"low": 0.0, "high": 1.0}, {"scale": np.full(filters, -3, np.float32)}):
        case = conv(x, weights, stage=FloatStage(bias=Constant.of(bias), **fields))
        assert "bordered" in checked_kernel(CpuBackend(3, isa), case)


@each_isa
@pytest.mark.parametrize("rule", Rule)
def test_the_bias_of_a_dead_channel_saturates(isa, rule, rng):
    """Quantizers write such biases, with multipliers to match."""
    edges = np.int64([2**31 - 1, 2**31 - 9999, 2**30, 2**29 + 1, 2**29, 2**29 - 1, 2**28, 7])
    bias = np.resize(np.concatenate([edges, -edges, [-(2**31)]]), 96).astype(np.int32)
    multipliers = rng.uniform(20, 120, 96) / np.maximum(np.abs(np.float64(bias)), 2**18)
    multipliers[::7] = 1 - 2.0**-24
    rescale = rescale_by(rule, multipliers)
    stage = IntegerStage(bias=Constant.of(bias), rescale=rescale, zero_point=128, low=0, high=255)
    x = rng.integers(0, 256, (1, 9, 9, 192), np.uint8)
    for case in (
        gemm(x.reshape(81, -1), gaussian_bytes(rng, (192, 96)), stage=stage),
        conv(x, gaussian_bytes(rng, (96, 3, 3, 192)), stage=stage, input_zero_point=9),
        conv(x[..., :96].copy(), gaussian_bytes(rng, (96, 3, 3, 1)), stage=stage, groups=96),
    ):
        checked_kernel(CpuBackend(1, isa), case)


@each_isa
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("addend_is_a", [False, True])
def test_a_residual_is_added_to_the_rounded_and_clamped_value(isa, dtype, addend_is_a, rng):
    addend = Constant.of(rng.integers(0, 256, (1, 40, 80), np.uint8).view(dtype))
    residual = Residual(addend, QuantizedSum(0.7, 0.3, -20.5, low=3, high=250), addend_is_a)
    halves = rescale_by(Rule.FLOAT, np.full(80, 0.5))  # every other sum is a tie
    stage = IntegerStage(rescale=halves, zero_point=101, low=20, high=200, residual=residual)
    x, weights = rng.integers(0, 9, (40, 8), np.uint8), gaussian_bytes(rng, (8, 80), spread=12)
    checked_kernel(CpuBackend(1, isa), gemm(x, weights, stage=stage))


@each_isa
@pytest.mark.parametrize("rule", [Rule.DOUBLE, Rule.SINGLE])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize(("zero_point", "low"), [(0, 0), (255, 0), (100, 0), (100, 100)])
def test_fixed_point_rules_step_at_the_right_sums(isa, rule, precision, zero_point, low, rng):
    """Each column's sums run across one step of its output, and each 64 share an exponent."""
    fractions = rng.uniform(0.5, 1, (18, 64))
    fractions[:, :24] = np.repeat([0.5, 0.75, 0.5 + 2**-24, 1 - 2**-24], 6)
    reals = np.float64(precision(fractions / 2.0 ** np.arange(18)[:, None])).ravel()
    steps = rng.integers(0, 255, (18, 64)) - zero_point
    steps[:, ::6], steps[:, 1::6], steps[:, 2::6] = -zero_point, 254 - zero_point, -1
    bias = np.int32((steps.ravel() + 0.5) / reals) - 4
    bias[63::64] = rng.choice([-1, 1], 18) * rng.integers(2**24, 2**28, 18)
    stage = IntegerStage(
        bias=Constant.of(bias),
        rescale=rescale_by(rule, reals),
        zero_point=zero_point,
        low=low,
        high=255,
    )
    x, ones = np.arange(9, dtype=np.uint8)[:, None], np.ones((1, len(reals)), np.int8)
    checked_kernel(CpuBackend(1, isa), gemm(x, ones, stage=stage))


@each_isa
@pytest.mark.parametrize("threads", [1, 3])
def test_large_weights_are_read_to_and_fro(isa, threads, rng):
    backend = CpuBackend(threads, isa)
    wide = gaussian_bytes(rng, (200, 8300))
    x = rng.integers(0, 256, (1, 8, 8, 192), np.uint8)
    for case in (
        gemm(rng.integers(0, 256, (3, 200), np.uint8), wide),
        gemm(rng.integers(0, 256, (40, 200), np.uint8), wide),
        conv(x, gaussian_bytes(rng, (270, 3, 3, 192))),
    ):
        executable, expected = backend.compile(case.program, Cache()), Expectation(case)
        for _ in range(2):
            expected.check(executable.run(case.inputs), executable.kernels)


@each_isa
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (3, 2)])
def test_an_image_of_one_column(isa, groups, stride, dilation, rng):
    x = rng.integers(0, 256, (2, 90, 1, 8), np.uint8)
    weights = gaussian_bytes(rng, (16, 5, 1, 8 // groups))
    window = Window((5, 1), (stride, 2), (dilation, 3), padding=(2 * dilation, 0))
    fields = {"window": window, "groups": groups, "input_zero_point": 9}
    checked_kernel(
        CpuBackend(1, isa), product(Conv, x, weights, (2, 90 // stride, 1, 16), **fields)
    )


@each_isa
def test_winograd_gives_way_when_memory_is_tight(isa, rng):
    x, weights = gaussian_bytes(rng, (1, 16, 16, 64)), gaussian_bytes(rng, (64, 3, 3, 64))
    cache = Cache(roomy=False)
    assert "winograd" not in checked_kernel(CpuBackend(1, isa), conv(x, weights), cache)
    assert sum(entry.nbytes for entry in cache.values()) <= 1.3 * weights.nbytes


@needs_avx2
@pytest.mark.parametrize("rows", [1, 3, 7, 13, 24, 33, 65, 131, 150, 200])
def test_split_is_exact_on_the_inputs_that_would_saturate(rows, rng):
    weights = gaussian_bytes(rng, (1203, 53), spread=20)
    # Lists of outliers too long for 16 bits, and weights that must lose 64 twice.
    weights[::4, 3], weights[1::8, 3], weights[:200, 50], weights[:, 51] = 127, 127, -128, 32
    x = np.where(weights.T > 0, 255, 0).astype(np.uint8)
    x = np.concatenate([x[[3, 50, 51]], ~x[[3, 50]], x, ~x, rng.integers(0, 256, x.shape, x.dtype)])
    x = np.resize(x, (rows, len(weights)))
    method = "split4" if rows >= 128 else "split2"
    assert method in checked_kernel(CpuBackend(1, "avx2"), gemm(x, weights))


@needs_avx2
def test_split_needs_few_outliers(rng):
    backend, x = CpuBackend(1, "avx2"), rng.integers(0, 256, (64, 256), np.uint8)
    gaussian, uniform = gaussian_bytes(rng, (256, 72)), rng.integers(-128, 128, (256, 72), np.int8)
    assert "split" in checked_kernel(backend, gemm(x, gaussian))
    assert "split" not in checked_kernel(backend, gemm(x, uniform))


@each_isa
@pytest.mark.parametrize("spread", [10, 40, 50, 100])
@pytest.mark.parametrize("depth", [64, 1024])
def test_one_small_packing_serves_every_request(isa, spread, depth, rng):
    backend, cache, weights = CpuBackend(1, isa), Cache(), gaussian_bytes(rng, (depth, 64), spread)
    for rows, dtype in [(1, np.uint8), (130, np.int8)]:
        x = rng.integers(0, 128, (rows, depth), dtype)
        checked_kernel(backend, gemm(x, weights, input_zero_point=rows), cache)
    (prepared,) = cache.values()
    assert prepared.nbytes <= 1.3 * weights.nbytes


@each_isa
def test_float_bits_depend_on_neither_batch_nor_threads(isa, rng):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    images = normal(5, 12, 12, 32)
    for build, x, weights, options in [
        (gemm, normal(70, 1100), normal(1100, 83), {}),
        (gemm, normal(70, 1700), normal(1700, 48), {}),  # whole, it goes in parts of its depth
        (conv, images, normal(40, 3, 3, 32), {}),
        (conv, images, normal(40, 3, 3, 32), {"stride": 2}),
        (conv, images, normal(32, 5, 5, 1), {"groups": 32}),
    ]:
        whole = run(CpuBackend(1, isa), build(x, weights, **options))
        whole = whole.reshape(len(x), -1)
        for threads, part in [(1, slice(2, 3)), (3, slice(1, 3)), (3, slice(None))]:
            got = run(CpuBackend(threads, isa), build(x[part], weights, **options))
            assert got.tobytes() == whole[part].tobytes()


@pytest.mark.parametrize("widths", [(64, 64), (1, 3, 7, 20, 33, 100), (900, 5), (20_000, 17_000)])
def test_concat_of_more_than_the_caches_hold(widths, rng):
    rows = (16 << 20) // sum(widths) + 2
    x = [np.frombuffer(rng.bytes(rows * width), np.uint8).reshape(rows, width) for width in widths]
    table = rng.permutation(256).astype(np.uint8)
    inputs = tuple(Buffer(UINT8, part.shape) for part in x)
    output = Buffer(UINT8, (rows, sum(widths)))
    step = Concat(inputs=inputs, tables=(None, table) * (len(x) // 2), output=output)
    expected = np.hstack([table[part] if i % 2 else part for i, part in enumerate(x)])
    for isa in available_isas():
        executable = CpuBackend(3, isa).compile(Program(inputs, (output,), (step,)), Cache())
        assert np.array_equal(executable.run(x)[0], expected), isa
