"""Which job --continue takes up, and with what."""

import os
import socket
import threading
import time
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from healrun.checkpoints.backups import Backups
from healrun.checkpoints.catalog import Catalog
from healrun.checkpoints.model import File, State
from healrun.job import past_jobs, state_file
from healrun.job.continuation import forbidden_remedy, last_unfinished, why_not_continue, with_fresh_budget
from healrun.job.past_jobs import Life, PastJob
from healrun.job.state_file import SavedJob
from healrun.job.state_keeper import Allowance, StateKeeper, StateWatcher
from healrun.node.requests import EarlierJob
from healrun.node.state import JobSnapshot, JobState
from healrun.record import text
from healrun.record.journal import Journal, status_beside
from healrun.record.report import empty_report
from healrun.settings import Settings
from healrun.system.event_loop import EventLoop
from healrun_policies import Cause, Checkpoint, Diagnosis, Failure, Grade, History, Plan, Remedy
from healrun_policies.planning.decide import Limits

KINDS = {
    "saved": {"checkpoint": Checkpoint("last.pt", 5)},
    "empty": {},
    "succeeded": {"succeeded": True},
    "running": {"running": True},
    "damaged": {"obstacle": "it cannot be read"},
}


@pytest.mark.parametrize(
    "oldest_first, taken",
    [
        ("", None),
        ("saved saved", 1),
        ("saved succeeded", None),
        ("succeeded saved", 1),
        ("saved empty empty", 0),
        ("saved succeeded empty empty", 3),
        ("saved running empty", 1),
        ("saved damaged", 1),
    ],
)
def test_the_last_unfinished_job_is_taken(oldest_first, taken):
    jobs = [EarlierJob(str(n), n, **KINDS[kind]) for n, kind in enumerate(oldest_first.split())]
    assert last_unfinished(jobs) == (None if taken is None else jobs[taken])


def test_a_running_job_and_a_damaged_state_are_refused():
    refused = [kind for kind, fields in KINDS.items() if why_not_continue(EarlierJob("a", 1, **fields))]
    assert refused == ["running", "damaged"]


def test_the_budget_is_fresh_and_the_remedies_stay():
    remedy = Remedy("skip_sample", Grade.ALTERING, "it hangs")
    history = History().after(Failure(Diagnosis(Cause.HANG, 0, ""), (remedy,)))
    state = with_fresh_budget(JobState("a", 2, Plan(1, remedies=(remedy,)), history, left_out=("n2",)))
    assert not Limits(max_restarts=1).spent(state.history)
    assert (state.history.recent, state.left_out, state.history.tried) == ((), (), {"skip_sample"})
    assert state.plan.has("skip_sample")
    assert not forbidden_remedy(state, Limits(max_restarts=0))
    assert "--strict forbids skip_sample" in forbidden_remedy(state, Limits(strict=True)).reason


def test_the_same_command_is_the_script_and_its_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    def key(script="train.py", args=("--lr", "1"), env=None, **flags):
        return state_file.command_key(Settings(("python", "-u", script), args, "python", **flags), env or {})

    assert key() == key("./train.py") == key(str(tmp_path / "train.py")) == key(ranks=8, continues=True)
    assert len({key(), key("other.py"), key(args=("--lr", "2")), key(env={"SLURM_ARRAY_TASK_ID": "3"})}) == 4


@pytest.mark.parametrize(
    "command, is_set, line",
    [
        (["train.py", "a b"], False, "to continue: healrun --continue train.py 'a b'"),
        (["exec", "--", "bash", "go.sh"], False, "to continue: healrun exec --continue -- bash go.sh"),
        (["--continue", "train.py"], True, "to continue: healrun --continue train.py"),
        (["train.py", "--continue"], False, "to continue: healrun --continue train.py --continue"),
        (["t.py", "***"], True, "to continue, with your secrets in place of ***: healrun --continue t.py '***'"),
    ],
)
def test_the_closing_lines_give_the_command(command, is_set, line):
    report = {**empty_report(), "outcome": "stopped"}
    assert text.closing(report, text.with_continue(["healrun", *command], is_set))[-1] == line


def test_a_job_that_saves_at_every_step_has_its_state_written_once_a_second():
    allowance = Allowance()
    written = [n / 100 for n in range(10_000) if allowance.take(n / 100)]
    assert written[:60] == [n / 100 for n in range(60)]
    assert len(written) <= 160
    assert all(allowance.take(1000) for _ in range(10))
    allowance.charge(seconds_of_work=5)
    assert not allowance.take(1040)


