"""The floor for gRPC: `ModelInfer` on our kernel, with no checks at all, on grpcio's two servers.

python -m benchmarks.peers.bare_grpc WEIGHTS.npy asyncio|threads GRPC_PORT READY_PORT
"""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import uvloop
from prometheus_client import start_http_server
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from gemmserve import Engine, TensorInfo

HOST = "127.0.0.1"


def main(file: str, style: str, port: str, ready_port: str) -> None:
    weights = np.load(file)
    row = TensorInfo((1, len(weights)))
    function = Engine(threads=1, devices="cpu").configure("gemm", a=row, b=weights)

    def infer(request: Any, context: object) -> Any:
        a = np.frombuffer(request.raw_input_contents[0], np.float32).reshape(1, -1)
        product, answer = function.run(a=a).data, ModelInferResponse(model_name=request.model_name)
        answer.outputs.add(name="y", datatype="FP32", shape=product.shape)
        answer.raw_output_contents.append(product.tobytes())
        return answer

    async def infer_on_the_loop(request: Any, context: object) -> Any:
        return infer(request, context)

    def bind(server: Any, function: Any) -> Any:
        handler = grpc.unary_unary_rpc_method_handler(
            function, ModelInferRequest.FromString, ModelInferResponse.SerializeToString
        )
        service = "inference.GRPCInferenceService", {"ModelInfer": handler}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*service)])
        server.add_insecure_port(f"{HOST}:{port}")
        start_http_server(int(ready_port), HOST)  # which answers the harness's probe
        return server

    async def serve() -> None:
        await (server := bind(grpc.aio.server(), infer_on_the_loop)).start()
        await server.wait_for_termination()

    if style == "asyncio":
        uvloop.run(serve())
    else:
        (server := bind(grpc.server(ThreadPoolExecutor(1)), infer)).start()
        server.wait_for_termination()


if __name__ == "__main__":
    main(*sys.argv[1:])
