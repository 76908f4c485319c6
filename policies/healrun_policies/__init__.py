"""Everything that decides: pure functions over plain data. These names are the policy API."""

from .causes import Cause
from .evidence import Checkpoint, Diagnosis, Error, Evidence, Exit, Option, Script
from .history import Failure, History
from .plan import Grade, Plan, Remedy
from .policy import Ladder, Policy, Stop, cures, resume, undo

__all__ = [
    "Cause",
    "Checkpoint",
    "Diagnosis",
    "Error",
    "Evidence",
    "Exit",
    "Failure",
    "Grade",
    "History",
    "Ladder",
    "Option",
    "Plan",
    "Policy",
    "Remedy",
    "Script",
    "Stop",
    "cures",
    "resume",
    "undo",
]
