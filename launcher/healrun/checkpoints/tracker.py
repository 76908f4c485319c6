"""The job's checkpoints: fed by the probes, checked in the background, and made ready between attempts."""

import os
import time
from collections.abc import Callable
from typing import Any

from healrun_policies import Checkpoint

from ..probe.protocol.files import content_id_at, hidden_folder
from ..ranks.messages import Message
from ..ranks.open_saves import WHOLE, OpenSaves
from ..ranks.probe_server import ProbedProcess, ProbeServer
from ..record import text
from ..record.bounds import Pace
from ..system.text import short
from . import sharing, storage
from .backups import Backups, pin
from .catalog import GONE, TORN, UNREAD, Catalog, File, Key, SavedCheckpoint
from .checker import Checker
from .restore import restore

_MOST_FOR_THE_PROBE = 200  # the plan travels in one environment variable
_MOST_TO_OFFER = 4
_MOST_LEARNING_RATES = 200
SECONDS_BETWEEN_ENTRIES = 60.0  # in the record, for a long job that saves more often than that


class Checkpoints:
    def __init__(
        self,
        node: str,
        call_soon: Callable[[Callable[[], None]], None],
        write: Callable[..., None],
        warn: Callable[[str], None],
        alone: bool = True,
    ) -> None:
        self.catalog = Catalog()
        self.chosen: SavedCheckpoint | None = None  # for the attempt under way to resume from
        self.attempt = 1
        self.base_step = 0  # of the checkpoint that it did load
        self.learning_rates: dict[int, float] = {}  # by step: the job's first, and those just after each save
        self.writing, self.backups = OpenSaves(), Backups(self.catalog, shared=not alone)
        self.checker = Checker(self.catalog, call_soon, self._take_in_change)
        self.job = ""
        self.version = 0  # rises whenever the catalog may have changed
        self._node, self._write, self._warn = node, write, warn
        self._training_since = float("inf")  # by the clock that stamps files
        self._best: SavedCheckpoint | None = None  # of those that this job saved and has trained on from
        self._recorded: SavedCheckpoint | None = None
        self._pace: Pace | None = None  # of the record's entries, while an attempt runs
        self._last_held = ""

    # During an attempt.

    def begin_attempt(self, number: int) -> None:
        self.attempt, self.base_step = number, 0
        self._pace = Pace(time.monotonic(), SECONDS_BETWEEN_ENTRIES)

    def record_best(self, now: float) -> None:
        if self._best and self._best is not self._recorded and (not self._pace or self._pace.take(now)):
            self._recorded = self._best
            self._write("checkpoint", path=self._best.path_for(), step=self._best.step)

    def note_steps(self, steps: int, now: float) -> None:
        if self.backups.all_nodes_know_best(steps, now):
            self._take_in_change()

    def note_learning_rate(self, step: int, rate: float) -> None:
        self.learning_rates.setdefault(step, rate)
        if len(self.learning_rates) > _MOST_LEARNING_RATES:
            del self.learning_rates[next(old for old in self.learning_rates if old != 1)]

    def for_probe(self) -> dict[str, Any]:
        sets = dict.fromkeys((*self.catalog.candidates(), *reversed(self.catalog.sets)))
        files = [file for saved in sets for file in saved.sound_files]
        own = [file for saved in self.catalog.sets if saved.origin == "saved" for file in saved.sound_files]
        return {
            "checkpoint_files": list(dict.fromkeys(n for file in files for n in file.names))[:_MOST_FOR_THE_PROBE],
            "own_content_ids": [file.content_id for file in files if file in own][:_MOST_FOR_THE_PROBE],
        }

    def on_message(self, peer: ProbedProcess, message: Message, probes: ProbeServer) -> None:
        match message["kind"]:
            case "saving":
                self._begin_save(peer, message, probes)
            case "saved":
                self._end_save(peer, message)
            case "kept":
                self.backups.adopt(message["path"], message["content_id"], message["backup"], message["replaced"])
            case "framework_save":
                self.catalog.note_framework_save(self._set_for(peer, message, probes), peer.best_rank, message)
                if message["done"]:
                    self.writing.end(peer, WHOLE, time.monotonic())
                else:  # a survivor gets its time for the whole of it
                    self.writing.begin(peer, WHOLE, None, time.monotonic())
            case "sidecar":
                new = File(message["path"], peer.best_rank, frozenset({"extra"}), UNREAD, checked=True, sidecar=True)
                self.catalog.add(self._set_for(peer, message, probes), new)
            case "moved":
                self.catalog.move(message["source"], message["target"])
            case "copied":
                if (file := self.catalog.file_at(message["source"])) and message["target"] not in file.names:
                    file.other_names.append(message["target"])
            case "step":
                self._training_since = min(self._training_since, time.time())
                if all(saved.sealed for saved in self.catalog.sets):  # another rank has said it already
                    return
                self.catalog.seal(self.attempt, before=self.base_step + peer.steps_before + message["number"])
            case "unprotected":
                folder = short(os.path.dirname(message["path"]))
                self._warn(f"cannot keep a backup of the checkpoints in {folder}: {message['error']}")
            case _:
                return
        self._take_in_change()

    def _begin_save(self, peer: ProbedProcess, message: Message, probes: ProbeServer) -> None:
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

    def _set_for(self, peer: ProbedProcess, message: Message, probes: ProbeServer) -> SavedCheckpoint:
        # A process that only writes, for a rank that trains, has no steps of its own unless it was forked.
        own = peer.rank is not None or message["step"]
        saved = self.catalog.set_at(
            self.base_step + (peer.steps_before + message["step"] if own else probes.steps), self.attempt
        )
        saved.world_size = peer.world_size or saved.world_size
        return saved

    def _end_save(self, peer: ProbedProcess, message: Message) -> None:
        if file := self.writing.end(peer, message["number"], time.monotonic()):
            file.content_id, file.backup = message["content_id"], message["backup"]
            file.flaw = file.flaw or (None if file.content_id else TORN)

    def _take_in_change(self) -> None:
        self.version += 1
        with self.catalog.unchanging():
            self.backups.prune()
            best = next(iter(self.catalog.good()), None)
            self._best = best if best and best.sealed and best.origin == "saved" else None
            self.record_best(time.monotonic())
            self.checker.go_on()
            self.catalog.forget_old()

    # Between attempts.

    def end_attempt(self, finished: bool) -> None:
        """Starts the last checks."""
        self.writing, self._pace = OpenSaves(), None
        if finished:
            self.catalog.seal(self.attempt, before=float("inf"), background_too=True)
        self.backups.find_untold(self.job)
        self.checker.take_stock()
        self._take_in_change()

    def good(self) -> tuple[Checkpoint, ...]:
        return tuple(Checkpoint(saved.path_for(), saved.step) for saved in self.catalog.good())

    @property
    def best_step(self) -> int:
        return next((saved.step for saved in self.catalog.good()), 0)

    def roll_back(self, how_far: str | None) -> None:
        good = self.catalog.good()
        if how_far == "checkpoint" and good:
            good[0].flaw = "led to NaN twice"
        if how_far == "attempt" and (not self.chosen or self.chosen in good):  # never at the cost of all the work
            for saved in self.catalog.sets:
                if saved.attempt == self.attempt and saved.origin == "saved":
                    saved.flaw = "was trained with the wrong batch"

    def restore(self, backups: int | None = None) -> Checkpoint | None:
        """Choose the checkpoint for the next attempt, and put it in place."""
        self.backups.begin_attempt(backups)
        self.chosen = self._put_in_place()
        return self.in_place()

    def in_place(self) -> Checkpoint | None:
        return Checkpoint(self.chosen.path_for(), self.chosen.step) if self.chosen else None

    def pin(self) -> str | None:
        """Keep the chosen checkpoint for good, and return where."""
        try:
            return pin(self.chosen, self.job) if self.chosen else None
        except OSError as error:
            self._warn(f"could not pin the checkpoint: {error}")
            return None

    def _put_in_place(self) -> SavedCheckpoint | None:
        # The best two have been checked, unless the user was in a hurry. That is no reason to displace them.
        for saved in (*self.catalog.candidates(), None):
            try:
                restore(self.catalog, saved, self.job, self._on_set_aside, self._training_since)
                return saved
            except OSError as error:
                self._warn(f"could not put the checkpoints in order: {error}")
                if saved and all(f.owner or content_id_at(f.path) == f.content_id for f in saved.sound_files):
                    return saved
        return None

    def _on_set_aside(self, path: str, to: str, flaw: str) -> None:
        self._write("set_aside", path=path, to=to, flaw=flaw)
        self._warn(text.set_aside({"path": path, "to": to, "flaw": flaw}))

    # With other nodes.

    def holding(self) -> sharing.NodeCheckpoints:
        return sharing.NodeCheckpoints(self._node, sharing.export(self.catalog, self._node))

    def holding_if_changed(self) -> sharing.NodeCheckpoints | None:
        holding, before = self.holding(), self._last_held
        self._last_held = repr(holding)
        return holding if holding.sets and self._last_held != before else None

    def everyones(self) -> list[SavedCheckpoint]:
        return sharing.export(self.catalog, self._node, everyones=True)

    def start_from(self, sets: list[SavedCheckpoint], attempt: int) -> None:
        """For a node that has missed attempts. Whatever it looked after, others do now."""
        self.catalog.sets, self.chosen, self.attempt = list(sets), None, attempt

    def absorb(self, holdings: list[sharing.NodeCheckpoints], complete: bool = False) -> None:
        if complete:
            sharing.forget_the_lost(self.catalog, holdings, self._node)
        for holding in holdings:
            if holding.owner != self._node:
                sharing.absorb(self.catalog, holding)
        self._take_in_change()

    def owners(self) -> set[str]:
        return {file.owner for saved in self.catalog.sets for file in saved.files if file.owner}

    def inherit(self, owners: list[str]) -> None:
        sharing.inherit(self.catalog, owners)
        self.end_attempt(finished=False)

    def readable(self) -> list[Key]:
        return [saved.key for saved in self.catalog.good()[:_MOST_TO_OFFER] if sharing.can_read(saved)]

    def flaws(self) -> list[tuple[Key, str | None]]:
        return [(saved.key, self.catalog.flaw_of(saved)) for saved in self.catalog.sets]

    def agree(self, flaws: list[tuple[Key, str | None]]) -> None:
        """Takes the leader's word, since a node that came late has not seen what a whole checkpoint holds."""
        leaders = dict(flaws)
        for saved in (saved for saved in self.catalog.sets if saved.key in leaders):
            saved.flaw, saved.sealed = leaders[saved.key], saved.sealed or not leaders[saved.key]

    def hidden_folder(self) -> str | None:
        """Beside the best checkpoint, if this node sees that."""
        files = [file for saved in self.catalog.candidates()[:1] for file in saved.sound_files]
        main = min(files, key=lambda file: (file.rank, file.path), default=None)
        return hidden_folder(main.path, self.job) if main and os.path.isdir(os.path.dirname(main.path)) else None

    # At the end of the job.

    def leave_in_order(self) -> Checkpoint | None:
        """After a failure or a stop: the last good checkpoint is under its own name, for whoever comes next."""
        checkpoint = self.restore()
        self.backups.end_job(keep_only_copies=True)
        return checkpoint

    def release_after_success(self) -> None:
        self.catalog.seal(self.attempt, before=float("inf"), background_too=True)
        self._take_in_change()
        sets = [s for s in self.catalog.sets if any(file.kinds - {"extra"} for file in s.files)]
        flaw = sets and self.catalog.flaw_of(sets[-1])
        if not flaw or flaw == GONE:  # a script may clear its checkpoints away as it ends
            self.backups.end_job(keep_only_copies=False)
            return
        good = next(iter(self.catalog.good()), None)
        places = [short(storage.locate(file) or file.path) for file in good.sound_files] if good else []
        last_good = f"; the last good one is {', '.join(places)}" if places else ""
        self._warn(f"the job's newest checkpoint, {short(sets[-1].files[0].path)}, {flaw}{last_good}")
