"""Dynamic quantization, 16-bit activations, blocks, and weights of few bits."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from gemmserve import GemmserveError
from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.engine.importers.networks import (
    Net,
    images,
    onnx_runtime,
    quantized_model,
    refusal,
    run,
)
from tests.engine.jobs import job_for, occupy, submit
from tests.serving import RATES, engine_with, wait_until

CONTRIB = {"domain": "com.microsoft"}


def quantize_dynamically(net, x):
    levels = net.DynamicQuantizeLinear(x)
    net.nodes[-1].output.extend(parameters := [f"{levels} scale", f"{levels} zero"])
    return levels, *parameters


def weights(net, *shape, dtype=np.int8):
    """With their scales and zero points. ONNX Runtime's sums could saturate at full range."""
    middle = 128 * (dtype == np.uint8)
    levels, zero = (
        (net.random.integers(-n, n, s) + middle) for n, s in ((60, shape), (3, shape[-1]))
    )
    scale = net.random.uniform(0.01, 0.02, shape[-1]).astype(np.float32)
    return levels.astype(dtype), scale, zero.astype(dtype)


def scaled(net, sums, *scales):
    return net.Mul(net.Cast(sums, to=TensorProto.FLOAT), net.Mul(*scales))


def spelt_out(net, dtype=np.int8):
    (a, scale, zero), (b, b_scale, b_zero) = (
        quantize_dynamically(net, "x"),
        weights(net, 24, 10, dtype=dtype),
    )
    net.Add(scaled(net, net.MatMulInteger(a, b, zero, b_zero), scale, b_scale), net.normal(10))


def unsigned(net):
    spelt_out(net, np.uint8)


def fused(net):
    net.DynamicQuantizeMatMul("x", *weights(net, 24, 10), net.normal(10), **CONTRIB)


def half_fused(net):
    (a, scale, zero), (b, b_scale, b_zero) = quantize_dynamically(net, "x"), weights(net, 24, 10)
    net.MatMulIntegerToFloat(a, b, scale, b_scale, zero, b_zero, **CONTRIB)


def of_two_activations(net):
    a, scale, zero = quantize_dynamically(net, "x")
    b, b_scale, b_zero = quantize_dynamically(net, net.Transpose(net.Neg("x"), perm=[0, 1, 3, 2]))
    scaled(net, net.MatMulInteger(a, b, zero, b_zero), scale, b_scale)


def convolution(net):
    a, scale, zero = quantize_dynamically(net, "x")
    b = net.random.integers(0, 256, (6, 1, 3, 2), np.uint8)
    window = {"group": 2, "pads": [1, 0, 2, 3], "strides": [1, 2], "dilations": [1, 3]}
    scaled(net, net.ConvInteger(a, b, zero, np.uint8(120), **window), scale, np.float32(0.01))


def round_trip(net):
    _, *parameters = quantize_dynamically(net, "x")
    net.DequantizeLinear(net.QuantizeLinear(net.Add("x", "x"), *parameters), *parameters)


def dynamic(build):
    build(net := Net(("batch", 2, 5, 24)))
    return net.bytes()


def rows(count):
    """Each has another range, so a scale that took in a neighbour would show."""
    spreads = np.arange(1, count + 1, dtype=np.float32).reshape(-1, 1, 1, 1)
    return (Net().normal(count, 2, 5, 24) + 0.5) * spreads


@pytest.mark.parametrize(
    "build", [spelt_out, unsigned, fused, half_fused, of_two_activations, convolution, round_trip]
)
def test_dynamic_forms_agree_with_onnx_runtime(engine, build):
    for x in (rows(3), -abs(rows(3)), rows(3) * 0):
        [expected] = onnx_runtime(dynamic(build), {"x": x}, optimize=False)
        assert_allclose(run(engine, dynamic(build), x), expected, rtol=1e-6, atol=2e-6)
    assert not engine.models.describe("model").batched


@pytest.mark.parametrize("build", [spelt_out, convolution])
def test_dynamic_bytes_are_the_same_everywhere(each_engine, build):
    [expected] = onnx_runtime(dynamic(build), {"x": rows(3)}, optimize=False)
    assert_array_equal(run(each_engine, dynamic(build), rows(3)), expected, strict=True)


@pytest.mark.parametrize("build", [spelt_out, fused])
def test_a_vector_can_be_quantized_dynamically(engine, build):
    build(net := Net((24,)))
    [expected] = onnx_runtime(net.bytes(), {"x": (x := net.normal(24))}, optimize=False)
    assert_allclose(run(engine, net.bytes(), x), expected, rtol=1e-6, atol=2e-6, strict=True)


def test_the_product_takes_in_its_scales_and_bias(engine):
    engine.models.put("model", dynamic(spelt_out))
    assert engine.models.describe("model").steps[-1].step == "Gemm"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_range_must_be_finite(engine, value):
    (x := rows(2))[1, 1, 2, 3] = value
    with pytest.raises(GemmserveError, match="NaN") as caught:
        run(engine, dynamic(fused), x)
    assert caught.value.field == "inputs.x"


