"""Holds the plan that the supervisor has passed in the environment."""

from __future__ import annotations

import json
import os

from ..protocol.plan import AtImport, Late, RankPlan
from ..protocol.process import PLAN_VARIABLE


class NotYetKnown(BaseException):
    """A standby's import has led to a hook that needs the late plan. No `except Exception` may swallow this."""


class Plan:
    """This is the process's plan. In a standby the late part comes only with the `plan_ready` event."""

    def __init__(self) -> None:
        self.was_read_too_early = False
        self._plan: RankPlan = json.loads(os.environ.get(PLAN_VARIABLE, '{"at_import": {}, "late": null}'))

    @property
    def at_import(self) -> AtImport:
        return self._plan["at_import"]

    @property
    def is_ready(self) -> bool:
        return self._plan["late"] is not None

    @property
    def late(self) -> Late:
        late = self._plan["late"]
        if late is None:
            self.was_read_too_early = True
            raise NotYetKnown
        return late

    def renew(self) -> None:
        self._plan = json.loads(os.environ[PLAN_VARIABLE])


PLAN = Plan()
