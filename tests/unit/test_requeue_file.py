"""The state that crosses a SLURM requeue, in the file that its format's first release wrote."""

import json

from harness import ROOT
from healrun.checkpoints.model import FlawKind, State
from healrun.job.requeue_file import RequeueFile

STORED = ROOT / "tests" / "stored" / "requeue-1.json"


def comparable(value, name=""):
    """Sets are stored as lists, in any order. Two records also hold the envelope of the message that they came in."""
    if isinstance(value, dict):
        envelope = ("kind", "at", "number", "awaited") if name in ("framework", "optimizer") else ()
        return {key: comparable(item, key) for key, item in value.items() if key not in envelope}
    if isinstance(value, list):
        return sorted(value) if name in ("kinds", "tried") else list(map(comparable, value))
    return value


def test_every_value_of_format_1_is_read_back(tmp_path):
    RequeueFile(tmp_path / "again.json", lambda value: value).write(RequeueFile(STORED, None).read())
    assert comparable(json.loads((tmp_path / "again.json").read_text())) == comparable(json.loads(STORED.read_text()))


def test_the_stored_keys_reach_the_fields_that_mean_them():
    snapshot = RequeueFile(STORED, None).read().snapshot
    state = snapshot.state
    assert (state.nodes, state.left_out, state.best_step, state.history.restarts) == (["1a", "2b"], ("c",), 120, 2)
    assert state.plan_for("b").switches.devices == ["GPU-a", "GPU-b", "GPU-c"]
    assert state.history.recent[0].diagnosis.evidence.spare_bytes == 4096
    saved = {each.step: each for each in snapshot.checkpoints}
    assert saved[80].flaw.kind is FlawKind.ROLLED_BACK
    (file,) = saved[80].files
    assert (file.content_id, file.owner, file.backup.endswith("80.pt.1-7.spare")) == ("900-00b1", "1a", True)
    assert [file.is_unread_sidecar for file in saved[120].files] == [False, False, True]
    assert (saved[120].resume_from, saved[120].optimizer.lr) == ("/job/out/step_120", 0.05)
    files = {step: saved[step].files[0] for step in (90, 100, 110, 120, 130, 140, 150, 160)}
    assert {step: file.flaw.kind if file.flaw else file.state for step, file in files.items()} == {
        90: FlawKind.GONE,
        100: FlawKind.UNREADABLE,
        110: FlawKind.DAMAGED,
        120: State.GOOD,
        130: FlawKind.NAN,
        140: FlawKind.TORN,
        150: State.UNCHECKED,
        160: State.WRITING,
    }
