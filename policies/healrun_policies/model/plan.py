"""The plan of an attempt, and the remedies that change it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from .evidence import Checkpoint
from .facts import Overrides


class Grade(str, Enum):
    """A grade says how far a remedy changes the experiment."""

    EXACT = "exact"  # the same computation
    EQUIVALENT = "equivalent"  # the same global batch and schedule; rounding or random draws may differ
    ALTERING = "altering"  # the experiment changes

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Remedy:
    """A remedy is a named change to the plan. It replaces an earlier remedy of the same name."""

    name: str
    grade: Grade
    reason: str  # what it does and why, for the user to read
    fix: str = ""  # the permanent fix, for the user to make
    cost: str = ""  # what it costs in speed
    env: Mapping[str, str] = field(default_factory=dict)
    args: tuple[str, ...] = ()  # appended to the script's arguments
    options: Mapping[str, str] = field(default_factory=dict)  # values for the script's argparse, by dest
    overrides: Mapping[str, Any] = field(default_factory=dict)  # healrun's own switches; JSON values
    wait: float = 0.0  # seconds before the next attempt
    undoes: str = ""  # the name of a remedy to take out of force
    lasting: bool = True  # False: for the next attempt only

    @property
    def switches(self) -> Overrides:
        return Overrides.of(self.overrides)


@dataclass(frozen=True)
class Plan:
    """A plan holds everything that tells one attempt from another."""

    ranks_asked_for: int
    checkpoint: Checkpoint | None = None
    remedies: tuple[Remedy, ...] = ()  # those in force

    def apply(self, remedies: Iterable[Remedy]) -> "Plan":
        in_force = {remedy.name: remedy for remedy in self.remedies if remedy.lasting}
        for remedy in remedies:
            in_force.pop(remedy.undoes, None)
            in_force.pop(remedy.name, None)  # the newest has the last word
            in_force[remedy.name] = remedy
        return replace(self, remedies=tuple(in_force.values()))

    @property
    def world_size(self) -> int:
        return int(self.switches.world_size or self.ranks_asked_for)

    def has(self, name: str) -> bool:
        return any(remedy.name == name for remedy in self.remedies)

    @property
    def env(self) -> dict[str, str]:
        return {name: value for remedy in self.remedies for name, value in remedy.env.items()}

    @property
    def args(self) -> list[str]:
        return [word for remedy in self.remedies for word in remedy.args]

    @property
    def options(self) -> dict[str, str]:
        return {dest: value for remedy in self.remedies for dest, value in remedy.options.items()}

    @property
    def overrides(self) -> dict[str, Any]:
        return {name: value for remedy in self.remedies for name, value in remedy.overrides.items()}

    @property
    def switches(self) -> Overrides:
        return Overrides.of(self.overrides)
