"""Where a job stands. Every node has this, so any node can lead."""

from dataclasses import dataclass, field
from typing import Any

from healrun_policies import History, Plan, Remedy, Script
from healrun_policies.planning.nodes import Assignment

from ..checkpoints.model import SavedCheckpoint


@dataclass(frozen=True)
class JobState:
    """This is the job as it was when its last attempt began. The leader sends it to every node with each start."""

    job: str  # its id
    attempt: int = 0  # 0 until the first has begun
    plan: Plan = field(default_factory=lambda: Plan(0))  # without the node remedies
    history: History = field(default_factory=History)
    script: Script = field(default_factory=Script)
    assignments: tuple[Assignment, ...] = ()  # of the nodes that have ranks, in the ranks' order
    node_remedies: dict[str, tuple[Remedy, ...]] = field(default_factory=dict)  # each node's choice of GPUs, by name
    left_out: tuple[str, ...] = ()  # the names of nodes
    best_step: int = 0  # of the furthest good checkpoint so far. To pass it is progress
    leases: int = 0  # how many the job has taken
    began: float = 0.0  # files that were written since are this job's, or those of an unfinished one before it

    @property
    def nodes(self) -> list[str]:
        """Return the ids of the nodes that have ranks."""
        return [assignment.id for assignment in self.assignments]

    def assignment_of(self, node: str) -> Assignment | None:
        return next((assignment for assignment in self.assignments if assignment.id == node), None)

    def first_rank(self, node: str) -> int:
        before = self.assignments[: self.nodes.index(node)] if node in self.nodes else ()
        return sum(assignment.ranks for assignment in before)

    def history_at(self, best_step: int) -> History:
        return self.history.after_progress() if best_step > self.best_step else self.history

    def plan_for(self, name: str) -> Plan:
        remedies = (*self.node_remedies.get(name, ()), *self.plan.remedies)
        return Plan(self.plan.ranks_asked_for, self.plan.checkpoint, remedies)


@dataclass(frozen=True)
class JobSnapshot:
    """This brings a node that has missed attempts up to date, and the job's next allocation too."""

    state: JobState
    attempts: list[dict[str, Any]]  # as in the report
    checkpoints: list[SavedCheckpoint]
    only_for: str | None = None  # a newcomer, where the others may still have a start to carry out
    continued: bool = False  # it is from the disk, by --continue, and no attempt has begun since
