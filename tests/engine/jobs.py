"""Hands jobs to an engine's device manager, as the service does."""

import numpy as np

from gemmserve.engine.api.infer import Infer
from gemmserve.engine.compile.form import split
from gemmserve.engine.ops import OPERATORS
from gemmserve.engine.runtime.job import Job
from tests.serving import wait_until


def job_for(engine, operator="gemm", deadline=np.inf, **fields):
    form, arrays = split({**OPERATORS, "infer": Infer}[operator], fields)
    plan = engine._core.plans.get(form)
    return Job(plan, plan.feed(arrays), deadline)


def submit(engine, *arguments, **fields):
    engine._core.manager.submit(job := job_for(engine, *arguments, **fields))
    return job


def output(job):
    wait_until(lambda: job.done)
    return job.results()["output"].data


def occupy(engine, device):
    """Stalls a device of one slot on a job that no other can join."""
    device.script.gate.clear()
    device.script.runs.clear()
    submit(engine, "reduce", input=np.uint8([1]), axis=0, device=device.id)
    wait_until(lambda: device.script.runs)
