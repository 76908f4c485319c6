"""Reports the user's code and configuration as the script reads them, and the folders that it makes for its output."""

from __future__ import annotations

import os
import re
from typing import Any

from ..protocol.files import HIDDEN, is_step_folder, path_of
from ..protocol.messages import MadeFolder, ReadSources, Wrote
from ..runtime import channel, ranks
from ..runtime.hooks import on_audit
from ..runtime.plan import PLAN
from ..runtime.source import is_users_code
from ..training import steps

_CONFIGURATION = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin", ".py")
_NOT_OUTPUT = re.compile(r"/(\.|__pycache__|tmp\w{8}|pymp-|torchelastic_|torchinductor_|wandb)")
_MOST_CONFIGURATIONS = 200  # more than this is a data set
_MOST_MODULES = 1000
_MOST_WRITTEN = 2000
_MOST_FOLDERS = 200


class _State:
    """This holds the files that have been seen, so that each is reported once."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.configurations: set[str] = set()
        self.written: set[str] = set()
        self.folders = 0


_state = _State()


def install() -> None:
    on_audit("exec", _running)
    on_audit("open", _opening)
    on_audit("os.rename", lambda source, target, *_: _writing(target))
    on_audit("os.mkdir", _making_folder)


def _running(code: Any) -> None:
    """A module is reported as it begins to run, so that no edit can come between that and the supervisor's look."""
    path = getattr(code, "co_filename", "")
    if path.endswith(".py") and is_users_code(path) and len(_state.modules) < _MOST_MODULES:
        _note_read(path, _state.modules)


def _opening(path: Any, mode: Any, flags: int) -> None:
    if isinstance(path, int) or not os.fsdecode(path).endswith(_CONFIGURATION):
        return
    if flags & (os.O_WRONLY | os.O_RDWR):
        _writing(path)
    elif not steps.position() and len(_state.configurations) < _MOST_CONFIGURATIONS:
        _note_read(os.path.abspath(os.fsdecode(path)), _state.configurations)


def _note_read(given: str, seen: set[str]) -> None:
    if not is_users_code(given) or not (path := path_of(given)) or path in seen:
        return
    seen.add(path)
    if PLAN.at_import["slot"] == 0 and ranks.rank() == PLAN.at_import["rank"]:  # one process of a node is enough
        channel.send(ReadSources([path]))


def _writing(given: Any) -> None:
    """What the job writes is its output, and not the user's. Code may be written before it is first read."""
    path = path_of(given) if os.fsdecode(given).endswith(_CONFIGURATION) else None
    if not path or path in _state.written:
        return
    is_new_code = path.endswith(".py") and is_users_code(path) and len(_state.written) < _MOST_WRITTEN
    if is_new_code or path in _state.configurations or path in _state.modules:
        _state.written.add(path)
        channel.send(Wrote(path))


def _making_folder(path: Any, mode: int, folder: int = -1) -> None:
    if steps.position() or folder not in (-1, None) or _state.folders > _MOST_FOLDERS:
        return
    _state.folders += 1
    name = path_of(path) or ""
    below = os.path.join(os.sep, os.path.relpath(name)).replace("/..", "")
    if not (os.path.exists(name) or is_step_folder(name) or HIDDEN in name or _NOT_OUTPUT.search(below)):
        channel.send(MadeFolder(name))
