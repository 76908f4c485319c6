"""Watches an attempt begin, to prove that it resumed and to see what it lost on the way."""

import math
import os
from typing import Any

from healrun_policies import Cause, Diagnosis
from healrun_policies.model.facts import Facts
from healrun_policies.planning.options import find_resume_option

from ..checkpoints.catalog import File, SavedCheckpoint
from ..checkpoints.formats import stamp_of
from ..checkpoints.sharing import can_read
from ..probe.protocol.files import pattern_of
from ..ranks.messages import Message
from ..ranks.probe_server import ProbedProcess
from ..ranks.resume_args import GIVE_RESUME_ARG, ResumeArgs
from ..system.text import short
from .watcher import AttemptContext, Watcher

INEXACT = "the resume is not exact: "
DROPPED_OPTIMIZER = "the script did not restore the optimizer's state"
_SECONDS_BEFORE_ADVICE = 60.0  # of training with no save yet


class ResumeCheck(Watcher):
    def __init__(self, context: AttemptContext, resume: ResumeArgs) -> None:
        super().__init__(context)
        self._checkpoints, self._resume = self.node.checkpoints, resume
        self._source: SavedCheckpoint | None = None  # what this attempt resumed from
        self._loaders: set[int] = set()  # the processes that loaded it
        self._first_steps: dict[ProbedProcess, Message] = {}
        self._waiting: list[ProbedProcess] = []
        self._recorded = self._advised = False

    def on_message(self, peer: ProbedProcess, message: Message) -> None:
        if message["kind"] == "loaded":
            self._loaded(peer, message)
        elif message["kind"] == "step":
            if message["number"] == 1 and not peer.steps_before:
                self._first_steps[peer] = message
            if message["awaited"] and self._resume.expected:
                self._waiting.append(peer)
            if not peer.steps_before:
                self._compare_with_the_past(peer, message)

    def poll(self, now: float) -> Diagnosis | None:
        if self._waiting:
            self.probes.drain()  # another rank's load may still be in the post
            if not self._source and self._was_sent_everything(self._waiting[0]):
                assert self._resume.chosen
                self._source, self._checkpoints.base_step = self._resume.chosen, self._resume.chosen.step
            if not self._source:
                return self._not_resumed(self._waiting[0].rank, "began to train without loading")
            while self._waiting:
                self._waiting.pop().reply()
        if self._first_steps:
            self.conclude()
            self._advise(now)
        return self._ranks_left_out()

    def on_success(self) -> Diagnosis | None:
        """Some scripts print a complaint about their resume option and exit 0."""
        trained_before = any(attempt["step"] for attempt in self.node.journal.report["attempts"])
        if self._source or self.probes.steps or not trained_before or self.probes.first_rank:
            return None
        if self._resume.expected:
            return self._not_resumed(None, "exited without training, and without loading")
        facts = Facts(not_resumed="find why the script does nothing when it is started a second time")
        return Diagnosis(Cause.BAD_CONFIG, None, "the script exited without training or loading", facts=facts)

    def conclude(self) -> None:
        if self._source and not self._recorded:
            self._recorded = True
            if self._source.sound_files and not self._source.pretrained:
                self.node.journal.write("resumed", path=self._source.path_for(), step=self._source.step)
            if reason := self._source.framework.get("inexact"):
                self.node.warn(INEXACT + reason)
            chosen = self._resume.chosen
            if chosen and self._resume.expected and self._source.step < chosen.step:
                self.node.warn(
                    f"the script resumed from step {self._source.step:,}, "
                    f"although {short(chosen.path_for())} (step {chosen.step:,}) is newer"
                )

    def _loaded(self, peer: ProbedProcess, message: Message) -> None:
        if not {"weights", "optimizer"} & set(message["kinds"]) or self._too_late(peer):
            return
        catalog, chosen = self._checkpoints.catalog, self._resume.chosen
        source = catalog.set_with(message["content_id"])
        if chosen and any(file.content_id == message["content_id"] for file in chosen.files):
            source = chosen
        if not source and message["path"]:
            source = self._add_unknown(peer, message)
        if not source or (self._resume.expected and source is not chosen and not source.step):
            return  # pretrained weights, or the script's starting point
        # A script may load best.pt beside its checkpoint, before it or after.
        self._source = max(self._source or source, source, key=lambda saved: (saved is chosen, saved.step))
        self._checkpoints.base_step = self._source.step
        self._loaders.add(peer.pid)

    def _was_sent_everything(self, peer: ProbedProcess) -> bool:
        """On a node where no rank loads. DDP sends the weights round by itself, so only the optimizer can show it."""
        saved, now = self._resume.chosen.optimizer if self._resume.chosen else {}, self._first_steps.get(peer, {})
        known = saved.get("stateful") and now.get("stateful") and None not in (saved.get("weights"), now.get("weights"))
        return bool(self.probes.first_rank and known and _same(saved["weights"], now["weights"]))

    def _too_late(self, peer: ProbedProcess) -> bool:
        """Once training has begun, a load is an evaluation or a later stage, and no resume."""
        return peer in self._first_steps or (bool(self._first_steps) and peer.rank is None)

    def _add_unknown(self, peer: ProbedProcess, message: Message) -> SavedCheckpoint:
        """A file that we did not see saved. It is the user's own, so it is taken as good."""
        path, chosen, checkpoints = message["path"], self._resume.chosen, self._checkpoints
        for file in chosen.sound_files if chosen and self._resume.expected else ():
            alike = (os.path.dirname(path), pattern_of(path)) == (os.path.dirname(file.path), pattern_of(file.path))
            if chosen and alike and (stamp_of(path) or (0, 0))[1] >= (file.stamp or (0, 0))[1]:
                return chosen  # saved in the last attempt's final moments, before the probe could tell
        loaded = checkpoints.catalog.set_at(0, 0, "loaded")
        file = File(
            path, peer.best_rank, frozenset(message["kinds"]), message["content_id"], checked=True, stamp=stamp_of(path)
        )
        loaded.files.append(file)
        return loaded

    def _compare_with_the_past(self, peer: ProbedProcess, now: Message) -> None:
        rates = self._checkpoints.learning_rates
        step, source = self._checkpoints.base_step + now["number"], self._source
        before = rates.get(step)
        if now.get("lr") is not None and peer.rank in (0, None):
            self._checkpoints.note_learning_rate(step, now["lr"])
        if source and source.origin == "loaded" and now["number"] == 1:
            source.optimizer = now
        if source and source.origin == "saved" and now["number"] <= 2 and not peer.best_rank:
            if self.probes.facts.sharded:  # what its optimizer holds changes with the moment
                now = {**now, "weights": None}
            for loss in losses(source.optimizer, now, before, rates.get(1)):
                self.node.warn(INEXACT + loss)

    def _ranks_left_out(self) -> Diagnosis | None:
        """Ranks that did not load may have been sent the weights. Whether they were shows in a fingerprint."""
        if not (self._resume.expected and self._source) or self.probes.facts.sharded:
            return None
        loaded = {peer: peer.pid in self._loaders or peer.parent in self._loaders for peer in self._first_steps}
        models = [self._first_steps[peer].get("weights") for peer, did in loaded.items() if did]
        for peer in (peer for peer, did in loaded.items() if models and not did):
            if not any(_same(self._first_steps[peer].get("weights"), model) for model in models):
                return self._not_resumed(peer.rank, "trains on other weights than its peers: it did not load")
        return None

    def _not_resumed(self, rank: int | None, what: str) -> Diagnosis:
        assert self._resume.chosen
        chosen, left_out = self._resume.chosen, bool(self._source or self.probes.first_rank)
        who = f"rank {rank}" if left_out and rank is not None else "the script"
        advice = "make every rank load the checkpoint" if self._source else self._resume.advice
        if self.probes.first_rank and not can_read(chosen):
            advice = "save checkpoints to a file system that all nodes share"
        summary = f"{who} {what} {short(chosen.path_for())}"
        return Diagnosis(Cause.BAD_CONFIG, rank if left_out else None, summary, facts=Facts(not_resumed=advice))

    def _advise(self, now: float) -> None:
        began = min(message["at"] for message in self._first_steps.values())
        saves = any(saved.origin == "saved" for saved in self._checkpoints.catalog.sets)
        if self._advised or self._checkpoints.attempt > 1 or self.probes.first_rank:
            return
        if not (saves or now > began + _SECONDS_BEFORE_ADVICE):
            return
        self._advised = True
        script = self.probes.script()
        in_sight = (
            self._resume.template
            or find_resume_option(script.options)
            or script.known.finds_its_checkpoint
            or script.known.resumes_by
        )
        if not in_sight and self.node.settings.limits.max_restarts != 0:
            self.node.warn(
                "no way to resume this script is in sight. Unless it loads its latest checkpoint by itself, "
                f"a failure will end the job: {GIVE_RESUME_ARG}"
            )


def losses(
    saved: dict[str, Any], now: dict[str, Any], rate_before: float | None, first_rate: float | None
) -> list[str]:
    """What a resumed optimizer lacks. `rate_before` is the learning rate that this same step had the last time."""
    found = []
    if now["number"] == 1 and saved.get("stateful") and now.get("stateful") is False:
        found.append(DROPPED_OPTIMIZER)
    if now["number"] == 1 and not _same(saved.get("weights"), now.get("weights")):
        found.append("the weights differ from those that the script had when it saved")
    rate = now.get("lr")
    if rate_before is None and first_rate is not None and _same(rate, first_rate):
        rate_before = saved.get("lr")  # back at its very first value, and that is not where it was
    if not _same(rate, rate_before):
        found.append(f"the learning rate is {rate:g}, where it was {rate_before:g} before the restart")
    return found


def _same(one: float | None, other: float | None) -> bool:
    """Loose enough for a checkpoint that was saved in half precision."""
    return one is None or other is None or math.isclose(one, other, rel_tol=1e-3)
