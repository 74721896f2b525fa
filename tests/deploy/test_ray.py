"""deploy/ray/serve.yaml on a local Ray cluster, with SeaweedFS as its store."""

from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gemmserve import Client, Tensor
from tests.deploy.rig import BIN, DEPLOY, Rig, answers, http
from tests.deploy.seaweed import VARIABLES
from tests.service.test_replicas import factor
from tests.sharing import scaling_model

URL = "http://127.0.0.1:8000"
LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on loopback


@pytest.fixture(scope="module")
def cluster(seaweed, tmp_path_factory):
    with Rig(folder := tmp_path_factory.mktemp("ray")) as rig:
        # Without this file Ray asks the clouds' metadata services where it is, reporting or not.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        sessions = rig.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))  # a short path
        env = VARIABLES | LOCAL | {"GEMMSERVE_DEVICES": "cpu", "RAY_TMPDIR": sessions}
        flags = ["--num-cpus=2", "--include-dashboard=false", "--object-store-memory=200000000"]
        assert rig.start("token", BIN / "ray", "get-auth-token", "--generate", env=env).wait() == 0
        head = rig.start("head", BIN / "ray", "start", "--head", "--block", *flags, env=env)
        rig.wait(lambda: "Ray runtime started" in rig.log("head").read_text(), process=head)
        command = ["run", "--address=127.0.0.1:6379", DEPLOY / "ray/serve.yaml"]
        serve = rig.start("serve", BIN / "serve", *command, env=env)
        rig.wait(lambda: answers(f"{URL}/health/ready"), process=serve)
        yield rig
        serve.kill()
        head.terminate()  # which ends the cluster's other processes
        head.wait(60)


def ask(method, path, fields):
    """The replica that answered, and its answer."""
    # Offered an id that it cannot use, a replica makes one that starts with a mark of its own.
    headers = {"X-Request-Id": "no good"}
    answer = http.request(method, URL + path, json=fields, headers=headers)
    assert answer.status_code == 200, answer.text
    [id] = set(answer.headers.get_list("x-request-id")) - {"no good"}
    return id.partition("-")[0], answer.json()


def test_either_replica_uses_what_either_stored(cluster):
    routes, numbers = set(), iter(range(10_000))

    def has_taken_every_route():
        number = next(numbers)
        writer, _ = ask("PUT", f"/weights/w{number}", [[number]])
        reader, answer = ask("POST", "/gemm", {"a": [[2]], "b": f"w{number}"})
        assert answer["output"]["data"] == [[2 * number]]
        routes.add((writer, reader))
        return len(routes) == 4

    cluster.wait(has_taken_every_route)
    assert len({writer for writer, _ in routes}) == 2


def test_the_client_works_through_the_proxy(cluster):
    random = np.random.default_rng(0)
    weights = random.integers(-128, 128, (4096, 3000), np.int8)
    inputs = random.integers(0, 256, (32, 2, 4096), np.uint8)
    with Client(URL, retries=0) as client, ThreadPoolExecutor(8) as threads:
        assert client.devices()["devices"][0]["threads"] == 1
        client.weights.put("large", {"w": Tensor(weights)})
        got = list(threads.map(lambda a: client.gemm(a, "large/w").data, inputs))
        assert_array_equal(got, inputs.astype(float) @ weights.astype(float))
        assert_array_equal(client.weights.get("large/w").data, weights)
        client.models.put("triple", scaling_model(3))
        assert factor(client, "triple") == 3
