"""Looks after the backups that the probe makes: hard links to checkpoint files, in a hidden folder."""

import itertools
import math
import os
from collections.abc import Callable, Collection
from functools import partial

from ..probe.protocol.objects import is_url
from ..system.disk import Reading
from . import change_times, ranking, storage
from .catalog import BEST_KEPT, Catalog
from .model import File, FlawKind, Key, Origin, SavedCheckpoint, State

_SECONDS_TO_TELL_ALL_NODES = 2.0
_UNCHECKED_KEPT = 2  # when saves outrun the checks, older ones lose their backups unchecked


def _will_not_tear(saved: SavedCheckpoint, earlier: SavedCheckpoint | None) -> bool:
    return saved.sealed or (earlier is not None and ranking.lacks_none_of(saved, earlier))


class Backups:
    """This decides which backups are still needed, and releases the others."""

    def __init__(self, catalog: Catalog, shared: bool) -> None:
        """`shared` says that other nodes keep backups in the same folders."""
        self._catalog = catalog
        self._shared = shared
        self._kept = BEST_KEPT
        self._given_back = 0  # bytes, in this attempt
        self._folders: set[str] = set()
        self._of_others: dict[str, tuple[str, int]] = {}  # by backup: its content id, and the best step at the time
        self._known_to_all: SavedCheckpoint | None = None
        self._being_told: SavedCheckpoint | None = None  # the best checkpoint, until all nodes have heard of it
        self._all_told_at = math.inf
        self._steps = 0
        self._held: Collection[Key] = ()
        self.before_leap: Key | None = None  # a checkpoint to keep while there is room, since the loss has leapt
        self.until_agreed: Collection[Key] = ()  # likewise, until the replicas are seen to agree after a later one
        self._free_space = Reading(storage.worker, math.inf)

    def adopt(self, path: str, content_id: str, backup: str, replaced: bool) -> None:
        """Take charge of a backup that was made as the script overwrote or removed its file."""
        catalog = self._catalog
        if (sidecar := catalog.file_at(path)) and sidecar.is_unread_sidecar:
            catalog.identify(sidecar, content_id, storage.stamp(backup))
        for file in (file for file in catalog.files() if file.content_id == content_id):
            if replaced and file.path == path:
                catalog.note_replaced(file)
            if file.backup != backup and not storage.exists(file.backup):  # mostly with no wait for the disk
                catalog.set_backup(file, backup)
            if file.has_flaw(FlawKind.GONE):  # it was looked for in the moment of its move
                catalog.check_again(file)
        if any(file.backup == backup for file in catalog.files()):
            return
        if self._shared:  # it may be the very one that another node counts on, and has yet to tell us of
            self._of_others[backup] = content_id, catalog.best_step
            self._folders.add(os.path.dirname(backup))
        else:
            self._release(backup)

    def last_good(self) -> tuple[SavedCheckpoint | None, set[SavedCheckpoint]]:
        """Return the best checkpoint that can be relied on, and all that are worth a copy: it, and any later."""
        catalog = self._catalog
        good = catalog.good()
        whole = (s for s, earlier in itertools.zip_longest(good, good[1:]) if _will_not_tear(s, earlier))
        last = next(whole, None)
        wanted = (self.before_leap, *self.until_agreed)
        later = (s for s in catalog.checkpoints if not last or s.step > last.step or s.key in wanted)
        worth_it = {s for s in later if catalog.state(s) is not State.BAD and not s.pretrained}
        return last, worth_it | set(good[: good.index(last) + 1] if last else good)

    def find_unreported(self, job: str) -> None:
        """A rank, or a whole node, may have made a backup and died before it could tell."""
        recent = {file for saved in self._catalog.candidates()[:BEST_KEPT] for file in saved.files}
        # Each look at an object takes a request, and only the last good ones can have got a copy.
        files = [file for file in self._catalog.files() if file in recent or not is_url(file.path)]
        files = [file for file in files if file.content_id and not storage.exists(file.backup)]
        lost = [file for file in files if not file.stamp or file.stamp != storage.stamp(file.path)]
        sizes = {file.size for file in lost}
        known = {file.backup for saved in self._catalog.checkpoints for file in saved.files}
        found = {}
        for folder in {storage.hidden_folder(file.path, job) for file in lost}:
            for backup in set(storage.backups_in(folder)) - known:
                if (storage.stamp(backup) or (0, 0))[0] in sizes:
                    found[storage.content_id(backup)] = backup
        for file in lost:
            if file.content_id and file.content_id in found:
                self.adopt(file.path, file.content_id, found[file.content_id], replaced=False)

    def begin_attempt(self, kept: int | None) -> None:
        self._kept = kept or BEST_KEPT
        self._given_back = 0
        self._known_to_all = self._catalog.best()  # the nodes have just agreed on it
        if kept:
            self.prune()

    def hold(self, keys: Collection[Key]) -> None:
        """Keep these checkpoints too, while there is room: were the job lost now, its state would name no newer."""
        self._held = keys
        self.prune()

    def needed(self, kept: int = BEST_KEPT) -> set[File]:
        """Return the files that need their backups, if so many good checkpoints are to keep them."""
        catalog = self._catalog
        held = (*self._held, self.before_leap, *self.until_agreed)
        recent = [
            *catalog.good()[:kept],
            *catalog.candidates()[: min(kept, _UNCHECKED_KEPT)],
            *catalog.checkpoints[-1:],
            *(saved for saved in catalog.checkpoints if kept > 1 and saved.key in held),
        ]
        needed = {file for saved in recent for file in saved.files if not file.flaw}
        for saved in catalog.checkpoints:  # it may be read again
            if saved.has_unreadable_file and saved.step > catalog.best_step:
                needed.update(saved.files)
        # A file that is being overwritten keeps its backup until its successor has proved good.
        settled: set[str] = set()
        overwritten: set[str] = set()
        for file in catalog.files():
            if file.state is State.GOOD:
                if file.path not in settled and (file.replaced or file.path in overwritten):
                    needed.add(file)
                settled.add(file.path)
            overwritten.add(file.path)
        return needed

    def prune(self) -> None:
        space_is_short = self._space_is_short()
        kept = 1 if space_is_short else self._kept
        if kept == 1 and (self._other_nodes_may_not_know() or self._best_may_yet_tear()):
            kept = BEST_KEPT
        elif space_is_short:  # perhaps too late for a save that has begun, which is then worth another try
            self._given_back = self.releasable_bytes()
        needed = self.needed(kept)
        if not space_is_short and kept > 1:
            needed |= self._may_be_sorted_now(kept)
        backups = {file.backup for file in needed}
        content_ids = {file.content_id for file in needed}
        self._release_where(lambda file: file.backup not in backups)
        for backup, (content_id, step) in list(self._of_others.items()):
            known = self._catalog.checkpoint_with(content_id)
            if content_id not in content_ids and (known or self._catalog.best_step > step):
                del self._of_others[backup]
                self._release(backup)

    def all_nodes_know_best(self, steps: int, now: float) -> bool:
        """Return True once for each best checkpoint, after 2 s of further steps.

        Every node has heard of it by then, so the older backup can go.
        """
        stepped = steps != self._steps
        self._steps = steps
        if not (self._being_told and stepped):
            return False
        self._all_told_at = min(self._all_told_at, now + _SECONDS_TO_TELL_ALL_NODES)
        if now < self._all_told_at:
            return False
        self._known_to_all = self._being_told
        self._being_told = None
        return True

    def releasable_bytes(self) -> int:
        """Return the space that comes free, or came in this attempt, when only the best checkpoint keeps backups."""
        needed = self.needed(1)
        extra = [file for file in self._catalog.files() if file.backup and file not in needed]
        return self._given_back + sum(
            file.size for file in extra if not is_url(file.path) and not storage.is_in_place(file)
        )

    def end_job(self, keep_only_copies: bool) -> None:
        # A second link to a file that is in place would only keep its space taken once the user deletes it.
        self._release_where(lambda file: not keep_only_copies or storage.is_in_place(file))
        for folder in self._folders:
            for unreported in () if keep_only_copies else storage.backups_in(folder):
                storage.release(unreported)
            storage.remove_if_empty(folder)
        change_times.put_folders_in_order({os.path.dirname(os.path.dirname(folder)) for folder in self._folders})

    def _may_be_sorted_now(self, kept: int) -> set[File]:
        """Scripts sort their checkpoints right after a save, and a release upsets the change times for a moment."""
        if all(saved.sealed for saved in self._catalog.checkpoints[-1:]):
            return set()
        recent = reversed(self._catalog.candidates()[: kept + 1])
        latest = {file.path: file for saved in recent for file in saved.own_files}
        return {file for file in latest.values() if not file.replaced}

    def _best_may_yet_tear(self) -> bool:
        """It looks whole, but until training goes on, a pointer or a further file may join it and be cut short."""
        best = self._catalog.best_candidate()
        return best is not None and not best.sealed and best is not self._known_to_all

    def _other_nodes_may_not_know(self) -> bool:
        """If a node is lost now, the others may take our best checkpoint for torn. The next save ends the wait."""
        best = self._catalog.best()
        is_new = self._shared and best is not self._known_to_all and best in self._catalog.checkpoints[-1:]
        being_told = best if is_new else None
        if being_told is not self._being_told:
            self._being_told = being_told
            self._all_told_at = math.inf
        return being_told is not None

    def _release_where(self, unneeded: Callable[[File], bool]) -> None:
        # What we found on the disk belongs to an earlier job.
        ours = [saved for saved in self._catalog.checkpoints if saved.origin is not Origin.FOUND]
        first_changed = len(ours)
        for number, saved in enumerate(ours):
            for file in saved.own_files:
                if file.backup and unneeded(file):
                    self._release(file.backup)
                    self._catalog.set_backup(file, None)
                    first_changed = first_changed if file.replaced else min(first_changed, number)
        change_times.put_in_order(ours[first_changed:])

    def _release(self, backup: str) -> None:
        storage.release(backup)
        self._folders.add(os.path.dirname(backup))

    def _space_is_short(self) -> bool:
        """Tell whether our fallback could be what makes the script's next save fail."""
        best = self._catalog.best_candidate()
        if not best:
            return False
        files = best.sound_files
        free = self._free_space.take(partial(storage.free_space, files[0].path))
        return free < 1.2 * sum(file.size for file in files)
