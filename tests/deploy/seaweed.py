"""SeaweedFS as an S3 server, which checks signatures."""

import json
import signal
import subprocess
from contextlib import contextmanager

from tests.bucket import aws_variables
from tests.deploy.rig import answers

VARIABLES = aws_variables("http://127.0.0.1:8333")
BUCKET = "gemmserve"


class Seaweed:
    def __init__(self, rig):
        self._rig = rig
        keys = {
            "accessKey": VARIABLES["AWS_ACCESS_KEY_ID"],
            "secretKey": VARIABLES["AWS_SECRET_ACCESS_KEY"],
        }
        user = {"name": "tester", "credentials": [keys], "actions": ["Read", "Write", "List"]}
        (rig.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.start()
        shell = ["weed", "shell", "-master=127.0.0.1:9333"]
        command = f"s3.bucket.create -name {BUCKET}\n"
        done = subprocess.run(shell, input=command, text=True, capture_output=True, timeout=60)
        assert "created bucket" in done.stdout, done.stdout + done.stderr

    def start(self):
        self._process = self._rig.start(
            "seaweed",
            *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.port=9340"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            cwd=self._rig.folder,
        )
        self._rig.wait(lambda: answers(f"{VARIABLES['AWS_ENDPOINT_URL']}/healthz"))

    @contextmanager
    def killed(self):
        self._process.kill()
        self._process.wait()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """It takes connections and says nothing, which is the worse way to be down."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)
