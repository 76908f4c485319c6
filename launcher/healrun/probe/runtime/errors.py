"""Reports the exception that a process is about to die of."""

from __future__ import annotations

import atexit
import os
import sys
import time
from typing import Any

from ..protocol.counters import Counter
from ..protocol.facts import ErrorFacts
from ..protocol.messages import ErrorReport, Raised
from ..protocol.process import PROBE
from . import channel, events
from .counters import counters
from .guard import guarded, is_signal_handler
from .hooks import Builtin, on_audit, on_import, patch
from .source import blamed

_LONGEST_CHAIN = 4


class _State:
    """This holds the exceptions that are on their way out of the process."""

    def __init__(self) -> None:
        self.heard: BaseException | None = None  # by the audit event
        self.behind_teardown: ErrorReport | None = None
        self.exited_with_0 = False


_state = _State()


def install() -> None:
    # The audit event comes whichever excepthook the script has set.
    on_audit("sys.excepthook", _uncaught)
    atexit.register(_unheard)
    sys.exit = Builtin(sys.exit, _exit, "sys")
    on_import("multiprocessing.process", lambda module: patch(module.BaseProcess, "run", _run))
    on_import("torch.distributed.distributed_c10d", lambda c10d: patch(c10d, "destroy_process_group", _teardown))


def behind_teardown() -> ErrorReport | None:
    """Return the exception that the script had in hand when it called destroy_process_group, while that call lasts."""
    return _state.behind_teardown


def exited_with_0() -> bool:
    """Tell whether the script's last call of sys.exit was for a success, and no exception has ended it since."""
    return _state.exited_with_0 and not hasattr(sys, "last_value")


def _teardown(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """NCCL's waits for peers that are in a collective. In a `finally`, it keeps the exception from ever coming out."""
    error = sys.exc_info()[1]
    error = None if isinstance(error, StopIteration) else error  # it ends many a training loop
    _state.behind_teardown = guarded(describe)(error) if isinstance(error, Exception) else None
    if error is None:
        events.before_teardown.emit()
    counters.counts[Counter.IN_TEARDOWN] = 1
    counters.counts[Counter.FAILED_TEARDOWN] = bool(_state.behind_teardown)
    try:
        return real(*args, **kwargs)
    finally:
        counters.counts[Counter.IN_TEARDOWN] = 0
        counters.counts[Counter.FAILED_TEARDOWN] = 0
        _state.behind_teardown = None


def _uncaught(hook: Any, kind: Any, error: BaseException, traceback: Any) -> None:
    try:
        report(error, uncaught=True)
    except Exception as late:
        # A signal handler's, such as torch's for a dead worker. Let out of here, it would suppress the traceback.
        late.__context__ = error
        report(late, uncaught=True)
    _state.heard = error


@guarded
def _unheard() -> None:
    """A signal that came as the stack unwound is handled at the very entry of our audit hook, before any `try`.

    If the handler raises RuntimeError, Python drops the error in silence. Only sys.last_value still has it.
    """
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or error is _state.heard:
        return
    trace = error.__traceback__
    if trace and not trace.tb_frame.f_back:  # pytest and debuggers keep handled errors there too
        report(error, uncaught=True)
        sys.excepthook(type(error), error, trace)


def _exit(real: Any, status: Any = None, /) -> Any:
    """mp.spawn, Hydra and many scripts catch the exception and exit from inside the handler."""
    _state.exited_with_0 = status in (None, 0)
    if not _state.exited_with_0:
        _report_exit(status)
    return real(status)


def _run(real: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return real(*args, **kwargs)
    except Exception as error:
        report(error)
        raise


@guarded
def _report_exit(status: Any) -> None:
    import threading
    import traceback

    if threading.current_thread() is not threading.main_thread():
        return  # it ends only the thread
    stack = traceback.extract_stack()
    handled = sys.exc_info()[1]
    if any(frame.name == "error" and frame.filename.endswith("argparse.py") for frame in stack):
        chain = ("SystemExit: the script rejected its arguments",)
        channel.send(
            Raised(time.monotonic(), ErrorReport(chain, "", _place(stack), dict(ErrorFacts(usage_error=True))))
        )
    elif isinstance(handled, Exception):
        report(handled)
    elif not (isinstance(status, int) and status > 128):  # that passes on a death by signal
        text = f"code {status}" if isinstance(status, int) else str(status)[:2000]
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
        facts = ErrorFacts(deliberate=not any(map(is_signal_handler, frames)))
        error = ErrorReport((f"SystemExit: {text}",), "", _place(stack), dict(facts))
        channel.send(Raised(time.monotonic(), error, bare=True, code_only=isinstance(status, int)))
        events.error_reported.emit(None, frames)


@guarded
def report(error: BaseException, uncaught: bool = False) -> None:
    import traceback

    channel.send(Raised(time.monotonic(), describe(error), uncaught))
    events.error_reported.emit(error, [frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def describe(error: BaseException) -> ErrorReport:
    import traceback

    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        last = chain[0]
        earlier = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if earlier is None:
            break
        chain.insert(0, earlier)
    facts = ErrorFacts()
    events.error_details.emit(chain, facts)
    parts = traceback.format_exception(type(error), error, error.__traceback__)
    return ErrorReport(
        chain=tuple(_headline(link)[:2500] for link in chain),
        traceback="".join(part[:2500] for part in parts if not part.startswith(f'  File "{PROBE}'))[-8000:],
        place=_place(traceback.extract_tb(error.__traceback__)),
        facts=dict(facts),
    )


def _headline(error: BaseException) -> str:
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__", "__mp_main__") else f"{kind.__module__}."
    try:
        text = str(error)
    except Exception:
        text = ""
    if len(text) > 2400:  # a loader worker's error has its gist at the end
        text = f"{text[:1400]}\n  ...\n  {text[-950:]}"
    return f"{module}{kind.__name__}: {text}" if text else f"{module}{kind.__name__}"


def _place(stack: Any) -> str:
    frames = [frame for frame in stack if not frame.filename.startswith(PROBE)]
    if not frames:
        return ""
    frame = frames[blamed([frame.filename for frame in frames])]
    return f"{os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}"
