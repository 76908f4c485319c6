"""The supervisor's side of checkpoints, with no job around it."""

from healrun.checkpoints.backups import Backups
from healrun.checkpoints.catalog import Catalog
from healrun.checkpoints.tracker import Tracker


def new_tracker(call_soon=lambda call: call(), shared=False):
    catalog = Catalog()
    return Tracker(catalog, Backups(catalog, shared), call_soon, write=lambda *_, **__: None)
