"""`healrun explain`. The logs are made up here, from the messages in the sources of torch, NCCL and SLURM."""

import gzip
import json
import textwrap
import tracemalloc

import pytest

from healrun.cli.explain import explain_logs
from healrun.record.text import failure
from healrun.system.errors import UsageError
from healrun_policies import Cause
from healrun_policies.builtin import ADVICE


def raised(rank, error):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in main', "    work()", error]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


def timed_out(*ranks):
    words = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE) ran for 600013 ms"
    return "".join(f"[rank{n}]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:632] [Rank {n}] {words}\n" for n in ranks)


def summary(rank, local, code):
    return (
        f"E0101 10:00:01 1 api.py:874] failed (exitcode: {code}) local_rank: {local} (pid: 50) of binary: python\n"
        f"Root Cause (first observed failure):\n[0]:\n  rank      : {rank} (local_rank: {local})\n"
        f"  exitcode  : {code} (pid: 50)\n"
    )


def diagnosed(cause, summary):
    attempt = {"number": 1, "step": 1200, "summary": summary, "place": "", "cause": cause, "facts": {}}
    return f"healrun: {failure(attempt)}\n"


RESUMED = "healrun: resuming in 5 s from last.pt (step 1,000, checked)\n"
HEALTH = "step 1 loss 0.5 nan_count 0 timeout 30\n"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
UNUSED = "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one."
CANCELLED = "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***\n"
ASSERTED = raised(0, "RuntimeError: CUDA error: device-side assert triggered")
LOGS = {
    "a victim speaks first": (raised(0, LOST_PEER) + raised(5, OOM) + summary(4, 0, 1), "device_oom", 5),
    "only a victim speaks": (raised(0, LOST_PEER) + summary(0, 0, 1), "unknown", None),
    "exit code -9 on a second node": (raised(8, LOST_PEER) + summary(11, 3, -9), "host_oom", 11),
    "exit code -7": (summary(1, 1, -7), "shm_exhausted", 1),
    "the silent rank": ("world_size=4\n" + timed_out(0, 1, 3) + summary(0, 0, -6), "hang", 2),
    "a hang and then the time limit": (timed_out(0) + CANCELLED, "hang", None),
    "the time limit and then its echoes": (
        CANCELLED + raised(0, LOST_PEER) + raised(1, "OSError: x"),
        "preempted",
        None,
    ),
    "a bug and then the clearing up": (raised(2, "KeyError: 'nan'") + CANCELLED, "user_error", 2),
    "an assert": (HEALTH + ASSERTED, "device_assert", 0),
    "an assert after NaN": ("step 9 loss: nan\n" + ASSERTED, "non_finite", 0),
    "the kernel's log": (
        raised(1, "RuntimeError: CUDA error: unknown error") + "[1.0] NVRM: Xid (PCI:0000:01:00): 48, pid=1, DBE\n",
        "gpu_fault",
        1,
    ),
    "an error that was survived": (raised(0, OOM) + HEALTH * 500 + summary(1, 1, -11), "segfault", 1),
    "a job that ended well": (raised(0, OOM) + HEALTH * 500, "unknown", None),
    "words in a warning": (f"x.py:1: UserWarning: {OOM}\n" + HEALTH, "unknown", None),
    "a figure": ("Top-1 Error: 23.4\nTest Error: \n" + CANCELLED, "preempted", None),
    "NaN that passed": ("loss: nan\n" + HEALTH + raised(1, "ValueError: bad shape"), "user_error", 1),
    "a skipped batch": ("loss is nan, skipping batch\n" + raised(1, OOM), "device_oom", 1),
    "a finalizer": (
        "Exception ignored in: <function f>\n" + raised(0, "AssertionError: x") + CANCELLED,
        "preempted",
        None,
    ),
    "no InfiniBand": ("h:1:1 [0] NCCL WARN Call to ibv_open_device failed\n" + summary(1, 1, -11), "segfault", 1),
    "a list of packages after it": (raised(1, OOM) + summary(1, 1, 1) + "numpy==2\n" * 500, "device_oom", 1),
    "a restart": (raised(0, OOM) + "will restart worker group\n" + raised(1, "KeyError: 1"), "user_error", 1),
    "srun's task": ("srun: error: n2: task 5: Bus error (core dumped)\n", "shm_exhausted", 5),
    "an exception by another name": (raised(0, LOST_PEER) + raised(1, "StopIteration"), "user_error", 1),
    "healrun's own diagnosis": (raised(0, LOST_PEER) + diagnosed("killed", "rank 1 was killed"), "killed", 1),
    "healrun's last diagnosis": (
        raised(0, OOM)
        + diagnosed("device_oom", "rank 0 failed")
        + RESUMED
        + diagnosed("hang", "rank 2 hung")
        + RESUMED,
        "hang",
        2,
    ),
    "a failure that healrun did not live to tell of": (
        raised(0, OOM) + diagnosed("device_oom", "rank 0 failed") + RESUMED + CANCELLED,
        "preempted",
        None,
    ),
    "healrun's diagnosis, wrapped": (
        raised(1, OOM) + textwrap.fill(diagnosed("device_oom", "rank 1 ran out of memory"), 50) + "\n" + RESUMED,
        "device_oom",
        1,
    ),
    "another job in the same log": (
        diagnosed("user_error", "rank 0 failed") + "healrun: starting 2 ranks as job x\n" + CANCELLED,
        "preempted",
        None,
    ),
    "healrun names only a victim": (diagnosed("hang", "rank 0 timed out"), "hang", None),
    "nothing": ("", "unknown", None),
}


