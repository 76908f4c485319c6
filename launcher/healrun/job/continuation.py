"""Decides what a new command does about an unfinished job: it continues that, or says that it could."""

from collections.abc import Iterable
from dataclasses import replace

from healrun_policies import Stop
from healrun_policies.planning.decide import Limits
from healrun_policies.units import plural

from ..cluster.cluster import Cluster
from ..node.current_job import CurrentJob
from ..node.requests import GET_EARLIER, LOOK_BACK, SNAPSHOT, WARNING, EarlierJob
from ..node.state import JobState
from ..system.text import short


def last_unfinished(jobs: Iterable[EarlierJob]) -> EarlierJob | None:
    """A job that never saved, such as one started without --continue by mistake, does not hide the one before it."""
    without_checkpoint = None
    for job in sorted(jobs, key=lambda job: job.written, reverse=True):
        if job.succeeded:
            break
        if job.ends_the_search:
            return job
        without_checkpoint = without_checkpoint or job
    return without_checkpoint


def why_not_continue(job: EarlierJob) -> Stop | None:
    if job.running:
        reason = f"job {job.id} of this command is still running, or waits in SLURM's queue"
        return Stop(reason, "stop it first, or see it with `healrun status`")
    if job.obstacle:
        return Stop(f"job {job.id} cannot be continued: {job.obstacle}", "leave out --continue to start a new job")
    return None


def forbidden_remedy(state: JobState, limits: Limits) -> Stop | None:
    """Its checkpoints were trained under the remedies in force, so none of those can simply be dropped."""
    if why := limits.forbid(state.plan.apply([]).remedies):
        return Stop(f"job {state.job} would go on with its remedies, but {why}", "leave out that flag, or --continue")
    return None


def with_fresh_budget(state: JobState) -> JobState:
    """The user may have mended the script or a node. A lease that the job took at its very end is not counted yet."""
    return replace(state, history=replace(state.history, restarts=0, recent=()), left_out=(), leases=state.leases + 1)


def notice(job: EarlierJob) -> str:
    if not job.checkpoint:
        return f"this is a new job, although job {job.id} of the same command is unfinished; --continue takes that up"
    return (
        f"job {job.id} of the same command is unfinished, with {short(job.checkpoint.path)} at step "
        f"{job.checkpoint.step:,}\nthis is a new job; to resume that one instead, stop now and add --continue. "
        "Its checkpoint is kept: see `healrun checkpoints`"
    )


class Continuation:
    """Before the first attempt, the leader asks all nodes for earlier jobs, since any of them may have led one."""

    def __init__(self, cluster: Cluster, job: CurrentJob, limits: Limits) -> None:
        self._cluster = cluster
        self._job = job
        self._limits = limits

    def look_back(self) -> Stop | bool:
        """Return whether a new job is to begin, or why this command is refused. Otherwise the round is begun again."""
        cluster = self._cluster
        answers = cluster.call(LOOK_BACK, None)
        if any(answer.interrupted for answer in answers.values()):
            return False
        known_to = {job: node for node, answer in answers.items() for job in answer.jobs}
        earlier = last_unfinished(known_to)
        if not earlier:
            return True
        refusal = why_not_continue(earlier)
        if any(answer.continues for answer in answers.values()):
            return refusal or self._take_up(earlier, known_to[earlier]) or False
        if not refusal:
            self._job.count_from(earlier.began)
            cluster.broadcast(WARNING, notice(earlier), here_too=True)
        return True

    def _take_up(self, earlier: EarlierJob, node: str) -> Stop | None:
        cluster = self._cluster
        for found in cluster.call(GET_EARLIER, earlier.id, [node]).values():
            if refusal := forbidden_remedy(found.state, self._limits):
                return refusal
            snapshot = replace(found, state=with_fresh_budget(found.state), continued=True)
            cluster.broadcast(SNAPSHOT, snapshot, here_too=True)
            before = snapshot.state.plan.world_size
            if (now := sum(info.ranks for info in cluster.present.values())) != before:
                warning = f"the job had {plural(before, 'rank')} and now has room for {now}; it keeps its global batch"
                cluster.broadcast(WARNING, warning, here_too=True)
        return None
