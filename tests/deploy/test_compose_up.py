"""The README's walk with `docker compose up`, in real containers of the image that was built."""

import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from grpc import RpcError
from openai import AuthenticationError, OpenAI

from gemmserve import Client, Engine
from tests.deploy.podman import Podman
from tests.deploy.rig import BIN, IMAGE, Rig, answers, buildah, compose_services, output_of
from tests.hub import fake_hub
from tests.service.grpc.common import request, stub_for
from tests.sharing import scaling_model
from tests.text_models import text_model

URL, HUB = "http://127.0.0.1:8000", "192.0.2.20"
CONTAINER, TEXTS = "gemmserve-gemmserve-1", ["a cat", "a dog"]


def built(service):
    """What Compose calls a service's image. It builds none that exists."""
    return f"docker.io/library/gemmserve-{service}:latest"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("engine")) as rig:
        podman = Podman(rig)
        podman.load(IMAGE, built("gemmserve"))
        yield podman


@pytest.fixture
def podman(loaded):
    yield loaded
    loaded.compose("--profile=*", "down", "--volumes")


def wait_until_healthy(podman, container=CONTAINER):
    def is_healthy():
        with suppress(AssertionError):  # Podman leaves the timing of checks to systemd
            podman.podman("healthcheck", "run", container)
        found = podman.inspect(container)
        assert found["State"]["Running"] and not found["RestartCount"], podman.compose("logs")
        return found["State"]["Health"]["Log"][-1]["ExitCode"] == 0

    podman.rig.wait(is_healthy)


def embed(model, key="none"):
    with OpenAI(base_url=f"{URL}/v1", api_key=key, max_retries=0) as client:
        return [one.embedding for one in client.embeddings.create(model=model, input=TEXTS).data]


def tripled(number, target="127.0.0.1:50051"):
    with stub_for(SimpleNamespace(grpc=target)) as stub:
        answer = stub.ModelInfer(request("triple", np.float32([[number]])), timeout=30)
    return np.frombuffer(answer.raw_output_contents[0], np.float32).item()


def test_up_serves_and_the_store_outlives_the_container(podman, tmp_path):
    folder = text_model(tmp_path / "hub/tiny")
    with Engine(devices="cpu") as engine:
        engine.models.put("tiny", folder)
        wanted = engine.embed("tiny", TEXTS).tolist()
    output_of("ip", "address", "replace", f"{HUB}/32", "dev", "lo")
    with fake_hub(folder.parent, HUB) as hub:
        variables = {"GEMMSERVE_MODEL": "us/tiny", "HF_ENDPOINT": f"http://{HUB}:{hub.server_port}"}
        podman.compose("up", "--detach", **variables)
        wait_until_healthy(podman)
    assert embed("tiny") == wanted

    (tmp_path / "triple.onnx").write_bytes(scaling_model(3))
    output_of(BIN / "gemmserve", "push", "triple", tmp_path / "triple.onnx", f"--url={URL}")
    assert tripled(2) == 6

    podman.compose("restart", **variables)
    wait_until_healthy(podman)
    assert (embed("tiny"), tripled(3)) == (wanted, 9)

    podman.compose("stop")
    assert podman.inspect(CONTAINER)["State"]["ExitCode"] == 0
    podman.compose("down")
    assert not podman.podman("ps", "--all", "--quiet")
    podman.compose("up", "--detach", **variables)  # and the hub has gone
    wait_until_healthy(podman)
    assert (embed("tiny"), tripled(4)) == (wanted, 12)
    assert "triple" in podman.compose("exec", "-T", "gemmserve", "gemmserve", "list")


def test_the_container_is_confined_and_takes_a_key(podman):
    podman.compose("up", "--detach", GEMMSERVE_API_KEY="not-a-secret")
    wait_until_healthy(podman)
    described = podman.inspect(CONTAINER)
    status = Path(f"/proc/{described['State']['Pid']}/status").read_text()
    assert "Uid:\t10001" in status and "CapBnd:\t0000000000000000" in status
    assert "NoNewPrivs:\t1" in status and described["HostConfig"]["ReadonlyRootfs"]
    with pytest.raises(AuthenticationError):
        embed("tiny")
    with Client(URL, api_key="not-a-secret") as client:
        assert client.gemm([[1, 2]], [[3], [4]]).data == 11


def test_the_replicas_share_the_store_behind_traefik(podman):
    services = compose_services("replicas")
    container = buildah("from", "--pull-never", "localhost/base")  # for Traefik's own image
    buildah("copy", container, shutil.which("traefik"), "/usr/bin/traefik")
    buildah("config", '--entrypoint=["traefik"]', container)
    buildah("commit", "--quiet", "--rm", container, "localhost/traefik")
    podman.load("localhost/traefik", services["traefik"]["image"])
    for name in services["traefik"]["depends_on"]:
        podman.podman("tag", built("gemmserve"), built(name))

    podman.compose("--profile=replicas", "up", "--detach")
    for name in services:
        wait_until_healthy(podman, f"gemmserve-{name}-1")
    with Client(URL) as client:
        client.models.put("triple", scaling_model(3))
    podman.rig.wait(lambda: answers("http://127.0.0.1:8080/health/ready"))
    with Client("http://127.0.0.1:8080") as client:
        assert client.models.list() == ["triple"]

    def grpc_passes():  # Traefik checks the health of those ports apart
        with suppress(RpcError):
            return tripled(2, "127.0.0.1:8080") == 6

    podman.rig.wait(grpc_passes)
