"""Warns when the replicas of a DDP model no longer have the same weights."""

import math

from ..checkpoints.tracker import Tracker
from ..probe.protocol.messages import Fingerprint, Message
from ..ranks.probed_process import ProbedProcess
from .watcher import AttemptContext, Watcher

_TOLERANCE = 1e-6  # different GPUs may round a norm differently


class DriftWatcher(Watcher):
    """This watcher compares the fingerprints that the node's ranks send of their weights."""

    def __init__(self, context: AttemptContext, tracker: Tracker) -> None:
        super().__init__(context)
        self._tracker = tracker
        self._fingerprints: dict[tuple[int, int], dict[int, list[float]]] = {}

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        if not isinstance(message, Fingerprint) or process.rank is None:
            return
        key = message.step, message.model
        by_rank = self._fingerprints.setdefault(key, {})
        by_rank[process.rank] = message.norms
        if len(by_rank) < len(self.probes.living_ranks):
            return
        self._fingerprints = {other: seen for other, seen in self._fingerprints.items() if other > key}
        if found := odd_one_out(by_rank):
            who, index = found
            step = self._tracker.base_step + message.step
            self.context.warn(
                f"the weights of {who} have drifted apart by step {step:,}, first in {message.names[index]}: "
                "either the script bypasses DDP, as by calling model.module, or memory was corrupted",
                once_for="drift",
            )


def odd_one_out(by_rank: dict[int, list[float]]) -> tuple[str, int] | None:
    """Return who differs, and the position of the first number that does."""

    def differences(one: int, other: int) -> list[int]:
        pairs = enumerate(zip(by_rank[one], by_rank[other], strict=False))
        return [n for n, (a, b) in pairs if not (math.isclose(a, b, rel_tol=_TOLERANCE) or math.isnan(a + b))]

    ranks = sorted(by_rank)
    if not any(differences(ranks[0], rank) for rank in ranks):
        return None
    odd = max(ranks, key=lambda rank: sum(bool(differences(rank, other)) for other in ranks))
    other = next(rank for rank in ranks if differences(odd, rank))
    return f"rank {odd} and {'its peers' if len(ranks) > 2 else f'rank {other}'}", differences(odd, other)[0]