def verdict(tmp_path, content, name="log"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    answer = explain_logs([str(tmp_path / name)])
    return answer["cause"], answer["rank"]


@pytest.mark.parametrize("name", LOGS)
def test_the_cause_and_the_rank(tmp_path, name):
    log, *expected = LOGS[name]
    assert verdict(tmp_path, log) == tuple(expected)


LOG = HEALTH + raised(0, LOST_PEER) + raised(3, UNUSED) + summary(0, 0, 1)
AS_SAVED = {
    "CRLF": LOG.replace("\n", "\r\n"),
    "CR": LOG.replace("\n", "\r"),
    "a BOM": LOG.encode("utf-8-sig"),
    "UTF-16": LOG.encode("utf-16"),
    "UTF-16 with no BOM": LOG.encode("utf-16-le"),
    "UTF-16, big-endian with no BOM": LOG.encode("utf-16-be"),
    "UTF-16, cut inside a character": LOG.encode("utf-16")[:-1],
    "UTF-32": LOG.encode("utf-32"),
    "after a hole": bytes(5001) + LOG.encode(),
    "GBK": f"开始训练\n{LOG}".encode("gbk"),
    "gzip": gzip.compress(LOG.encode()),
    "gzip, cut short": gzip.compress(LOG.encode())[:-6],
    "colours": LOG.replace("RuntimeError", "\x1b[1;31mRuntimeError\x1b[0m"),
    "quoted": textwrap.indent(LOG, "> "),
    "wrapped at words": "\n".join(textwrap.fill(line, 40) for line in LOG.splitlines()),
    "wrapped anywhere": "\n".join(line[n : n + 37] for line in LOG.splitlines() for n in range(0, len(line), 37)),
    "after an endless line": "x" * 100_000 + " " + LOG.partition("work()\n[rank3]: ")[0] + f"\n[rank3]: {UNUSED}",
}


@pytest.mark.parametrize("how", AS_SAVED)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, how):
    assert verdict(tmp_path, AS_SAVED[how]) == ("unused_parameters", 3)


def test_torchruns_log_folder_names_the_rank(tmp_path):
    for local, error in enumerate((LOST_PEER, OOM)):
        (folder := tmp_path / "run" / "attempt_0" / str(local)).mkdir(parents=True)
        stack = {"py_callstack": f"Traceback (most recent call last):\n  File 'x'\n{error}\n"}
        (folder / "error.json").write_text(json.dumps({"message": {"message": error, "extraInfo": stack}}))
    answer = explain_logs([str(tmp_path)])
    assert (answer["cause"], answer["rank"]) == ("device_oom", 1)
    assert answer["evidence"] == [{"file": str(folder / "error.json"), "line": 3, "text": OOM}]


@pytest.mark.parametrize("unit", ["x" * 50, "ValueError: {0:b}x\n", "Error " * 10])
def test_memory_does_not_grow_with_the_log(tmp_path, unit):
    peaks = []
    for count in 5_000, 20_000:
        text = "".join(unit.format(n).replace("0", "a").replace("1", "b") for n in range(count))
        (tmp_path / "log").write_text(f"{text}\n{raised(1, OOM)}")
        tracemalloc.start()
        assert explain_logs([str(tmp_path / "log")])["cause"] == "device_oom"
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] + 200_000


def test_a_secret_in_the_evidence_is_hidden(tmp_path):
    (tmp_path / "log").write_text(raised(0, "OSError: https://me:hunter22@hub/x refused"))
    assert "hunter22" not in str(explain_logs([str(tmp_path / "log")]))


def test_what_cannot_be_read_is_named(tmp_path):
    for path, words in (tmp_path / "absent", "No such file"), (tmp_path, "holds no log files"):
        with pytest.raises(UsageError, match=words):
            explain_logs([str(path)])


def test_every_cause_has_advice():
    assert set(ADVICE) == set(Cause)
