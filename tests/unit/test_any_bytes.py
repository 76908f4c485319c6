"""Every reader takes any bytes: noise, and real input that is damaged or has fields of the wrong type."""

import contextlib
import io
import json
import socket
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import ROOT
from healrun.checkpoints.formats import flaw_in, flaw_in_sidecar, holds_optimizer
from healrun.checkpoints.tracker import Checkpoints
from healrun.cli import status
from healrun.cli.explain import as_text, explain_logs
from healrun.probe.protocol.messages import LARGEST_MESSAGE
from healrun.ranks.probe_server import ProbeServer
from healrun.record import journal, text
from healrun.record.page import page
from healrun.record.report import build_report
from healrun.system.errors import UsageError
from healrun.system.event_loop import EventLoop
from healrun_policies import Cause, Evidence, Exit
from healrun_policies.diagnosis.diagnose import diagnose

JOURNAL = (ROOT / "tests/stored/journal-1.jsonl").read_bytes()
LOG = b"""[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 3, in main
[rank1]: RuntimeError: CUDA error: an illegal memory access was encountered
[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1) ran for 600
E1225 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 12) of binary: python
"""
ODD_VALUES = st.sampled_from([None, True, -1, 1 << 70, 1e300, float("nan"), "", "\0", "\ud800", [], [[]], {}, {"a": 1}])


@st.composite
def damaged(draw, *originals):
    data = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(0, 6))):
        at = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=8) | st.sampled_from([b"\xff" * 8, b"9" * 5000, b"[" * 5000]))
        data[at : at + draw(st.sampled_from([0, len(patch), len(data)]))] = patch
    return bytes(data)


@st.composite
def mistyped(draw, value):
    """The same JSON, with one value at any depth dropped or replaced."""
    if not (value and isinstance(value, dict | list)) or not draw(st.integers(0, 9)):
        return draw(ODD_VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = draw(mistyped(copy[key]))
    if not draw(st.integers(0, 5)):
        del copy[key]
    return copy


def some_mistyped(values):
    each = [st.one_of(*[st.just(value)] * 3, mistyped(value)) for value in values]
    return st.tuples(*each).map(lambda drawn: [json.dumps(value).encode() for value in drawn])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bytes")


@given(
    st.binary() | damaged(LOG, LOG.decode().encode("utf-16"), b"\x1f\x8b\x08" + LOG), st.sampled_from(["log", "json"])
)
def test_the_log_reader(folder, data, ending):
    (path := folder / f"error.{ending}").write_bytes(data)
    assert as_text(explain_logs([str(path)]))[0].removeprefix("cause: ") in set(map(str, Cause))


@given(st.binary() | damaged(JOURNAL) | some_mistyped(list(map(json.loads, JOURNAL.splitlines()))).map(b"\n".join))
def test_the_journal_reader(folder, data):
    (path := folder / "journal-node.jsonl").write_bytes(data)
    with contextlib.suppress(UsageError):
        report = build_report(journal.read(journal.find(folder, str(folder))))
        assert text.report(report)[0].startswith("job ")
        assert page(report).startswith("<!doctype")
        status.show(path, watch=False, stacks={})
        status.show_all([status.status_of(path)])


def saved_by(save, **options):
    file = io.BytesIO()
    save({"weight": torch.ones(4), "param_groups": torch.ones(1)}, file, **options)
    return file.getvalue()


CHECKPOINTS = (
    saved_by(torch.save),
    saved_by(torch.save, _use_new_zipfile_serialization=False),
    saved_by(lambda state, file: file.write(safetensors.torch.save(state))),
)


@given(st.binary() | damaged(*CHECKPOINTS), st.sampled_from(["a.pt", "a.safetensors", "a.json"]), st.booleans())
def test_the_checkpoint_checker(folder, data, name, saved_whole):
    (folder / name).write_bytes(data)
    path = str(folder / name)
    assert isinstance(flaw_in(path, saved_whole), str | None)
    assert isinstance(flaw_in_sidecar(path), str | None)
    assert holds_optimizer(path) <= (b"param_groups" in data)


def test_a_zip_bomb_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(100 << 20), compresslevel=1)
    assert flaw_in(str(tmp_path / "bomb.pt"), saved_whole=False) == "is not a checkpoint"


MESSAGES = [
    {"kind": "hello", "slot": 0, "parent": 1},
    {"kind": "rank", "rank": 0, "world_size": 2},
    {"kind": "options", "options": [{"flag": "--a", "dest": "a", "kind": "int", "program": "p", "choices": ["1"]}]},
    {"kind": "fact", "name": "workers", "value": 2},
    {"kind": "saving", "number": 0, "path": "a.pt", "step": 4, "kinds": ["weights"], "nan": None}
    | {"background": False, "optimizer": {"lr": 0.1}},
    {"kind": "saved", "number": 0, "content_id": "9-0", "backup": "a.spare"},
    {"kind": "kept", "path": "a.pt", "content_id": "9-0", "backup": "a.spare", "replaced": True},
    {"kind": "sidecar", "path": "latest", "step": 4},
    {"kind": "moved", "source": "a.pt", "target": "b.pt"},
    {"kind": "step", "at": 1.0, "number": 5, "awaited": False},
    {"kind": "error", "at": 1.0, "chain": ["ValueError: a"], "place": "a.py:1", "facts": {}, "traceback": ""},
]


@pytest.fixture(scope="module")
def loop():
    return EventLoop(on_fault=pytest.fail)


def through_the_channel(loop, packets):
    """Returns the warnings. A message that follows all these must still be heard."""
    warnings = []
    checkpoints = Checkpoints("node", loop.call_soon, lambda *_, **__: None, warnings.append)
    probes = ProbeServer(loop, lambda peer, message: checkpoints.on_message(peer, message, probes), warnings.append)
    with contextlib.closing(probes), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(f"\0{probes.address}")
        for packet in (*packets, b'{"kind": "fact", "name": "last", "value": 1}'):
            line.send(packet)
            probes.drain()
        assert loop.run_until(lambda: not checkpoints.checker.busy, 60, tick=0.001)
        checkpoints.good()
        assert probes.script().facts["last"] == 1
        diagnose(Evidence(tuple(Exit(p.best_rank, 1, p.error_at, p.fatal_error) for p in probes.peers), probes.steps))
    return warnings


@given(
    st.lists(st.binary(min_size=1) | damaged(*(json.dumps(m).encode() for m in MESSAGES)).filter(len))
    | some_mistyped(MESSAGES)
)
def test_the_probes_channel(loop, folder, packets):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert all("a probe's message was ignored" in warning for warning in through_the_channel(loop, packets))


def test_a_message_above_the_limit_is_refused_with_a_word(loop):
    def of_size(size):
        return b'{"kind": "fact", "name": "big", "value": 1}'.rjust(size)

    assert through_the_channel(loop, [of_size(LARGEST_MESSAGE), *(json.dumps(m).encode() for m in MESSAGES)]) == []
    assert "larger than 128 KiB" in through_the_channel(loop, [of_size(LARGEST_MESSAGE + 1)])[0]
