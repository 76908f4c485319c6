"""Reports each checkpoint file that torch.save or a framework writes, and whether its weights hold NaN."""

from __future__ import annotations

import atexit
import contextlib
import copy
import io
import itertools
import os
import sys
import weakref
from typing import Any, Callable, Iterator

from ..protocol.files import MOST_FILES_A_SAVE, content_id_in, is_step_folder, path_of, pattern_of
from ..protocol.messages import Saved, Saving, Unprotected
from ..protocol.objects import COPY
from ..runtime import channel, events, ranks
from ..runtime.compiler import compiling
from ..runtime.guard import protective
from ..runtime.hooks import on_audit, on_import, patch
from ..training import after_save, collectives, notes, steps
from . import backups, buffers, handles, own_work, sidecars, uploads
from .contents import Contents
from .retries import content_id_at

_MOST_NOTES = 16  # in one step, however many files its save has
_MOST_IN_DOUBT = 128  # files of a step that may be no part of a checkpoint. More are a cache or a dump of results


class _State:
    """This holds the saves that are under way, and counts those of the current step."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.muted: list[None] = []  # one entry for each `muted` block that is open
        self.step = 0
        self.files_in_step = 0  # that hold weights or optimizer state
        self.doubtful_in_step = 0
        self.background: dict[str, int] = {}  # the step of a thread's save under way, by each name's pattern
        self.waiting: list[Save] = []  # saves whose bytes have yet to leave their stream
        self.left_open: dict[str, weakref.ref[Any]] = {}  # the handles that this step has saved to, by path
        self.held: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have stayed open as training went on


_state = _State()


class Save:
    """This reports one file's save to the supervisor, as it begins and as it ends, and gives the file a backup."""

    def __init__(self, path: str | None, kinds: set[str], nan: str | None, step: int | None = None) -> None:
        self.number = next(_state.numbers)
        self.path = path
        self.nan = nan
        self.stream: Callable[[], Any] = lambda: None  # gives what has the last bytes until it is closed
        self.content_id: str | None = None  # of the buffer that was saved to
        self.handle: int | None = None  # the descriptor that was saved to, if it is likely to be closed next
        self._after_abort = False
        background = buffers.in_background()
        self.step: int = step or (_background_step(path) if background and path else steps.position())
        note = None if background or _state.files_in_step > _MOST_NOTES else notes.at_save()
        self._message = Saving(self.number, path, self.step, sorted(kinds), nan, background, note)
        steps.describe_next_steps()
        self.begin(path)

    def begin(self, path: str | None) -> None:
        self.path = path
        channel.send(self._message._replace(path=path))

    def end(self, complete: bool) -> None:
        content_id = None
        backup = None
        after_abort = self._after_abort = bool(collectives.has_failed())
        if complete and self.path:
            backups.watch(self.path)
            content_id = content_id_at(self.path)
            # A buffer that went to the system's temporary folder is about to be moved to its real place.
            in_transit = self.content_id and os.path.dirname(self.path) == _temporary_folder()
            backup = None if self.nan or after_abort or in_transit else backups.keep(self.path, handle=self.handle)
            sidecars.saved(self.path, self.step)
        if content_id:
            uploads.expect(content_id, self)
        self._send_end(content_id, backup, after_abort)

    def uploading(self, url: str) -> Save:
        """Begin the save of these same bytes to an object, and return that."""
        upload = copy.copy(self)
        upload.number = next(_state.numbers)
        kinds = self._message.kinds + ([COPY] if self.path else [])
        upload._message = self._message._replace(number=upload.number, kinds=kinds)
        upload.begin(url)
        return upload

    def end_upload(self, content_id: str | None) -> None:
        if content_id and self.path:
            sidecars.saved(self.path, self.step)
        self._send_end(content_id, None, self._after_abort)

    def _send_end(self, content_id: str | None, backup: str | None, after_abort: bool) -> None:
        channel.send(Saved(number=self.number, content_id=content_id, backup=backup, after_abort=after_abort))
        if self.nan:
            events.saved_nan.emit()


def install() -> None:
    on_import("torch.serialization", lambda module: patch(module, "save", _save))
    buffers.install()
    events.before_backward.subscribe(_copy_those_left_open, keep_on=True)
    events.before_backward.subscribe(settle, keep_on=True)
    events.before_file_change.subscribe(settle, keep_on=True)
    events.before_upload.subscribe(settle, keep_on=True)
    on_audit("open", _opening, keep_on=True)
    atexit.register(settle)
    os.register_at_fork(after_in_child=_state.waiting.clear)
    os.register_at_fork(after_in_child=_state.left_open.clear)


def _save(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("obj", "f"), args), **kwargs)
    return watched(lambda: real(*args, **kwargs), given.get("obj"), given.get("f"))


