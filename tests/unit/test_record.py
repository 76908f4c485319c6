import json
import os
import shutil
import socket
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest

from harness import HEALRUN, ROOT
from healrun.checkpoints.tracker import SECONDS_BETWEEN_ENTRIES
from healrun.cli import config
from healrun.cli.status import status_of
from healrun.cluster import mailbox
from healrun.gpus.quarantine import Quarantine
from healrun.record import journal, text
from healrun.record.bounds import Pace
from healrun.record.redact import Redactor
from healrun.record.report import build_report
from healrun.system.errors import UsageError
from healrun.system.text import printable
from healrun_policies import Remedy
from healrun_policies.planning.rungs import checked_rung


@pytest.fixture
def path(tmp_path):
    writer = journal.Journal(tmp_path, print)
    writer.begin("node", id="job1", command=["healrun", "größe.py"], host="elsewhere")
    writer.write("attempt", number=1, world_size=2)
    writer.write("attempt_end", step=7, world_size=2)
    writer.write("diagnosis", cause="killed", rank=1, summary="\x1b[2Jrank 1 died\x07")
    writer.write("end", outcome="failed", reason="why", fix="how")
    writer.close()
    return journal.find(tmp_path, None)


def test_a_journal_cut_at_any_byte_still_reads(path):
    whole = path.read_bytes()
    for end in range(whole.index(b"\n"), len(whole) - 1):
        path.write_bytes(whole[:end])
        report = build_report(journal.read(path))
        assert report["outcome"] == "running"
        assert text.report(report)[0] == "job job1: running"


@pytest.mark.parametrize("command, is_offered", [("train.py", True), ("drill", False)])
def test_a_drills_report_offers_no_checkpoint_since_it_may_have_been_put_back(path, command, is_offered):
    report = build_report(journal.read(path))
    report.update(command=["healrun", command], checkpoint={"path": "last.pt", "step": 4})
    assert ("last good checkpoint: last.pt (step 4)" in text.report(report)) == is_offered


def test_a_journal_that_has_lost_any_one_line_still_reads(path):
    lines = path.read_text().splitlines()
    for lost in range(len(lines)):
        path.write_text("\n".join(lines[:lost] + lines[lost + 1 :]))
        assert text.report(build_report(journal.read(path)))[0].startswith("job ")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_journal_saved_on_windows_reads_the_same(path, encoding):
    before = build_report(journal.read(path))
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert build_report(journal.read(path)) == before


@pytest.mark.parametrize("content, complaint", [('{"event": "job", "format": 2}', "newer"), ("\0\0", "no events")])
def test_what_cannot_be_read_is_refused_by_name(path, content, complaint):
    path.write_text(content)
    with pytest.raises(UsageError, match=complaint):
        build_report(journal.read(path))


def test_the_latest_job_is_the_one_that_began_last(path, tmp_path):
    later = tmp_path / ".healrun/a-job/journal-n.jsonl"
    later.parent.mkdir()
    later.write_text('{"event": "job", "time": 9e9}')
    assert (journal.find(tmp_path, None), journal.find(tmp_path, "job")) == (later, path)


