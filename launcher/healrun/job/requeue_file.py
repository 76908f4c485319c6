"""Reads and writes the file that carries a job from one SLURM allocation to the next."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from healrun_policies import Diagnosis

from ..checkpoints.model import File, Flaw, FlawKind, Origin, SavedCheckpoint, State
from ..cluster.mailbox import LARGEST_MESSAGE
from ..node.state import JobSnapshot, JobState
from ..probe.protocol.files import HIDDEN
from ..probe.protocol.messages import FrameworkSave, OptimizerState
from ..ranks.sources import kept_facts
from ..settings import Settings
from ..system.files import read_small, write_atomically
from .requeue_format import (
    FLAW_KINDS,
    FORMAT,
    FRAMEWORK_KEYS,
    OPTIMIZER_KEYS,
    UNREAD,
    StoredCheckpoint,
    StoredDiagnosis,
    StoredFile,
    StoredJobState,
    StoredRequeueState,
    StoredSnapshot,
)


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
        job = data["briefing"]["standing"]  # format 1's keys for the snapshot and its state
        for holder, name in (data, "diagnosis"), (job, "history"), (job, "script"):
            holder[name] = self._redact(holder[name])
        # The wandb run and Hydra's folder stay as they are, since the next allocation uses them.
        job["script"]["facts"].update(kept_facts(state.snapshot.state.script))
        self.path.parent.mkdir(exist_ok=True)
        write_atomically(self.path, json.dumps(data), sync=True)


def path_for(slurm_job: str, settings: Settings, env: Mapping[str, str]) -> Path:
    """Return this command's file. On several nodes the key leaves out the arguments, which may differ by node."""
    step = env.get("SLURM_STEP_ID", "")
    words = [step, *settings.command[-1:]] if step and settings.rendezvous else [*settings.command, *settings.args]
    digest = hashlib.sha256(json.dumps(words).encode()).hexdigest()[:12]
    return Path(HIDDEN, f"slurm-{slurm_job}-{digest}.json").absolute()


def to_stored(state: RequeueState) -> StoredRequeueState:
    snapshot = StoredSnapshot(
        state=msgspec.convert(state.snapshot.state, StoredJobState, from_attributes=True),
        attempts=state.snapshot.attempts,
        checkpoints=list(map(_store_checkpoint, state.snapshot.checkpoints)),
        only_for=None,
    )
    diagnosis = msgspec.convert(state.diagnosis, StoredDiagnosis | None, from_attributes=True)
    return StoredRequeueState(state.restarts, snapshot, diagnosis, state.succeeded, FORMAT)


def from_stored(stored: StoredRequeueState) -> RequeueState:
    snapshot = JobSnapshot(
        state=msgspec.convert(stored.snapshot.state, JobState, from_attributes=True),
        attempts=stored.snapshot.attempts,
        checkpoints=list(map(_read_checkpoint, stored.snapshot.checkpoints)),
    )
    diagnosis = msgspec.convert(stored.diagnosis, Diagnosis | None, from_attributes=True)
    return RequeueState(stored.restarts, snapshot, diagnosis, stored.succeeded)


def _store_checkpoint(saved: SavedCheckpoint) -> StoredCheckpoint:
    return StoredCheckpoint(
        step=saved.step,
        attempt=saved.attempt,
        origin=saved.origin.value,
        world_size=saved.world_size,
        files=list(map(_store_file, saved.files)),
        sealed=saved.sealed,
        background=saved.background,
        framework={key: getattr(saved.framework, key) for key in FRAMEWORK_KEYS} if saved.framework else {},
        saves=saved.saves,
        folder=saved.folder,
        flaw=saved.flaw.text if saved.flaw else None,
        optimizer={key: getattr(saved.optimizer, key) for key in OPTIMIZER_KEYS} if saved.optimizer else {},
    )


def _read_checkpoint(stored: StoredCheckpoint) -> SavedCheckpoint:
    framework: dict[str, Any] = {key: stored.framework.get(key) for key in FRAMEWORK_KEYS}
    optimizer = {key: stored.optimizer.get(key) for key in OPTIMIZER_KEYS}
    return SavedCheckpoint(
        step=stored.step,
        attempt=stored.attempt,
        origin=Origin(stored.origin),
        world_size=stored.world_size,
        files=list(map(_read_file, stored.files)),
        sealed=stored.sealed,
        background=stored.background,
        framework=FrameworkSave(**framework) if stored.framework else None,
        saves=stored.saves,
        folder=stored.folder,
        flaw=_read_flaw(stored.flaw),
        optimizer=OptimizerState(**optimizer) if stored.optimizer else None,
    )


def _store_file(file: File) -> StoredFile:
    rejected_by_check = file.state is State.BAD and file.content_id is not None and not file.has_flaw(FlawKind.NAN)
    return StoredFile(
        path=file.path,
        rank=file.rank,
        kinds=file.kinds,
        content_id=UNREAD if file.is_unread_sidecar else file.content_id,
        backup=file.backup,
        other_names=file.other_names,
        flaw=file.flaw.text if file.flaw else None,
        checked=file.state is State.GOOD or rejected_by_check,
        stamp=file.stamp,
        sidecar=file.sidecar,
        replaced=file.replaced,
        owner=file.owner,
    )


def _read_file(stored: StoredFile) -> File:
    if stored.flaw:
        state = State.BAD
    elif stored.content_id is None:
        state = State.WRITING
    else:
        state = State.GOOD if stored.checked else State.UNCHECKED
    return File(
        path=stored.path,
        rank=stored.rank,
        kinds=stored.kinds,
        state=state,
        flaw=_read_flaw(stored.flaw),
        content_id=None if stored.content_id == UNREAD else stored.content_id,
        backup=stored.backup,
        other_names=stored.other_names,
        stamp=stored.stamp,
        sidecar=stored.sidecar,
        replaced=stored.replaced,
        owner=stored.owner,
    )


def _read_flaw(text: str | None) -> Flaw | None:
    if not text:
        return None
    return Flaw(FlawKind(next((kind for start, kind in FLAW_KINDS.items() if text.startswith(start)), "damaged")), text)
