"""The job's checkpoints: fed by the probes, checked in the background, and made ready between attempts."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from healrun_policies import Checkpoint

from ..probe.files import hidden_folder, mark_at, pattern_of
from ..record import text
from ..supervisor.probes import Message, Peer, Probes
from . import disk
from .catalog import GONE, SPARES_KEPT, TORN, UNREAD, Catalog, File, FileSet
from .check import flaw_in, flaw_in_companion, stamp_of
from .restore import restore

_STALLED_SAVE = 60.0  # seconds that a save may go without its file growing, and still be waited for
_WHOLE = -1  # in place of a save's number, for a framework's save of many files
_BETWEEN_FILES = 0.3  # after a save, time for the rename or the next file that may follow
_MOST_FOR_THE_PROBE = 200  # the plan travels in one environment variable


@dataclass
class _Save:
    peer: Peer
    file: File | None  # None while it goes to a buffer
    moved_at: float
    size: tuple[int, int] | None = None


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
        self.checking = False
        self.learning_rates: dict[int, float] = {}  # by step: the job's first, and those just after each save
        self._job, self._call_soon, self._write, self._warn = job, call_soon, write, warn
        self._saves: dict[tuple[int, int], _Save] = {}
        self._last_saver: tuple[Peer, float] | None = None
        self._spares, self._given_back = SPARES_KEPT, 0
        self._training_since = float("inf")  # by the clock that stamps files
        self._hidden_folders: set[str] = set()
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
                self._adopt_spare(message)
            case "framework_save":
                self.catalog.note_framework_save(self._set_for(peer, message, probes), peer.best_rank, message)
                if message["done"]:
                    self._saves.pop((peer.pid, _WHOLE), None)
                else:  # a survivor gets its time for the whole of it
                    self._saves[peer.pid, _WHOLE] = _Save(peer, None, time.monotonic())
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
        self._check_next()

    def bytes_written(self) -> object:
        """Changes whenever a save begins, ends or grows."""
        return self._last_saver, [stamp_of(save.file.path) for save in self._saves.values() if save.file]

    def being_written(self, now: float) -> bool:
        for save in self._saves.values():
            if save.file and (size := stamp_of(save.file.path)) != save.size:
                save.size, save.moved_at = size, now
            if save.peer.gone_at is None and now < save.moved_at + _STALLED_SAVE:
                return True
        peer, ended = self._last_saver or (None, 0.0)
        return peer is not None and peer.gone_at is None and now < ended + _BETWEEN_FILES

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
        self._saves[peer.pid, message["number"]] = _Save(peer, file, time.monotonic())

    def _set_for(self, peer: Peer, message: Message, probes: Probes) -> FileSet:
        # A process that only writes, for a rank that trains, has no steps of its own unless it was forked.
        own = peer.rank is not None or message["step"]
        saved = self.catalog.set_at(
            self.base_step + (peer.steps_before + message["step"] if own else probes.steps), self.attempt
        )
        saved.world_size = peer.world_size or saved.world_size
        return saved

    def _end_save(self, peer: Peer, message: Message) -> None:
        self._last_saver = peer, time.monotonic()
        if whole := self._saves.get((peer.pid, _WHOLE)):
            whole.moved_at = time.monotonic()
        if file := self._saves.pop((peer.pid, message["number"])).file:
            file.mark, file.spare = message["mark"], message["spare"]
            file.flaw = file.flaw or (None if file.mark else TORN)
        if message["spare"]:
            self._hidden_folders.add(os.path.dirname(message["spare"]))

    def _adopt_spare(self, message: Message) -> None:
        mark, spare = message["mark"], message["spare"]
        if (companion := self.catalog.file_at(message["path"])) and companion.mark == UNREAD:
            companion.mark, companion.stamp = mark, stamp_of(spare)
        self._hidden_folders.add(os.path.dirname(spare))
        files = [file for file in self.catalog.files() if file.mark == mark]
        for file in files:
            file.replaced |= message["replaced"] and file.path == message["path"]
            if not file.spare or not os.path.exists(file.spare):
                file.spare = spare
            if file.flaw == GONE:  # it was looked for in the moment of its move
                file.flaw, file.checked = None, False
        if not any(file.spare == spare for file in self.catalog.files()):
            disk.release(spare)

    # Checking, one file at a time and off the loop.

    def _check_next(self) -> None:
        self._release_unneeded()
        best = next(iter(self.catalog.good()), None)
        if best and best.sealed and best is not self._announced and best.origin == "saved":
            self._announced = best
            self._write("checkpoint", path=best.path_for(), step=best.step)
        if not self.checking and (file := self.catalog.next_to_check()):
            self.checking = True
            threading.Thread(target=self._check, args=(file,), daemon=True).start()

    def _check(self, file: File) -> None:
        flaw, stamp = None, None
        try:
            flaw, stamp = _inspect(file)
        finally:
            self._call_soon(lambda: self._checked(file, flaw, stamp))

    def _checked(self, file: File, flaw: str | None, stamp: tuple[int, int] | None) -> None:
        self.checking = False
        if flaw != GONE or not disk.locate(file):  # else it was on the move, and gets another turn
            file.checked, file.flaw, file.stamp = True, flaw, stamp
        self._check_next()

    def _release_unneeded(self) -> None:
        short = self._space_is_short()
        if short:  # perhaps too late for a save that has begun, which is then worth another try
            self._given_back = self.spare_bytes()
        needed = {file.spare for file in self.catalog.needs_spare(1 if short else self._spares)}
        for saved in self.catalog.sets:
            for file in saved.files:
                if file.spare and file.spare not in needed and saved.origin != "found":
                    disk.release(file.spare)
                    file.spare = None
        self.catalog.forget_old()

    def _space_is_short(self) -> bool:
        """Whether our fallback could be what makes the script's next save fail."""
        files = [file for saved in self.catalog.candidates()[:1] for file in saved.sound_files]
        return bool(files) and disk.free_space(files[0].path) < 1.2 * sum(file.size for file in files)

    # Between attempts.

    def spare_bytes(self) -> int:
        """The space that comes free, or came in this attempt, when only the best checkpoint keeps its spares."""
        needed = self.catalog.needs_spare(1)
        extra = [file for file in self.catalog.files() if file.spare and file not in needed]
        return self._given_back + sum(file.size for file in extra if mark_at(file.path) != file.mark)

    def examine(self, path: str) -> dict[str, Any]:
        """Facts about a file that the script failed to load. A bad one that can be replaced is marked bad."""
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            return {}
        known = self.catalog.file_at(path)
        intact = known is not None and mark_at(path) == known.mark
        flaw = flaw_in(path, saved_whole=intact)
        if not flaw:
            return {}
        if known and intact:
            known.flaw = flaw
        replaceable = known is not None or self._has_stand_in(path)
        if replaceable and not intact:
            step = max((saved.step for saved in self.catalog.sets), default=0)
            stray = File(path, 0, frozenset(), flaw=flaw)
            self.catalog.sets.append(FileSet(step, self.attempt, "found", files=[stray]))
        return {"flaw": flaw, "replaceable": replaceable}

    def _has_stand_in(self, path: str) -> bool:
        for saved in self.catalog.good():
            for file in saved.sound_files:
                if os.path.dirname(file.path) == os.path.dirname(path) and pattern_of(file.path) == pattern_of(path):
                    return True
        if found := disk.predecessor(path):
            name, place = found
            file = File(name, 0, frozenset({"weights", "optimizer"}), mark_at(place), place, checked=True)
            file.stamp = stamp_of(place)
            self.catalog.set_at(0, self.attempt, "found").files.append(file)
        return found is not None

    def end_attempt(self, finished: bool) -> None:
        """Starts the last checks. What was checked before and has not changed since is not read again."""
        self._saves.clear()
        if finished:
            self.catalog.seal(self.attempt, before=float("inf"), background_too=True)
        for saved in self.catalog.sets:
            self._read_companions(saved)
        for file in self.catalog.files():
            if file.mark and file.flaw in (None, GONE) and file.checked:
                stamps = [stamp_of(path) for path in (file.spare, *file.names) if path]
                if file.stamp is None or file.stamp not in stamps:
                    file.checked, file.flaw = False, None
        self._check_next()

    def _read_companions(self, saved: FileSet) -> None:
        for file in [file for file in saved.files if file.mark == UNREAD]:
            file.mark, file.stamp = mark_at(file.path), stamp_of(file.path)
            if saved.sealed and (not file.mark or self.catalog.file_at(file.path) is not file):
                saved.files.remove(file)  # the script has since done away with it
            elif not saved.sealed:
                file.flaw = flaw_in_companion(file.path)

    def good(self) -> tuple[Checkpoint, ...]:
        return tuple(Checkpoint(saved.path_for(), saved.step) for saved in self.catalog.good())

    def progressed(self) -> bool:
        """Whether there is a good checkpoint further on than at the last call."""
        best, before = next(iter(self.catalog.good()), None), self._best_before
        if best is None or best.step <= (before.step if before else 0):
            return False
        self._best_before = best
        return True

    def restore(self, roll_back: bool = False, spares: int | None = None) -> Checkpoint | None:
        """Choose the checkpoint for the next attempt, and put it in place."""
        if roll_back:
            self.catalog.good()[0].flaw = "led to NaN twice"
        self._spares, self._given_back = spares or SPARES_KEPT, 0
        if spares:
            self._release_unneeded()
        self.chosen = self._put_in_place()
        self.attempt, self.base_step = self.attempt + 1, 0
        return Checkpoint(self.chosen.path_for(), self.chosen.step) if self.chosen else None

    def pin(self) -> str | None:
        """Keep the chosen checkpoint for good, and return where."""
        if not self.chosen:
            return None
        main = self.chosen.path_for()
        folder = os.path.join(hidden_folder(self.chosen.sound_files[0].path, self._job), f"pinned-{self.chosen.step}")
        root = os.path.commonpath([os.path.dirname(main), *(os.path.dirname(f.path) for f in self.chosen.sound_files)])
        try:
            for file in self.chosen.sound_files:
                if not os.path.exists(target := os.path.join(folder, os.path.relpath(file.path, root))):
                    disk.put_back(file.path, target)
        except OSError as error:
            self._warn(f"could not pin {text.short(main)}: {error.strerror}")
            return None
        return os.path.join(folder, os.path.relpath(main, root))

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
        # A second link to a file that is in place would only keep its space taken once the user deletes it.
        self._release(lambda file: mark_at(file.path) == file.mark)
        return checkpoint

    def release_after_success(self) -> None:
        sets = [s for s in self.catalog.sets if any(file.kinds - {"extra"} for file in s.files)]
        flaw = sets and self.catalog.flaw_of(sets[-1])
        if not flaw or flaw == GONE:  # a script may clear its checkpoints away as it ends
            self._release(lambda file: True)
            return
        good = next(iter(self.catalog.good()), None)
        places = [text.short(disk.locate(file) or file.path) for file in good.sound_files] if good else []
        last_good = f"; the last good one is {', '.join(places)}" if places else ""
        self._warn(f"the job's newest checkpoint, {text.short(sets[-1].files[0].path)}, {flaw}{last_good}")

    def _release(self, unneeded: Callable[[File], bool]) -> None:
        for saved in self.catalog.sets:
            for file in saved.files:
                if file.spare and saved.origin != "found" and unneeded(file):
                    disk.release(file.spare)
                    self._hidden_folders.add(os.path.dirname(file.spare))
        for folder in self._hidden_folders:
            disk.remove_if_empty(folder)


def _inspect(file: File) -> tuple[str | None, tuple[int, int] | None]:
    path = disk.locate(file)
    if not path:
        return GONE, None
    stamp = stamp_of(path)
    flaw = None if file.companion else flaw_in(path, saved_whole=True)
    return GONE if flaw and mark_at(path) != file.mark else flaw, stamp
