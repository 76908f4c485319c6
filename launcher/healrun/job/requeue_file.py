"""Reads and writes the file that carries a job from one SLURM allocation to the next."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from healrun_policies import Diagnosis

from ..cluster.mailbox import LARGEST_MESSAGE
from ..node.requests import JobSnapshot
from ..probe.protocol.files import HIDDEN
from ..ranks.sources import kept_facts
from ..settings import Settings
from ..system.files import read_small, write_atomically
from .requeue_format import FORMAT, StoredDiagnosis, StoredRequeueState, StoredSnapshot


@dataclass(frozen=True)
class RequeueState:
    """This is what one allocation leaves for the next."""

    restarts: int  # SLURM's count, in the allocation that wrote this
    snapshot: JobSnapshot
    diagnosis: Diagnosis | None = None  # of the last attempt, if there was time to make it
    succeeded: bool = False


class RequeueFile:
    """This is the place on the disk where a command's RequeueState is kept, with its secrets taken out."""

    def __init__(self, path: Path, redact: Callable[[Any], Any]) -> None:
        self.path = path
        self._redact = redact

    def read(self) -> RequeueState:
        """Raise OSError, or ValueError if the file is damaged or from a later release."""
        data = json.loads(read_small(self.path, LARGEST_MESSAGE))
        if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
            raise ValueError(f"it has format {data['format']}, which a newer healrun can read")
        return from_stored(msgspec.convert(data, StoredRequeueState, str_keys=True))

    def write(self, state: RequeueState) -> None:
        """Raise OSError if the file cannot be written."""
        data = json.loads(json.dumps(msgspec.to_builtins(to_stored(state), str_keys=True, enc_hook=str)))
        job = data["briefing"]["standing"]
        for holder, name in (data, "diagnosis"), (job, "history"), (job, "script"):
            holder[name] = self._redact(holder[name])
        # The next allocation acts on these, so they must stay as they are.
        job["script"]["facts"].update(kept_facts(state.snapshot.state.script))
        self.path.parent.mkdir(exist_ok=True)
        write_atomically(self.path, json.dumps(data), sync=True)


def path_for(slurm_job: str, settings: Settings, env: Mapping[str, str]) -> Path:
    """A batch script may hold several commands. Those of one job's nodes may differ in their arguments."""
    step = env.get("SLURM_STEP_ID", "")
    words = [step, *settings.command[-1:]] if step and settings.rendezvous else [*settings.command, *settings.args]
    digest = hashlib.sha256(json.dumps(words).encode()).hexdigest()[:12]
    return Path(HIDDEN, f"slurm-{slurm_job}-{digest}.json").absolute()


def to_stored(state: RequeueState) -> StoredRequeueState:
    snapshot = msgspec.convert(state.snapshot, StoredSnapshot, from_attributes=True)
    diagnosis = msgspec.convert(state.diagnosis, StoredDiagnosis | None, from_attributes=True)
    return StoredRequeueState(state.restarts, snapshot, diagnosis, state.succeeded, FORMAT)


def from_stored(stored: StoredRequeueState) -> RequeueState:
    return msgspec.convert(stored, RequeueState, from_attributes=True)
