"""A short, seeded run of the fuzzer that is guided by coverage."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(
    (sys.platform, platform.machine(), sys.version_info[:2]) != ("linux", "x86_64", (3, 11)),
    reason="atheris is installed only where the pinned release has a wheel",
)
def test_it_reaches_new_code_and_finds_no_fault(tmp_path):
    flags = ["-seed=1", "-runs=1000", f"-artifact_prefix={tmp_path}/"]
    # A direct child inherits this process's peak memory, which libFuzzer would take for its own.
    shell = ["sh", "-c", '"$@"; exit', "sh"]
    command = [*shell, sys.executable, "-m", "tests.fuzz", "all", tmp_path, *flags]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    first, *_, last = map(int, re.findall(r"cov: (\d+)", run.stderr))
    assert last > first > 1000
