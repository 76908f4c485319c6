"""A job's GPUs: which it is shown, which each rank uses, and whether one is to blame for a failure."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from healrun_policies import Cause, Diagnosis, History, Plan, Remedy
from healrun_policies.diagnosis.gpu_faults import SUSPECT_CAUSES, GpuFlaw, ambiguous_xids, follows_the_gpu, streak_on
from healrun_policies.model.facts import Facts
from healrun_policies.planning.gpu_remedies import avoid_at_start
from healrun_policies.units import size

from ..ranks.probe_server import ProbedProcess
from ..system.errors import UsageError
from .host import Host
from .nvidia.cuda import VISIBLE
from .self_test import self_test

_SECONDS_TO_FREE = 10.0
_SLACK = 512 << 20


class Gpus:
    def __init__(self, python: str, warn: Callable[[str], None]) -> None:
        self.host = Host(python, warn)
        self.of_rank: dict[int, str] = {}  # in the attempt under way
        self.job = ""
        self._python, self._warn = python, warn
        self._given = self.host.given
        self._used_at_rest = {reading.id: reading.used or 0 for reading in self.host.at_start}
        self._xids_before: dict[str, int] = {}

    def first_remedies(self, ranks: int, may_restart: bool) -> tuple[Remedy, ...]:
        """The choice of GPUs with which this node starts."""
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
        """How many of so many ranks have a GPU under this plan. Ranks that share GPUs all do."""
        devices = plan.switches.devices
        return min(ranks, len(devices)) if devices and ranks <= len(self.host.given) else ranks

    def before_attempt(self, wait: Callable[[Callable[[], bool], float], object]) -> None:
        """The driver frees a dead process's memory a little later. Starting sooner would look like an OOM."""

        def freed() -> bool:
            mine = [reading for reading in self.host.monitor.fresh() if reading.id in self.of_rank.values()]
            return all((reading.used or 0) <= self._used_at_rest.get(reading.id, 0) + _SLACK for reading in mine)

        if self.of_rank:
            wait(freed, _SECONDS_TO_FREE)
        readings = self.host.monitor.latest()
        self._used_at_rest = {reading.id: reading.used or 0 for reading in readings}
        self._xids_before = {reading.id: len(reading.xids) for reading in readings}
        self.of_rank = {}

    def for_probe(self, plan: Plan) -> dict[str, Any] | None:
        """The GPUs to show, once the plan has chosen any. Until then the user's own setting stands."""
        if not plan.switches.devices:
            return None
        order = self.host.by_ordinal
        # Some libraries cannot parse UUIDs. But CUDA may or may not count a lost GPU, so then numbers are unsafe.
        lost = any(reading.lost for reading in self.host.monitor.latest())
        return {
            "all": order,
            "chosen": plan.switches.devices,
            "names": {uuid: uuid if lost else str(order.index(uuid)) for uuid in plan.switches.devices},
            "by_rank": plan.switches.gpus_seen,
        }

    def note_device(self, peer: ProbedProcess, message: dict[str, Any], plan: Plan) -> None:
        """Learn from a rank which GPU it has, and which ones the script's own setting confines it to."""
        shown = self.host.resolve(message["visible"])
        uuid = f"GPU-{str(message['uuid']).removeprefix('GPU-')}"
        if uuid in self.host.by_ordinal:
            self.of_rank[peer.best_rank] = uuid
        elif shown and (message["cuda"] or VISIBLE in os.environ or message["assigned"]):
            # With no sign of CUDA and no GPU named by anyone, it is a job for the CPU.
            index = 0 if len(shown) == 1 else message["index"]
            self.of_rank.update({peer.best_rank: shown[index]} if index < len(shown) else {})
        if message["assigned"] and shown and not plan.switches.gpus_seen:
            self._given = shown if len(shown) > 1 else list(dict.fromkeys(g for _, g in sorted(self.of_rank.items())))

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

    def reconsider(self, diagnosis: Diagnosis, plan: Plan, history: History) -> Diagnosis:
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
            self.host.quarantine.add(facts.gpu, facts.proof, self.job, time.time())

        chosen, unfit = plan.switches.devices or self._given, self.host.unfit()
        chosen = chosen if plan.switches.gpus_seen else [uuid for uuid in self._given if uuid in chosen]
        used = self.in_use()
        spares = tuple(uuid for uuid in chosen if uuid not in used and uuid not in unfit)
        evidence = replace(diagnosis.evidence, gpus=tuple(used), spare_gpus=spares)
        return replace(diagnosis, evidence=evidence)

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
        if (repeated or diagnosis.cause == Cause.GPU_FAULT) and (result := self_test(self._python, suspect)).flaw:
            return suspect, GpuFlaw(f"its self-test {result}")
        return None


def count_fit(python: str) -> int | None:
    """How many of the GPUs that the job was given are fit for use; None if NVML cannot say."""
    host = Host(python, lambda warning: None)
    unfit = host.unfit()
    host.monitor.close()
    return sum(uuid not in unfit for uuid in host.given) if host.given else None
