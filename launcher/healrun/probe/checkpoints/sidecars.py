"""Reports the small files of state that a script writes beside a checkpoint, such as state.json or `latest`.

They have to be rolled back with it. Nothing says when such a file is closed, so only its opening is reported,
and the supervisor reads it once it is about to be replaced, or the attempt has ended.
"""

from __future__ import annotations

import os

from ..protocol.files import holds_state, is_step_folder, path_of
from ..protocol.messages import Sidecar
from ..runtime import channel, ranks
from ..runtime.hooks import on_audit
from ..training import steps
from . import backups

_MOST_A_STEP = 32
_MOST_IN_A_FOLDER = 256


class _State:
    """This holds the files that have been written in one step."""

    def __init__(self) -> None:
        self.step = 0
        self.opened: dict[str, bool] = {}  # and whether each has been reported
        self.saved: set[str] = set()


_state = _State()


def install() -> None:
    on_audit("open", _opening, keep_on=True)
    on_audit("os.rename", _renaming, keep_on=True)


def saved(path: str, step: int) -> None:
    if step == _catch_up():
        _state.saved.add(path)
        _report()


def folder_saved(folder: str, step: int) -> None:
    """A framework has finished this folder, so whatever else is in it belongs to the checkpoint too."""
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
    for path in paths[:_MOST_IN_A_FOLDER] if ranks.rank() == 0 else ():
        backups.watch(path)
        channel.send(Sidecar(path=path, step=step))


def _catch_up() -> int:
    if _state.step != steps.position():
        _state.step = steps.position()
        _state.opened.clear()
        _state.saved.clear()
    return _state.step


def _opening(path: object, mode: object, flags: int) -> None:
    if not (flags & (os.O_TRUNC | os.O_EXCL) and mode and steps.position()) or isinstance(path, int):
        return
    _note(path_of(path))


def _renaming(source: object, target: object, *folders: int) -> None:
    """A temporary name may say nothing of what the file is."""
    _catch_up()
    old = path_of(source)
    if _state.step and old and os.path.isfile(old) and not os.path.islink(str(source)) and not backups.watches(old):
        _state.opened.pop(old, None)
        _note(path_of(target))


def _note(path: str | None) -> None:
    _catch_up()
    if path and holds_state(path) and len(_state.opened) < _MOST_A_STEP and not ranks.in_loader_worker():
        _state.opened[path] = False
        _report()


def _report() -> None:
    folders = {os.path.dirname(path) for path in _state.saved}
    near = folders | {os.path.dirname(folder) for folder in folders if is_step_folder(folder)}
    for path, reported in _state.opened.items():
        if not reported and os.path.dirname(path) in near and path not in _state.saved:
            _state.opened[path] = True
            backups.watch(path)
            channel.send(Sidecar(path=path, step=_state.step))
