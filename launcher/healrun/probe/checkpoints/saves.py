"""Reports each checkpoint file that torch.save or a framework writes, and whether its weights hold NaN."""

from __future__ import annotations

import atexit
import contextlib
import io
import itertools
import os
import threading
from typing import Any, Callable, Iterator

from ..protocol.files import content_id_at, content_id_in, path_of, pattern_of
from ..protocol.messages import Saved, Saving
from ..runtime import channel, events, ranks
from ..runtime.compiler import compiling
from ..runtime.guard import protective
from ..runtime.hooks import on_audit, on_import, patch
from ..training import optimizers, steps
from . import backups, sidecars
from .contents import Contents

_MOST_FILES_A_STEP = 128  # more than this is a cache or a dump of results
_MOST_KEPT = 7  # of earlier buffers that wait for a file, and of the files that each may have gone to
_STEPS_TO_REACH_A_FILE = 20  # a buffer that takes longer was meant for the network


class _State:
    """This holds the saves that are under way, and counts those of the current step."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.muted: list[None] = []  # one entry for each `muted` block that is open
        self.step = 0
        self.files_in_step = 0
        self.background: dict[str, int] = {}  # the step of a thread's save under way, by each name's pattern
        self.waiting: list[Save] = []  # saves whose bytes have yet to reach their file


_state = _State()


class Save:
    """This reports one file's save to the supervisor, as it begins and as it ends, and gives the file a backup."""

    def __init__(self, path: str | None, kinds: set[str], nan: str | None, step: int | None = None) -> None:
        self.number = next(_state.numbers)
        self.path = path
        self.nan = nan
        self.stream: Any = None  # a compressor or the like, which has the last bytes until it is closed
        self.content_id: str | None = None  # of the buffer that was saved to
        self.candidates: list[str] = []  # files that the buffer may have been written to
        background = threading.current_thread() is not threading.main_thread() and not steps.in_training_thread()
        self.step: int = step or (_background_step(path) if background and path else steps.position())
        optimizer = None if background else optimizers.state_of(optimizers.lead())
        self._message = Saving(self.number, path, self.step, sorted(kinds), nan, background, optimizer)
        self.begin(path)

    def begin(self, path: str | None) -> None:
        self.path = path
        channel.send(self._message._replace(path=path))

    def end(self, complete: bool) -> None:
        content_id = None
        backup = None
        if complete and self.path:
            backups.watch(self.path)
            content_id = content_id_at(self.path)
            # A buffer that went to the system's temporary folder is about to be moved to its real place.
            in_transit = self.content_id and os.path.dirname(self.path) == _temporary_folder()
            backup = None if self.nan or in_transit else backups.keep(self.path)
            steps.describe_next_steps()
            sidecars.saved(self.path, self.step)
        channel.send(Saved(number=self.number, content_id=content_id, backup=backup))
        if self.nan:
            events.saved_nan.emit()


def install() -> None:
    on_import("torch.serialization", lambda module: patch(module, "save", _save))
    on_audit("open", _opening, keep_on=True)
    events.before_backward.subscribe(settle, keep_on=True)
    events.before_file_change.subscribe(settle, keep_on=True)
    atexit.register(settle)
    os.register_at_fork(after_in_child=_state.waiting.clear)


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("obj", "f"), args), **kwargs)
    return watched(lambda: real(*args, **kwargs), given.get("obj"), given.get("f"))


def watched(write: Callable[[], Any], saved: Any, target: Any) -> Any:
    """Call `write`, which saves an object to a path or a file."""
    by_name = isinstance(target, (str, os.PathLike))
    save = None
    if not compiling() and (by_name or not _state.muted) and not ranks.in_loader_worker():
        settle()
        if by_name:
            backups.before_overwrite(target)  # torch opens the file in C++, which raises no audit event
        save = _begin(saved, target)
    complete = False
    try:
        result = write()
        complete = True
        return result
    finally:
        if save:
            _end(save, target, complete)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """This is for a framework that writes its shards as many saves to one stream, and reports them itself."""
    _state.muted.append(None)
    try:
        yield
    finally:
        _state.muted.pop()


@protective
def _begin(saved: Any, target: Any) -> Save | None:
    path = path_of(target)
    if path and os.path.exists(path) and not os.path.isfile(path):
        return None  # /dev/null, a pipe
    contents = Contents(saved, path)
    if not contents.kinds or (contents.kinds == {"extra"} and not steps.position()) or not _count_within_limit():
        return None
    return Save(path, contents.kinds, _first_nan(contents))


@protective
def _first_nan(contents: Contents) -> str | None:
    try:
        return contents.first_nan()
    except RuntimeError:  # the device has failed, and the save is about to say so
        return None


def _temporary_folder() -> str:
    import tempfile

    return os.path.realpath(tempfile.gettempdir())


def _count_within_limit() -> bool:
    step = steps.position()
    if step != _state.step:
        _state.step = step
        _state.files_in_step = 0
    _state.files_in_step += 1
    return _state.files_in_step <= _MOST_FILES_A_STEP


def _background_step(path: str) -> int:
    """Training moves on while a thread writes, so its files belong together until a name comes round again."""
    if pattern_of(path) in _state.background:
        _state.background.clear()
    return _state.background.setdefault(pattern_of(path), next(iter(_state.background.values()), steps.position()))


@protective
def _end(save: Save, target: Any, complete: bool) -> None:
    file = getattr(target, "file", target)  # tempfile wraps its files
    direct = isinstance(file, (str, os.PathLike, io.FileIO, io.BufferedWriter, io.BufferedRandom))
    if complete and save.path and not direct:
        save.stream = target
        _state.waiting.append(save)
        return
    save.end(complete)
    if complete and not save.path:
        save.content_id = content_id_in(target)
        if save.content_id:
            _state.waiting[:] = [*_state.waiting[-_MOST_KEPT:], save]


def _opening(path: Any, mode: Any, flags: int) -> None:
    if _state.waiting and flags & (os.O_WRONLY | os.O_RDWR) and (name := path_of(path)):
        for save in _state.waiting:
            save.candidates = [*save.candidates[-_MOST_KEPT:], name]


@protective
def settle() -> None:
    """Report the saves that have reached a file since: through a buffer, or a stream now closed."""
    for save in list(_state.waiting):
        if save.stream is not None:
            arrived = getattr(save.stream, "closed", True)
        else:
            path = next((path for path in save.candidates if content_id_at(path) == save.content_id), None)
            arrived = path is not None
        if arrived and save in _state.waiting:
            _state.waiting.remove(save)
            if save.stream is None:
                save.begin(path)
            save.end(complete=True)
        elif save.stream is None and steps.position() > save.step + _STEPS_TO_REACH_A_FILE:
            _state.waiting.remove(save)
