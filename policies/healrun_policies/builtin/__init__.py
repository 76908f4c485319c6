"""The built-in policies. Every module here has a `policy`, the names of its `REMEDIES`, and `ADVICE` on its causes."""

import importlib
import pkgutil

from ..model.causes import Advice, Cause
from ..model.policy import Policy

# The policy for bugs comes last: others may know a cure for what looks like one.
_NAMES = sorted((module.name for module in pkgutil.iter_modules(__path__)), key=lambda name: (name == "bug", name))
_MODULES = {name: importlib.import_module(f".{name}", __name__) for name in _NAMES}
_OF_NO_ONE_POLICY = (
    *("resume", "restart"),
    *("fewer_ranks", "more_ranks", "keep_global_batch", "nearest_global_batch"),
    *("replace_node", "exclude_node"),
)

POLICIES: dict[str, Policy] = {name: module.policy for name, module in _MODULES.items()}
REMEDIES = frozenset(_OF_NO_ONE_POLICY).union(*(module.REMEDIES for module in _MODULES.values()))
ADVICE: dict[Cause, Advice] = {cause: each for module in _MODULES.values() for cause, each in module.ADVICE.items()}
