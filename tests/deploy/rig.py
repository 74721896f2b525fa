"""Real servers for the tests of deploy/. `.ci/deploy` installs them and isolates the network."""

import json
import os
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
BIN = Path(sys.executable).parent
IMAGE = "localhost/gemmserve"  # which `.ci/deploy` builds

# It keeps no connection, since the servers come and go.
http = httpx2.Client(
    trust_env=False, verify=False, timeout=30, limits=httpx2.Limits(max_keepalive_connections=0)
)


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def buildah(*arguments):
    work = os.environ["DEPLOY_WORK"]
    return output_of(
        "buildah", f"--root={work}/images", f"--runroot={work}/run", *arguments
    ).strip()


def compose_services(*profiles, **variables):
    flags = [f"--profile={profile}" for profile in profiles]
    command = ["docker-compose", f"--env-file={os.devnull}", *flags, "config", "--format=json"]
    text = output_of(*command, cwd=ROOT, env={"PATH": os.environ["PATH"], **variables})
    return json.loads(text)["services"]


def answers(url, **options):
    with suppress(httpx2.TransportError):
        return http.get(url, **options).is_success
    return False


class Rig(ExitStack):
    """Starts processes, and ends them when it is closed. Their logs are in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self, name, *command, env=None, **options):
        variables = {"PATH": os.environ["PATH"], "HOME": str(self.folder), **(env or {})}
        with self.log(name).open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def log(self, name):
        return self.folder / f"{name}.log"

    def wait(self, condition, seconds=120, process=None):
        """Gives up early if `process` ends."""
        end = time.monotonic() + seconds
        while not (result := condition()):
            if time.monotonic() > end or (process and process.poll() is not None):
                tails = [f"== {p}\n{p.read_text()[-2500:]}" for p in self.folder.glob("*.log")]
                raise AssertionError("\n".join(["the condition never held", *tails]))
            time.sleep(0.1)
        return result

    def serve(self, name, address, env):
        """A server on port 8000 of an address of its own, as in a container."""
        output_of("ip", "address", "replace", f"{address}/32", "dev", "lo")
        flags = [f"--host={address}", "--devices=cpu"]
        process = self.start(name, BIN / "gemmserve", "serve", *flags, env=env)
        self.wait(lambda: answers(f"http://{address}:8000/health/ready"), process=process)
        return process

    def resolve(self, addresses):
        """Stands in for the name server of a Compose network, in this mount namespace only."""
        server = self.enter_context(socketserver.UDPServer(("127.0.0.1", 53), _NameServer))
        server.addresses = addresses
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        self.callback(server.shutdown)
        (settings := self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        output_of("mount", "--bind", settings, "/etc/resolv.conf")
        self.callback(output_of, "umount", "/etc/resolv.conf")


class _NameServer(socketserver.BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        wants_ipv4 = query[at + 1 : at + 3] == b"\0\1"
        found = self.server.addresses.get(".".join(labels), []) if wants_ipv4 else []
        head = query[:2] + struct.pack(">5H", 0x8580, 1, len(found), 0, 0) + query[12 : at + 5]
        record = struct.pack(">3HIH", 0xC00C, 1, 1, 1, 4)
        reply = head + b"".join(record + socket.inet_aton(address) for address in found)
        connection.sendto(reply, self.client_address)
