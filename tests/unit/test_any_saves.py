"""No order of saves, renames and crashes loses the last good checkpoint.

The probe's real hooks watch real files, and the supervisor's real side hears of them, as late as the example likes.
A crash comes at any file operation or message, the probe's own too. The disk may be nearly full.
"""

import collections
import contextlib
import io
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from healrun.checkpoints import checker, ranking, storage
from healrun.checkpoints.restore import Restorer
from healrun.probe.checkpoints import backups, saves, sidecars
from healrun.probe.protocol.counters import Counter
from healrun.probe.protocol.messages import Step, encode
from healrun.probe.protocol.note import Note
from healrun.probe.runtime import channel, events, hooks
from healrun.probe.runtime.counters import counters
from healrun.probe.runtime.plan import PLAN
from healrun.ranks.decoding import decode
from healrun.ranks.open_saves import OpenSaves
from healrun.ranks.probed_process import ProbedProcess
from healrun.watchers.checkpoint_events import CheckpointEvents
from healrun.watchers.watcher import AttemptContext
from healrun_policies import History, Plan
from trackers import new_tracker


class Crash(BaseException):
    pass


class Job:
    def __init__(self, folder, links):
        self.folder = folder
        self.last_good = 0
        self.step = 0
        self.mail = collections.deque()
        self.checks = collections.deque()
        self.tracker = new_tracker()
        self.restorer = Restorer(self.tracker, write=lambda *_, **__: None, warn=lambda warning: None)
        context = AttemptContext(SimpleNamespace(steps=0), Plan(1), History(), True, lambda warning: None)
        self._events = CheckpointEvents(context, self.tracker, OpenSaves())
        self._process = ProbedProcess(1, socket.socket.__new__(socket.socket), rank=0)
        self._links = links
        self._fuse = None
        self._thread = threading.current_thread()
        self._begin_attempt()

    # The script.

    def act(self, action, crash_after):
        """Each action is one training step and then some work on files."""
        self.step += 1
        counters.counts[Counter.STEPS] += 1
        self._fuse = crash_after
        try:
            with self._in_the_rank():
                channel.send(Step(0.0, counters.counts[Counter.STEPS], False, Note()))
                getattr(self, action[0])(*action[1:])
        except Crash:
            self.recover()

    def save(self, name, nan=False):
        self._write(name, nan)
        self.last_good = self.last_good if nan else self.step

    def save_and_rename(self, name, nan):
        os.replace(self._write("new.tmp", nan), self.folder / name.format(self.step))
        self.last_good = self.last_good if nan else self.step

    def save_twice(self, name, again):
        """The first file looks like a whole checkpoint, until the second one tears."""
        self._write(name)
        self._let_the_supervisor_catch_up()
        self.save(again)

    def _write(self, name, nan=False):
        state = {"model": {"layer.weight": torch.full((3,), float("nan") if nan else self.step)}, "step": self.step}
        state["optimizer"] = {"state": {}, "param_groups": []}
        whole, path = io.BytesIO(), self.folder / name.format(self.step)
        torch.save(state, whole)

        def write():
            with open(path, "wb", buffering=0) as file:
                file.write(whole.getvalue()[:200])
                self._burn()
                file.write(whole.getvalue()[200:])

        saves.watched(write, state, path)
        return path

    def rename(self, number, target):
        for path in self._pick(number):
            os.replace(path, self.folder / target.format(self.step))

    def copy(self, number, target):
        for path in self._pick(number):
            with contextlib.suppress(shutil.SameFileError):
                shutil.copyfile(path, self.folder / target.format(self.step))

    def remove(self, number):
        for path in self._pick(number):
            path.unlink()

    def _pick(self, number):
        paths = sorted(self.folder.glob("*.pt"))
        return [paths[number % len(paths)]] if paths else []

    def _let_the_supervisor_catch_up(self):
        with mock.patch.dict(hooks._on_audit, clear=True):
            self.catch_up(10)

    def _burn(self, *_):
        if threading.current_thread() is not self._thread:  # one that another test has left running
            return
        self._fuse = None if self._fuse is None else self._fuse - 1
        if self._fuse is not None and self._fuse < 0:
            raise Crash

    @contextlib.contextmanager
    def _in_the_rank(self):
        def send(message):
            self._burn()
            self.mail.append(encode(message))

        link = os.link if self._links else mock.Mock(side_effect=PermissionError)
        audited = "open", "os.rename", "os.remove", "os.link", "os.chmod"
        burning = {event: [self._burn, *HOOKS.get(event, ()), self._burn] for event in audited}
        with (
            mock.patch.object(channel, "send", send),
            mock.patch.object(os, "link", link),
            mock.patch.dict(hooks._on_audit, HOOKS | burning),
        ):
            yield

    # The supervisor.

    def catch_up(self, turns):
        def start(function, *args):
            self.checks.append(lambda: function(*args))

        with mock.patch.object(checker, "threads", SimpleNamespace(start=start)):
            for turn in range(turns):
                if self.checks and (turn % 2 or not self.mail):
                    self.checks.popleft()()
                elif self.mail:
                    self._events.on_message(self._process, decode(self.mail.popleft()))
            if turns == ALL:
                self.tracker.end_attempt("job", failed=True)
                while self.checks:
                    self.checks.popleft()()

    def recover(self):
        self.catch_up(ALL)
        chosen = self.restorer.restore("job")
        self.step = step_in(chosen.path) if chosen else 0
        assert self.step >= self.last_good
        self.last_good = self.step
        self._begin_attempt()

    def _begin_attempt(self):
        self.tracker.begin_attempt(self.tracker.attempt + 1)
        self.tracker.base_step = self.step
        counters.counts[Counter.STEPS] = 0
        for module in backups, saves, sidecars:
            module._state = module._State()
        for saved in self.tracker.catalog.checkpoints:
            for name in (name for file in saved.sound_files for name in file.names):
                backups.watch(name)


