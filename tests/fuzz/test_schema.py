"""Requests that schemathesis derives from the OpenAPI document, valid and not, to a real server."""

import os
import subprocess
import sys
from pathlib import Path

from tests.fuzz.seeds import UPLOADS
from tests.fuzz.subject import LIMITS
from tests.serving import serving

SCALE = float(os.environ.get("GEMMSERVE_TEST_SCALE", 1))
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_every_answer_is_as_the_schema_says(tmp_path):
    with serving(tmp_path / "store", threads=1, **LIMITS) as served:
        for upload in UPLOADS:
            served.http.request(*upload.line.split(), content=upload.body).raise_for_status()
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{served.url}/openapi.json",
        ]
        command += ["--seed=1", f"--max-examples={round(3 * SCALE)}", f"--checks={CHECKS}"]
        command += [f"--phases=examples,fuzzing{',coverage,stateful' * (SCALE > 1)}"]
        command += ["--suppress-health-check=all", "--request-timeout=300"]
        environment = {**os.environ, "no_proxy": "127.0.0.1"}
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stderr
