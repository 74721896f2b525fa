"""A backend that records its runs, and fails or stalls on request."""

import threading
import time
from dataclasses import replace

from gemmserve.engine.runtime.device import Device
from gemmserve.kernels.backend import DeviceFaultError, StoppedError
from tests.serving import RATES, BorrowedDevice

# A hundred times the CPU's speed, for a millisecond's overhead.
GPU_RATES = replace(RATES, overhead=1e-3, integer=1e13, floating=5e12, memory=1e12)


class Scripted:
    def __init__(self, backend):
        self._backend = backend
        self.runs = []  # the shape of each run's first input
        self.failures = []  # raised by the next runs, one each
        self.compiled = []  # programs
        self.stops = 0  # runs that a real kernel ended early
        self.broken = False
        self.wrong = False
        self.refuses = None
        self.gate = threading.Event()  # runs wait while it is clear, unless they are stopped
        self.gate.set()

    def refusal(self, program):
        return self.refuses or self._backend.refusal(program)

    def compile(self, program, cache):
        self.compiled.append(program)
        return _Executable(self, self._backend.compile(program, cache))

    def close(self):
        pass


class _Executable:
    def __init__(self, script, real):
        self._script, self._real = script, real
        self.kernels, self.nbytes = real.kernels, real.nbytes

    def run(self, inputs):
        return self.run_timed(inputs)[0]

    def run_timed(self, inputs, stop=None):
        script = self._script
        gate, end = script.gate, time.monotonic() + 30
        script.runs.append(inputs[0].shape)
        while not gate.wait(0.002):
            assert time.monotonic() < end
            if stop and stop.is_set():
                raise StoppedError
        if script.broken:
            raise DeviceFaultError("an injected fault")
        if script.failures:
            raise script.failures.pop(0)
        try:
            outputs, timing = self._real.run_timed(inputs, stop)
        except StoppedError:
            script.stops += 1
            raise
        return [output + script.wrong for output in outputs], timing


class ScriptedDevice(BorrowedDevice):
    """It really self-tests when it starts, but keeps its stated rates, and learns nothing."""

    def __init__(self, backend, id="cpu", **options):
        options.setdefault("rates", RATES if id == "cpu" else GPU_RATES)
        self.script = Scripted(backend)
        super().__init__(self.script, id, **options)

    def start(self):
        Device.start(self)
        self.script.runs.clear()
        self.script.compiled.clear()

    def measure(self, backend):
        return self.rates

    def forecast(self, plan):
        return replace(super().forecast(plan))
