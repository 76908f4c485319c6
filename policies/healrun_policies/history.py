"""What has happened to the job so far."""

from dataclasses import dataclass

from .causes import Cause
from .evidence import Diagnosis
from .plan import Remedy


@dataclass(frozen=True)
class Failure:
    diagnosis: Diagnosis
    remedies: tuple[Remedy, ...] = ()  # those applied after it


@dataclass(frozen=True)
class History:
    """The failures before the one at hand."""

    restarts: int = 0
    recent: tuple[Failure, ...] = ()  # those since the last progress, which is a new good checkpoint
    tried: frozenset[str] = frozenset()  # the name of every remedy ever applied

    def repeats(self, cause: Cause) -> int:
        """How often this cause has already struck since the last progress."""
        return sum(failure.diagnosis.cause == cause for failure in self.recent)

    def after_progress(self) -> "History":
        return History(self.restarts, (), self.tried)

    def after(self, failure: Failure) -> "History":
        names = {remedy.name for remedy in failure.remedies}
        return History(self.restarts + 1, (*self.recent, failure), self.tried | names)
