"""Looks into a file that the script failed to load."""

import os
from typing import Any

from ..probe.protocol.files import content_id_at, pattern_of
from . import storage
from .catalog import Catalog, File, SavedCheckpoint
from .formats import flaw_in, stamp_of


def examine(catalog: Catalog, path: str, attempt: int) -> dict[str, Any]:
    """Facts about the file. If it is bad and can be replaced, the catalog learns that, so that it is set aside."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return {}
    known = catalog.file_at(path)
    intact = known is not None and content_id_at(path) == known.content_id
    flaw = flaw_in(path, saved_whole=intact)
    if not flaw:
        return {}
    if known and intact:
        known.flaw = flaw
    replaceable = known is not None or _has_stand_in(catalog, path, attempt)
    if replaceable and not intact:
        step = max((saved.step for saved in catalog.sets), default=0)
        catalog.sets.append(SavedCheckpoint(step, attempt, "found", files=[File(path, 0, frozenset(), flaw=flaw)]))
    return {"flaw": flaw, "replaceable": replaceable}


def _has_stand_in(catalog: Catalog, path: str, attempt: int) -> bool:
    for file in (file for saved in catalog.good() for file in saved.sound_files):
        if os.path.dirname(file.path) == os.path.dirname(path) and pattern_of(file.path) == pattern_of(path):
            return True
    if found := storage.predecessor(path):
        name, place = found
        kinds = frozenset({"weights", "optimizer"})
        file = File(name, 0, kinds, content_id_at(place), place, checked=True, stamp=stamp_of(place))
        catalog.set_at(0, attempt, "found").files.append(file)
    return found is not None
