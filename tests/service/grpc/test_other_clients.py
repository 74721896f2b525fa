"""KServe's clients and perf_analyzer. Each is skipped unless it has been installed by hand.

KServe asks for an older protobuf than ours, and perf_analyzer for glibc 2.38.
"""

import asyncio
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.parser import parse_model

from tests.service.text_serving import TEXTS, copy_models
from tests.serving import serving

RELU = '<ir_version: 9, opset_import: ["": 17]> g (float[N, 3] x) => (float[N, 3] y) {y = Relu(x)}'
X = np.float32([[1, -2, 3]])


@pytest.fixture(scope="module")
def served(local, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("store"), threads=1, grpc_port=0) as served:
        copy_models(local, served.client)
        served.client.models.put("relu", parse_model(RELU).SerializeToString())
        yield served


@pytest.mark.skipif(not find_spec("kserve"), reason="kserve is not installed")
@pytest.mark.parametrize("is_raw", [True, False])
def test_kserve(served, is_raw):
    if "tritonclient.grpc" in sys.modules:
        pytest.skip("KServe's messages clash with tritonclient's; run this file alone")
    import kserve

    vectors = served.client.embed("embedder", TEXTS, normalize=True)
    cases = [
        ("relu", "x", "FP32", X, np.maximum(X, 0)),
        ("embedder", "text", "BYTES", np.array(TEXTS, object), vectors),
    ]

    async def scenario():
        over_grpc = kserve.InferenceGRPCClient(
            served.grpc, channel_args=[("grpc.enable_http_proxy", 0)]
        )
        over_http = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        assert await over_grpc.is_server_live() and await over_grpc.is_server_ready()
        assert await over_grpc.is_model_ready("relu") and not await over_grpc.is_model_ready("no")
        for name, input_name, datatype, data, wanted in cases:
            tensor = kserve.InferInput(input_name, list(data.shape), datatype)
            tensor.set_data_from_numpy(data, binary_data=is_raw)
            request = kserve.InferRequest(name, [tensor], request_id="7")
            answers = [await over_http.infer(served.url, request, model_name=name)]
            answers.append(await over_grpc.infer(request))  # last, since it changes the request
            for answer in answers:
                assert answer.id == "7"
                assert_array_equal(answer.outputs[0].as_numpy(), wanted, strict=True)
        await over_grpc.close()
        await over_http.close()

    asyncio.run(scenario())


@pytest.mark.skipif(not shutil.which("perf_analyzer"), reason="perf_analyzer is not installed")
@pytest.mark.parametrize(
    "flags",
    [
        "-i grpc -m relu -b 4 --input-data zero --concurrency-range 2",
        "-i grpc -m relu -b 64 --input-data zero --grpc-compression-algorithm gzip",
        "-i grpc -m relu --async --concurrency-range 200",
        "-i grpc -m relu --async --streaming --concurrency-range 64",
        "-i grpc -m embedder -b 2 --string-data cat --concurrency-range 2",
        "-i http -m relu -b 4 --concurrency-range 2",
    ],
)
def test_perf_analyzer(served, tmp_path, flags):
    def successes():
        [counts] = served.http.get(f"/v2/models/{flags.split()[3]}/stats").json()["model_stats"]
        return counts["inference_stats"]["success"]["count"]

    target = served.grpc if "-i grpc" in flags else served.url.removeprefix("http://")
    command = ["perf_analyzer", "-u", target, "--request-count", "400", *flags.split()]
    before, variables = successes(), {**os.environ, "no_proxy": "*"}
    subprocess.run(command, check=True, cwd=tmp_path, env=variables, timeout=60)
    assert successes() - before >= 400
