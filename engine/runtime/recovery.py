"""Takes a device that failed out of use, and keeps trying to bring it back."""

from __future__ import annotations

import logging
import threading

from gemmserve.engine.runtime.device import Device

_FIRST_PROBE, _LONGEST_PROBE = 0.5, 30.0  # seconds between attempts

log = logging.getLogger("gemmserve")


class Recovery:
    def __init__(self) -> None:
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._probes: dict[str, threading.Thread] = {}  # one for each device that is down

    def mark_down(self, device: Device, error: BaseException) -> None:
        with self._lock:
            if device.id in self._probes or self._closing.is_set():
                return
            device.fail(error)
            log.error("a device is down", extra={"device": device.id, "problem": device.problem})
            probe = threading.Thread(target=self._probe, args=[device], daemon=True)
            self._probes[device.id] = probe
            probe.start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            probes = list(self._probes.values())
        for probe in probes:
            probe.join()

    def _probe(self, device: Device) -> None:
        pause = _FIRST_PROBE
        while not self._closing.wait(pause):
            device.start()
            with self._lock:
                if device.up:
                    del self._probes[device.id]
                    log.info("a device has recovered", extra={"device": device.id})
                    return
            pause = min(2 * pause, _LONGEST_PROBE)
