"""Keeps a replay from doing again what the script has done already: its output, and its changes to files.

Output goes to a file with no name, under the descriptor that the script writes to. At the log's end that descriptor is
pointed at the real file, so the script's own objects are never replaced.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
import shutil
import sys
import time
import weakref
from typing import Any, Iterable

from ..protocol.files import folders_above
from ..protocol.process import scratch_file
from ..protocol.rescue import log_folder
from ..runtime import events, ranks
from ..runtime.hooks import Builtin, patch
from ..runtime.plan import PLAN
from ..training import outputs, tables
from .current import current, or_give_up, plan, program, refuse

_open = io.open
_unlink = os.unlink
_rmdir = os.rmdir
# A script may well keep its own results in ~/.cache, or in memory.
_NOT_THE_SCRIPTS = re.compile(
    r"^/(dev(?!/shm/)|proc|sys)/|/(__pycache__|\.triton|\.healrun|wandb|mlruns)/|/(torchinductor_|pymp-)"
    r"|/\.(cache|config)/(huggingface|torch|torch_extensions|flashinfer|matplotlib|Ultralytics)/"
)
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")


class _State:
    """This holds the files that the script has open for writing, and which of them are diverted."""

    def __init__(self) -> None:
        self.began = time.time()
        self.is_muted = False  # from the replay's first step to the log's end
        self.is_over = False
        self.files: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # and their paths
        self.diverted: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()  # the real descriptor
        self.streams: dict[int, int] = {}  # the real descriptors of stdout and stderr
        self.still_muted: set[str] = set()
        self.appended: set[str] = set()
        self.written_anew: set[str] = set()
        self.not_written: set[str] = set()
        self.not_saved: set[str] = set()  # those of them that hold state
        self.not_removed: set[str] = set()
        self.made_folders: set[str] = set()

    def forget(self) -> None:
        self.__init__()  # type: ignore[misc]
        self.is_over = True


_state = _State()


def install() -> None:
    builtins.open = io.open = Builtin(_open, _opening, "io")
    if "bz2" in sys.modules:  # shutil has imported it
        sys.modules["bz2"]._builtin_open = io.open  # type: ignore[attr-defined]
    _pass_on_to_pathlib(open=io.open)
    os.register_at_fork(after_in_child=_state.forget)
    events.when_plan_is_ready(_prepare_for_replay)


def is_muted() -> bool:
    return _state.is_muted


def has_ended() -> bool:
    return not (_state.is_muted or _state.still_muted)


def is_the_logged_program() -> bool:
    return program() == _logged_program() and not ranks.in_loader_worker()


def flush_files() -> None:
    for file in [sys.stdout, *(reference() for reference in _state.files.keyrefs())]:
        try:
            if file is not None and not file.closed:
                file.flush()
        except (OSError, ValueError, RuntimeError, AttributeError):  # the script meets that at its own next write
            continue


def mute() -> None:
    flush_files()
    _state.is_muted = True
    for file in list(_state.files):
        if file not in _state.diverted and not file.closed:
            _state.diverted[file] = _divert(file.fileno())
    _state.streams = {descriptor: _divert(descriptor, os.open(os.devnull, os.O_WRONLY)) for descriptor in (1, 2)}


def check_files() -> None:
    """The state is about to be back. From then on files change again, so that a save that was cut short is made."""
    for file in list(_state.diverted):
        is_log = outputs.is_log(_state.files[file]) and not _state.files[file].endswith(_COMPRESSED)
        if not file.closed and "b" in file.mode and not is_log:
            refuse(f"the script keeps {file.name} open, and only text can be added to what it wrote before")
    for path in _state.not_saved:
        is_gone = any(each in _state.not_removed for each in (path, *folders_above(path)))
        # A folder that is named for the time is new. Its earlier files are in that of the attempt before.
        if not (is_gone or os.path.lexists(path)) and os.path.dirname(path) not in _state.made_folders:
            refuse(f"{os.path.basename(path)} was saved in a step that is replayed, and is no longer there")


def end(but_for: Iterable[str] = ()) -> None:
    """The log has ended. Some files have got more since, and those stay muted until this is called again."""
    flush_files()
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
    _state.is_muted = False
    _state.is_over = True
    _state.still_muted = set(but_for)
    for descriptor, real in _state.streams.items():
        _point(descriptor, real)
    _state.streams = {}
    for file in [file for file in _state.diverted if _state.files[file] not in _state.still_muted]:
        saved = _state.diverted.pop(file)
        if not file.closed:
            path = _state.files[file]
            tables.note_opening(path, os.O_APPEND, has_trained=True)
            real = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666) if saved is None else saved
            _point(file.fileno(), real)


def files_added_to() -> set[str]:
    """Return those that are open, and those that have been opened for appending since this was last asked."""
    paths, _state.appended = _state.appended, set()
    for reference in _state.files.keyrefs():  # a copy, since another thread may open a file meanwhile
        if (file := reference()) is not None and not file.closed:
            paths.add(_state.files[file])
    return paths


def is_open_in_a_cache(target: Any) -> bool:
    """Such a file has been emptied for real, so it must be filled."""
    name = getattr(target, "name", None) if isinstance(target, io.IOBase) else None
    return isinstance(name, str) and _is_not_the_scripts(os.path.abspath(name))


def note_not_saved(target: Any) -> None:
    name = getattr(target, "name", target) if isinstance(target, io.IOBase) else target
    if path := _path_at_stake(name):
        _note_not_made(path)


def _note_not_made(path: str) -> None:
    _state.not_written.add(path)
    _state.not_saved.add(path)
    _state.not_removed.discard(path)


@functools.lru_cache(maxsize=None)
def _logged_program() -> str:
    path = os.path.join(log_folder(plan()["record"], plan()["log"], 0), "program")
    with contextlib.suppress(OSError), _open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


def _prepare_for_replay() -> None:
    if plan()["replay_to"] is None:
        _state.is_over = True
        return
    _state.began = time.time()
    for name in "remove", "unlink", "rmdir":
        setattr(os, name, Builtin(getattr(os, name), _removing, "os"))
    for name in "rename", "replace":
        setattr(os, name, Builtin(getattr(os, name), _renaming, "os"))
    for name in "link", "symlink":
        setattr(os, name, Builtin(getattr(os, name), _copying, "os"))
    os.mkdir = Builtin(os.mkdir, _making_folder, "os")
    _pass_on_to_pathlib(unlink=os.unlink, rmdir=os.rmdir, rename=os.rename, replace=os.replace, mkdir=os.mkdir)
    patch(shutil, "rmtree", _removing)
    patch(shutil, "move", _renaming)
    for name in "copyfile", "copy", "copy2", "copytree":
        patch(shutil, name, _copying)
    events.error_reported.subscribe(lambda *_: end() if _state.is_muted else None)
    events.before_upload.subscribe(lambda: refuse("the script uploads a file") if current.is_replaying else None)


def _pass_on_to_pathlib(**functions: Any) -> None:
    """Up to Python 3.10, it keeps the functions that it found as it was imported."""
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    for name, function in functions.items():
        if getattr(accessor, name, None) is function.__wrapped__:
            setattr(accessor, name, function)


def _is_not_the_scripts(path: str) -> bool:
    return bool(_NOT_THE_SCRIPTS.search(path))


def _path_at_stake(given: Any) -> str | None:
    """Return the path, if a change to it may have been made before."""
    if _state.is_over or not PLAN.is_ready or not isinstance(given, (str, bytes, os.PathLike)):
        return None
    path = os.path.abspath(os.fsdecode(given))
    return None if _is_not_the_scripts(path) or _is_temporary(path) or not is_the_logged_program() else path


def _is_temporary(path: str) -> bool:
    start = os.path.join(os.environ.get("TMPDIR") or "/tmp", "tmp")  # as tempfile names them
    own = start + path[len(start) :].partition(os.sep)[0]
    return (
        path.startswith(start) and (_is_new(own) or not os.path.lexists(own)) and not plan()["record"].startswith(own)
    )


def _changed_at(path: str) -> float | None:
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return None


def _is_new(path: str) -> bool:
    changed = _changed_at(path)
    return changed is not None and changed >= _state.began


def _is_held_back(path: str) -> bool:
    """Before the first step only what the job has written is at stake. A script may still make and use new files."""
    if _state.is_muted:
        return current.is_replaying
    return PLAN.late["left_behind"]["since"] <= (_changed_at(path) or 0) < _state.began


def _opening(real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    is_by_name = isinstance(file, (str, bytes, os.PathLike)) and not kwargs.get("opener") and isinstance(mode, str)
    path = _path_at_stake(file) if is_by_name else None
    if not is_by_name or not set(mode) & set("wax+"):
        if path in _state.not_written and current.is_replaying:
            refuse(f"the script reads {os.path.basename(path or '')} back, which a replay does not write")
        return real(file, mode, *args, **kwargs)
    is_held_back = path and (_is_held_back(path) or (_state.is_muted and "a" in mode))
    path = os.path.abspath(os.fsdecode(file))
    is_held_back = is_held_back or ("a" in mode and path in _state.still_muted)
    # A file beside a checkpoint may have been set back to what it was at that save, so its later text is due again.
    if _state.is_muted and mode in ("w", "wt") and path in plan()["set_aside"]:
        _state.written_anew.add(path)
    if is_held_back and path not in _state.written_anew and not os.path.isdir(path):
        opened = real(scratch_file(), mode, *args, **kwargs)
        raw = getattr(opened, "buffer", opened)
        getattr(raw, "raw", raw).name = os.fspath(file)
        _state.diverted[opened] = None
        if _state.is_muted:
            _state.not_written.add(path)
    else:
        opened = real(file, mode, *args, **kwargs)
        if "a" in mode and current.log and not _is_not_the_scripts(path):
            _state.appended.add(path)
            _note_appending(path)
    if opened in _state.diverted or not _is_not_the_scripts(path):
        _state.files[opened] = path
    return opened


@or_give_up
def _note_appending(path: str) -> None:
    current.log.note_appending(path)


def _removing(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = _path_at_stake(args[0] if args else kwargs.get("path")) if kwargs.get("dir_fd") is None else None
    if path and _is_held_back(path) and not (os.path.isfile(path) and _is_new(path)):
        _state.not_removed.add(path)
        return None
    return _once_more(path, real, args, kwargs)


def _renaming(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    source, target = map(_path_at_stake, args[:2]) if len(args) > 1 else (None, None)
    if not (target and (_is_held_back(target) or (source and _is_held_back(source)))):
        return _once_more(target, real, args, kwargs)
    _note_not_made(target)
    _state.not_removed.add(source or "")
    made = os.fsdecode(args[0])
    with contextlib.suppress(OSError):  # what was made to be renamed would stay for good
        if _is_new(made):
            (_rmdir if os.path.isdir(made) else _unlink)(made)
    return args[1] if real.__name__ == "move" else None


def _copying(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    target = _path_at_stake(args[1]) if len(args) > 1 else None
    if not (target and current.is_replaying):
        return _once_more(target, real, args, kwargs)
    _state.not_written.add(target)
    return args[1]


def _making_folder(real: Any, /, *args: Any, **kwargs: Any) -> None:
    path = _path_at_stake(args[0]) if args else None
    try:
        real(*args, **kwargs)
        _state.made_folders.add(path or "")
    except FileExistsError:
        if not (path and (_state.is_muted or path in _state.not_removed)):
            raise


def _once_more(path: str | None, real: Any, args: Any, kwargs: Any) -> Any:
    """Up to the log's end, this may have been done before."""
    try:
        return real(*args, **kwargs)
    except (FileNotFoundError, FileExistsError):
        if not (path and _state.is_muted):
            raise
        return None


def _divert(descriptor: int, to: int | None = None) -> int:
    real = os.dup(descriptor)
    _point(descriptor, scratch_file() if to is None else to)
    return real


def _point(descriptor: int, at: int) -> None:
    os.dup2(at, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(at)
