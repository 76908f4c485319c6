"""Watches the GPUs that the ranks are on."""

from healrun_policies import Cause, Diagnosis
from healrun_policies.diagnosis.gpu_faults import throttling
from healrun_policies.model.facts import Facts

from ..gpus.assignment import Gpus
from ..probe.protocol import messages
from ..probe.protocol.messages import Message
from ..ranks.probed_process import ProbedProcess
from .watcher import AttemptContext, Watcher

_SECONDS_BETWEEN_READINGS = 0.5


class GpuWatcher(Watcher):
    """This watcher ends an attempt when the driver finds fault with one of its GPUs, or when it has too few."""

    def __init__(self, context: AttemptContext, gpus: Gpus, strict: bool) -> None:
        super().__init__(context)
        self._gpus = gpus
        self._strict = strict
        self._switches = context.plan.switches
        self._next_reading = 0.0
        self._has_a_rank_for_each_gpu = False  # the script counts the GPUs, and starts its own ranks
        self._at_first_step = False

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        match message:
            case messages.Device():
                self._gpus.note_device(process.best_rank, message, self.context.plan)
            case messages.Step():
                self._at_first_step = True
            case messages.IsRank() if not self._switches.gpus_seen:
                shown = len(self._switches.devices)
                self._has_a_rank_for_each_gpu |= self.context.plan.world_size < shown == process.world_size

    def poll(self, now: float) -> Diagnosis | None:
        if self._switches.scout and self._at_first_step:
            self.probes.drain()
            summary = "it ran only to show the script's batch, since there are fewer fit GPUs than ranks"
            return Diagnosis(Cause.GPU_FAULT, None, summary, facts=Facts(planned=True, scouted=True))
        if self._has_a_rank_for_each_gpu:
            summary = "the script starts a rank for each GPU, so leaving one out has lowered its global batch"
            if self._strict:
                return Diagnosis(Cause.GPU_FAULT, None, summary, facts=Facts(planned=True, forbidden=True))
            self.context.warn(f"THE EXPERIMENT WAS ALTERED: {summary}")
        if now < self._next_reading:
            return None
        self._next_reading = now + _SECONDS_BETWEEN_READINGS
        return self._check_health()

    def on_success(self) -> None:
        plan = self.context.plan
        if self._switches.scout:
            self.context.warn(
                f"the job ran on {plan.world_size} of its {plan.ranks_asked_for} ranks, for lack of fit GPUs"
            )

    def _check_health(self) -> Diagnosis | None:
        host = self._gpus.host
        mine = [reading for reading in host.monitor.latest() if reading.id in self._gpus.in_use()]
        for reading in mine:
            if why := throttling(reading):
                self.context.warn(f"{host.label(reading.id)} is slowed by {why}", once_for=f"throttling {reading.id}")
        for uuid, flaw in host.flaws(mine).items():
            return self.context.unless_last_attempt(self._gpus.blame(uuid, flaw))
        return None
