"""Watches for NaN."""

from dataclasses import replace

from healrun_policies import Cause, Diagnosis
from healrun_policies.model.facts import Facts

from ..checkpoints.tracker import Tracker
from ..probe.protocol import messages
from ..probe.protocol.messages import Message
from ..ranks.probed_process import ProbedProcess
from .watcher import AttemptContext, Watcher

_SECONDS_FOR_ALL_TO_SPEAK = 10.0


class NanWatcher(Watcher):
    """This watcher ends an attempt whose weights have gone NaN, and names the rank where the NaN began."""

    def __init__(self, context: AttemptContext, tracker: Tracker) -> None:
        super().__init__(context)
        self._tracker = tracker
        self._bad: dict[int, messages.BadLoss] = {}  # the first of each rank
        self._verdict: str | None = None  # what the first NonFinite message says
        self._agreed: dict[ProbedProcess, float] = {}  # the ranks that have reached that verdict, and when
        self._nan_before_error: dict[int, messages.NanBehindError] = {}  # by rank

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        match message:
            case messages.BadLoss():
                self._bad.setdefault(process.best_rank, message)
            case messages.WeightsSound():  # so earlier bad losses did no harm
                self._bad = {rank: bad for rank, bad in self._bad.items() if bad.step >= message.step}
            case messages.NonFinite():
                self._verdict = self._verdict or message.what
                self._agreed.setdefault(process, message.at)
            case messages.NanLeftAlone():
                step = self._tracker.base_step + process.steps_before + message.step
                self.context.warn(f"one of the script's runs has gone NaN by step {step:,}; that is left to the script")
            case messages.NanBehindError():
                self._nan_before_error[process.best_rank] = message

    def poll(self, now: float) -> Diagnosis | None:
        if not self._verdict:
            return None
        # Until every rank has spoken, the first to do so would look like the origin.
        silent = set(self.probes.living_ranks) - set(self._agreed)
        if silent and now < min(self._agreed.values()) + _SECONDS_FOR_ALL_TO_SPEAK:
            return None
        return self.context.unless_last_attempt(self._blame(Diagnosis(Cause.NON_FINITE, None, self._verdict)))

    def on_success(self) -> Diagnosis | None:
        return self.poll(float("inf"))

    def inspect(self, diagnosis: Diagnosis) -> Diagnosis:
        if diagnosis.known.began_at is not None:
            return diagnosis
        if diagnosis.cause == Cause.NON_FINITE:
            return self._blame(diagnosis)
        if diagnosis.cause not in (Cause.USER_ERROR, Cause.DEVICE_ASSERT, Cause.UNKNOWN):
            return diagnosis
        behind = None if diagnosis.rank is None else self._nan_before_error.get(diagnosis.rank)
        what = behind.what if behind else self._verdict
        # After a device assert nothing can be read from the GPU, so a bad loss just before it has to do.
        recent = any(bad.step >= self.probes.steps - 1 for bad in self._bad.values())
        what = what or ("a NaN loss" if recent and diagnosis.cause == Cause.DEVICE_ASSERT else None)
        if not what:
            return diagnosis
        return self._blame(replace(diagnosis, cause=Cause.NON_FINITE, summary=f"{diagnosis.summary}, after {what}"))

    def _blame(self, diagnosis: Diagnosis) -> Diagnosis:
        """After the all-reduce every rank has NaN. The one that had it a step sooner is where it began."""
        first = min((bad.step for bad in self._bad.values()), default=self.probes.steps)
        first_ranks = sorted(rank for rank, bad in self._bad.items() if bad.step == first)
        began_at = self._tracker.base_step + first
        diagnosis = diagnosis.with_facts(Facts(nan=diagnosis.summary, began_at=began_at))
        if not first_ranks:
            shared = any(each.in_weights for each in self._nan_before_error.values()) and len(self.probes.ranks) > 1
            return replace(diagnosis, rank=None) if shared else diagnosis
        first_in = self._bad[first_ranks[0]].where
        rank = first_ranks[0] if len(first_ranks) == 1 else None
        where = f", in {first_in}" if first_in else ""
        began = f"began on rank {rank}" if rank is not None else "showed on several ranks at once"
        summary = f"{diagnosis.summary}; it {began} in step {began_at + 1:,}{where}"
        return replace(diagnosis, rank=rank, summary=summary).with_facts(Facts(first_in=first_in))
