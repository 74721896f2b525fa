"""Small models, and requests for them in tritonclient's own messages."""

from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from onnx.parser import parse_model
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
X = np.float32([[1, -2, 3], [-4, 5, 0]])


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