@pytest.mark.parametrize("steps, written_at", [(0, [0, 0.6]), (1, [0, 0.1, 0.4, 0.6])])
def test_the_state_is_written_as_an_attempt_begins_and_then_not_while_the_ranks_load(steps, written_at):
    written = []
    watcher = StateWatcher(mock.Mock(**{"probes.steps": steps}), mock.Mock(keep_current=written.append))
    for now in 0, 0.1, 0.4, 0.6:
        watcher.poll(now)
    assert written == written_at


def test_a_disk_that_does_not_answer_stalls_neither_the_job_nor_its_end(tmp_path, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(state_file, "write", lambda path, text: answers.wait())
    job = mock.Mock(diagnosis=None, state=JobState("a", 1), **{"reporter.folder": tmp_path})
    job.snapshot.return_value = JobSnapshot(job.state, [], [])
    tracker, cluster, signals = mock.Mock(catalog=Catalog()), mock.Mock(), mock.Mock(hurry=False)
    cluster.me.name = "n"
    loop = EventLoop(pytest.fail)
    keeper = StateKeeper("key", None, job, tracker, cluster, loop, signals, lambda value: value, mock.Mock())
    keeper.keep_current(0)
    assert "does not answer" in keeper.flush(0)
    answers.set()
    assert keeper.flush(180) is None


def test_the_checkpoint_that_the_stored_state_names_keeps_its_backup():
    catalog = Catalog()
    for step in range(1, 6):
        file = File(f"/absent/{step}.pt", 0, frozenset({"weights"}), State.GOOD, content_id=f"1-{step}")
        catalog.add(catalog.checkpoint_at(step, 1), file)
    backups = Backups(catalog, shared=False)
    backups.hold([catalog.checkpoints[0].key])
    assert {file.content_id for file in backups.needed()} == {"1-1", "1-4", "1-5"}
    assert {file.content_id for file in backups.needed(kept=1)} == {"1-5"}  # when the disk is nearly full


def journal_of(folder, host, pid=None, ended=False, age=0):
    journal = Journal(folder, pytest.fail)
    journal.begin(host, id="a", host=host, pid=pid, process_started=psutil.Process().create_time())
    if ended:
        journal.write("end", outcome="stopped")
    journal.close()
    os.utime(journal.path, (time.time() - age,) * 2)
    return journal


@pytest.mark.parametrize(
    "fields, life",
    [
        ({"host": socket.gethostname(), "pid": os.getpid(), "age": 1000}, Life.RUNNING),
        ({"host": socket.gethostname(), "pid": 1 << 30}, Life.ENDED),
        ({"host": "elsewhere"}, Life.UNSURE),
        ({"host": "elsewhere", "age": 1000}, Life.ENDED),
        ({"host": "elsewhere", "ended": True}, Life.ENDED),
    ],
)
def test_whether_a_job_still_runs(tmp_path, fields, life):
    assert past_jobs.life_of(PastJob(journal_of(tmp_path, **fields).folder)) is life


@pytest.mark.parametrize("goes_on, life", [(True, Life.RUNNING), (False, Life.ENDED)])
def test_a_job_on_another_host_is_watched_until_it_stirs_or_is_long_silent(tmp_path, monkeypatch, goes_on, life):
    journal = journal_of(tmp_path, "elsewhere")
    meanwhile = status_beside(journal.path).touch if goes_on else lambda: os.utime(journal.path, (0, 0))
    monkeypatch.setattr(past_jobs.time, "sleep", lambda _: meanwhile())
    assert past_jobs.wait_until_sure(PastJob(journal.folder)) is life


@pytest.mark.parametrize("slurm_says, life", [("PENDING", Life.RUNNING), ("CANCELLED", Life.ENDED)])
def test_a_job_that_waits_for_its_next_allocation_counts_as_running(tmp_path, monkeypatch, slurm_says, life):
    monkeypatch.setattr(past_jobs.commands, "show", lambda job: {"JobState": slurm_says})
    saved = SavedJob(JobSnapshot(JobState("a", 1), [], []), slurm_job="7")
    assert past_jobs.life_of(PastJob(tmp_path, saved)) is life


def test_a_replaced_leader_that_wakes_up_cannot_make_a_finished_job_unfinished(tmp_path):
    saved = SavedJob(JobSnapshot(JobState("a", 1), [], []), folder=str(tmp_path))
    for node, each in ("n2", replace(saved, succeeded=True)), ("n1", saved):
        path = tmp_path / ".healrun" / "a" / state_file.name_for("key", node)
        state_file.write(path, state_file.encode(each, lambda value: value))
    (job,) = past_jobs.latest(tmp_path, "key")
    assert job.saved.succeeded and not job.has_moved
    assert not list(past_jobs.latest(tmp_path, "other"))
