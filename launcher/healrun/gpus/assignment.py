"""A job's GPUs: which it is shown, which each rank uses, and whether one is to blame for a failure."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from healrun_policies import Cause, Diagnosis, History, Plan, Remedy
from healrun_policies.diagnosis.gpu_faults import SUSPECT_CAUSES, GpuFlaw, ambiguous_xids, follows_the_gpu, streak_on
from healrun_policies.model.facts import Facts
from healrun_policies.planning.gpu_remedies import avoid_at_start
from healrun_policies.units import size

from ..probe.protocol.messages import Device
from ..probe.protocol.plan import GpuChoice
from ..system.errors import UsageError
from ..system.signals import Signals
from .host import Host
from .nvidia.cuda import VISIBLE

_SECONDS_TO_FREE = 10.0
_SLACK = 512 << 20


class Gpus:
    """This follows which GPU each of the node's ranks is on, and weighs a failure against those GPUs' health."""

    def __init__(self, host: Host, signals: Signals, warn: Callable[[str], None]) -> None:
        self.host = host
        self.of_rank: dict[int, str] = {}  # in the attempt under way
        self._signals = signals
        self._warn = warn
        self._given = self.host.given
        self._used_at_rest = {reading.id: reading.used or 0 for reading in self.host.at_start}
        self._xids_before: dict[str, int] = {}

    def first_remedies(self, ranks: int, may_restart: bool) -> tuple[Remedy, ...]:
        """Return the choice of GPUs with which this node starts."""
        unfit = {uuid: why for uuid, why in self.host.unfit().items() if uuid in self._given}
        reasons = "; ".join(f"{self.host.label(uuid)}: {why}" for uuid, why in unfit.items())
        remedies = avoid_at_start(self._given, list(unfit), ranks, may_restart)
        if remedies:
            self._warn(f"leaving out {reasons}")
        elif unfit and VISIBLE in os.environ:
            raise UsageError(f"too few fit GPUs for this job. {reasons}; see `healrun gpus`")
        elif unfit:  # it may not use a GPU at all
            self._warn(f"too few GPUs are fit to leave out {reasons}")
        return tuple(remedy for remedy in remedies if remedy.switches.devices)

    def room_for(self, ranks: int, plan: Plan) -> int:
        """Return how many of so many ranks have a GPU under this plan. Ranks that share GPUs all do."""
        devices = plan.switches.devices
        return min(ranks, len(devices)) if devices and ranks <= len(self.host.given) else ranks

    def wait_for_free_memory(self) -> None:
        """The driver frees a dead process's memory a little later. Starting sooner would look like an OOM."""
        deadline = time.monotonic() + _SECONDS_TO_FREE
        while self.of_rank and not self._memory_is_freed() and time.monotonic() < deadline:
            self._signals.wait(0.1)
            if self._signals.stopped_by:
                break

    def begin_attempt(self) -> None:
        readings = self.host.monitor.latest()
        self._used_at_rest = {reading.id: reading.used or 0 for reading in readings}
        self._xids_before = {reading.id: len(reading.xids) for reading in readings}
        self.of_rank = {}

    def choice(self, plan: Plan) -> GpuChoice | None:
        """Return the GPUs to show, once the plan has chosen any. Until then the user's own setting stands."""
        devices = list(plan.switches.devices)
        if not devices:
            return None
        order = self.host.by_ordinal
        # Some libraries cannot parse UUIDs. But CUDA may or may not count a lost GPU, so then numbers are unsafe.
        lost = any(reading.lost for reading in self.host.monitor.latest())
        names = {uuid: uuid if lost else str(order.index(uuid)) for uuid in devices}
        return GpuChoice(all=order, chosen=devices, names=names, by_rank=plan.switches.gpus_seen)

    def note_device(self, rank: int, device: Device, plan: Plan) -> None:
        """Learn from a rank which GPU it has, and which ones the script's own setting confines it to."""
        shown = self.host.resolve(device.visible)
        uuid = f"GPU-{str(device.uuid).removeprefix('GPU-')}"
        ordinal = 0 if len(shown) == 1 else device.ordinal
        # With no sign of CUDA and no GPU named by anyone, it is a job for the CPU.
        means_to_use_one = device.cuda or device.assigned or VISIBLE in os.environ
        if uuid in self.host.by_ordinal:
            self.of_rank[rank] = uuid
        elif means_to_use_one and 0 <= ordinal < len(shown):
            self.of_rank[rank] = shown[ordinal]
        if device.assigned and shown and not plan.switches.gpus_seen:
            self._given = shown if len(shown) > 1 else self.in_use()

    def in_use(self) -> list[str]:
        return list(dict.fromkeys(uuid for _, uuid in sorted(self.of_rank.items())))

    def blame(self, uuid: str, flaw: GpuFlaw, diagnosis: Diagnosis | None = None) -> Diagnosis:
        rank = next((rank for rank, theirs in sorted(self.of_rank.items()) if theirs == uuid), None)
        summary = f"{self.host.label(uuid)} under rank {rank} is at fault: {flaw.text}"
        if diagnosis is None:
            diagnosis = Diagnosis(Cause.GPU_FAULT, rank, summary)
        else:
            diagnosis = replace(diagnosis, cause=Cause.GPU_FAULT, rank=rank, summary=f"{summary}; {diagnosis.summary}")
        return diagnosis.with_facts(Facts(gpu=uuid, proof=flaw.text, host_wide=flaw.host_wide))

    def reconsider(self, diagnosis: Diagnosis, plan: Plan, history: History, job: str) -> Diagnosis:
        """Return the diagnosis with what the GPUs have to say. One that is found bad goes into quarantine."""
        if not self._given:
            return diagnosis
        readings = {reading.id: reading for reading in self.host.monitor.fresh()}
        if (uuid := self.of_rank.get(-1 if diagnosis.rank is None else diagnosis.rank)) and uuid in readings:
            reading = readings[uuid]
            xids = ambiguous_xids(reading.xids[self._xids_before.get(uuid, 0) :])
            diagnosis = diagnosis.with_facts(Facts(gpu=uuid, xids=xids))
            if diagnosis.cause == Cause.DEVICE_OOM and (reading.used or 0) > 2 * _SLACK and reading.holders:
                held_by = ", ".join(f"process {pid} ({size(used or 0)})" for pid, used in reading.holders[:4])
                diagnosis = diagnosis.with_facts(Facts(held_by=held_by))
        if not diagnosis.known.proof and (found := self._proof(diagnosis, history)):
            diagnosis = self.blame(*found, diagnosis)
        # For a host-wide flaw, a quarantine would outlast the reboot that cures it.
        facts = diagnosis.known
        if facts.proof and not facts.host_wide and facts.gpu and facts.gpu.startswith("GPU-"):
            self.host.quarantine.add(facts.gpu, facts.proof, job, time.time())

        chosen = plan.switches.devices or self._given
        unfit = self.host.unfit()
        chosen = chosen if plan.switches.gpus_seen else [uuid for uuid in self._given if uuid in chosen]
        used = self.in_use()
        spare_gpus = tuple(uuid for uuid in chosen if uuid not in used and uuid not in unfit)
        evidence = replace(diagnosis.evidence, gpus=tuple(used), spare_gpus=spare_gpus)
        return replace(diagnosis, evidence=evidence)

    def _memory_is_freed(self) -> bool:
        mine = [reading for reading in self.host.monitor.fresh() if reading.id in self.of_rank.values()]
        return all((reading.used or 0) <= self._used_at_rest.get(reading.id, 0) + _SLACK for reading in mine)

    def _proof(self, diagnosis: Diagnosis, history: History) -> tuple[str, GpuFlaw] | None:
        flaws = self.host.flaws(self.host.monitor.latest())
        suspect = diagnosis.known.gpu
        if flawed := [uuid for uuid in (suspect, *self.in_use()) if uuid and uuid in flaws]:
            worst = min(flawed, key=lambda uuid: flaws[uuid].host_wide)
            return worst, flaws[worst]
        if not suspect:
            return None
        if why := follows_the_gpu(diagnosis, history):
            return suspect, GpuFlaw(why)
        repeated = diagnosis.cause in SUSPECT_CAUSES and len(streak_on(diagnosis, history)) == 2
        if (repeated or diagnosis.cause == Cause.GPU_FAULT) and (result := self.host.test(suspect)).flaw:
            return suspect, GpuFlaw(f"its self-test {result}")
        return None
