"""Requests that schemathesis derives from the OpenAPI document, valid and not, to a real server."""

import math
import os
import subprocess
import sys

from tests.fuzz.seeds import UPLOADS
from tests.fuzz.subject import LIMITS
from tests.kernels.cases.draw import SCALE
from tests.serving import serving

CHECKS = ["not_a_server_error"]
CHECKS += [f"{part}_conformance" for part in ("status_code", "content_type", "response_schema")]


def test_every_answer_is_as_the_schema_says(tmp_path):
    with serving(tmp_path / "store", threads=1, **LIMITS) as served:
        for upload in UPLOADS:
            served.http.request(*upload.line.split(), content=upload.body).raise_for_status()
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json"]
        command += [
            "--seed=1",
            f"--max-examples={math.ceil(3 * SCALE)}",
            f"--checks={','.join(CHECKS)}",
        ]
        command += [f"--phases=examples,fuzzing{',coverage,stateful' * (SCALE > 1)}"]
        command += ["--suppress-health-check=all", "--request-timeout=300"]
        environment = {**os.environ, "no_proxy": "127.0.0.1"}
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stderr
