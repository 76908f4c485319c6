"""What other users of the host cannot do, and what never leaves a job."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from harness import HEALRUN, wait_for, write
from healrun.probe.protocol.messages import HookFault, encode
from healrun.system.cleanup import remove_shared_memory

NOBODY = 65534


@contextlib.contextmanager
def as_another_user():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture
def open_folder():
    if os.geteuid():
        pytest.skip("only root can act as another user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_another_user_can_neither_read_the_record_nor_speak_on_the_channel(open_folder, start):
    source = """
        import os, pathlib, time
        pathlib.Path("plan").write_text(os.environ["_HEALRUN_PLAN"])
        pathlib.Path("ready").touch()
        while not os.path.exists("go"):
            time.sleep(0.02)
    """
    write(open_folder / "script.py", source)
    job = start("script.py", open_folder, expects="the owner", umask=0).wait_for_files("ready")
    (journal,) = open_folder.glob(".healrun/*/journal-*")

    def speak(words):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line, contextlib.suppress(ConnectionError):
            line.connect("\0" + json.loads((open_folder / "plan").read_text())["late"]["channel"])
            line.send(encode(HookFault(hook=words, error="")))

    with as_another_user():
        speak("a stranger")
        for reach in journal.read_bytes, lambda: os.listdir(journal.parent), (journal.parent / "stacks-wanted").touch:
            with pytest.raises(PermissionError):
                reach()
    speak("the owner")
    wait_for(lambda: job.says("the owner"), "the owner's message")
    (open_folder / "go").touch()
    assert not job.succeeds().says("a stranger")


def test_a_probe_does_not_speak_to_another_user_who_has_taken_the_channels_name(open_folder, monkeypatch):
    from healrun.probe.runtime import channel

    name = f"healrun-test-{os.getpid()}"
    monkeypatch.setattr(channel.PLAN, "_plan", {"at_import": {"slot": 0}, "late": {"channel": name}})
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as squatter:
        with as_another_user():
            squatter.bind(f"\0{name}")
            squatter.listen()
        channel.send(HookFault(hook="private", error=""))
        with squatter.accept()[0] as line:
            assert line.recv(1000) == b""


def test_no_token_reaches_the_record_the_page_or_an_alert(run, tmp_path):
    tokens = {
        name: f"{name}0a1b2c3d4e5f6a7b8c9" for name in ("env", "numbered", "url", "flag", "default", "query", "hook")
    }
    source = f"""
        import argparse, os, time
        parser = argparse.ArgumentParser()
        for flag, default in ("--hf-token", ""), ("--data", ""), ("--api-key", {tokens["default"]!r}):
            parser.add_argument(flag, default=default)
        seen = [*vars(parser.parse_args()).values(), os.environ["WANDB_API_KEY"], os.environ["HF_TOKEN_2"]]
        seen += [os.environ["DATABASE"].split(":")[2].split("@")[0], seen[1].split("=")[1]]
        while os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            time.sleep(0.02)
            if os.path.exists("alerted"):
                raise SystemExit
        raise ConnectionError("x" * 167 + " " + " ".join(seen))  # the summary is cut inside the first
    """
    alerts = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            (tmp_path / "alerted").touch()
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_API_KEY": tokens["env"], "HF_TOKEN_2": tokens["numbered"]}
        env |= {"DATABASE": f"postgres://me:{tokens['url']}@db/x", "no_proxy": "127.0.0.1"}
        flags = f"--notify json://127.0.0.1:{server.server_port}/{tokens['hook']}"
        run(
            source, flags, f"--hf-token {tokens['flag']} --data https://store/x?sig={tokens['query']}", env=env
        ).succeeds()
        server.shutdown()
    subprocess.run([*HEALRUN, "report", "--html", "page.html"], cwd=tmp_path, check=True)
    texts = [*alerts, *(path.read_text() for path in (tmp_path / "page.html", *tmp_path.glob(".healrun/*/journal-*")))]
    assert ["ConnectionError: xxx" in text for text in (alerts[0], *texts[-2:])] == [True] * 3
    assert [text for text in texts if "0a1b2c" in text] == []


def test_killed_loader_workers_leave_no_socket_behind(train):
    with tempfile.TemporaryDirectory() as temporary:  # a socket's path must be short
        dies_with_its_workers = "def after_step():\n if step == 10 and once(): os.killpg(0, signal.SIGKILL)"
        job = train(dies_with_its_workers, args="--workers 2", env={"TMPDIR": temporary}).succeeds()
        assert job.failures == [("killed", 0)]
        assert list(Path(temporary).glob("pymp-*")) == []


def test_only_shared_memory_that_a_dead_process_had_just_made_is_removed(tmp_path):
    for name in "torch_1_7_0", "torch_2_7_0", "torch_3_7_0", "other_1_7_0", "torch":
        (tmp_path / name).touch()
    made = os.stat(tmp_path / "torch_1_7_0").st_ctime
    remove_shared_memory({1: made + 0.5, 2: made + 60}, str(tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["other_1_7_0", "torch", "torch_2_7_0", "torch_3_7_0"]
