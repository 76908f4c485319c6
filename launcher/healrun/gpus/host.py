"""The GPUs that a job was given, and which of them are fit for use."""

import os
import time
from collections.abc import Callable

from healrun_policies.diagnosis.gpu_faults import GpuFlaw, Reading, flaw_in, visible

from .monitor import Monitor
from .nvidia.cuda import VISIBLE, cuda_uuids
from .quarantine import Quarantine


class Host:
    def __init__(self, python: str, warn: Callable[[str], None]) -> None:
        self.monitor, self.quarantine = Monitor(), Quarantine(warn)
        self.at_start = self.monitor.fresh()
        self.by_ordinal = self._cuda_order(python)
        self.given = self.resolve(os.environ.get(VISIBLE))  # empty if they cannot be told for certain

    def resolve(self, listed: str | None) -> list[str]:
        return visible(listed, self.by_ordinal)

    def flaws(self, readings: list[Reading]) -> dict[str, GpuFlaw]:
        """What NVML has against each GPU, those with evidence of their own first."""
        before = {reading.id: reading for reading in self.at_start}
        found = [(r.id, flaw) for r in readings if (flaw := flaw_in(r, before.get(r.id, r)))]
        return dict(sorted(found, key=lambda pair: pair[1].host_wide))

    def unfit(self) -> dict[str, str]:
        entries = self.quarantine.entries(time.time()) if self.at_start else {}
        held = {uuid: f"it is in quarantine ({entry.reason})" for uuid, entry in entries.items()}
        return held | {uuid: flaw.text for uuid, flaw in self.flaws(self.monitor.latest()).items()}

    def label(self, uuid: str) -> str:
        index = next((reading.index for reading in self.at_start if reading.id == uuid), "?")
        return f"GPU {index}" + (f" ({uuid[:12]})" if uuid.startswith("GPU-") else "")

    def _cuda_order(self, python: str) -> list[str]:
        """NVML counts by PCI bus. CUDA counts fastest first, which is the same only if the cards are alike."""
        if any(reading.mig for reading in self.at_start):
            return []
        ids = [reading.id for reading in self.at_start]
        alike = len({reading.name for reading in self.at_start if reading.name}) <= 1
        if alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
            return ids
        return [uuid for uuid in cuda_uuids(python) if uuid in ids]
