"""Sets DDP's switches as the plan says, and names the parameters that got no gradient."""

from __future__ import annotations

import re
import sys
import weakref
from typing import Any

from ..protocol.facts import ErrorFacts
from ..runtime import channel, events
from ..runtime.compiler import compiling
from ..runtime.guard import guarded
from ..runtime.hooks import on_import, patch, with_arguments
from ..runtime.plan import PLAN
from . import weights

# Each model, in the order of construction, with the names of its parameters by id, in the order of its reducer.
models: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()
_replicated: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    # Patched in place, so that subclasses get it too.
    on_import("torch.nn.parallel.distributed", lambda m: patch(m.DistributedDataParallel, "__init__", _init))
    on_import("torch.utils.checkpoint", _patch_checkpointing)
    events.error_details.subscribe(_name_unused_parameters)
    events.first_step.subscribe(_note_other_parallelism)


def _spans_the_world(model: Any) -> bool:
    """Tell whether every rank has a replica. Under tensor or pipeline parallelism, DDP runs over smaller groups."""
    return bool(model.process_group.size() == sys.modules["torch.distributed"].get_world_size())


def has_replicas(model: Any) -> bool:
    """Tell whether it is plain data parallelism on several ranks. This still answers once the group is destroyed."""
    return model in _replicated


def _init(real: Any, /, *args: Any, **kwargs: Any) -> None:
    args, kwargs = _switched(real, args, kwargs) or (args, kwargs)
    real(*args, **kwargs)
    _adopt(args[0])


@guarded
def _switched(real: Any, args: Any, kwargs: Any) -> Any:
    if PLAN.late["find_unused_parameters"]:
        return with_arguments(real, args, kwargs, find_unused_parameters=True)
    return None


@guarded
def _adopt(model: Any) -> None:
    ignored = getattr(model, "parameters_to_ignore", ())
    named = list(model.module.named_parameters())
    models[model] = {id(weight): name for name, weight in named if weight.requires_grad and name not in ignored}
    weights.names.update((id(weight), name) for name, weight in named)
    if not _spans_the_world(model):
        channel.fact("sharded", True)
    elif model.process_group.size() > 1:
        _replicated.add(model)
    if PLAN.late["static_graph"] and not getattr(model, "static_graph", False):
        model._set_static_graph()  # older than the constructor's argument


def _note_other_parallelism() -> None:
    """Ranks that train together without DDP share the model out in some way that we cannot follow."""
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    if distributed and joined and not models and distributed.get_world_size() > 1:
        channel.fact("sharded", True)


def _patch_checkpointing(module: Any) -> None:
    def forward(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not compiling():
            channel.fact("reentrant_checkpointing", True)
        return real(*args, **kwargs)

    def checkpoint(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return real(*args, **{**kwargs, "use_reentrant": False})

    if "use_reentrant" not in (module.checkpoint.__doc__ or ""):
        return  # before torch 1.11 there is no other kind to change to
    patch(module, "check_backward_validity", forward)  # called by the reentrant kind alone
    if PLAN.at_import["non_reentrant_checkpointing"]:
        patch(module, "checkpoint", checkpoint)


def _name_unused_parameters(chain: list[BaseException], facts: ErrorFacts) -> None:
    import traceback

    for error in chain:
        if not isinstance(error, RuntimeError):
            continue
        listed = re.search(r"indices which did not receive grad for rank \d+: ([\d ]+)", str(error))
        selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        raisers = [model for model in models if any(model is candidate for candidate in selves)]
        if listed and raisers:
            names = list(models[raisers[-1]].values())
            facts["unused_parameters"] = [names[int(n)] for n in listed[1].split() if int(n) < len(names)]
            return
