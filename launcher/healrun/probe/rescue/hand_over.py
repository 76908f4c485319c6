"""Writes a rank's state to a file before the rank ends. A thread does that, since the script's may be blocked.

The ranks agree on a step with no word between them. Each waits at its next backward pass. Those that are past that
point all finish their update, or else are all blocked by one that waits, with the weights of the step before.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import signal
import sys
import time
import zlib
from typing import Any

from ..lifecycle import direct_sigterm
from ..protocol.counters import Counter
from ..protocol.messages import HandedOver, HandingOver
from ..protocol.rescue import ASKED, DRILL_STEPS, RELEASED, StateFile, description_path, state_path
from ..runtime import channel, events, ranks
from ..runtime.counters import counters
from ..runtime.plan import PLAN
from ..runtime.threads import start_thread
from . import copies, effects, state
from .current import Unsupported, current, plan, sleep
from .recorder import Recorder
from .sources import Donor

torch: Any = sys.modules["torch"]

_SECONDS_A_LOOK = 0.02
_SECONDS_TO_COME = 0.5, 20.0  # the least and the most for which the script is waited for, by the length of its steps
_SECONDS_FOR_A_REPLICA = 60.0  # in which its file does not grow
_SECONDS_TO_SETTLE = 0.1
_SECONDS_FOR_AN_UPDATE = 10.0


class _State:
    """This is what the training thread and the one that hands over say to each other."""

    def __init__(self) -> None:
        self.has_thread = False
        self.is_due = False  # the script waits until this is False again, as it does after an error
        self.is_held = False  # the training thread must not go on
        self.is_waiting = False  # and it does not


_state = _State()


def stand_by() -> None:
    _state.has_thread = start_thread(_serve)
    if not _state.has_thread:
        raise Unsupported("a rank could start no thread")
    events.error_reported.subscribe(_hand_over_and_go_on)
    direct_sigterm.begin()


def wait_if_held() -> None:
    while _state.is_held:
        _state.is_waiting = True
        sleep(_SECONDS_A_LOOK)
    _state.is_waiting = False


def wait_if_wanted() -> None:
    is_drill = _is_first_of_a_drill() and not current.backwards
    if is_drill and current.step == DRILL_STEPS[0]:
        _hand_over_and_go_on()
    if counters.counts[Counter.RESCUE] == ASKED or (is_drill and current.step == DRILL_STEPS[1]):
        _state.is_held = True
        wait_if_held()


def begin_update() -> None:
    """Each thread sets its flag before it reads the other's, so the two never both go on."""
    current.is_updating = True
    while _state.is_held:
        current.is_updating = False
        wait_if_held()
        current.is_updating = True


def _is_first_of_a_drill() -> bool:
    return PLAN.at_import["drill"] is not None and plan()["attempt"] == 1


def _hand_over_and_go_on(*_: Any) -> None:
    _state.is_due = _state.has_thread and not current.is_off
    while _state.is_due:
        sleep(_SECONDS_A_LOOK)


def _serve() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    has_answered = False
    while True:
        sleep(_SECONDS_A_LOOK)
        word = counters.counts[Counter.RESCUE]
        is_asked = word == ASKED and not has_answered
        was_due = _state.is_due
        if is_asked or was_due:
            channel.send(HandingOver())
            channel.send(HandedOver(is_asked, _try_to_hand_over()))
            has_answered |= is_asked
        # A script that handles the signal may want to finish its step, and save.
        if was_due or (word == RELEASED and callable(signal.getsignal(signal.SIGTERM))):
            _state.is_held = False
            _state.is_due = False


def _try_to_hand_over() -> str:
    """Return why it could not be done."""
    if _is_first_of_a_drill() and current.step != DRILL_STEPS[0]:
        return ""
    try:
        if current.log and not current.is_replaying:
            _hold_the_script(current.recorder)
        if current.log and not current.is_replaying:
            _hand_over(current.recorder)
    except Exception as error:
        return str(error).partition("\n")[0][:300] or type(error).__name__
    return ""


def _hold_the_script(recorder: Recorder) -> None:
    least, most = _SECONDS_TO_COME
    began = time.monotonic()
    patience = min(max(2 * recorder.seconds_a_step, least), most)
    while not (_state.is_waiting or _state.is_due) and time.monotonic() < began + patience:
        sleep(_SECONDS_A_LOOK)
    _state.is_held = True
    while current.is_updating:
        _state.is_held = False
        if _state.is_due or time.monotonic() > began + patience + _SECONDS_FOR_AN_UPDATE:
            raise Unsupported("it is in the middle of an update")
        sleep(_SECONDS_A_LOOK)
        _state.is_held = True
    if not (_state.is_waiting or _state.is_due):
        sleep(_SECONDS_TO_SETTLE)


def _hand_over(recorder: Recorder) -> None:
    copies.wait_briefly(recorder.settled)
    effects.flush_files()
    recorder.write_what_is_ready(with_unsealed=True)
    recorder.note_lengths()
    if not recorder.history:
        return  # it has made no step
    if recorder.logged_step != current.step:
        raise Unsupported("its GPU has not finished the last update")
    if recorder.versions != recorder.state.versions():
        raise Unsupported("a forward pass has changed a large buffer since the last update")
    record, log = plan()["record"], plan()["log"]
    path = state_path(record, current.step, log, zlib.crc32(repr(recorder.history).encode()))
    donor = Donor(ranks.rank(), recorder.history, recorder.history_before, list(recorder.writes.items()))
    description = description_path(record, StateFile(current.step, log, path))
    while not os.path.exists(path):
        try:
            claim = os.open(description, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:  # a replica is at it
            _wait_for_replica(path, description)
            continue
        try:
            with open(claim, "w") as file:
                json.dump(donor._asdict(), file)
            _write(path, {"step": current.step, **state.on_host(recorder.state.tree(), {})})
        except BaseException:
            os.unlink(description)
            raise


def _wait_for_replica(path: str, description: str) -> None:
    """Return once it has written the file, or has failed and given up its claim. If it has died, it does neither."""
    size = None
    deadline = time.monotonic() + _SECONDS_FOR_A_REPLICA
    while os.path.exists(description) and not os.path.exists(path):
        sleep(5 * _SECONDS_A_LOOK)
        with contextlib.suppress(OSError):
            if (now := os.path.getsize(f"{path}.part")) != size:
                size = now
                deadline = time.monotonic() + _SECONDS_FOR_A_REPLICA
        if time.monotonic() > deadline:
            raise Unsupported("the replica that was writing it has stopped")


def _write(path: str, tree: dict[str, Any]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.part"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            inspect.unwrap(torch.save)(tree, file)  # which tells the supervisor of no checkpoint
            file.flush()
            os.fsync(file.fileno())
        os.rename(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
