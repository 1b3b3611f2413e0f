"""What a GPU does while it is timed, as NVML tells it."""

import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from statistics import fmean
from typing import Any, Self

import pynvml

from scaling.hardware.mig import is_slice
from scaling.hardware.nvml import ask, mig_enabled
from scaling.records.training import GpuUse

# NVML's utilisation is itself a mean over 1/6 to 1 s, and on newer GPUs its power over 1 s.
_EVERY_S = 0.1

# The bits of nvmlClocksEventReasons that mean a slower clock under load.
_THROTTLES = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class GpuSampler:
    """Samples in a thread for as long as it is entered. With no GPU, or no NVML, it has no use."""

    def __init__(self, uuid: str | None) -> None:
        self._handle: Any = None
        self._nvml = ExitStack()
        # Under MIG the readings would be the whole card's, and not this slice's.
        if uuid and not is_slice(uuid):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._nvml.callback(ask, pynvml.nvmlShutdown)
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if self._handle is not None and mig_enabled(self._handle):
            self._handle = None
        self._readings: dict[str, list[int]] = defaultdict(list)
        self._samples = 0
        self._seconds = 0.0
        self._counted_mj: int | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._handle is not None:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._handle is not None:
            self._thread.join()
        self._nvml.close()

    def use(self, rank: int) -> GpuUse | None:
        if self._handle is None:
            return None
        clocks, reasons = self._readings["clock"], self._readings["reasons"]
        seen = Counter(name for each in reasons for bit, name in _THROTTLES.items() if each & bit)
        power_w = self._mean("power", 1e-3)
        # GPUs before Volta have no energy counter.
        energy_j = self._counted_mj / 1000 if self._counted_mj else None
        return GpuUse(
            rank=rank,
            samples=self._samples,
            utilisation=self._mean("utilisation", 0.01),
            sm_clock_hz=self._mean("clock", 1e6),
            lowest_sm_clock_hz=min(clocks) * 1e6 if clocks else None,
            power_w=power_w,
            energy_j=energy_j or (power_w and power_w * self._seconds),
            throttled={name: seen[name] / len(reasons) for name in seen} if reasons else None,
        )

    def _mean(self, name: str, unit: float) -> float | None:
        return fmean(self._readings[name]) * unit if self._readings[name] else None

    def _watch(self) -> None:
        began = time.perf_counter()
        first = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        while not self._done.wait(_EVERY_S):
            self._sample()
        last = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        self._seconds = time.perf_counter() - began
        # Over less than one refresh the counter moves by nothing, or by a whole refresh.
        if self._samples and first is not None and last is not None:
            self._counted_mj = last - first

    def _sample(self) -> None:
        rates = ask(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self._handle)
        if reasons is None:  # older drivers have only the name that NVML 13 deprecates
            reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self._handle)
        found = {
            "utilisation": rates.gpu if rates else None,
            "clock": ask(pynvml.nvmlDeviceGetClockInfo, self._handle, pynvml.NVML_CLOCK_SM),
            "power": ask(pynvml.nvmlDeviceGetPowerUsage, self._handle),
            "reasons": reasons,
        }
        self._samples += 1
        for name, value in found.items():
            if value is not None:
                self._readings[name].append(value)
