"""What becomes of a checkpoint when its check goes wrong, and when it is rolled back."""

import errno
import queue

import pytest
import torch

from healrun.checkpoints import checker, storage
from healrun.checkpoints.model import File, FlawKind, State
from healrun.checkpoints.restore import Restorer
from trackers import new_tracker


class Job:
    """This saves real files, and runs the checks of them with no pause between reads."""

    def __init__(self, folder):
        self._folder = folder
        self._calls = queue.Queue()
        self.tracker = new_tracker(self._calls.put)
        self.catalog = self.tracker.catalog
        self.tracker.checker = checker.Checker(self.catalog, self._calls.put, self.tracker.refresh, pauses=(0, 0, 0))
        self.restorer = Restorer(self.tracker, write=lambda *_, **__: None, warn=pytest.fail)

    def save(self, step):
        path = str(self._folder / f"{step}.pt")
        torch.save({"step": step}, path)
        file = File(path, 0, frozenset({"weights", "optimizer"}), State.UNCHECKED, content_id=storage.content_id(path))
        self.catalog.add(self.catalog.checkpoint_at(step, attempt=1), file)
        return file

    def check_once(self):
        self.tracker.refresh()
        self._calls.get(timeout=60)()

    def end_attempt(self):
        self.tracker.end_attempt("job", failed=True)
        while self.tracker.checker.busy:
            self._calls.get(timeout=60)()


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def fail(monkeypatch, error, times):
    errors = [error] * times
    real = storage.read

    def read(path):
        if errors:
            raise errors.pop()
        return real(path)

    monkeypatch.setattr(storage, "read", read)


ERRORS = pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), MemoryError()], ids=repr)


@ERRORS
def test_a_check_that_fails_proves_nothing_and_is_made_again(job, monkeypatch, error):
    file = job.save(4)
    fail(monkeypatch, error, times=2)
    job.check_once()
    assert (file.state, job.catalog.best()) == (State.UNCHECKED, None)
    job.end_attempt()
    assert job.restorer.restore("job").step == 4


@ERRORS
def test_a_file_that_stays_unreadable_is_never_good_and_keeps_its_place(job, monkeypatch, tmp_path, error):
    file = job.save(4)
    fail(monkeypatch, error, times=100)
    job.end_attempt()
    assert file.flaw.kind is FlawKind.UNREADABLE
    assert "4.pt cannot be" in job.restorer.out_of_reach()
    assert job.restorer.restore("job") is None
    assert (tmp_path / "4.pt").exists()


def test_a_round_that_is_begun_again_rolls_back_no_second_checkpoint(job):
    for step in 4, 8, 12:
        job.save(step)
    for _ in range(2):
        job.end_attempt()
        job.restorer.roll_back("checkpoint")
    job.end_attempt()
    assert job.catalog.best_step == 8


def test_nor_does_a_new_leader_that_has_heard_of_the_first_rollback(job, tmp_path):
    follower = Job(tmp_path)
    for node in job, follower:
        for step in 4, 8, 12:
            node.save(step)
        node.end_attempt()
    job.restorer.roll_back("checkpoint")
    follower.restorer.agree(job.restorer.verdicts())
    follower.end_attempt()
    follower.restorer.roll_back("checkpoint")
    assert follower.catalog.best_step == 8
