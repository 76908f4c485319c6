"""Watches the GPUs that the ranks are on."""

from healrun_policies import Cause, Diagnosis
from healrun_policies.gpus import throttling

from ..supervisor.probes import Message, Peer
from .watcher import Scene, Watcher

_SECONDS_BETWEEN_LOOKS = 0.5


class GpuHealth(Watcher):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._gpus = self.node.gpus
        self._next_look = 0.0
        self._at_first_step: set[Peer] = set()

    def hear(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "device":
            self._gpus.note_device(peer, message, self.scene.plan)
        elif message["kind"] == "step":
            self._at_first_step.add(peer)

    def look(self, now: float) -> Diagnosis | None:
        if "scout" in self.scene.plan.overrides and self._at_first_step:
            self.probes.drain()
            summary = "it ran only to show the script's batch, since there are fewer fit GPUs than ranks"
            return Diagnosis(Cause.GPU_FAULT, None, summary, facts={"planned": True, "scouted": True})
        if now < self._next_look:
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        host = self._gpus.host
        mine = [reading for reading in host.monitor.latest() if reading.id in self._gpus.in_use()]
        for reading in mine:
            if why := throttling(reading):
                self.node.warn(f"{host.label(reading.id)} is slowed by {why}", once_for=f"throttling {reading.id}")
        for uuid, flaw in host.flaws(mine).items():
            return self.scene.unless_last_attempt(self._gpus.blame(uuid, flaw))
        return None
