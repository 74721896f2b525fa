"""The image that `.ci/deploy` built, run as its configuration says, on a read-only root."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gemmserve import Client
from gemmserve.kernels.cpu import available_isas
from tests.deploy.rig import IMAGE, Rig, answers, buildah, http, output_of
from tests.deploy.seaweed import BUCKET, VARIABLES
from tests.service.test_replicas import factor
from tests.sharing import scaling_model

URL = "http://127.0.0.1:8000"


class Container:
    def __init__(self, rig):
        self.rig = rig
        self.described = json.loads(buildah("inspect", "--type=image", IMAGE))
        self.config = self.described["Docker"]["config"]
        name = buildah("from", "--pull-never", IMAGE)
        rig.callback(buildah, "rm", name)
        files = Path(buildah("mount", name))
        self.root = rig.folder / "root"
        self.root.mkdir()
        output_of("mount", "--bind", "-o", "ro", files, self.root)
        rig.callback(output_of, "umount", "--recursive", "--lazy", self.root)
        [volume] = self.config["Volumes"]
        output_of("cp", "--archive", files / volume[1:], rig.folder / "volume")  # as Docker does
        output_of("mount", "--bind", rig.folder / "volume", self.root / volume[1:])
        for system in ("dev", "proc", "sys"):
            output_of("mount", "--bind", f"/{system}", self.root / system)

    def command(self, *arguments):
        user = f"--userspec={self.config['User']}"
        return ["chroot", user, self.root, "env", "-i", *self.config["Env"], *arguments]

    def is_healthy(self):
        check = self.command(*self.config["Healthcheck"]["Test"][1:])
        return subprocess.run(check, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("image")) as rig:
        yield Container(rig)


def test_it_serves_without_privileges(container):
    assert not container.is_healthy()
    command = container.command(*container.config["Entrypoint"], *container.config["Cmd"])
    server = container.rig.start("server", *command)
    container.rig.wait(lambda: answers(f"{URL}/health/ready"), process=server)
    assert container.is_healthy()
    status = Path(f"/proc/{server.pid}/status").read_text()
    assert "Uid:\t10001\t10001" in status and "CapEff:\t0000000000000000" in status
    answer = http.post(f"{URL}/gemm", json={"a": [[1, 2]], "b": [[3], [4]]})
    assert answer.json()["output"]["data"] == [[11]]
    with Client(URL) as client:
        client.models.put("triple", scaling_model(3))
        assert factor(client, "triple") == 3
    server.terminate()
    assert server.wait(30) == 0
    assert list((container.rig.folder / "volume/store/models").iterdir())
    assert subprocess.run(container.command("touch", "/tmp/file"), capture_output=True).returncode


def test_it_has_every_kernel_and_can_use_a_bucket(container, seaweed):
    variables = [f"{name}={text}" for name, text in VARIABLES.items()]
    command = container.command(*variables, "gemmserve", "serve", f"--store=s3://{BUCKET}/image")
    with Rig(container.rig.folder) as rig, Client(URL) as client:
        server = rig.start("server", *command)
        rig.wait(lambda: answers(f"{URL}/health/ready"), process=server)
        assert client.devices()["devices"][0]["paths"] == list(available_isas())
        client.weights.put("large", np.ones((2048, 2048), np.float32))
        assert (client.gemm(np.ones((1, 2048)), "large").data == 2048).all()


def test_it_gives_the_known_bytes(container):
    printed = output_of(*container.command("gemmserve", "verify"))
    assert printed.count("results are right") >= len(available_isas())


def test_the_opencl_loader_looks_for_nvidias_driver(container):
    command = container.command("LD_DEBUG=libs", "gemmserve", "devices", "--devices=cpu,opencl")
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "find library=libnvidia-opencl.so.1" in done.stderr


def test_it_is_small_and_has_no_compiler_and_no_pytorch(container):
    compilers = {"cc", "gcc", "g++", "c++", "clang", "cc1", "cc1plus", "as", "ld", "cmake"}
    files = [path for top in ("usr", "opt") for path in (container.root / top).rglob("*")]
    assert [path for path in files if path.name in compilers and path.is_file()] == []
    packages = {path.name for path in files if path.parent.name.endswith("-packages")}
    assert "gemmserve" in packages and "torch" not in packages
    size = sum(layer["size"] for layer in json.loads(container.described["Manifest"])["layers"])
    print(f"the image's layers take {size / 1e6:.0f} MB, uncompressed")
    assert 100e6 < size < 400e6
