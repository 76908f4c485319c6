"""Watches the job's host memory, and ends the attempt before the kernel ends the job."""

import collections
import contextlib
import os
import re
import resource
import time
from dataclasses import asdict, replace

from healrun_policies import Cause, Diagnosis
from healrun_policies.diagnosis.footprint import Footprint, Sample, about_to_be_killed, leak_in
from healrun_policies.model.facts import Facts
from healrun_policies.units import size

from ..system.cgroups import MemoryLimit
from .watcher import AttemptContext, Watcher

_SLOWEST, _FASTEST = 2.0, 0.1  # seconds between looks, far from a limit and near one
_NEAR = 0.7
_LONGEST_TREND = 512  # samples, thinned out as they come
_SECONDS_BETWEEN_CENSUSES = 5.0
_PAGE = resource.getpagesize()


class MemoryWatcher(Watcher):
    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        self._kernel, self._limit = self.node.kernel_limits, self.node.settings.memory_limit
        self._next_look = self._next_census = self._next_measure = 0.0
        self._measure_above = 0
        self._pids: list[int] = []
        self._recent: collections.deque[Sample] = collections.deque(maxlen=4)
        self._trend: list[Sample] = []
        self._peak: Footprint | None = None
        self._oom_kills = collections.deque([self._kernel.oom_kills()], maxlen=2)
        # If the last cure was a mere resume, we have nothing better to offer than the kernel has.
        last = context.history.recent[-1:]
        self._cured_out = any(f.diagnosis.cause == Cause.HOST_OOM and len(f.remedies) == 1 for f in last)

    def poll(self, now: float) -> Diagnosis | None:
        if now < self._next_look:
            return None
        if now >= self._next_census:  # the older count is from a few seconds back, before any death we learn of now
            self._oom_kills.append(self._kernel.oom_kills())
        kernel = min(self._kernel.gauges(), key=lambda gauge: gauge.headroom, default=MemoryLimit("", 1 << 62, 0))
        pids = self._job_pids(now)
        rough = sum(map(resident, pids))  # cheap, and too high: forked workers share pages
        held = sum(map(resident, self.node.standbys.pids))
        room = min(kernel.headroom - kernel.limit // 10, (self._limit or 1 << 62) - rough - held)
        if self.node.standbys.mind_memory(room):
            self._recent.clear()
            return None  # they are the first thing to go, and that may be enough
        fullness = max(kernel.used / kernel.limit, rough / self._limit if self._limit else 0)
        self._next_look = now + (_FASTEST if fullness > _NEAR else _SLOWEST / (4 if fullness > _NEAR / 4 else 1))
        self.seconds_between_looks = min(self._next_look - now, Watcher.seconds_between_looks)
        self._remember(Sample(now, self.probes.steps, rough, kernel.used))
        if fullness <= _NEAR:
            return None

        doomed = about_to_be_killed(list(self._recent), self._trend, kernel.limit) and not self._cured_out
        if doomed and self.node.standbys.mind_memory(-1):
            return None
        if not doomed and now < self._next_measure and rough < self._measure_above:
            return None
        began = time.monotonic()
        footprint = self._measure(pids, kernel)
        # Reading PSS walks the page tables, which takes long and stalls the ranks.
        self._next_measure = now + 20 * (time.monotonic() - began)
        self._measure_above = rough + max(footprint.room - footprint.total, footprint.room // 50)
        if self._limit and footprint.total > self._limit:
            summary = f"the job uses {size(footprint.total)}, above its --memory-limit of {size(self._limit)}"
        elif doomed:
            summary = f"the job uses {size(footprint.total)} and is growing, "
            summary += f"with {size(max(kernel.headroom, 0))} left of {kernel.name} ({size(kernel.limit)})"
        else:
            return None
        self._peak = footprint
        return self.context.unless_last_attempt(self._with_figures(Diagnosis(Cause.HOST_OOM, None, summary)))

    def inspect(self, diagnosis: Diagnosis) -> Diagnosis:
        sigkill = diagnosis.known.sigkill
        if diagnosis.cause == Cause.KILLED and sigkill and self._kernel.oom_kills() > self._oom_kills[0]:
            summary = f"{diagnosis.summary}: the kernel was out of memory"
            diagnosis = replace(diagnosis, cause=Cause.HOST_OOM, summary=summary)
        if diagnosis.cause == Cause.HOST_OOM:
            self.node.standbys.mind_memory(-1)
        if diagnosis.cause == Cause.FD_EXHAUSTED:
            soft, hard = self.node.processes.file_limit
            return diagnosis.with_facts(Facts(file_limit=soft, highest_file_limit=hard))
        if diagnosis.cause == Cause.HOST_OOM and not diagnosis.known.footprint:
            return self._with_figures(diagnosis)
        return diagnosis

    def _with_figures(self, diagnosis: Diagnosis) -> Diagnosis:
        if not self._peak:
            return diagnosis
        diagnosis = diagnosis.with_facts(Facts(footprint=asdict(self._peak)))
        if leak := leak_in([*self._trend, *self._recent], self._peak.total):
            rate = f"{size(leak.per_step)} a step ({size(leak.per_hour)} an hour)"
            return replace(diagnosis, summary=f"{diagnosis.summary}; it leaks about {rate}").with_facts(
                Facts(leak=rate)
            )
        return diagnosis

    def _job_pids(self, now: float) -> set[int]:
        if now >= self._next_census:
            self._pids, self._next_census = self.node.processes.alive(), now + _SECONDS_BETWEEN_CENSUSES
        return {*self._pids, *(peer.pid for peer in self.probes.peers if peer.gone_at is None)}

    def _remember(self, sample: Sample) -> None:
        self._recent.append(sample)
        span = sample.at - self._trend[0].at if self._trend else 0
        if not self._trend or sample.at >= self._trend[-1].at + span / _LONGEST_TREND:
            self._trend.append(sample)
        if len(self._trend) > 2 * _LONGEST_TREND:
            del self._trend[1::2]

    def _measure(self, pids: set[int], kernel: MemoryLimit) -> Footprint:
        workers = {peer.pid for peer in self.probes.peers if peer.is_worker and peer.gone_at is None}
        shares = {pid: _proportional(pid) for pid in pids}
        private = {pid: share[0] for pid, share in shares.items()}
        shared = max(sum(share[1] for share in shares.values()), _held_shared_memory(pids))
        total = sum(private.values()) + shared
        footprint = Footprint(
            total=total,
            room=min(total + kernel.headroom, self._limit or 1 << 62),
            shared=shared,
            workers=len(workers),
            in_workers=sum(private.get(pid, 0) for pid in workers),
            largest_worker=max((private.get(pid, 0) for pid in workers), default=0),
        )
        if not self._peak or total >= self._peak.total:
            self._peak = footprint
        return footprint


def resident(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/statm") as statm:
        return int(statm.read().split()[1]) * _PAGE
    return 0


def _proportional(pid: int) -> tuple[int, int]:
    """The process's fair share of anonymous memory and of shared memory. Mapped files can be dropped."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as rollup:
        sizes = {name: int(kib) << 10 for name, kib in re.findall(r"(Pss\w*): +(\d+)", rollup.read())}
        return sizes.get("Pss_Anon", sizes.get("Pss", 0)), sizes.get("Pss_Shmem", 0)
    return resident(pid), 0  # before Linux 4.14


def _held_shared_memory(pids: set[int]) -> int:
    """Batches on their way from a worker are held by a descriptor, and are in nobody's PSS until they are read."""
    files = {}
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for entry in descriptors:
                with contextlib.suppress(OSError):
                    if os.readlink(entry.path).startswith("/dev/shm/"):
                        status = entry.stat()
                        files[status.st_ino] = status.st_blocks * 512
    return sum(files.values())