class TestAScaleSpansOneRequest:
    @pytest.fixture
    def device(self):
        return ScriptedDevice(CpuBackend(threads=1), slots=1)

    def queued(self, device, requests):
        """Checks each one's answer, and returns the rows of the device's runs."""
        with engine_with(device) as engine:
            engine.models.put("model", model := dynamic(spelt_out))
            occupy(engine, device)
            jobs = [submit(engine, "infer", model="model", inputs={"x": x}) for x in requests]
            device.script.gate.set()
            for job, x in zip(jobs, requests, strict=True):
                wait_until(lambda job=job: job.done)
                [expected] = onnx_runtime(model, {"x": x}, optimize=False)
                assert_array_equal(job.results()["y"].data, expected)
        return [shape[0] for shape in device.script.runs[1:]]

    def test_waiting_requests_are_not_joined(self, device):
        assert self.queued(device, np.split(rows(3), 3)) == [1, 1, 1]

    def test_a_long_job_is_not_sliced(self, device):
        device.rates = replace(RATES, integer=1e4, floating=1e4, memory=1e4)
        assert self.queued(device, [rows(8)]) == [8]

    def test_no_size_runs_on_a_larger_program(self, engine):
        for count in (9, 4, 3, 2):
            [expected] = onnx_runtime(dynamic(spelt_out), {"x": rows(count)}, optimize=False)
            assert_array_equal(run(engine, dynamic(spelt_out), rows(count)), expected)
            plan = job_for(engine, "infer", model="model", inputs={"x": rows(count)}).plan
            assert plan.program.inputs[0].shape[0] == count and not plan.program.extents


@pytest.mark.parametrize("kind", ["QUInt16", "QInt16"])
def test_activations_of_16_bits(engine, kind):
    model, x = quantized_model("resnet", "QDQ", kind, UseQDQContribOps=True), images()
    [expected] = onnx_runtime(model, {"x": x}, optimize=False)
    assert_allclose(run(engine, model, x), expected, atol=2e-4 * np.ptp(expected))
    assert engine.models.describe("model").batched


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(("shape", "block"), [((), 0), ((7,), 0), ((2, 3, 3), 3)])
def test_levels_by_tensor_axis_and_block(engine, dtype, shape, block):
    net, limits = Net((3, 7, 2), opset=21), np.iinfo(dtype)
    scale = net.random.uniform(2, 4, shape).astype(np.float32) / np.float32(limits.max)
    zero = net.random.integers(limits.min // 2, limits.max // 2, shape).astype(dtype)
    levels = net.QuantizeLinear(net.Transpose("x"), scale, zero, block_size=block)
    net.DequantizeLinear(levels, scale, zero, block_size=block)
    x = net.normal(3, 7, 2, deviation=3)
    assert_array_equal(run(engine, model := net.bytes(), x), onnx_runtime(model, {"x": x})[0])
    assert engine.infer("model", {"x": x}, outputs=levels)[levels].data.dtype == dtype


@pytest.mark.parametrize("kind", ["INT4", "UINT4"])
def test_weights_of_4_bits_by_blocks(engine, kind):
    net = Net(("batch", 20), opset=21)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    levels, zero = (net.random.integers(-8, 8, (n, 6)).astype(dtype) for n in (20, 3))
    net.MatMul("x", net.DequantizeLinear(levels, net.normal(3, 6), zero, axis=0, block_size=8))
    x = net.normal(3, 20)
    [expected] = onnx_runtime(net.bytes(), {"x": x}, optimize=False)
    assert_allclose(run(engine, net.bytes(), x), expected, rtol=1e-5, atol=1e-4)
    net.QuantizeLinear("x", np.float32(1), np.zeros((), dtype))
    assert "int4" in refusal(engine, net, "unsupported")


def test_qlinear_where(engine):
    net = Net(("batch", 24), np.uint8)
    first, second, result = ((np.float32(scale), np.uint8(100)) for scale in (0.1, 0.23, 0.17))
    mask, other = net.Less("x", np.uint8(99)), np.arange(24, dtype=np.uint8) * 9
    net.QLinearWhere(mask, "x", *first, other, *second, *result, **CONTRIB)
    model, x = net.bytes(dtype=np.uint8), np.arange(240, dtype=np.uint8).reshape(10, 24)
    assert_array_equal(run(engine, model, x), onnx_runtime(model, {"x": x})[0], strict=True)


def n_bits(bits, zero_points=None, **changed):
    net, sizes = Net(("batch", 2, 40)), {"K": 40, "N": 6, "bits": bits, "block_size": 16}
    packed, zero = (
        net.random.integers(0, 256, shape, np.uint8)
        for shape in ((6, 3, 2 * bits), (6, -(-3 * bits // 8)))
    )
    zero = {None: "", "packed": zero, "floats": net.normal(6, 3)}[zero_points]
    operands = packed, net.normal(6, 3, deviation=0.1), zero, "", net.normal(6)
    net.MatMulNBits("x", *operands, **sizes | changed, **CONTRIB)
    return net.bytes()


@pytest.mark.parametrize(
    ("bits", "zero_points"), [(4, None), (4, "packed"), (4, "floats"), (8, "packed"), (2, None)]
)
def test_matmul_n_bits(engine, bits, zero_points):
    model, x = n_bits(bits, zero_points), Net().normal(3, 2, 40)
    assert_allclose(run(engine, model, x), onnx_runtime(model, {"x": x})[0], rtol=1e-4, atol=1e-4)
    assert engine.models.describe("model").batched


@pytest.mark.parametrize("changed", [{"K": 2**40}, {"N": 7}, {"block_size": 0}, {"N": -6}])
def test_packed_weights_must_fit_their_lengths(engine, changed):
    assert "length" in refusal(engine, n_bits(4, **changed), "invalid")
