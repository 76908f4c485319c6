"""When a state may be rescued, and how its step log is written, read and dropped."""

import os
from unittest import mock

import pytest

from healrun.probe.protocol.messages import Rescued
from healrun.probe.protocol.rescue import log_folder, parts_in
from healrun.probe.rescue import step_log
from healrun.probe.rescue.current import BACKWARD, CALL, END, RANDOM, READ
from healrun.probe.rescue.step_log import Entry
from healrun.record.report import build_report
from healrun.rescue import files
from healrun.rescue.watcher import RescueWatcher
from healrun_policies import Cause, Diagnosis, Grade, History, Plan, Remedy, resume
from healrun_policies.builtin import POLICIES
from healrun_policies.builtin.loss_spike import LOSS_SPIKE
from healrun_policies.model.facts import Facts, Overrides
from healrun_policies.model.policy import undo
from healrun_policies.planning import rescue
from healrun_policies.planning.decide import RESTART, Limits, decide

FEWER_WORKERS = Remedy("fewer_workers", Grade.EQUIVALENT, "")


def write_log(folder, attempt, *parts):
    """Each part is the range of its steps. A step's one value says which attempt has written it."""
    os.makedirs(folder, exist_ok=True)
    writer = step_log.Writer(str(folder), attempt)
    for steps in parts:
        writer.begin_part(steps.start)
        for _ in steps:
            writer.add(Entry(READ, "loss", 0, data=attempt))
            writer.add(Entry(END, None, 1))
            writer.write()
    writer.close()


def read_log(folder, first=1):
    return [(step.number, step.take(READ, "loss", 0).data) for step in step_log.read(str(folder), first)]


@pytest.mark.parametrize(
    "cause", [Cause.NON_FINITE, LOSS_SPIKE, Cause.GPU_FAULT, Cause.SILENT_CORRUPTION, Cause.UNUSED_PARAMETERS]
)
def test_nothing_is_rescued_after_a_fault_that_may_have_spoilt_the_weights(cause):
    assert rescue.why_spoilt(Diagnosis(cause, 0, "")) == f"after {cause} the weights may be wrong"


def test_every_harmless_cause_is_one():
    assert set(rescue.HARMLESS) < set(Cause)


def test_a_kill_spoils_nothing_unless_the_driver_has_complained():
    assert rescue.why_spoilt(Diagnosis(Cause.KILLED, 0, "")) is None
    assert rescue.why_spoilt(Diagnosis(Cause.KILLED, 0, "", facts=Facts(xids=[13])))


@pytest.mark.parametrize(
    "in_force, remedy, words",
    [
        ((), Remedy("less_prefetch", Grade.EXACT, ""), None),
        ((FEWER_WORKERS,), resume(), None),
        ((), FEWER_WORKERS, "fewer_workers changes what the steps compute"),
        ((FEWER_WORKERS,), undo("fewer_workers"), "fewer_workers changes what the steps compute"),
        ((), Remedy("fewer", Grade.EXACT, "", overrides=Overrides(world_size=1)), "the number of ranks changes"),
        ((), Remedy("back", Grade.EXACT, "", overrides=Overrides(roll_back="all")), "back needs an earlier start"),
    ],
)
def test_only_exact_remedies_may_come_before_a_replay(in_force, remedy, words):
    before = Plan(2, remedies=in_force)
    assert rescue.why_not_replay(before, before.apply([remedy]), [remedy]) == words


def test_only_steps_beyond_a_rescue_that_has_worked_are_progress():
    replayed = rescue.replay(20, 0, 1).switches.replay
    assert [rescue.progress(None, 24), rescue.progress(replayed, 20), rescue.progress(replayed, 24)] == [0, 0, 24]


def test_an_error_in_a_replay_is_a_refusal_and_a_kill_is_not():
    assert rescue.in_a_replay(Diagnosis(Cause.USER_ERROR, 0, "IndexError")).cause == Cause.RESCUE_REFUSED
    assert rescue.in_a_replay(Diagnosis(Cause.KILLED, 0, "")).cause == Cause.KILLED


def test_a_refusal_falls_back_with_no_restart_left():
    decision = decide(rescue.refusal("no"), Plan(2), History(restarts=1), POLICIES, Limits(max_restarts=1))
    assert decision.remedies == (RESTART,)


