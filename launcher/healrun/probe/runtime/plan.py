"""The probe's part of the plan, which the supervisor passes in the environment."""

from __future__ import annotations

import json
import os
from typing import Any, Callable

VARIABLE = "_HEALRUN_PLAN"
PLAN: dict[str, Any] = json.loads(os.environ.get(VARIABLE, "{}"))
OVERRIDES: dict[str, Any] = PLAN.get("overrides", {})
on_renewal: list[Callable[[], None]] = []


def renew() -> None:
    """A standby has been given the plan of its attempt. Both dictionaries stay the ones that the hooks hold."""
    new = json.loads(os.environ[VARIABLE])
    for old, values in (PLAN, new), (OVERRIDES, new["overrides"]):
        old.clear()
        old.update(values)
    for hook in on_renewal:
        hook()
