"""Three replicas behind a real Traefik, as the profile `replicas` sets them up, on SeaweedFS."""

import queue
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from numpy.testing import assert_array_equal

from gemmserve import Client, GemmserveError, Tensor
from tests.deploy.rig import DEPLOY, ROOT, Rig, answers, compose_services, http, output_of
from tests.deploy.seaweed import BUCKET, VARIABLES
from tests.service.grpc.common import request, stub_for
from tests.service.test_replicas import factor
from tests.sharing import scaling_model

URL = "http://127.0.0.1:8080"
ADDRESSES = {f"replica-{number}": f"192.0.2.{number}" for number in (1, 2, 3)}
WEIGHTS = np.random.default_rng(0).integers(-128, 128, (512, 256), np.int8)


class Fleet:
    def __init__(self, rig):
        self.rig = rig
        store = {"GEMMSERVE_STORE": f"s3://{BUCKET}/fleet", **VARIABLES}
        self._services = compose_services("replicas", **store)
        self.processes = {}
        rig.resolve({name: [address] for name, address in ADDRESSES.items()})
        for name in ADDRESSES:
            self.start(name)
        rig.start("traefik", "traefik", cwd=DEPLOY / "traefik")
        rig.wait(lambda: answers(f"{URL}/health/ready"))
        output_of(*self._services["traefik"]["healthcheck"]["test"][1:], cwd=DEPLOY / "traefik")

    def start(self, name, **more):
        given = self._services[name]["environment"]
        env = {key: text for key, text in given.items() if text is not None}
        assert env["AWS_ENDPOINT_URL"] and env["AWS_ACCESS_KEY_ID"]
        self.processes[name] = self.rig.serve(name, ADDRESSES[name], env | more)

    def served(self, name):
        lines = http.get(f"http://{ADDRESSES[name]}:8000/metrics").text
        prefix = 'gemmserve_requests_total{code="200"'
        return sum(float(n.split()[-1]) for n in lines.splitlines() if n.startswith(prefix))

    def wait_for_traffic(self, *names):
        goals = {name: self.served(name) + 100 for name in names}
        self.rig.wait(lambda: all(self.served(name) > goal for name, goal in goals.items()))


@pytest.fixture(scope="module")
def fleet(seaweed, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("fleet")) as rig, Client(URL) as client:
        fleet = Fleet(rig)
        client.weights.put("layer", {"w": Tensor(WEIGHTS)})
        client.models.put("triple", scaling_model(3))
        yield fleet


@contextmanager
def load(*jobs):
    """Repeats each job on a thread of its own. Any error, or any wrong answer, fails the test."""
    stop, counts, slowest = threading.Event(), Counter(), [0.0] * len(jobs)

    def repeat(index, job):
        random = np.random.default_rng(index)
        with Client(URL) as client:
            while not stop.is_set():
                start = time.monotonic()
                job(client, random)
                slowest[index] = max(slowest[index], time.monotonic() - start)
                counts[index] += 1

    with ThreadPoolExecutor(len(jobs)) as threads:
        results = threads.map(repeat, range(len(jobs)), jobs)
        try:
            yield
        finally:
            stop.set()
            list(results)
    print(f"{counts.total()} rounds, none failed or wrong; the slowest took {max(slowest):.2f} s")


def multiply(client, random):
    a = random.integers(0, 256, (random.integers(1, 9), 512), np.uint8)
    assert_array_equal(client.gemm(a, "layer/w").data, a.astype(float) @ WEIGHTS)


def infer(client, random):
    assert factor(client, "triple") == 3


def replace(client, random):
    """Each of these requests may reach another replica."""
    number = int(random.integers(1 << 20))
    digest = client.weights.put("changing", [[number]])
    assert client.gemm([[1]], f"changing@{digest}").data == number
    client.weights.put(f"new{number}", {"a/b": [[number]]})
    assert client.weights.get(f"new{number}/a/b").data == number
    client.weights.delete(f"new{number}")


def test_a_kill_and_rolling_restarts_lose_no_request(fleet):
    with load(*[multiply] * 4, infer, replace):
        fleet.wait_for_traffic(*ADDRESSES)
        for name, process in list(fleet.processes.items()):
            if name == "replica-1":
                process.kill()
                process.wait()
            else:
                process.terminate()
                assert process.wait(60) == 0
            fleet.wait_for_traffic(*(ADDRESSES.keys() - {name}))
            fleet.start(name, GEMMSERVE_PRELOAD="layer,triple")
            fleet.wait_for_traffic(name)


def test_grpc_passes_the_proxy_and_reaches_every_replica(fleet):
    def counts():
        return [fleet.served(name) for name in ADDRESSES]

    message, wanted = request("triple", np.float32([[2]])), [np.float32(6).tobytes()]
    with stub_for(SimpleNamespace(grpc=URL.removeprefix("http://"))) as stub:
        before = counts()

        def all_have_answered():
            assert stub.ModelInfer(message).raw_output_contents == wanted
            return all(np.greater(counts(), before))

        fleet.rig.wait(all_have_answered)
        sent = queue.Queue()
        answers = stub.ModelStreamInfer(iter(sent.get, None), timeout=30)
        for _ in range(3):
            sent.put(message)
            assert next(answers).infer_response.raw_output_contents == wanted
        sent.put(None)
        assert list(answers) == []


def test_the_documented_rate_limit_refuses_a_flood_and_a_client_gets_through(fleet, rig):
    snippet = (ROOT / "docs/operations.md").read_text().split("```yaml")[1].partition("```")[0]
    limits = yaml.safe_load(snippet)
    routes = yaml.safe_load((DEPLOY / "traefik/routes.yaml").read_text())
    routes["http"]["middlewares"] |= limits
    for router in routes["http"]["routers"].values():
        router["middlewares"][:0] = limits
    (rig.folder / "routes.yaml").write_text(yaml.safe_dump(routes))
    settings = (DEPLOY / "traefik/traefik.yaml").read_text()
    (rig.folder / "traefik.yaml").write_text(settings.replace(":808", ":809"))
    url, proxy = "http://127.0.0.1:8090", rig.start("traefik", "traefik", cwd=rig.folder)
    rig.wait(lambda: answers(f"{url}/health/ready"), process=proxy)

    with Client(url) as client:
        assert any(http.get(f"{url}/health/live").status_code == 429 for _ in range(5000))
        assert factor(client, "triple") == 3


def test_the_fleet_serves_through_an_outage_of_the_store(fleet, seaweed):
    with load(multiply, multiply, infer), Client(URL) as client:
        fleet.wait_for_traffic(*ADDRESSES)
        with seaweed.killed():
            assert http.put(f"{URL}/weights/layer", json=[[1]]).status_code == 503
            fleet.wait_for_traffic(*ADDRESSES)

        def stores():
            try:
                return client.weights.put("after", [[1]])
            except GemmserveError as error:
                assert error.code == "store_down"  # noqa: PT017

        fleet.rig.wait(stores)
