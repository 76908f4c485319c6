"""Reports the exception that a process is about to die of."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any, Callable

from . import channel
from .hooks import guarded, on_audit, on_import, patch
from .source import PROBE, is_users_code

_LONGEST_CHAIN = 4

# Other hooks add a function here that tells what they know about a chain of exceptions.
error_details: list[Callable[[list[BaseException]], dict[str, Any]]] = []
# And here, what may take long or touch the GPU. They get the exception and its frames, once it has been reported.
after_report: list[Callable[[BaseException | None, list[Any]], None]] = []
_heard: BaseException | None = None  # by the audit event


def install() -> None:
    # The audit event comes whichever excepthook the script has set.
    on_audit("sys.excepthook", _uncaught)
    atexit.register(_unheard)
    patch(sys, "exit", _exit)
    on_import("multiprocessing.process", lambda module: patch(module.BaseProcess, "run", _run))


def _uncaught(hook: Any, kind: Any, error: BaseException, traceback: Any) -> None:
    global _heard
    try:
        report(error, uncaught=True)
    except Exception as late:
        # A signal handler's, such as torch's for a dead worker. Let out of here, it would suppress the traceback.
        late.__context__ = error
        report(late, uncaught=True)
    _heard = error


@guarded
def _unheard() -> None:
    """A signal that came as the stack unwound is handled at the very entry of our audit hook, before any `try`.

    If the handler raises RuntimeError, Python drops the error in silence. Only sys.last_value still has it.
    """
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or error is _heard:
        return
    trace = error.__traceback__
    if trace and not trace.tb_frame.f_back:  # pytest and debuggers keep handled errors there too
        report(error, uncaught=True)
        sys.excepthook(type(error), error, trace)


def _exit(real: Any, status: Any = None, /) -> Any:
    """mp.spawn, Hydra and many scripts catch the exception and exit from inside the handler."""
    if status not in (None, 0):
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
        chain = ["SystemExit: the script rejected its arguments"]
        channel.send("error", chain=chain, place=_place(stack), facts={"usage_error": True})
    elif isinstance(handled, Exception):
        report(handled)
    elif not (isinstance(status, int) and status > 128):  # that passes on a death by signal
        text = f"code {status}" if isinstance(status, int) else str(status)[:2000]
        channel.send("error", chain=[f"SystemExit: {text}"], place=_place(stack), facts={}, bare=True)
        for hook in after_report:
            hook(None, [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1])


@guarded
def report(error: BaseException, kind: str = "error", uncaught: bool = False) -> None:
    import traceback

    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        last = chain[0]
        earlier = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if earlier is None:
            break
        chain.insert(0, earlier)
    facts: dict[str, Any] = {}
    for details in error_details:
        facts.update(details(chain) or {})
    parts = traceback.format_exception(type(error), error, error.__traceback__)
    channel.send(
        kind,
        uncaught=uncaught,
        chain=[_describe(link)[:2500] for link in chain],
        traceback="".join(part[:2500] for part in parts if not part.startswith(f'  File "{PROBE}'))[-8000:],
        place=_place(traceback.extract_tb(error.__traceback__)),
        facts=facts,
    )
    for hook in after_report:
        hook(error, [frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def _describe(error: BaseException) -> str:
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
    frames = [frame for frame in frames if is_users_code(frame.filename)] or frames
    if not frames:
        return ""
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno} in {frames[-1].name}"
