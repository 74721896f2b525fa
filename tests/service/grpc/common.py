"""Small models, a server for them, and requests in tritonclient's own messages."""

from contextlib import contextmanager
from dataclasses import replace

import grpc
import numpy as np
import pytest
from onnx.parser import parse_model
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from gemmserve.kernels.cpu import CpuBackend
from tests.engine.faults import ScriptedDevice
from tests.serving import RATES, serving, wait_until

CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
X = np.float32([[1, -2, 3], [-4, 5, 0]])
ANSWER = [np.maximum(X, 0).tobytes()]
# HealthCheckResponse, as the wire has it
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"


def model(text):
    return parse_model('<ir_version: 9, opset_import: ["": 17]> g ' + text).SerializeToString()


RELU = model("(float[N, M] x) => (float[N, M] y) { y = Relu(x) }")


def request(name="relu", x=X, **fields):
    tensor = {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
    usual = {"inputs": [tensor], "raw_input_contents": [x.tobytes()]}
    return service_pb2.ModelInferRequest(model_name=name, **usual | fields)


@contextmanager
def stub_for(served, credentials=None):
    with (
        grpc.secure_channel(served.grpc, credentials, CHANNEL)
        if credentials
        else grpc.insecure_channel(served.grpc, CHANNEL)
    ) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        stub.channel = channel
        yield stub


def refusal(method, message, **options):
    """The name of the status, and the details."""
    with pytest.raises(grpc.RpcError) as raised:
        method(message, **options)
    return raised.value.code().name, raised.value.details()


@contextmanager
def scripted(store, **settings):
    """A server with RELU, its stub, and a device whose runs can be held."""
    device = ScriptedDevice(CpuBackend(threads=1), slots=1, rates=replace(RATES, overhead=0.005))
    with serving(store, [device], grpc_port=0, **settings) as served, stub_for(served) as stub:
        served.core.models.put("relu", RELU)
        yield served, stub, device.script
        wait_until(lambda: served.app.pipeline.budget.reserved == 0)


def health(stub, service="", method="Check"):
    kind = stub.channel.unary_unary if method == "Check" else stub.channel.unary_stream
    message = b"\x0a" + bytes([len(service)]) + service.encode()
    return kind(f"/grpc.health.v1.Health/{method}")(message, timeout=30)
