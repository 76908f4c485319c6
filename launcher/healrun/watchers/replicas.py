"""Warns when the replicas of a DDP model no longer have the same weights."""

import math

from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess
from .watcher import AttemptContext, Watcher

_TOLERANCE = 1e-6  # different GPUs may round a norm differently


class DriftWatcher(Watcher):
    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        self._fingerprints: dict[tuple[int, int], dict[int, list[float]]] = {}

    def on_message(self, peer: ProbedProcess, message: Message) -> None:
        if message["kind"] != "fingerprint" or peer.rank is None:
            return
        key = message["step"], message["model"]
        by_rank = self._fingerprints.setdefault(key, {})
        by_rank[peer.rank] = message["norms"]
        if len(by_rank) < len(self.probes.living_ranks):
            return
        self._fingerprints = {other: seen for other, seen in self._fingerprints.items() if other > key}
        if found := odd_one_out(by_rank):
            who, index = found
            step = self.node.checkpoints.base_step + message["step"]
            self.node.warn(
                f"the weights of {who} have drifted apart by step {step:,}, first in {message['names'][index]}: "
                "either the script bypasses DDP, as by calling model.module, or memory was corrupted",
                once_for="drift",
            )


def odd_one_out(by_rank: dict[int, list[float]]) -> tuple[str, int] | None:
    """Who differs, and the position of the first number that does."""

    def differences(one: int, other: int) -> list[int]:
        pairs = enumerate(zip(by_rank[one], by_rank[other], strict=False))
        return [n for n, (a, b) in pairs if not (math.isclose(a, b, rel_tol=_TOLERANCE) or math.isnan(a + b))]

    ranks = sorted(by_rank)
    if not any(differences(ranks[0], rank) for rank in ranks):
        return None
    odd = max(ranks, key=lambda rank: sum(bool(differences(rank, other)) for other in ranks))
    peer = next(rank for rank in ranks if differences(odd, rank))
    return f"rank {odd} and {'its peers' if len(ranks) > 2 else f'rank {peer}'}", differences(odd, peer)[0]
