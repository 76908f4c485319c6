"""The built-in causes and their cures. Each module is found by itself, and has any of these:

- `SIGNATURES`: for each cause, the messages that show it
- `ADVICE`: for each cause that is the module's own, what to tell the user
- `policy`, and in `REMEDIES` what each of its remedies does. One that several policies yield is listed by one of them
"""

import importlib
import pkgutil
from typing import Any

from ..model.causes import Cause
from ..model.policy import Policy
from ..model.signatures import Advice, Signature

# The policy for bugs comes last: others may know a cure for what looks like one.
_NAMES = sorted((module.name for module in pkgutil.iter_modules(__path__)), key=lambda name: (name == "bug", name))
_MODULES = {name: importlib.import_module(f".{name}", __name__) for name in _NAMES}
_OF_NO_ONE_POLICY = {
    "resume": "The job goes on from its last good checkpoint. The grade is that which the resume is found to have.",
    "restart": "The job starts again from zero, because it has no good checkpoint.",
    "fewer_ranks": (
        "The job goes on with fewer ranks. This is equivalent if the global batch can be kept, and else altering."
    ),
    "more_ranks": "A node that has joined the job gets ranks. It is graded as `fewer_ranks` is.",
    "keep_global_batch": (
        "The batch and the accumulation are set so that another number of ranks has the same global batch. This "
        "is equivalent."
    ),
    "nearest_global_batch": (
        "The batch and the accumulation are set to come nearest to a global batch that cannot be kept. It comes "
        "with an altering change of the number of ranks."
    ),
    "edited_files": "A restart runs with code or configuration that has changed since the job began. This is altering.",
    "replace_node": "A spare node takes the place of one that was lost or left out.",
    "exclude_node": "The job goes on without a node that is faulty, slow or cut off.",
}


def _each(attribute: str) -> dict[str, Any]:
    return {name: getattr(module, attribute) for name, module in _MODULES.items() if hasattr(module, attribute)}


POLICIES: dict[str, Policy] = _each("policy")
REMEDIES = {name: text for each in (_OF_NO_ONE_POLICY, *_each("REMEDIES").values()) for name, text in each.items()}
ADVICE: dict[Cause, Advice] = {cause: advice for each in _each("ADVICE").values() for cause, advice in each.items()}
SIGNATURES: list[tuple[Cause, Signature]] = [
    (cause, signature)
    for each in _each("SIGNATURES").values()
    for cause, signatures in each.items()
    for signature in signatures
]
