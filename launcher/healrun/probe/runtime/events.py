"""The moments in a process at which one hook can act on what another has seen."""

from __future__ import annotations

from typing import Any, Callable, Generic, List, Optional, cast

from ..protocol.facts import ErrorFacts
from .guard import Hook, guarded, protective
from .plan import PLAN


class Event(Generic[Hook]):
    """An event calls its subscribers in order. Each has a guard of its own, so a fault in one stops no other."""

    def __init__(self) -> None:
        self.emit = cast(Hook, self._emit)  # it takes what the subscribers take
        self._subscribers: list[Hook] = []

    def subscribe(self, hook: Hook, keep_on: bool = False) -> None:
        self._subscribers.append(protective(hook) if keep_on else guarded(hook))

    def _emit(self, *args: Any) -> None:
        for hook in self._subscribers:
            hook(*args)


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
