"""What the leader and the other nodes say to each other. It is all data, and none of it is a command to run."""

from dataclasses import dataclass, field
from typing import Any

from healrun_policies import Cause, Diagnosis, History, Plan, Remedy, Script
from healrun_policies.diagnosis.across import NodeEvidence
from healrun_policies.planning.nodes import Assignment

from ..checkpoints.catalog import Key, SavedCheckpoint
from ..checkpoints.sharing import NodeCheckpoints


@dataclass(frozen=True)
class JobState:
    """Where the job stands. Every node has it, so any node can lead."""

    job: str
    attempt: int = 0  # the last that began
    plan: Plan = field(default_factory=lambda: Plan(0))  # less each node's choice of GPUs, which is in `own`
    history: History = field(default_factory=History)
    script: Script = field(default_factory=Script)
    assignments: tuple[Assignment, ...] = ()
    node_remedies: dict[str, tuple[Remedy, ...]] = field(default_factory=dict)  # by the node's name
    left_out: tuple[str, ...] = ()  # names
    best_step: int = 0  # of the furthest good checkpoint so far. To pass it is progress
    leases: int = 0

    def assignment_of(self, node: str) -> Assignment | None:
        return next((assignment for assignment in self.assignments if assignment.id == node), None)

    def first_rank(self, node: str) -> int:
        ids = [assignment.id for assignment in self.assignments]
        return sum(assignment.ranks for assignment in self.assignments[: ids.index(node)]) if node in ids else 0

    def history_at(self, best_step: int) -> History:
        return self.history.after_progress() if best_step > self.best_step else self.history

    def plan_for(self, name: str) -> Plan:
        return Plan(
            self.plan.ranks_asked_for, self.plan.checkpoint, (*self.node_remedies.get(name, ()), *self.plan.remedies)
        )


@dataclass(frozen=True)
class JobSnapshot:
    """For a node that has missed attempts, and for the job's next allocation."""

    state: JobState
    attempts: list[dict[str, Any]]  # as in the report
    checkpoints: list[SavedCheckpoint]
    only_for: str | None = None  # a newcomer, where the others may have an order still to carry out


@dataclass(frozen=True)
class Start:
    state: JobState
    master: str  # the host of rank 0, as in Address
    port: int
    roles: tuple[str, ...]  # of each seat


@dataclass(frozen=True)
class AttemptStatus:
    """How a node's part of the running attempt is going."""

    ended: bool = False  # all of its ranks
    cause: Cause | None = None  # if it has failed
    conclusive: bool = False  # it has more to tell than that its ranks lost a peer
    judged: bool = False  # a hang, for which every rank has been looked at
    signal: int = 0  # that the ranks are to get, with their grace time


@dataclass(frozen=True)
class NodeReport:
    """A node's, of the attempt that has ended."""

    attempt: int
    node_evidence: NodeEvidence | None  # None from a node that joined later
    holding: NodeCheckpoints
    completed: bool = False  # its ranks all came to their end by themselves
    world_size: int = 0
    fit_ranks: int = 0  # how many it has GPUs for
    node_remedies: tuple[Remedy, ...] = ()  # that it needs for a start
    signal: int = 0  # that stops this node
    ended_on_warning: bool = False


@dataclass(frozen=True)
class Preparation:
    remedies: tuple[Remedy, ...]
    state: JobState  # of the next attempt
    flaws: list[tuple[Key, str | None]]  # of each checkpoint, as the leader sees it


@dataclass(frozen=True)
class Ready:
    port: int
    step: int | None  # of the checkpoint that is in place


@dataclass(frozen=True)
class AttemptResult:
    """Of an attempt."""

    step: int
    world_size: int
    diagnosis: Diagnosis | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ending:
    outcome: str
    code: int
    job: str
    reason: str = ""
    fix: str = ""
    may_write: bool = True  # False if another part of the job may still be using the checkpoints
    all_accounted_for: bool = True  # no node has merely fallen silent
    only: dict[str, int] = field(default_factory=dict)  # if the job goes on: the nodes that leave, and their signals
