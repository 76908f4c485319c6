"""The state that crosses a SLURM requeue, in the file that its format's first release wrote."""

import json

from harness import ROOT
from healrun.job.requeue_file import RequeueFile

STORED = ROOT / "tests" / "stored" / "requeue-1.json"


def in_order(value):
    """Sets are stored as lists, in any order."""
    if isinstance(value, dict):
        return {name: sorted(v) if name in ("kinds", "tried") else in_order(v) for name, v in value.items()}
    return list(map(in_order, value)) if isinstance(value, list) else value


def test_every_value_of_format_1_is_read_back(tmp_path):
    RequeueFile(tmp_path / "again.json", lambda value: value).write(RequeueFile(STORED, None).read())
    assert in_order(json.loads((tmp_path / "again.json").read_text())) == in_order(json.loads(STORED.read_text()))
