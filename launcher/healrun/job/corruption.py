"""The leader compares the digests of all replicas, and ends an attempt in which one has been corrupted."""

import collections
from dataclasses import dataclass

from healrun_policies import Cause, Diagnosis
from healrun_policies.hardware.replicas import Difference, Parts, compare, has_returned_for_good, looks_designed
from healrun_policies.model.facts import Facts, Split

from ..checkpoints import storage
from ..checkpoints.model import SavedCheckpoint
from ..checkpoints.tracker import Tracker
from ..cluster.cluster import Cluster
from ..node.requests import WARNING
from ..watchers.replicas import DIGESTS, VERDICT, NodeDigest, ReplicaWatcher, Verdict
from ..watchers.resumability import Resumability
from ..watchers.watcher import AttemptContext, Watcher

_MOST_INCOMPLETE = 128
_MOMENTS = ("epoch", "update", "end")  # in their order within a step


@dataclass
class ReplicasSoFar:
    """This is what lasts from one attempt to the next."""

    have_agreed: bool = False  # after an update that changed them
    are_left_alone: bool = False


class CorruptionWatcher(Watcher):
    """This watcher tells all nodes up to which step the replicas have agreed, and judges any difference."""

    watches_other_nodes = True

    def __init__(
        self,
        context: AttemptContext,
        cluster: Cluster,
        nodes: list[str],
        own: ReplicaWatcher,
        tracker: Tracker,
        resumability: Resumability,
        so_far: ReplicasSoFar,
    ) -> None:
        super().__init__(context)
        self._cluster = cluster
        self._nodes = nodes
        self._own = own
        self._tracker = tracker
        self._resumability = resumability
        self._so_far = so_far
        self._heard: dict[tuple[int, int], dict[str, NodeDigest]] = {}
        self._compared = (-1, 0)  # the step and the moment
        self._base_step = 0  # a leader with no ranks has not seen them resume
        self._agreed = 0  # steps of this attempt
        self._agreed_parts: Parts | None = None
        self._told = 0
        self._finding: Diagnosis | None = None

    def poll(self, now: float) -> Diagnosis | None:
        if not (self._finding or self._so_far.are_left_alone):
            self._gather()
        if self._so_far.are_left_alone and self._told >= 0 and self._tracker.catalog.checkpoints:
            self._tell(-1)
        return self._finding

    def on_success(self) -> Diagnosis | None:
        return self.poll(0)

    def on_end(self) -> None:
        """Another failure may have ended the attempt first. Its resume must not take a corrupted checkpoint."""
        self.poll(0)

    def _gather(self) -> None:
        by_node = {**self._cluster.published(DIGESTS), self._cluster.me.id: self._own.digests}
        for node in self._nodes:
            for digest in by_node.get(node, ()):
                if digest.moment in _MOMENTS and (key := (digest.step, _MOMENTS.index(digest.moment))) > self._compared:
                    self._heard.setdefault(key, {})[node] = digest
        for key in sorted(self._heard):
            if len(self._heard[key]) == len(self._nodes) and not (self._finding or self._so_far.are_left_alone):
                self._compared = key
                self._judge(list(self._heard[key].values()))
        self._heard = dict(sorted(pair for pair in self._heard.items() if pair[0] > self._compared)[-_MOST_INCOMPLETE:])

    def _judge(self, digests: list[NodeDigest]) -> None:
        groups: dict[Parts, list[int]] = collections.defaultdict(list)
        for parts, ranks in (group for digest in digests for group in digest.groups):
            groups[parts] += ranks
        world_size = max((rank.world_size or 0 for rank in self.probes.ranks), default=0)
        if sum(map(len, groups.values())) < max(world_size, 2):
            return
        self._base_step = max(digest.base_step for digest in digests)
        difference = compare(groups)
        if not difference:
            # A step's save may follow the end of an epoch or of a process group. Only the next update is surely later.
            step = digests[0].step if digests[0].moment == "update" else digests[0].step - 1
            self._note_agreement(step, next(iter(groups)))
        elif digests[0].moment == "update" or difference.is_confined:  # else rank 0 may have loaded its best weights
            self._note_difference(difference, digests)

    def _note_agreement(self, step: int, parts: Parts) -> None:
        self._so_far.have_agreed |= self._agreed_parts not in (None, parts)
        self._agreed_parts = parts
        self._agreed = step
        agreed = self._base_step + step
        if any(self._told < saved.step <= agreed for saved in self._tracker.catalog.checkpoints[-8:]):
            self._tell(agreed)

    def _note_difference(self, difference: Difference, digests: list[NodeDigest]) -> None:
        base = self._base_step
        split = Split(agreed=base + self._agreed, differed=base + digests[0].step)
        name = "".join(self._own.names[difference.first_part :][:1])
        summary = f"the weights of {difference.who} have drifted apart by step {split['differed']:,}"
        summary += f", first in {name}" if name else ""
        gpus = {rank: uuids for digest in digests for rank, uuids in digest.gpus.items()}
        rank = difference.ranks[0] if difference.is_minority else None
        # Of two on one node either may be at fault, and they are swapped as the GPUs of one rank would be.
        suspects = [uuid for each in difference.ranks for uuid in gpus[each]] if len(digests) == 1 else []
        has_gpu = bool(suspects if rank is None else gpus[rank])
        if why := self._why_leave(difference, split, rank, has_gpu, digests):
            self._so_far.are_left_alone = True
            self._cluster.broadcast(WARNING, f"{summary}: {why}", here_too=True)
            return
        self._tell(split["agreed"], corrupted=True)
        facts = Facts(split=split, young=self._resumability.is_young)
        facts |= Facts(rank_gpus=suspects) if rank is None and suspects else Facts()
        summary += f"; they agreed at step {split['agreed']:,}"
        self._finding = Diagnosis(Cause.SILENT_CORRUPTION, rank, summary, facts=facts)

    def _why_leave(
        self, difference: Difference, split: Split, rank: int | None, has_gpu: bool, digests: list[NodeDigest]
    ) -> str | None:
        history = self.context.history
        have_agreed = self._so_far.have_agreed or any(each.diagnosis.known.split for each in history.earlier)
        if not have_agreed or looks_designed(difference, [min(digest.gpus) for digest in digests]):
            return "unless that is by design, as in local SGD, the script bypasses DDP, or changes them on some ranks"
        if has_returned_for_good(split, rank, has_gpu, history):
            return "that has returned at the same step, so it is the script's doing or a GPU that cannot be told"
        if not self.context.may_intervene:
            return "memory may have been corrupted, but no restart is left"
        before = next((saved for saved in self._own.kept() if saved.step <= split["agreed"] and _is_there(saved)), None)
        if before:
            doubt = self._resumability.doubt(before)
        else:
            doubt = None if self._resumability.is_young else "no checkpoint is from before it"
        return f"memory may have been corrupted, but {doubt}, so the job is left to run" if doubt else None

    def _tell(self, agreed: int, corrupted: bool = False) -> None:
        self._told = agreed
        self._cluster.broadcast(VERDICT, Verdict(self._tracker.attempt, agreed, corrupted), here_too=True)


def _is_there(saved: SavedCheckpoint) -> bool:
    """The catalog does not know of a file that the script has removed, if its backup has been released since."""
    needed = (file for file in saved.sound_files if not (file.owner or file.optional or file.sidecar))
    return all(file.backup or storage.locate(file) for file in needed)
