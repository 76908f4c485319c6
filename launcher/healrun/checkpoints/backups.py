"""Takes charge of the spares that the probe makes, and releases each once it is no longer needed."""

import math
import os
from collections.abc import Callable

from ..probe.protocol.files import hidden_folder, mark_at
from . import storage
from .catalog import GONE, SPARES_KEPT, UNREAD, Catalog, File, SavedCheckpoint
from .formats import stamp_of

_SECONDS_FOR_NEWS = 2.0  # for every node to hear of every other's part of a checkpoint


class Backups:
    def __init__(self, catalog: Catalog, shared: bool) -> None:
        """`shared`: other nodes keep spares in the same folders."""
        self._catalog, self._shared = catalog, shared
        self._kept, self._given_back = SPARES_KEPT, 0
        self._folders: set[str] = set()
        self._of_others: dict[str, tuple[str, int]] = {}  # by spare: its mark, and the best step when it was made
        self._known_to_all: SavedCheckpoint | None = None
        self._news: SavedCheckpoint | None = (
            None  # the best checkpoint, while the fallback's release waits for it to spread
        )
        self._steps, self._spread_at = 0, math.inf

    def adopt(self, path: str, mark: str, spare: str, replaced: bool) -> None:
        """A spare that was made as the script overwrote or removed its file."""
        if (companion := self._catalog.file_at(path)) and companion.mark == UNREAD:
            companion.mark, companion.stamp = mark, stamp_of(spare)
        for file in self._catalog.files():
            if file.mark != mark:
                continue
            file.replaced |= replaced and file.path == path
            if not file.spare or not os.path.exists(file.spare):
                file.spare = spare
            if file.flaw == GONE:  # it was looked for in the moment of its move
                file.flaw, file.checked = None, False
        if any(file.spare == spare for file in self._catalog.files()):
            return
        if self._shared:  # it may be the very one that another node counts on, and has yet to tell us of
            self._of_others[spare] = mark, self._best_step()
            self._folders.add(os.path.dirname(spare))
        else:
            self._release(spare)

    def find_untold(self, job: str) -> None:
        """A rank, or a whole node, may have made a spare and died before it could tell."""
        files = [file for file in self._catalog.files() if file.mark and not os.path.exists(file.spare or "")]
        lost = [file for file in files if not file.stamp or file.stamp != stamp_of(file.path)]
        sizes, found = {file.size for file in lost}, {}
        for folder in {hidden_folder(file.path, job) for file in lost}:
            known = {file.spare for saved in self._catalog.sets for file in saved.files}
            for spare in set(storage.spares_in(folder)) - known:
                if (stamp_of(spare) or (0, 0))[0] in sizes:
                    found[mark_at(spare)] = spare
        for file in lost:
            if file.mark and file.mark in found:
                self.adopt(file.path, file.mark, found[file.mark], replaced=False)

    def begin_attempt(self, kept: int | None) -> None:
        self._kept, self._given_back = kept or SPARES_KEPT, 0
        self._known_to_all = self._best()  # the nodes have just agreed on it
        if kept:
            self.prune()

    def prune(self) -> None:
        short = self._space_is_short()
        kept = 1 if short else self._kept
        if kept == 1 and (self._waits_for_news() or self._best_may_yet_tear()):
            kept = SPARES_KEPT
        elif short:  # perhaps too late for a save that has begun, which is then worth another try
            self._given_back = self.releasable_bytes()
        needed = self._catalog.needs_spare(kept)
        spares, marks = {file.spare for file in needed}, {file.mark for file in needed}
        self._release_where(lambda file: file.spare not in spares)
        for spare, (mark, step) in list(self._of_others.items()):
            known = self._catalog.set_with(mark)
            if mark not in marks and (known or self._best_step() > step):
                del self._of_others[spare]
                self._release(spare)

    def news_has_spread(self, steps: int, now: float) -> bool:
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
        """The space that comes free, or came in this attempt, when only the best checkpoint keeps its spares."""
        needed = self._catalog.needs_spare(1)
        extra = [file for file in self._catalog.files() if file.spare and file not in needed]
        return self._given_back + sum(file.size for file in extra if mark_at(file.path) != file.mark)

    def end_job(self, keep_only_copies: bool) -> None:
        # A second link to a file that is in place would only keep its space taken once the user deletes it.
        self._release_where(lambda file: not keep_only_copies or mark_at(file.path) == file.mark)
        for folder in self._folders:
            for untold in () if keep_only_copies else storage.spares_in(folder):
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
            if file.spare and unneeded(file):
                self._release(file.spare)
                file.spare = None

    def _release(self, spare: str) -> None:
        storage.release(spare)
        self._folders.add(os.path.dirname(spare))

    def _space_is_short(self) -> bool:
        """Whether our fallback could be what makes the script's next save fail."""
        files = [file for saved in self._catalog.candidates()[:1] for file in saved.sound_files]
        return bool(files) and storage.free_space(files[0].path) < 1.2 * sum(file.size for file in files)


def pin(saved: SavedCheckpoint, job: str) -> str:
    """Keep a checkpoint for good, and return where. It must be in place."""
    main, files = saved.path_for(), saved.sound_files
    folder = storage.make_hidden(files[0].path, job, f"pinned-{saved.step}")
    root = os.path.commonpath([os.path.dirname(main), *(os.path.dirname(file.path) for file in files)])
    for file in (file for file in files if not file.keeper):
        if not os.path.exists(target := os.path.join(folder, os.path.relpath(file.path, root))):
            storage.put_back(file.path, target)
    return os.path.join(folder, os.path.relpath(main, root))
