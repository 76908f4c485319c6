"""Looks into a file that the script failed to load."""

import os

from healrun_policies.model.facts import Facts

from ..probe.protocol.files import pattern_of
from . import storage
from .catalog import Catalog
from .formats import flaw_in, holds_optimizer
from .model import File, FlawKind, Origin, State


def examine(catalog: Catalog, path: str, attempt: int) -> Facts:
    """If the file is bad and can be replaced, the catalog learns that, so that it is set aside."""
    if not storage.is_file(path):
        return Facts()
    known = catalog.file_at(path)
    intact = known is not None and storage.content_id(path) == known.content_id
    flaw = flaw_in(path, saved_whole=intact)
    if not flaw or flaw.kind is FlawKind.UNREADABLE:
        return Facts()
    if known and intact:
        catalog.reject_file(known, flaw)
    replaceable = known is not None or _has_stand_in(catalog, path, attempt)
    if replaceable and not intact:
        catalog.add_damaged(path, attempt, flaw)
    return Facts(flaw=flaw.text, replaceable=replaceable)


def _has_stand_in(catalog: Catalog, path: str, attempt: int) -> bool:
    for file in (file for saved in catalog.good() for file in saved.sound_files):
        if os.path.dirname(file.path) == os.path.dirname(path) and pattern_of(file.path) == pattern_of(path):
            return True
    if earlier := _predecessor(path):
        catalog.add(catalog.checkpoint_at(0, attempt, Origin.FOUND), earlier)
    return earlier is not None


def _predecessor(damaged: str) -> File | None:
    """Find an earlier job's intact checkpoint to take a damaged one's place."""
    if "rank" in os.path.basename(damaged).lower():
        return None  # a like name could be another rank's shard
    for name, place in storage.older_and_alike(damaged):
        if holds_optimizer(place) and not flaw_in(place, saved_whole=False):
            kinds = frozenset({"weights", "optimizer"})
            content_id = storage.content_id(place)
            return File(name, 0, kinds, State.GOOD, content_id=content_id, backup=place, stamp=storage.stamp(place))
    return None
