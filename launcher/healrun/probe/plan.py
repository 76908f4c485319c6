"""The probe's part of the plan, which the supervisor passes in the environment."""

from __future__ import annotations

import json
import os
from typing import Any

VARIABLE = "_HEALRUN_PLAN"
PLAN: dict[str, Any] = json.loads(os.environ.get(VARIABLE, "{}"))
OVERRIDES: dict[str, Any] = PLAN.get("overrides", {})
