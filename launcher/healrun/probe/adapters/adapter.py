"""The interface between a framework and healrun: four questions.

What is a checkpoint, and is it complete?   Put the framework's save inside `saving`.
How does it resume?                         Ask `resume_path`, if the framework owns the training loop.
How is the batch split?                     Say what it is with `offer_split`, and apply what `split` answers.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

from ..checkpoints import saves, sidecars
from ..protocol.files import path_of
from ..runtime import channel
from ..runtime.hooks import guarded
from ..runtime.plan import PLAN
from ..training import steps

_loop_owner: str | None = None


class Adapter:
    def __init__(self, name: str) -> None:
        self.name = name
        self._loops = 0  # training loops begun so far

    @property
    def outranked(self) -> bool:
        """Whether another framework runs the loop, and this one only works for it."""
        return _loop_owner not in (None, self.name)

    def owns_the_loop(self) -> None:
        global _loop_owner
        _loop_owner = self.name
        channel.fact("resumes_by", self.name)

    def resume_path(self) -> str | None:
        """Call as each training loop begins. Only the one that saved the checkpoint is given it."""
        self.owns_the_loop()
        self._loops += 1
        wanted = PLAN.get("adapter_resume") or {}
        return wanted["path"] if (wanted.get("by"), wanted.get("loop")) == (self.name, self._loops) else None

    @contextlib.contextmanager
    def saving(self, path: Any, every_rank: bool, step: int | None = None, **facts: Any) -> Iterator[dict[str, Any]]:
        """The checkpoint at `path` is complete once this block has ended: on every rank, or on those that began it.

        Facts may be added on the way: `path`; `resume_from`, if that is not the path; `inexact`, a reason why a
        resume from it will not be exact.
        """
        if self.outranked:
            yield {}
            return
        facts.update(path=path, step=steps.position() if step is None else step, every_rank=every_rank)
        self._report(facts, done=False)
        yield facts
        self._report(facts, done=True)

    def offer_split(self, batch: Any, accumulation: Any, possible: bool, second_choice: bool = False) -> None:
        """`possible`: a split would keep the updates and the schedule. `second_choice`: argparse options are better."""
        if not self.outranked:
            offer = {"batch": batch, "accumulation": accumulation, "possible": possible, "second_choice": second_choice}
            channel.fact("adapter_split", offer)

    def split(self) -> tuple[int, int] | None:
        """The batch of one rank and the accumulation that the plan asks of the framework."""
        sizes = {} if self.outranked else PLAN.get("adapter_split", {})
        return (sizes["batch"], sizes["accumulation"]) if len(sizes) == 2 else None

    @guarded
    def _report(self, facts: dict[str, Any], done: bool) -> None:
        if "://" in str(facts["path"]):
            return  # remote storage is beyond our sight
        path = path_of(facts["path"])
        if done:
            saves.settle()
            if path and os.path.isdir(path):
                sidecars.folder_saved(path, facts["step"])
        resume_from = path_of(facts.get("resume_from")) or path
        by = self.name if _loop_owner == self.name else None
        fields = {**facts, "path": path, "resume_from": resume_from, "by": by, "loop": self._loops, "done": done}
        channel.send("framework_save", **fields)