def watched(write: Callable[[], Any], saved: Any, target: Any, until_closed: bool = False) -> Any:
    """Call `write`, which saves an object to a path or a file. `until_closed` says that more may follow in the file."""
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
        if by_name and not complete:
            backups.overwrite_failed(target)
        if save:
            _end(save, target, complete, until_closed)
            after_save.begin()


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
    path = None if uploads.behind(target) else path_of(target)
    if path and os.path.exists(path) and not os.path.isfile(path):
        return None  # /dev/null, a pipe
    contents = Contents(saved, path)
    if not contents.kinds or (contents.kinds == {"extra"} and not steps.position()):
        return None
    if not _count_within_limit(path, contents.kinds):
        return None
    nan = _first_nan(contents)
    if nan and not (path and backups.watches(path)) and contents.is_a_dump():
        return None
    return Save(path, contents.kinds, nan)


@protective
def _first_nan(contents: Contents) -> str | None:
    try:
        return contents.first_nan()
    except RuntimeError:  # the device has failed, and the save is about to say so
        return None


def _temporary_folder() -> str:
    """tempfile.gettempdir removes a file while it holds its lock, and that removal may be what has led here."""
    chosen = getattr(sys.modules.get("tempfile"), "tempdir", None)
    return os.path.realpath(os.fsdecode(chosen or os.environ.get("TMPDIR") or "/tmp"))


def _count_within_limit(path: str | None, kinds: set[str]) -> bool:
    step = steps.position()
    if step != _state.step:
        _state.step = step
        _state.files_in_step = 0
        _state.doubtful_in_step = 0
    if kinds == {"extra"} or not step:
        _state.doubtful_in_step += 1
        return _state.doubtful_in_step <= _MOST_IN_DOUBT + _state.files_in_step  # each may have its own file of state
    _state.files_in_step += 1
    if _state.files_in_step == MOST_FILES_A_SAVE + 1:
        channel.send(Unprotected(path=path or os.path.abspath("buffer"), error=sidecars.TOO_MANY_FILES))
    return _state.files_in_step <= MOST_FILES_A_SAVE


def _background_step(path: str) -> int:
    """Training moves on while a thread writes, so its files belong together until a name comes round again."""
    folder = os.path.dirname(path)
    name = pattern_of(path)
    if is_step_folder(folder) and folder in _state.background and path not in _state.background:
        name = path  # in one step's folder, names that differ in a number are parts of one save
    if name in _state.background:
        _state.background.clear()
    step = next(iter(_state.background.values()), steps.position())
    _state.background.update(dict.fromkeys((pattern_of(path), folder, path), step))
    return step


@protective
def _end(save: Save, target: Any, complete: bool, until_closed: bool) -> None:
    file = getattr(target, "file", target)  # tempfile wraps its files
    direct = isinstance(file, (io.FileIO, io.BufferedWriter, io.BufferedRandom)) and not until_closed
    if direct and not file.closed and handles.has_posix_lock(file.fileno()):
        direct = False  # closing a descriptor of ours on that file would release the lock
    if complete and save.path and not (direct or isinstance(file, (str, os.PathLike))):
        save.stream = _weakly(target)
        _state.waiting.append(save)
        return
    if complete and save.path and isinstance(file, io.IOBase) and not file.closed and file not in _state.held:
        save.handle = file.fileno()
        _state.left_open[save.path] = weakref.ref(file)
    save.end(complete)
    if upload := None if save.path else uploads.behind(target):
        upload.carry(save, complete)
    elif complete and not save.path:
        save.content_id = content_id_in(target)
        if save.content_id:
            buffers.expect(save.content_id, save)
            uploads.expect(save.content_id, save)


def _weakly(stream: Any) -> Callable[[], Any]:
    """A script may leave it to Python to close the stream, as in `pickle.dump(state, open(path, "wb"))`."""
    try:
        return weakref.ref(stream)
    except TypeError:
        return lambda: stream


def _copy_those_left_open() -> None:
    """Most handles are closed right after their save. One that is not can change the file unseen, so it is copied."""
    while _state.left_open:
        file = _state.left_open.popitem()[1]()
        if file is not None and not file.closed:
            _state.held.add(file)
            backups.before_change(file.fileno(), replaced=False)


def _opening(*_: Any) -> None:
    if _state.waiting and not own_work.under_way():
        _end_those_closed()


def _end_those_closed() -> None:
    for save in list(_state.waiting):
        if getattr(save.stream(), "closed", True) and save in _state.waiting:
            _state.waiting.remove(save)
            save.end(complete=True)


@protective
def settle() -> None:
    """Report the saves that have reached a file since: through a buffer, or a stream now closed."""
    _end_those_closed()
    for save, path in buffers.arrivals():
        save.begin(path)
        save.end(complete=True)
