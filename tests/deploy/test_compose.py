import json
import os
import shutil
from pathlib import Path

import pytest

from gemmserve.service.settings import ServerSettings
from tests.deploy.rig import DEPLOY, ROOT, compose_services, output_of

ADDED = {
    "gpu": {"gpu"},
    "monitoring": {"prometheus", "grafana"},
    "replicas": {"traefik", "replica-1", "replica-2", "replica-3"},
}


@pytest.mark.parametrize("profiles", [[], *([name] for name in ADDED), list(ADDED)], ids=str)
def test_every_profile_is_accepted(profiles):
    services = compose_services(*profiles)
    assert services.keys() == {"gemmserve"}.union(*(ADDED[name] for name in profiles))


def test_every_service_is_confined_and_has_its_files():
    services = compose_services("*").values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    for service in services:
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        binds = [volume["source"] for volume in service["volumes"] if volume["type"] == "bind"]
        assert all(Path(source).is_dir() for source in binds)
        if build := service.get("build"):
            assert Path(build["context"], build["dockerfile"]).is_file()


def test_every_variable_is_a_setting():
    for service in compose_services("*").values():
        given = {
            name.removeprefix("GEMMSERVE_").lower(): text
            for name, text in service.get("environment", {}).items()
            if name.startswith("GEMMSERVE_") and name != "GEMMSERVE_API_KEY"
        }
        assert given.keys() <= ServerSettings.model_fields.keys()
        ServerSettings(**{name: text for name, text in given.items() if text is not None})


def test_each_server_publishes_the_ports_that_it_listens_on():
    services = compose_services("gpu")
    for service in services["gemmserve"], services["gpu"]:
        grpc = int(service["environment"]["GEMMSERVE_GRPC_PORT"])
        assert {port["target"] for port in service["ports"]} == {8000, grpc}


def test_variables_are_passed_on_from_the_env_file(tmp_path):
    shutil.copy(ROOT / "compose.yaml", tmp_path)
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    given = {"GEMMSERVE_STORE": "s3://b", "GEMMSERVE_PRELOAD": "w", "AWS_REGION": "here"}
    given |= {"GEMMSERVE_API_KEY": "not-a-secret", "GEMMSERVE_ALLOWED_HOSTS": "example.com"}
    given |= {"GEMMSERVE_MODEL": "acme/one,two=acme/other", "GEMMSERVE_MAX_GRPC_SIZE": "8MiB"}
    (tmp_path / ".env").write_text("".join(f"{name}={text}\n" for name, text in given.items()))
    command = ["docker-compose", "--profile=replicas", "config", "--format=json"]
    services = json.loads(output_of(*command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}))
    for name in ("gemmserve", "replica-3"):
        assert services["services"][name]["environment"].items() >= given.items()
