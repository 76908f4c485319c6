"""The moments in a process at which one hook can act on what another has seen."""

from __future__ import annotations

from typing import Any, Callable, Generic, List, Optional, cast

from ..protocol.facts import ErrorFacts
from .guard import Hook, guarded, raised_by_signal_handler, report
from .plan import PLAN


class Event(Generic[Hook]):
    """An event calls its subscribers in order. A fault in one is dealt with as by a guard, and stops no other."""

    def __init__(self) -> None:
        self.emit = cast(Hook, self._emit)  # it takes what the subscribers take
        self._subscribers: list[Hook] = []
        self._kept_on: set[Hook] = set()
        self._failed: set[Hook] = set()

    def subscribe(self, hook: Hook, keep_on: bool = False) -> None:
        self._subscribers.append(hook)
        if keep_on:
            self._kept_on.add(hook)

    def _emit(self, *args: Any) -> None:
        """A step has some twenty subscribers, and a guard around each would be a tenth of the probe's cost."""
        for hook in self._subscribers:
            try:
                hook(*args)
            except Exception as error:
                if raised_by_signal_handler(error):
                    raise
                self._note_fault(hook, error)

    def _note_fault(self, hook: Hook, error: Exception) -> None:
        if hook not in self._failed:
            self._failed.add(hook)
            report(hook, error, hook in self._kept_on)
        if hook not in self._kept_on:
            self._subscribers = [each for each in self._subscribers if each is not hook]


# The process.
plan_ready = Event[Callable[[], object]]()  # only in a standby; see when_plan_is_ready
became_rank = Event[Callable[[], object]]()

# Training.
optimizer_made = Event[Callable[[], object]]()
after_batch = Event[Callable[[], object]]()  # as it is handed to the script
before_backward = Event[Callable[[], object]]()
loss_queued = Event[Callable[[Any], object]]()  # with the tensor, which the GPU may not have computed yet
loss_read = Event[Callable[[int, float], object]]()  # with its step, and its value
first_step = Event[Callable[[], object]]()
later_run = Event[Callable[[], object]]()  # before its first update
before_step = Event[Callable[[int], object]]()  # with its number
loader_ran_out = Event[Callable[[], object]]()  # the one for training
before_teardown = Event[Callable[[], object]]()  # of a process group, with no exception in hand

# Files.
before_overwrite = Event[Callable[[str], object]]()  # of any file, in place
before_file_change = Event[Callable[[], object]]()  # before any is renamed, copied or removed
before_upload = Event[Callable[[], object]]()  # before any object in a store is changed
saved_nan = Event[Callable[[], object]]()

# Errors. The first is for adding facts on a chain of exceptions. The second is for what may take long or touch the
# GPU, and gets the exception, or None for a bare exit, and its frames.
error_details = Event[Callable[[List[BaseException], ErrorFacts], object]]()
error_reported = Event[Callable[[Optional[BaseException], List[Any]], object]]()


def when_plan_is_ready(hook: Callable[[], object]) -> None:
    """Call the hook now, or in a standby as it becomes a rank."""
    if PLAN.is_ready:
        guarded(hook)()
    else:
        plan_ready.subscribe(hook)