def step_in(path):
    """0 if it is not good."""
    with contextlib.suppress(Exception):
        state = torch.load(path)
        return state["step"] * bool(state["model"]["layer.weight"].isfinite().all())
    return 0


def backups_hooks():
    """They are in force only while the script acts."""
    with mock.patch.object(events, "plan_ready"):
        backups.install()
    installed = dict(hooks._on_audit)
    hooks._on_audit.clear()
    return installed


HOOKS, ALL = backups_hooks(), 1000
names, numbers = st.sampled_from(["last.pt", "other.pt", "step_{}.pt"]), st.integers(0, 5)
nans = st.sampled_from([False, False, False, True])
actions = st.one_of(
    st.tuples(st.sampled_from(["save", "save_and_rename"]), names, nans),
    st.tuples(st.just("save_twice"), names, names),
    st.tuples(st.sampled_from(["rename", "copy"]), numbers, names),
    st.tuples(st.just("remove"), numbers),
)
crashes = st.one_of(st.none(), st.none(), st.integers(0, 60))
rooms = st.sampled_from([1 << 40, 0])


# With no links, and killed before it tells of the backup.
@example([(("remove", 0), 0, 0), (("remove", 0), 6, 0)], False, 1 << 40)
# On a nearly full disk, and killed in a checkpoint's second file.
@example([(("save_twice", "last.pt", "other.pt"), 25, 0)], False, 0)
# Killed in a second save to one name, and the first is renamed after the resume.
@example([(("save_twice", "last.pt", "last.pt"), 36, 0), (("rename", 0, "other.pt"), None, 0)], False, 1 << 40)
# On a nearly full disk, while the checks lag a whole save behind.
@example(
    [
        (("save_and_rename", "other.pt", False), None, 4),
        (("save_and_rename", "last.pt", False), None, 6),
        (("save_twice", "other.pt", "last.pt"), 35, 6),
    ],
    False,
    0,
)
@given(st.lists(st.tuples(actions, crashes, st.integers(0, 8)), max_size=10), st.booleans(), rooms)
def test_no_order_of_saves_renames_and_crashes_loses_the_last_good_checkpoint(story, links, room):
    free = mock.patch.object(storage, "free_space", lambda path: room)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(PLAN.at_import, job="job"), free:
        job = Job(Path(folder).resolve(), links)
        for action, crash_after, turns in [(("save", "last.pt"), None, 0), *story]:
            job.act(action, crash_after)
            job.catch_up(turns)
            assert job.tracker.catalog.candidates() == ranking.candidates(job.tracker.catalog.checkpoints)
            assert any(step_in(path) >= job.last_good for path in job.folder.rglob("*") if path.is_file())
        job.recover()
    counters.counts[Counter.STEPS] = 0