@pytest.mark.parametrize("last_words", [[], [{"event": "end", "time": 3, "outcome": "stopped"}]], ids=["dead", "left"])
@pytest.mark.parametrize("host, silence, goes_on", [(None, 999, True), ("far", 5, True), ("far", 999, False)])
def test_a_node_that_is_gone_does_not_speak_for_a_job_that_goes_on(tmp_path, last_words, host, silence, goes_on):
    def journal_of(name, age, more=(), **job):
        events = [{"event": "job", "time": 1, **job}, {"event": "attempt", "time": 2, "number": 1}, *more]
        (path := tmp_path / f"journal-{name}.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
        os.utime(path, (time.time() - age,) * 2)
        return path

    here, me = socket.gethostname(), psutil.Process()
    other = journal_of("other", 1000, host=host or here, pid=me.pid, process_started=me.create_time())
    gone = journal_of("gone", 0, last_words, host=here, pid=me.pid, process_started=0)
    journal.status_beside(other).touch()
    os.utime(journal.status_beside(other), (time.time() - silence,) * 2)
    assert journal.find(tmp_path, str(tmp_path)) == (other if goes_on else gone)


def test_quoted_text_cannot_steer_the_terminal(path):
    assert "  killed: rank 1 died" in printable("\n".join(text.report(build_report(journal.read(path))))).split("\n")


@pytest.mark.parametrize(
    "secret, redacted",
    [
        (["--api-key", "abc", "--tokenizer", "gpt2"], ["--api-key", "***", "--tokenizer", "gpt2"]),
        ("--hub_token=abc --max_tokens=5", "--hub_token=*** --max_tokens=5"),
        ("s3://me:pw@host/x?X-Amz-Signature=abc&v=1", "s3://***@host/x?X-Amz-Signature=***&v=1"),
        ("{'password': 'abc'} Bearer abcdefghijk", "{'password': '***'} Bearer ***"),
        ({"env": {"HF_TOKEN": "x", "LANG": "C"}}, {"env": {"HF_TOKEN": "***", "LANG": "C"}}),
        ("refused: opensesame", "refused: ***"),
        ("postgres://me:p@ss@host/db", "postgres://***@host/db"),
        ("https://a.blob.core.windows.net/x?sv=1&sig=abc%3D", "https://a.blob.core.windows.net/x?sv=1&sig=***"),
        ("https://hooks.slack.com/services/T0/B0/xyz failed", "https://hooks.slack.com/services/*** failed"),
        ("cut at a1b2c3d4e5... and ...d4e5f6g7h8i9", "cut at ***... and ...***"),
        ("no login with in/the/url", "no login with ***"),
        ("observation, by meta-llama/Llama-2-7b-hf", "observation, by meta-llama/Llama-2-7b-hf"),
    ],
)
def test_secrets_are_redacted(secret, redacted):
    env = {"MY_SECRET": "opensesame", "HF_TOKEN_2": "a1b2c3d4e5f6g7h8i9", "DB": "redis://:in%2Fthe%2Furl@host"}
    command = ["--image-key", "observation", "--tokenizer", "meta-llama/Llama-2-7b-hf"]
    assert Redactor(env, command)(secret) == redacted


SECRET = "made0up9secret"


@pytest.mark.parametrize(
    "env, command",
    [
        *(({name: SECRET}, []) for name in ("DB_PASS", "MYSQL_PWD", "PGPASS", "SMTP_PW", "API_KEYS")),
        ({"API_KEYS": f"another1,{SECRET}"}, []),
        ({"DB": f"postgres://me:{SECRET}@db/x"}, []),
        ({}, ["--pass", SECRET]),
        ({}, [f"--db-pwd={SECRET}"]),
        ({}, [f"db.pass={SECRET}"]),
        ({}, ["--api-keys", "another1", SECRET, "--lr", "1"]),
        ({}, ["bash", "-c", f"python x.py --password {SECRET}; echo done"]),
        ({}, ["bash", "-c", f"DB_PASS={SECRET} python x.py"]),
        ({}, ["bash", "-c", f"python x.py --token \\\n  '{SECRET}' # it's late"]),
        ({}, ["ssh", "host", f"bash -c 'python x.py --pass \"{SECRET}\"'"]),
    ],
)
def test_a_secret_is_known_wherever_it_turns_up_again(env, command):
    assert SECRET not in str(Redactor(env, command)([command, f"login failed: {SECRET}"]))


@pytest.mark.parametrize(
    "given, redacted",
    [
        ("python x.py --pass abc --lr 1 && ls", "python x.py --pass *** --lr 1 && ls"),
        ("sh -c 'x --password \"a b\" -v'", "sh -c 'x --password *** -v'"),
        ("DB_PASS=abc python train.py", "DB_PASS=*** python train.py"),
        ("redis://:ab/1@host and amqp://me:12/c@host/x", "redis://***@host and amqp://***@host/x"),
        ("Server=db;UID=me;PWD=abc", "Server=db;UID=me;PWD=***"),
    ],
)
def test_only_the_secret_is_taken_out_of_a_shell_command(given, redacted):
    assert Redactor({}, ["bash", "-c", given])(given) == redacted


def test_names_that_only_resemble_a_secrets_are_left_alone(tmp_path):
    env = {"PWD": "/home/me/work", "OLDPWD": "/home/me/old", "CONTAINER_PWD": str(tmp_path), "COMPASS": "northwest"}
    flags = "--passes 3 --bypass decoder --max-tokens 100000 --forward-pass chunked --low-pass 0.12345 --keys images"
    urls = "http://node1:8080/@me/x hdfs://name.node:9000/a@b hf://datasets/a/b@main http://[::1]:80/a@b"
    command = [*flags.split(), "bash", "-c", f"cd /home/me/work; x {flags} {urls}"]
    words = [*command, *env.values(), "give --token to log in", "PWD=/home/me/old", "in the backward pass: something"]
    assert Redactor(env, command)(words) == words


def test_a_record_that_is_deleted_is_written_again_whole(tmp_path):
    said = []
    writer = journal.Journal(tmp_path, said.append)
    writer.begin("node", id="job")
    for number in range(1, 4):
        attempt_of(writer, number, 5)
        before = writer.path.read_bytes()
        shutil.rmtree(tmp_path / ".healrun")
        writer.write("warning", text="later") if number < 3 else writer.close()
        assert writer.path.read_bytes().startswith(before)
    assert build_report(journal.read(writer.path))["warnings"] == ["later"] * 2
    assert (writer.path.stat().st_mode & 0o777, writer.folder.stat().st_mode & 0o777) == (0o600, 0o700)
    assert ["written again" in line for line in said] == [True] * 3


def test_a_record_that_cannot_be_written_again_is_reported_once(tmp_path):
    said = []
    writer = journal.Journal(tmp_path / "work", said.append)
    writer.begin("node", id="job")
    shutil.rmtree(tmp_path / "work")
    attempt_of(writer, 1, 5)
    writer.close()
    assert (["is lost" in line for line in said], (tmp_path / "work").exists()) == ([True], False)


def status_with(tmp_path, *stalls, age=0):
    """The journal knows of step 10's checkpoint, and the nodes, of one rank each, of step 30's."""
    writer = journal.Journal(tmp_path, pytest.fail)
    writer.begin("0", id="job", host="elsewhere")
    writer.write("attempt", number=1, world_size=len(stalls))
    writer.write("checkpoint", path="last.pt", step=10)
    for rank, stall in enumerate(stalls):
        row = {"rank": rank, "step": 30, "rate": 2.0, "stall": stall, "gpu": None, "gpu_memory": None}
        row |= dict.fromkeys(("enqueued", "completed", "memory"), 0)
        saved = {"path": "last.pt", "step": 30, "time": 1}
        status = {"time": time.time() - age, "attempt": 1, "ranks": [row], "stacks": {}, "checkpoint": saved}
        (writer.folder / f"status-{rank}.json").write_text(json.dumps(status))
    return status_of(writer.path)


@pytest.mark.parametrize("age, rate", [(0, 2.0), (40, None)])
def test_status_shows_the_current_checkpoint_and_no_old_rate(tmp_path, age, rate):
    status = status_with(tmp_path, None, age=age)
    assert (status["checkpoint"]["step"], status["ranks"][0]["rate"]) == (30, rate)


def test_a_job_is_stalled_when_all_its_nodes_are_and_the_awaited_rank_is_named(tmp_path):
    waits, late = {"seconds": 70, "place": "a.py:1", "waits": True}, {"seconds": 71, "place": "b.py:2", "waits": False}
    assert status_with(tmp_path / "one", waits, None)["state"] == "running"
    status = status_with(tmp_path / "all", waits, late)
    assert (status["state"], status["stall"]) == ("stalled", {"seconds": 70, "rank": 1, "place": "b.py:2"})


STORED = ROOT / "tests" / "stored"  # as each format's first release wrote them. They must never be changed


def holds(new, old):
    """Whether `new` has all of `old`, and at most more keys."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_journal_of_format_1_opens_whole():
    path = STORED / "journal-1.jsonl"
    assert len(list(journal.read(path))) == len(path.read_text().splitlines())
    assert holds(build_report(journal.read(path)), json.loads((STORED / "journal-1.report.json").read_text()))


def test_a_quarantine_file_of_format_1_opens_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (folder := tmp_path / "healrun" / "quarantine" / socket.gethostname()).mkdir(parents=True)
    stored = json.loads(Path(shutil.copy(STORED / "quarantine-1.json", folder)).read_text())
    entry = Quarantine(pytest.fail).entries(stored["since"])["GPU-a"]
    assert {"format": 1, **vars(entry)} == {**stored, "before_reset": None}


def attempt_of(writer, number, seconds):
    """It saves every second, and ends in a hang with thousands of stacks."""
    writer.write("attempt", number=number, world_size=2)
    samples, checkpoints = Pace(0), Pace(0, SECONDS_BETWEEN_ENTRIES)
    for now in range(1, seconds, 1 if seconds < 3600 else 20):  # the entries of a long one are a minute apart
        if samples.take(now):
            writer.write("sample", step=now, memory=1 << 40)
        if checkpoints.take(now):
            writer.write("checkpoint", path="/" + "p" * 99, step=now)
    writer.write("attempt_end", step=seconds, world_size=2)
    facts = {"stacks": ["frame " * 100] * 120, "collectives": ["c " * 300] * 100, "node": "a"}
    writer.write("diagnosis", cause="hang", rank=1, summary="hung", shown_by="line\n" * 4000, facts=facts)


def test_a_month_long_job_stays_within_the_documented_size(tmp_path):
    writer = journal.Journal(tmp_path, pytest.fail)
    writer.begin("node", id="job")
    for number in range(1100):
        writer.write("warning", text=f"{number:2500}")
    attempt_of(writer, 1, 30 * 24 * 3600)
    month = writer.path.stat().st_size
    attempt_of(writer, 2, 1800)
    assert (month < 10e6 + 200e3, writer.path.stat().st_size - month < 200e3) == (True, True)
    assert build_report(journal.read(writer.path))["attempts"][0]["facts"]["too_large"] == ["stacks"]


def test_the_supervisor_forgets_the_bulk_of_old_attempts_and_the_journal_does_not(tmp_path):
    writer = journal.Journal(tmp_path, pytest.fail)
    writer.begin("node", id="job")
    for number in range(1, 13):
        attempt_of(writer, number, 5)
    whole = build_report(journal.read(writer.path))
    assert ["shown_by" in attempt for attempt in writer.report["attempts"]] == [False] * 2 + [True] * 10
    writer.write("earlier", attempts=writer.report["attempts"])  # as after a requeue
    assert build_report(journal.read(writer.path)) == whole


def test_oversized_files_are_refused_without_being_read(tmp_path):
    for name in "healrun.toml", "journal-a.jsonl":
        with open(tmp_path / name, "wb") as sparse:
            sparse.truncate(1 << 36)
    with pytest.raises(UsageError, match=r"healrun.toml: it is larger than 1\.0 MiB"):
        config.settings({}, [], tmp_path)
    with pytest.raises(UsageError, match="no events"):
        list(journal.read(tmp_path / "journal-a.jsonl"))


def test_a_pipe_in_a_files_place_is_refused(tmp_path):
    os.mkfifo(tmp_path / "healrun.toml")
    with pytest.raises(UsageError, match="not a plain file"):
        config.settings({}, [], tmp_path)
    with pytest.raises(UsageError, match="not a plain file"):
        list(journal.read(tmp_path / "healrun.toml"))


def test_a_message_between_nodes_that_is_damaged_or_too_large_is_dropped(monkeypatch):
    monkeypatch.setattr(mailbox, "LARGEST_MESSAGE", 100)
    packed = [mailbox._pack("x" * 90), mailbox._pack("x" * 900), b"noise"]
    assert list(map(mailbox._unpack, packed)) == [["x" * 90], [], []]


def test_a_text_that_has_passed_once_is_blotted_when_it_turns_out_to_be_a_secret():
    redact = Redactor({}, [])
    texts = ["opensesame", "--token abc"]
    assert list(map(redact, texts)) == texts
    redact.add(["opensesame"])
    assert list(map(redact, texts)) == ["***", "--token abc"]
    redact.learn([("token", "abc")])
    assert list(map(redact, texts)) == ["***", "--token ***"]


def test_paths_and_ids_that_only_resemble_a_secret_are_left_alone():
    env = {"DB": "postgres://me:training@db/x", "JOB_KEY": "20261225T172052Z"}
    redact = Redactor(env, ["train_keypoints.py", "runs/9f86d081884c7d659a2feaa0", "--author", "johnsmith1234567890"])
    redact.add(["ntfy://johnsmithtraining2026"])
    path = "/home/johnsmith/training/runs/9f86d081884c7d659a2feaa0/.healrun/20261225-172052-fbefa6"
    assert redact(path) == path


def test_a_plug_ins_loosely_typed_remedy_reaches_the_report(tmp_path):
    writer = journal.Journal(tmp_path, pytest.fail)
    writer.begin("node", id="job")
    writer.write("attempt", number=1, world_size=1)
    loose = Remedy("half_lr", "altering", "why", fix=None, cost=0.1, undoes=None, lasting=1)
    writer.write("remedies", remedies=list(map(asdict, checked_rung(loose))), pinned=None)
    assert build_report(journal.read(writer.path))["attempts"][0]["remedies"] == ["half_lr"]


def test_report_says_that_it_passed_over_a_damaged_line(path):
    path.write_text(path.read_text().replace('"rank": 1', '"rank": "one"'))
    done = subprocess.run([*HEALRUN, "report", path], capture_output=True, text=True, check=True)
    assert "passed over 1 damaged line of" in done.stderr