@pytest.mark.parametrize("first_rank", [0, 2])
def test_the_first_node_says_every_ten_seconds_how_far_a_replay_is(first_rank):
    rank = mock.Mock()
    probes = mock.Mock(ranks=[rank], living_ranks=[rank])
    spec = mock.Mock(plan=Plan(4, remedies=(rescue.replay(5000, 1000, 1),)))
    spec.world = mock.Mock(ranks=2, first_rank=first_rank)
    tracker = mock.Mock(base_step=1000, settled_best=None)
    console, other = mock.Mock(), mock.Mock()
    watcher = RescueWatcher(mock.Mock(probes=probes), spec, tracker, other, console, other, other, other, None)
    for now, probes.steps in (1, 0), (30, 2), (39, 900), (41, 1100), (50, 2000), (52, 4001):
        assert watcher.poll(now) is None
    watcher.on_message(rank, Rescued(5000))
    watcher.poll(99)
    lines = [
        "replaying: step 2,100 of 5,000",
        "replaying: step 5,000 of 5,000",
        "the state of step 5,000 is back, and the training goes on",
    ]
    assert [call.args[0] for call in console.say.call_args_list] == ([] if first_rank else lines)


def test_a_log_that_is_cut_at_any_byte_reads_as_a_shorter_one(tmp_path):
    write_log(tmp_path, 1, range(1, 4))
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    lengths = []
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length] + bytes(20))  # NFS may leave zeros
        steps = read_log(tmp_path)
        assert steps == [(1, 1), (2, 1), (3, 1)][: len(steps)]
        lengths.append(len(steps))
    assert lengths == sorted(lengths) and set(lengths) == {0, 1, 2, 3}


def test_a_replayed_attempt_writes_the_log_anew_from_its_step(tmp_path):
    write_log(tmp_path, 1, range(1, 4), range(4, 7))
    write_log(tmp_path, 2, range(3, 5))
    assert read_log(tmp_path, 2) == [(2, 1), (3, 2), (4, 2)]


def test_reading_ends_at_a_gap(tmp_path):
    write_log(tmp_path, 1, range(1, 3), range(4, 7))
    assert read_log(tmp_path) == [(1, 1), (2, 1)]
    assert read_log(tmp_path, 3) == []


def test_a_value_that_goes_by_the_clock_does_not_shift_the_others():
    entries = [Entry(READ, "timed", 0, data=1), Entry(READ, "loss", 0, data=2), Entry(CALL, "Net", 0)]
    entries += [Entry(RANDOM, None, 0, data={"torch": b"x"}), Entry(BACKWARD, None, 0)]
    step = step_log.LoggedStep(1, entries)
    assert step.take(READ, "loss", 0).data == 2
    assert step.take(READ, "loss", 0) is None
    assert step.take(CALL, "Net", 0) and step.random_states() == {"torch": b"x"}
    assert (step.operation_left().kind, step.is_spent) == (BACKWARD, False)


@pytest.mark.parametrize("checkpoint, left", [(3, [1, 4, 7]), (4, [4, 7]), (9, [7])])
def test_the_log_is_dropped_up_to_the_part_with_the_checkpoints_step(tmp_path, checkpoint, left):
    folder = log_folder(str(tmp_path), 1, 0)
    write_log(folder, 1, range(1, 4), range(4, 7), range(7, 10))
    files.drop_steps(str(tmp_path), 1, [0], checkpoint)
    assert [part.first for part in parts_in(folder)] == left


def test_a_failure_within_a_replay_loses_no_step():
    def attempt(number, step):
        remedies = [{"name": name} for name in ("rescue", "restart")]
        yield {"event": "attempt", "number": number, "world_size": 2, "time": 0}
        yield {"event": "attempt_end", "step": step, "time": 0}
        yield {"event": "diagnosis", "cause": "killed"}
        yield {"event": "remedies", "remedies": remedies, "pinned": None}

    last = [{"event": "attempt", "number": 3, "time": 0}, {"event": "rescued", "step": 26, "time": 0}]
    report = build_report([*attempt(1, 27), *attempt(2, 9), *last])
    assert [each["steps_lost"] for each in report["attempts"]] == [1, 0, None]
