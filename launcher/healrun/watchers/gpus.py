"""Watches the GPUs that the ranks are on."""

from healrun_policies import Cause, Diagnosis
from healrun_policies.diagnosis.gpu_faults import throttling
from healrun_policies.model.facts import Facts

from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess
from .watcher import AttemptContext, Watcher

_SECONDS_BETWEEN_LOOKS = 0.5


class GpuWatcher(Watcher):
    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        self._gpus = self.node.gpus
        self._next_look = 0.0
        self._counts_its_gpus = False
        self._at_first_step: set[ProbedProcess] = set()

    def on_message(self, peer: ProbedProcess, message: Message) -> None:
        if message["kind"] == "device":
            self._gpus.note_device(peer, message, self.context.plan)
        elif message["kind"] == "step":
            self._at_first_step.add(peer)
        elif message["kind"] == "rank" and not self.context.plan.switches.gpus_seen:
            shown = len(self.context.plan.switches.devices)
            self._counts_its_gpus |= self.context.plan.world_size < shown == peer.world_size

    def on_success(self) -> None:
        plan = self.context.plan
        if plan.switches.scout:
            self.node.warn(
                f"the job ran on {plan.world_size} of its {plan.ranks_asked_for} ranks, for lack of fit GPUs"
            )

    def poll(self, now: float) -> Diagnosis | None:
        if self.context.plan.switches.scout and self._at_first_step:
            self.probes.drain()
            summary = "it ran only to show the script's batch, since there are fewer fit GPUs than ranks"
            return Diagnosis(Cause.GPU_FAULT, None, summary, facts=Facts(planned=True, scouted=True))
        if self._counts_its_gpus:
            summary = "the script starts a rank for each GPU, so leaving one out has lowered its global batch"
            if self.node.settings.limits.strict:
                return Diagnosis(Cause.GPU_FAULT, None, summary, facts=Facts(planned=True, forbidden=True))
            self.node.warn(f"THE EXPERIMENT WAS ALTERED: {summary}")
        if now < self._next_look:
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        host = self._gpus.host
        mine = [reading for reading in host.monitor.latest() if reading.id in self._gpus.in_use()]
        for reading in mine:
            if why := throttling(reading):
                self.node.warn(f"{host.label(reading.id)} is slowed by {why}", once_for=f"throttling {reading.id}")
        for uuid, flaw in host.flaws(mine).items():
            return self.context.unless_last_attempt(self._gpus.blame(uuid, flaw))
        return None
