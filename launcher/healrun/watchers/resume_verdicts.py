"""Records what the check of a resume has found, on every node."""

from collections.abc import Callable
from dataclasses import dataclass

from ..checkpoints.compare import Match
from ..checkpoints.model import Key
from ..checkpoints.restore import Restorer
from ..cluster.topics import Broadcast
from ..record.journal import Journal
from ..record.warnings import Warn

_LEADS = {
    Match.EQUIVALENT: "the resume is equivalent",
    Match.UNVERIFIED: "the resume is not verified",
    Match.ALTERING: "the resume alters the experiment",
}


@dataclass(frozen=True)
class CheckedResume:
    """This is the word of rank 0's node on a resume. It comes again if a later step shows more."""

    match: Match
    differences: tuple[str, ...]
    source: Key | None


RESUME_CHECKED = Broadcast("resume_checked", CheckedResume)


@dataclass(frozen=True)
class ResumeRecorder:
    """The recorder tells the user how a resume differs from an exact one, and pins its checkpoint if it is altering."""

    job: str
    restorer: Restorer
    journal: Journal
    say: Callable[[str], None]
    warn: Warn

    def record(self, checked: CheckedResume) -> None:
        altering = checked.match is Match.ALTERING
        earlier = (attempt["resume"] or {} for attempt in self.journal.report["attempts"])
        is_first = not any(resume.get("grade") == Match.ALTERING for resume in earlier)  # the way back is to that one
        pinned = self.restorer.pin(self.job, checked.source) if altering and is_first else None
        self.journal.write("resume_checked", grade=checked.match, differences=checked.differences, pinned=pinned)
        for difference in checked.differences:
            say = self.warn if altering else self.say
            say(f"{_LEADS[checked.match]}: {difference}")
