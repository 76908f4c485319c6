"""The job's checkpoints: fed by the probes, checked in the background, and made ready between attempts."""

import os
import time
from collections.abc import Callable
from typing import Any

from healrun_policies import Checkpoint

from ..probe.files import mark_at
from ..record import text
from ..supervisor.probes import Message, Peer, Probes
from . import disk
from .catalog import GONE, TORN, UNREAD, Catalog, File, FileSet
from .checker import Checker
from .restore import restore
from .spares import Spares, pin
from .writing import WHOLE, Writing

_MOST_FOR_THE_PROBE = 200  # the plan travels in one environment variable


class Checkpoints:
    def __init__(
        self,
        job: str,
        call_soon: Callable[[Callable[[], None]], None],
        write: Callable[..., None],
        warn: Callable[[str], None],
    ) -> None:
        self.catalog = Catalog()
        self.chosen: FileSet | None = None  # for the attempt under way to resume from
        self.attempt = 1
        self.base_step = 0  # of the checkpoint that it did load
        self.learning_rates: dict[int, float] = {}  # by step: the job's first, and those just after each save
        self.writing, self.spares = Writing(), Spares(self.catalog)
        self.checker = Checker(self.catalog, call_soon, self._take_in_change)
        self._job, self._write, self._warn = job, write, warn
        self._training_since = float("inf")  # by the clock that stamps files
        self._announced: FileSet | None = None
        self._best_before: FileSet | None = None

    # During an attempt.

    def for_probe(self) -> dict[str, Any]:
        sets = dict.fromkeys((*self.catalog.candidates(), *reversed(self.catalog.sets)))
        files = [file for saved in sets for file in saved.sound_files]
        own = [file for saved in self.catalog.sets if saved.origin == "saved" for file in saved.sound_files]
        return {
            "checkpoint_files": list(dict.fromkeys(n for file in files for n in file.names))[:_MOST_FOR_THE_PROBE],
            "own_marks": [file.mark for file in files if file in own][:_MOST_FOR_THE_PROBE],
        }

    def hear(self, peer: Peer, message: Message, probes: Probes) -> None:
        match message["kind"]:
            case "saving":
                self._begin_save(peer, message, probes)
            case "saved":
                self._end_save(peer, message)
            case "kept":
                self.spares.adopt(message["path"], message["mark"], message["spare"], message["replaced"])
            case "framework_save":
                self.catalog.note_framework_save(self._set_for(peer, message, probes), peer.best_rank, message)
                if message["done"]:
                    self.writing.end(peer, WHOLE, time.monotonic())
                else:  # a survivor gets its time for the whole of it
                    self.writing.begin(peer, WHOLE, None, time.monotonic())
            case "companion":
                new = File(message["path"], peer.best_rank, frozenset({"extra"}), UNREAD, checked=True, companion=True)
                self.catalog.add(self._set_for(peer, message, probes), new)
            case "moved":
                self.catalog.move(message["source"], message["target"])
            case "copied":
                if (file := self.catalog.file_at(message["source"])) and message["target"] not in file.names:
                    file.other_names.append(message["target"])
            case "step":
                self._training_since = min(self._training_since, time.time())
                self.catalog.seal(self.attempt, before=self.base_step + peer.steps_before + message["number"])
            case "unprotected":
                folder = text.short(os.path.dirname(message["path"]))
                self._warn(f"cannot keep a spare of the checkpoints in {folder}: {message['error']}")
            case _:
                return
        self._take_in_change()

    def _begin_save(self, peer: Peer, message: Message, probes: Probes) -> None:
        file = None
        if message["path"]:
            saved = self._set_for(peer, message, probes)
            saved.background |= message["background"]
            if not peer.best_rank:
                saved.optimizer = saved.optimizer or message["optimizer"] or {}
            flaw = f"holds NaN in {message['nan']}" if message["nan"] else None
            file = File(message["path"], peer.best_rank, frozenset(message["kinds"]), flaw=flaw)
            self.catalog.add(saved, file)
        self.writing.begin(peer, message["number"], file, time.monotonic())

    def _set_for(self, peer: Peer, message: Message, probes: Probes) -> FileSet:
        # A process that only writes, for a rank that trains, has no steps of its own unless it was forked.
        own = peer.rank is not None or message["step"]
        saved = self.catalog.set_at(
            self.base_step + (peer.steps_before + message["step"] if own else probes.steps), self.attempt
        )
        saved.world_size = peer.world_size or saved.world_size
        return saved

    def _end_save(self, peer: Peer, message: Message) -> None:
        if file := self.writing.end(peer, message["number"], time.monotonic()):
            file.mark, file.spare = message["mark"], message["spare"]
            file.flaw = file.flaw or (None if file.mark else TORN)

    def _take_in_change(self) -> None:
        self.spares.prune()
        self.catalog.forget_old()
        best = next(iter(self.catalog.good()), None)
        if best and best.sealed and best is not self._announced and best.origin == "saved":
            self._announced = best
            self._write("checkpoint", path=best.path_for(), step=best.step)
        self.checker.go_on()

    # Between attempts.

    def end_attempt(self, finished: bool) -> None:
        """Starts the last checks."""
        self.writing = Writing()
        if finished:
            self.catalog.seal(self.attempt, before=float("inf"), background_too=True)
        self.checker.take_stock()
        self._take_in_change()

    def good(self) -> tuple[Checkpoint, ...]:
        return tuple(Checkpoint(saved.path_for(), saved.step) for saved in self.catalog.good())

    def progressed(self) -> bool:
        """Whether there is a good checkpoint further on than at the last call."""
        best, before = next(iter(self.catalog.good()), None), self._best_before
        if best is None or best.step <= (before.step if before else 0):
            return False
        self._best_before = best
        return True

    def restore(self, roll_back: str | None = None, spares: int | None = None) -> Checkpoint | None:
        """Choose the checkpoint for the next attempt, and put it in place."""
        good = self.catalog.good()
        if roll_back == "checkpoint" and good:
            good[0].flaw = "led to NaN twice"
        if roll_back == "attempt" and (not self.chosen or self.chosen in good):  # never at the cost of all the work
            for saved in self.catalog.sets:
                if saved.attempt == self.attempt and saved.origin == "saved":
                    saved.flaw = "was trained with the wrong batch"
        self.spares.begin_attempt(spares)
        self.chosen = self._put_in_place()
        self.attempt, self.base_step = self.attempt + 1, 0
        return Checkpoint(self.chosen.path_for(), self.chosen.step) if self.chosen else None

    def pin(self) -> str | None:
        """Keep the chosen checkpoint for good, and return where."""
        try:
            return pin(self.chosen, self._job) if self.chosen else None
        except OSError as error:
            self._warn(f"could not pin the checkpoint: {error}")
            return None

    def _put_in_place(self) -> FileSet | None:
        # The best two have been checked, unless the user was in a hurry. That is no reason to displace them.
        for saved in (*self.catalog.candidates(), None):
            try:
                restore(self.catalog, saved, self._job, self._on_set_aside, self._training_since)
                return saved
            except OSError as error:
                self._warn(f"could not put the checkpoints in order: {error}")
                if saved and all(mark_at(file.path) == file.mark for file in saved.sound_files):
                    return saved
        return None

    def _on_set_aside(self, path: str, to: str, flaw: str) -> None:
        self._write("set_aside", path=path, to=to, flaw=flaw)
        self._warn(text.set_aside({"path": path, "to": to, "flaw": flaw}))

    # At the end of the job.

    def leave_in_order(self) -> Checkpoint | None:
        """After a failure or a stop: the last good checkpoint is under its own name, for whoever comes next."""
        checkpoint = self.restore()
        self.spares.end_job(keep_only_copies=True)
        return checkpoint

    def release_after_success(self) -> None:
        sets = [s for s in self.catalog.sets if any(file.kinds - {"extra"} for file in s.files)]
        flaw = sets and self.catalog.flaw_of(sets[-1])
        if not flaw or flaw == GONE:  # a script may clear its checkpoints away as it ends
            self.spares.end_job(keep_only_copies=False)
            return
        good = next(iter(self.catalog.good()), None)
        places = [text.short(disk.locate(file) or file.path) for file in good.sound_files] if good else []
        last_good = f"; the last good one is {', '.join(places)}" if places else ""
        self._warn(f"the job's newest checkpoint, {text.short(sets[-1].files[0].path)}, {flaw}{last_good}")
