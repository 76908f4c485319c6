"""Between attempts, arranges the disk so that the chosen checkpoint is the newest one that the script can see."""

import contextlib
import os
from collections.abc import Callable

from ..probe.protocol.files import content_id_at, pattern_of
from . import storage
from .catalog import GONE, TORN, Catalog, File, SavedCheckpoint

OnSetAside = Callable[[str, str, str], None]  # the path, where it went, and its flaw


def restore(
    catalog: Catalog, chosen: SavedCheckpoint | None, job: str, on_set_aside: OnSetAside, training_since: float
) -> None:
    """Raises OSError if the chosen checkpoint cannot be put in place."""
    sound = [file for s in reversed(catalog.sets) if not catalog.flaw_of(s) for file in s.sound_files]
    sound_content_ids = {file.content_id for file in sound}
    emptied: list[str] = []

    def set_aside(path: str, flaw: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # another node was first
            on_set_aside(path, storage.set_aside(path, job), flaw)
        emptied.append(path)

    def put_back(file: File, path: str) -> None:
        if not file.owner and content_id_at(path) != file.content_id and (source := storage.locate(file)):
            if os.path.lexists(path):
                set_aside(path, TORN if file.replaced else "is not the checkpoint that was saved there")
            storage.put_back(source, path)

    later = [s for s in catalog.sets if s.origin != "loaded" and s.step >= (chosen.step if chosen else 0)]
    for saved in reversed(later):
        set_flaw = catalog.flaw_of(saved)
        for file in reversed(saved.own_files):
            flaw = file.flaw or (set_flaw if file.content_id else TORN)
            for path in file.names if flaw else ():
                if flaw and os.path.isfile(path) and content_id_at(path) not in sound_content_ids:
                    set_aside(path, flaw)

    # The chosen one first; then whatever else a bad file had displaced, such as an earlier best.pt.
    for file in chosen.sound_files if chosen else ():
        put_back(file, file.path)
        for path in file.other_names:
            if content_id_at(path) not in sound_content_ids:
                put_back(file, path)
    for file in sound:
        for path in file.names:
            if path in emptied and not os.path.lexists(path):
                put_back(file, path)

    # A script may also find a bad checkpoint by its folder, or through a pointer.
    gone = [path for path in emptied if not os.path.lexists(path)]
    in_use = {os.path.dirname(file.path) for file in sound}
    for saved in later:
        if (
            saved.folder
            and saved.own_files
            and saved.folder not in in_use
            and catalog.flaw_of(saved)
            and _holds_nothing_else(saved.folder, training_since)
        ):
            set_aside(saved.folder, "is the folder of a bad checkpoint")
            gone.append(saved.folder)
    good = [*(file.path for file in chosen.sound_files), chosen.folder or ""] if chosen else []
    for path in gone:
        with contextlib.suppress(OSError):  # the proof of the resume will show if this mattered
            storage.repoint(path, next((name for name in good if pattern_of(name) == pattern_of(path)), None), job)
    catalog.sets = [saved for saved in catalog.sets if saved not in later or not _is_spent(catalog, saved)]
    for saved in later:  # a torn version is out of the way now, so a later rename of its path is not about it
        saved.files = [file for file in saved.files if file.owner or (file.content_id and file.flaw in (None, GONE))]


def _is_spent(catalog: Catalog, saved: SavedCheckpoint) -> bool:
    if not catalog.flaw_of(saved):
        return False
    for file in saved.own_files:
        if file.backup and not any(
            other.backup == file.backup for other in catalog.files() if other not in saved.files
        ):
            storage.release(file.backup)  # its bytes have been set aside under their own name
    return True


def _holds_nothing_else(folder: str, training_since: float) -> bool:
    """Whether the folder came with the save. One with older files in it is the user's."""
    try:
        fresh = all(entry.stat(follow_symlinks=False).st_mtime >= training_since - 1 for entry in os.scandir(folder))
        return fresh and not os.path.samefile(folder, ".")
    except OSError:
        return False
