"""DDP's two complaints about gradients. The cure for one can bring on the other, so they share a ladder."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ..model.causes import Cause
from ..model.evidence import Diagnosis
from ..model.facts import Overrides
from ..model.history import History
from ..model.plan import Grade, Plan, Remedy
from ..model.policy import Ladder, Stop, cures, undo
from ..model.signatures import Advice, Signature, Strength, Symptom
from ..units import listed

REMEDIES = {
    "find_unused_parameters": "DDP is given `find_unused_parameters=True`, and the unused parameters are named.",
    "static_graph": "DDP is given `static_graph=True`.",
    "non_reentrant_checkpointing": "Activation checkpointing runs with `use_reentrant=False`.",
}
_CHECKPOINTING = r"(?i)gradient.checkpointing|activation.checkpoint|use_reentrant|utils/checkpoint\.py"
SIGNATURES = {
    Cause.DDP_MARKED_TWICE: [
        Signature(r"Expected to mark a variable ready only once|marked as ready twice", strength=Strength.NARROW)
    ],
    Cause.UNUSED_PARAMETERS: [
        Signature(
            r"LightningModule has parameters that were not used",
            "pass strategy='ddp_find_unused_parameters_true' (find_unused_parameters=True), or freeze those parameters",
        ),
        Signature(
            r"Your training graph has changed in this iteration",
            "turn static_graph off, and pass find_unused_parameters=True to DDP",
        ),
        Signature(r"Expected to have finished reduction in the prior iteration"),
    ],
}


def _unused(symptom: Symptom) -> Iterator[str]:
    words = " ".join(symptom.message.split())
    if "Expected to have finished reduction" not in words:
        return
    listed = re.search(r"Parameters which did not receive grad for rank \d+: ([\w., ]{1,200}\w)", words)
    indices = re.search(r"indices which did not receive grad for rank \d+: ([\d ]{0,80}\d)", words)
    if listed:
        yield f"freeze or remove {listed[1].partition(' Parameter indices')[0]}"
    else:
        which = f"parameters {indices[1]}" if indices else "the parameters that get no gradient"
        yield f"freeze or remove {which} (TORCH_DISTRIBUTED_DEBUG=DETAIL gives their names)"
    if re.search(r"(?i)Since `find_unused_parameters=True` is enabled", words):
        yield "make every output of forward count in the loss, on every rank"
    else:
        yield "or pass find_unused_parameters=True to DDP (Trainer: ddp_find_unused_parameters)"
    if re.search(_CHECKPOINTING, "\n".join(symptom)):
        yield "with activation checkpointing, pass use_reentrant=False"


ADVICE = {
    Cause.UNUSED_PARAMETERS: Advice(
        "freeze or remove the parameters that get no gradient, or pass find_unused_parameters=True to DDP",
        "name those parameters, turn on find_unused_parameters, and resume",
        _unused,
        meaning="DDP waited for the gradient of a parameter that took no part in the loss.",
    ),
    Cause.DDP_MARKED_TWICE: Advice(
        "pass use_reentrant=False to activation (gradient) checkpointing; "
        "or give DDP find_unused_parameters=False (Trainer: ddp_find_unused_parameters), or static_graph=True",
        "try non-reentrant checkpointing, then static_graph, and resume",
        meaning="DDP got a parameter's gradient twice in one backward pass.",
    ),
}
FIND_UNUSED = Remedy(
    "find_unused_parameters",
    Grade.EXACT,
    "DDP now allows parameters that get no gradient",
    fix="remove or freeze the unused parameters, or pass find_unused_parameters=True to DDP",
    cost="one more walk of the autograd graph in each step",
    overrides=Overrides(find_unused_parameters=True),
)
NON_REENTRANT = Remedy(
    "non_reentrant_checkpointing",
    Grade.EXACT,
    "activation checkpointing now runs with use_reentrant=False, which DDP can follow",
    fix="pass use_reentrant=False to torch.utils.checkpoint",
    overrides=Overrides(non_reentrant_checkpointing=True),
)
STATIC_GRAPH = Remedy(
    "static_graph",
    Grade.EXACT,
    "DDP now learns from the first step which parameters get gradients, and how often",
    fix="pass static_graph=True to DDP",
    overrides=Overrides(static_graph=True),
)
_OURS = (FIND_UNUSED, NON_REENTRANT, STATIC_GRAPH)


@cures(Cause.UNUSED_PARAMETERS, Cause.DDP_MARKED_TWICE, Cause.USER_ERROR, Cause.UNKNOWN)
def policy(diagnosis: Diagnosis, plan: Plan, history: History) -> Ladder:
    reentrant = diagnosis.evidence.script.known.reentrant_checkpointing
    names = _unused_names(diagnosis, history)
    find_unused = replace(FIND_UNUSED, reason=f"{FIND_UNUSED.reason}: {names}") if names else FIND_UNUSED
    had_unused = diagnosis.cause == Cause.UNUSED_PARAMETERS or FIND_UNUSED.name in history.tried
    if diagnosis.cause not in ADVICE and not _brought_on_by_us(diagnosis, history):
        return

    # Each rung is a whole setting of the three switches, and is told by the one remedy that is new in it.
    rungs: list[tuple[Remedy, ...]]
    if had_unused:
        rungs = [(find_unused,), (STATIC_GRAPH,)]
        if reentrant:
            rungs.append((NON_REENTRANT, find_unused))
    else:
        rungs = [(NON_REENTRANT,), (STATIC_GRAPH,)] if reentrant else [(STATIC_GRAPH,)]
    for rung in rungs:
        if rung[0].name not in history.tried:
            kept = {remedy.name for remedy in rung}
            yield [*(undo(ours.name) for ours in _OURS if plan.has(ours.name) and ours.name not in kept), *rung]

    if had_unused:
        fix = f"make every output of forward count in the loss, or freeze {names or 'the unused parameters'}"
    else:
        fix = "use each parameter only inside the model's forward, with one backward pass for each forward"
    yield Stop("no setting of DDP makes this model train", fix)


def _brought_on_by_us(diagnosis: Diagnosis, history: History) -> bool:
    """Tell whether this is a new error inside DDP or checkpointing, right after one of our switches was thrown."""
    inside = any(word in diagnosis.shown_by for word in ("reducer.cpp", "static_graph", "CheckpointError"))
    return inside and any(history.just_applied(ours.name) for ours in _OURS)


def _unused_names(diagnosis: Diagnosis, history: History) -> str:
    for seen in (diagnosis, *(failure.diagnosis for failure in history.recent)):
        if names := seen.known.unused_parameters:
            return listed(names, 12)
    return ""
