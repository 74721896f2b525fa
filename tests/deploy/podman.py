"""Podman as a container engine of the tests' own, and Compose's client pointed at its socket."""

import json
import os
import resource
import shutil

from tests.deploy.rig import DEPLOY, ROOT, buildah, output_of

# Containers get no higher limits than the tests have. crun cannot use hybrid control groups.
SETTINGS = """
[containers]
cgroups = "no-conmon"
default_ulimits = ["nofile={files}:{files}", "nproc={processes}:{processes}"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
tmp_dir = "{folder}/state"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""
STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "/run/storage"
"""


class Podman:
    def __init__(self, rig):
        self.rig, folder = rig, rig.folder
        for path in "/run", "/dev/shm":  # where it keeps locks, in this mount namespace only
            output_of("mount", "-t", "tmpfs", "tmpfs", path)
            rig.callback(output_of, "umount", "--recursive", "--lazy", path)
        files, processes = (
            resource.getrlimit(one)[1] for one in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC)
        )
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        for variable, text in ("CONTAINERS_CONF", SETTINGS), ("CONTAINERS_STORAGE_CONF", STORAGE):
            path = folder / variable.lower()
            path.write_text(text.format(folder=folder, files=files, processes=processes))
            self._env[variable] = str(path)

        socket = folder / "engine.sock"
        self._host = f"unix://{socket}"
        command = "podman", "system", "service", "--time=0", self._host
        rig.wait(socket.exists, process=rig.start("podman", *command, env=self._env))
        self._project = folder / "project"  # a copy, so that no .env of the checkout counts
        shutil.copytree(DEPLOY, self._project / "deploy")
        shutil.copy(ROOT / "compose.yaml", self._project)
        shutil.copy(ROOT / "Dockerfile", self._project)

    def podman(self, *arguments):
        return output_of("podman", *arguments, env=self._env)

    def load(self, image, name):
        archive = self.rig.folder / "image.tar"
        buildah("push", "--quiet", image, f"docker-archive:{archive}:{name}")
        self.podman("load", "--input", archive)
        archive.unlink()

    def compose(self, *arguments, **variables):
        command = "docker-compose", f"--host={self._host}", *arguments
        return output_of(*command, cwd=self._project, env=self._env | variables, timeout=120)

    def inspect(self, container):
        return json.loads(self.podman("container", "inspect", container))[0]
