"""The classes of the messages in this folder's .proto files.

Generated Python would put them in protobuf's default pool, where tritonclient and KServe put theirs
under the same names, and would need the protobuf that generated it. So they are made here, in a
pool of their own, from descriptors. After changing a .proto file, run this in its folder:

    python -m grpc_tools.protoc -I. -odescriptors.binpb health.proto inference.proto
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.safetensors import Bytes

DESCRIPTORS = Path(__file__).with_name("descriptors.binpb")
INFERENCE, HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file:
    POOL.Add(_file)


@cache
def message_class(name: str) -> Any:
    """A name without a package is the inference protocol's."""
    full_name = name if "." in name else f"inference.{name}"
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def parse(name: str, data: Bytes) -> Any:
    try:
        return message_class(name).FromString(data)
    except DecodeError:
        raise malformed(name) from None


def serialize(name: str, /, **fields: Any) -> bytes:
    """The messages within it may be given as dictionaries."""
    data: bytes = message_class(name)(**fields).SerializeToString()
    return data


def malformed(name: str) -> GemmserveError:
    return GemmserveError(f"the message is not a valid {name}", "unreadable")
