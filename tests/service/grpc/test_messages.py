"""Our messages are those of the .proto files and of the protocol, and are cut safely."""

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_tools import protoc
from tritonclient.grpc import service_pb2

from gemmserve import GemmserveError, ModelInfo
from gemmserve.engine.graph.graph import TensorSpec
from gemmserve.engine.tensors.dtypes import EDGE_TYPES
from gemmserve.service.grpc import tensors
from gemmserve.service.grpc.messages import DESCRIPTORS, POOL, message_class, serialize
from gemmserve.service.pipeline.inference_models import configuration
from gemmserve.service.wire.inference_protocol import BYTES
from tests.service.grpc.common import request


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    folder, made = DESCRIPTORS.parent.resolve(), tmp_path / "made"
    assert not protoc.main(
        ["protoc", f"-I{folder}", f"-o{made}", "health.proto", "inference.proto"]
    )
    read = descriptor_pb2.FileDescriptorSet.FromString
    assert read(made.read_bytes()) == read(DESCRIPTORS.read_bytes()), "see messages.py"


def test_every_field_is_as_tritonclient_has_it_in_the_default_pool():
    def facts(field):
        inner = field.message_type or field.enum_type
        return field.number, field.type, field.is_repeated, inner and inner.full_name

    assert message_class("ModelInferRequest") is not service_pb2.ModelInferRequest
    ours = [*POOL.FindFileByName("inference.proto").message_types_by_name.values()]
    for message in ours:
        ours += message.nested_types
        theirs = descriptor_pool.Default().FindMessageTypeByName(message.full_name).fields_by_name
        for field in message.fields:
            assert facts(field) == facts(theirs[field.name]), field.full_name
            for value in field.enum_type.values if field.enum_type else ():
                assert (
                    theirs[field.name].enum_type.values_by_name[value.name].number == value.number
                )


def test_large_contents_stay_where_they_lie_among_fields_of_any_kind():
    x = np.arange(1 << 17).astype(np.uint8)
    unknown = b"\x78\x96\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + b"\xfa\x7f\x01a"
    data = unknown + request(x=x).SerializeToString() + unknown + b"\x1a\x02id"
    parts = tensors.cut(data)
    read = tensors.read_request(tensors.read_head(parts.head), parts)
    assert read.id == "id" and np.array_equal(read.inputs["x"], x)
    assert np.shares_memory(read.inputs["x"], np.frombuffer(data, np.uint8))


@pytest.mark.parametrize(
    ("tail", "code"),
    [
        (b"\x3a", "unreadable"),
        (b"\x3a\x05abc", "unreadable"),
        (b"\x3a" + b"\xff" * 11, "unreadable"),
        (b"\x7b", "unreadable"),
        (b"\x1a\x01\xff", "unreadable"),
        (b"\x3a\x00" * 5000, "too_large"),
    ],
    ids=range(6),
)
def test_a_damaged_message_is_refused(tail, code):
    data = request(x=np.zeros(1 << 17, np.uint8)).SerializeToString() + tail
    with pytest.raises(GemmserveError) as raised:
        tensors.read_head(tensors.cut(data).head)
    assert raised.value.code == code


@pytest.mark.parametrize("dtype", [*EDGE_TYPES, BYTES], ids=str)
def test_every_kind_of_input_can_be_described(dtype):
    specs = {"x": TensorSpec(dtype, (-1, 2)), "state": TensorSpec(dtype, (-1, 2), optional=True)}
    described = configuration(ModelInfo("m", "", specs, {"y": specs["x"]}, batched=True))
    data = serialize("ModelConfigResponse", config=described)
    config = service_pb2.ModelConfigResponse.FromString(data).config
    assert [one.optional for one in config.input] == [False, True] and config.output[0].data_type
