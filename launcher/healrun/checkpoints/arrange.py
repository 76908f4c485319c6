"""Between attempts, arranges the files so that the chosen checkpoint is the newest one that the script can see."""

import contextlib
import errno
import os
from collections.abc import Callable

from ..probe.protocol.files import pattern_of
from ..probe.protocol.objects import is_url
from . import objects, storage
from .catalog import Catalog
from .model import TORN, File, Flaw, FlawKind, Origin, SavedCheckpoint

OnSetAside = Callable[[str, str, str, int | None], None]  # the path, where it went, its flaw, and its step if known


def arrange(
    catalog: Catalog, chosen: SavedCheckpoint | None, job: str, on_set_aside: OnSetAside, training_since: float
) -> None:
    """Raise OSError if the chosen checkpoint cannot be put in place."""
    for file in chosen.sound_files if chosen else ():
        if not (file.owner or file.optional or file.is_unread_sidecar or storage.locate(file)):
            raise FileNotFoundError(errno.ENOENT, "a file of the checkpoint cannot be found", file.path)
    later = [saved for saved in catalog.checkpoints if _stands_in_the_way(saved, chosen)]
    bad = [saved for saved in later if catalog.flaw_of(saved)]
    mover = _Mover(catalog, job, on_set_aside)
    for saved in reversed(later):
        mover.set_bad_files_aside(saved)
    mover.put_good_files_back(chosen)
    for saved in bad:
        mover.set_folder_aside(saved, training_since)
    mover.repoint(chosen)

    catalog.forget(bad)
    in_use = {file.backup for file in catalog.files()}
    for file in (file for saved in bad for file in saved.own_files):
        if file.backup and file.backup not in in_use:
            storage.release(file.backup)  # its bytes have been set aside under their own name
    for saved in later:  # a torn version is out of the way now, so a later rename of its path is not about it
        catalog.forget_files(saved, lambda file: not (file.owner or file.sound or file.has_flaw(FlawKind.GONE)))


def _stands_in_the_way(saved: SavedCheckpoint, chosen: SavedCheckpoint | None) -> bool:
    if saved.origin is Origin.LOADED:
        return False
    if chosen:
        return saved.step >= chosen.step
    return not saved.has_unreadable_file  # it may be all that the job has


def _culprit(saved: SavedCheckpoint, flaw: Flaw) -> str | None:
    """Return the name of the file from which the checkpoint has this flaw."""
    bad = (file for file in saved.files if not file.sound and (file.flaw or TORN) == flaw)
    return next((os.path.basename(file.path) for file in bad), None)


def _why_with_the_rest(saved: SavedCheckpoint, flaw: Flaw) -> str:
    """Say why a file is set aside with which nothing is wrong."""
    if flaw.kind in (FlawKind.ROLLED_BACK, FlawKind.PASSED_OVER):
        return flaw.text
    culprit = _culprit(saved, flaw)
    return f"belongs to a checkpoint {f'whose {culprit}' if culprit else 'that'} {flaw.text}"


class _Mover:
    """The mover takes bad files out of the script's sight, and gives their names back to good ones."""

    def __init__(self, catalog: Catalog, job: str, on_set_aside: OnSetAside) -> None:
        self._catalog = catalog
        self._job = job
        self._on_set_aside = on_set_aside
        self._sound = [f for s in reversed(catalog.checkpoints) if not catalog.flaw_of(s) for f in s.sound_files]
        # All empty files have one content id, so a marker would pass for a save that was torn at its start.
        self._sound_ids = {file.content_id for file in self._sound if file.size}
        self._emptied: list[str] = []

    def set_bad_files_aside(self, saved: SavedCheckpoint) -> None:
        flaw_of_all = self._catalog.flaw_of(saved)
        is_sound = flaw_of_all is not None and flaw_of_all.kind is FlawKind.PASSED_OVER
        with_the_rest = _why_with_the_rest(saved, flaw_of_all) if flaw_of_all else None
        for file in reversed(saved.own_files):
            if is_sound and file.sound and file.optional:
                continue  # it is still the best model so far
            why = with_the_rest if file.sound else (file.flaw or TORN).text
            for path in file.names:
                if why and storage.is_file(path) and not self._is_sound(path):
                    self._set_aside(path, why, saved.step)

    def put_good_files_back(self, chosen: SavedCheckpoint | None) -> None:
        """The chosen one comes first, and then whatever else a bad file had displaced, such as an earlier best.pt."""
        for file in chosen.sound_files if chosen else ():
            self._put_back(file, file.path)
            for path in () if is_url(file.path) else file.other_names:  # an object's copies are files of their own
                if storage.content_id(path) not in self._sound_ids:
                    self._put_back(file, path)
        for file in self._sound:
            for path in file.names:
                if path in self._emptied and not storage.exists(path):
                    self._put_back(file, path)

    def set_folder_aside(self, bad: SavedCheckpoint, training_since: float) -> None:
        """A script may find a checkpoint by its folder alone. One with older files in it is the user's, and stays."""
        in_use = {os.path.dirname(file.path) for file in self._sound}
        if bad.folder and bad.own_files and bad.folder not in in_use and storage.is_new(bad.folder, training_since):
            flaw = self._catalog.flaw_of(bad) or TORN
            culprit = _culprit(bad, flaw)
            self._set_aside(bad.folder, f"is a checkpoint whose {culprit} {flaw.text}" if culprit else flaw.text)

    def repoint(self, chosen: SavedCheckpoint | None) -> None:
        """A script may also find a checkpoint through a link, or a file that names it."""
        good = [*(file.path for file in chosen.sound_files), chosen.folder or ""] if chosen else []
        for path in [path for path in self._emptied if not storage.exists(path)]:
            with contextlib.suppress(OSError):  # the check of the resume will show if this mattered
                alike = next((name for name in good if pattern_of(name) == pattern_of(path)), None)
                storage.repoint(path, alike, self._job)

    def _is_sound(self, path: str) -> bool:
        content_id = storage.content_id(path)
        if content_id in self._sound_ids:
            return True
        if content_id and any(path in file.names and file.content_id == content_id for file in self._sound):
            return True
        return is_url(path) and any(file.path == path and storage.is_in_place(file) for file in self._sound)

    def _set_aside(self, path: str, flaw: str, step: int | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):  # another node was first
            self._on_set_aside(path, storage.set_aside(path, self._job), flaw, step)
        self._emptied.append(path)

    def _put_back(self, file: File, path: str) -> None:
        if not file.owner and not storage.holds(path, file) and (source := storage.locate(file)):
            if storage.exists(path):
                self._set_aside(path, self._why_in_the_way(file, path))
            storage.put_back(source, path)
            if is_url(path):
                found = objects.look(path)
                self._catalog.identify(file, found.content_id, found.stamp)
                self._catalog.note_replaced(file, False)
                self._sound_ids.add(found.content_id)

    def _why_in_the_way(self, file: File, path: str) -> str:
        content_id = storage.content_id(path)
        saves = (other for other in self._catalog.files() if other.was_sound and other.size)
        if any(other.content_id == content_id for other in saves):
            return "is a later save, which is not the best to resume from"
        return TORN.text if file.replaced else "is not the checkpoint that was saved there"
