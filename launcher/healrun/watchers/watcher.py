"""What every watcher is."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from healrun_policies import Diagnosis, History, Plan

from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess, ProbeServer

if TYPE_CHECKING:
    from ..job.build import Node


@dataclass(frozen=True)
class AttemptContext:
    """The attempt that is being watched."""

    node: "Node"
    probes: ProbeServer
    plan: Plan
    history: History

    @property
    def may_intervene(self) -> bool:
        """With no restart left, a job is better left to its fate than ended."""
        return self.node.settings.limits.spent(self.history.after_progress()) is None

    def unless_last_attempt(self, finding: Diagnosis) -> Diagnosis | None:
        if self.may_intervene:
            return finding
        self.node.warn(f"{finding.summary}; with no restart left, the job is left to run", once_for=finding.cause)
        return None


class Watcher:
    """Each attempt has its own watchers, so that no suspicion carries over."""

    seconds_between_looks = 0.5  # at most: every message and every exit brings a look too

    def __init__(self, context: AttemptContext) -> None:
        self.context, self.node, self.probes = context, context.node, context.probes

    def on_message(self, peer: ProbedProcess, message: Message) -> None:
        """Called with each message from a probe."""

    def poll(self, now: float) -> Diagnosis | None:
        """A finding ends the attempt."""
        return None

    def on_success(self) -> Diagnosis | None:
        """Called when every rank has exited 0. A finding makes the attempt a failure all the same."""
        return None

    def inspect(self, diagnosis: Diagnosis) -> Diagnosis:
        """Called once the attempt has failed, while the surviving ranks still run."""
        return diagnosis
