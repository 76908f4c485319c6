"""Takes charge of the backups that the probe makes, and releases each once it is no longer needed."""

import math
import os
from collections.abc import Callable

from ..probe.protocol.files import content_id_at, hidden_folder
from . import storage
from .catalog import BACKUPS_KEPT, GONE, UNREAD, Catalog, File, SavedCheckpoint
from .formats import stamp_of

_SECONDS_FOR_NEWS = 2.0  # for every node to hear of every other's part of a checkpoint


class Backups:
    def __init__(self, catalog: Catalog, shared: bool) -> None:
        """`shared`: other nodes keep backups in the same folders."""
        self._catalog, self._shared = catalog, shared
        self._kept, self._given_back = BACKUPS_KEPT, 0
        self._folders: set[str] = set()
        self._of_others: dict[
            str, tuple[str, int]
        ] = {}  # by backup: its content id, and the best step when it was made
        self._known_to_all: SavedCheckpoint | None = None
        self._news: SavedCheckpoint | None = (
            None  # the best checkpoint, while the fallback's release waits for it to spread
        )
        self._steps, self._spread_at = 0, math.inf

    def adopt(self, path: str, content_id: str, backup: str, replaced: bool) -> None:
        """A backup that was made as the script overwrote or removed its file."""
        if (sidecar := self._catalog.file_at(path)) and sidecar.content_id == UNREAD:
            sidecar.content_id, sidecar.stamp = content_id, stamp_of(backup)
        for file in self._catalog.files():
            if file.content_id != content_id:
                continue
            file.replaced |= replaced and file.path == path
            if not file.backup or not os.path.exists(file.backup):
                file.backup = backup
            if file.flaw == GONE:  # it was looked for in the moment of its move
                file.flaw, file.checked = None, False
        if any(file.backup == backup for file in self._catalog.files()):
            return
        if self._shared:  # it may be the very one that another node counts on, and has yet to tell us of
            self._of_others[backup] = content_id, self._best_step()
            self._folders.add(os.path.dirname(backup))
        else:
            self._release(backup)

    def find_untold(self, job: str) -> None:
        """A rank, or a whole node, may have made a backup and died before it could tell."""
        files = [file for file in self._catalog.files() if file.content_id and not os.path.exists(file.backup or "")]
        lost = [file for file in files if not file.stamp or file.stamp != stamp_of(file.path)]
        sizes, found = {file.size for file in lost}, {}
        for folder in {hidden_folder(file.path, job) for file in lost}:
            known = {file.backup for saved in self._catalog.sets for file in saved.files}
            for backup in set(storage.backups_in(folder)) - known:
                if (stamp_of(backup) or (0, 0))[0] in sizes:
                    found[content_id_at(backup)] = backup
        for file in lost:
            if file.content_id and file.content_id in found:
                self.adopt(file.path, file.content_id, found[file.content_id], replaced=False)

    def begin_attempt(self, kept: int | None) -> None:
        self._kept, self._given_back = kept or BACKUPS_KEPT, 0
        self._known_to_all = self._best()  # the nodes have just agreed on it
        if kept:
            self.prune()

    def prune(self) -> None:
        short = self._space_is_short()
        kept = 1 if short else self._kept
        if kept == 1 and (self._waits_for_news() or self._best_may_yet_tear()):
            kept = BACKUPS_KEPT
        elif short:  # perhaps too late for a save that has begun, which is then worth another try
            self._given_back = self.releasable_bytes()
        needed = self._catalog.needs_backup(kept)
        backups, content_ids = {file.backup for file in needed}, {file.content_id for file in needed}
        self._release_where(lambda file: file.backup not in backups)
        for backup, (content_id, step) in list(self._of_others.items()):
            known = self._catalog.set_with(content_id)
            if content_id not in content_ids and (known or self._best_step() > step):
                del self._of_others[backup]
                self._release(backup)

    def all_nodes_know_best(self, steps: int, now: float) -> bool:
        """True once, when training has gone on for a while. That shows that no node died before it could tell."""
        stepped, self._steps = steps != self._steps, steps
        if not (self._news and stepped):
            return False
        self._spread_at = min(self._spread_at, now + _SECONDS_FOR_NEWS)
        if now < self._spread_at:
            return False
        self._known_to_all, self._news = self._news, None
        return True

    def releasable_bytes(self) -> int:
        """The space that comes free, or came in this attempt, when only the best checkpoint keeps its backups."""
        needed = self._catalog.needs_backup(1)
        extra = [file for file in self._catalog.files() if file.backup and file not in needed]
        return self._given_back + sum(file.size for file in extra if content_id_at(file.path) != file.content_id)

    def end_job(self, keep_only_copies: bool) -> None:
        # A second link to a file that is in place would only keep its space taken once the user deletes it.
        self._release_where(lambda file: not keep_only_copies or content_id_at(file.path) == file.content_id)
        for folder in self._folders:
            for untold in () if keep_only_copies else storage.backups_in(folder):
                storage.release(untold)
            storage.remove_if_empty(folder)

    def _best(self) -> SavedCheckpoint | None:
        return next(iter(self._catalog.good()), None)

    def _best_step(self) -> int:
        return best.step if (best := self._best()) else 0

    def _best_may_yet_tear(self) -> bool:
        """It looks whole, but until training goes on, a pointer or a further file may join it and be cut short."""
        return any(not best.sealed and best is not self._known_to_all for best in self._catalog.candidates()[:1])

    def _waits_for_news(self) -> bool:
        """If a node is lost now, the others may take our best checkpoint for torn. The next save ends the wait."""
        best = self._best()
        news = best if self._shared and best is not self._known_to_all and best in self._catalog.sets[-1:] else None
        if news is not self._news:
            self._news, self._spread_at = news, math.inf
        return news is not None

    def _release_where(self, unneeded: Callable[[File], bool]) -> None:
        # What we found on the disk belongs to an earlier job.
        for file in (file for saved in self._catalog.sets if saved.origin != "found" for file in saved.own_files):
            if file.backup and unneeded(file):
                self._release(file.backup)
                file.backup = None

    def _release(self, backup: str) -> None:
        storage.release(backup)
        self._folders.add(os.path.dirname(backup))

    def _space_is_short(self) -> bool:
        """Whether our fallback could be what makes the script's next save fail."""
        files = [file for saved in self._catalog.candidates()[:1] for file in saved.sound_files]
        return bool(files) and storage.free_space(files[0].path) < 1.2 * sum(file.size for file in files)


def pin(saved: SavedCheckpoint, job: str) -> str:
    """Keep a checkpoint for good, and return where. It must be in place."""
    main, files = saved.path_for(), saved.sound_files
    folder = storage.make_hidden(files[0].path, job, f"pinned-{saved.step}")
    root = os.path.commonpath([os.path.dirname(main), *(os.path.dirname(file.path) for file in files)])
    for file in (file for file in files if not file.owner):
        if not os.path.exists(target := os.path.join(folder, os.path.relpath(file.path, root))):
            storage.put_back(file.path, target)
    return os.path.join(folder, os.path.relpath(main, root))
