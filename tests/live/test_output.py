"""The ranks' output reaches the user unchanged."""

import fcntl
import os
import select
import struct
import subprocess
import termios

import psutil
import pytest

from harness import PATIENCE, wait_for


@pytest.fixture
def terminal():
    class Terminal:
        def __init__(self):
            self.ours, theirs = os.openpty()
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 97, 0, 0))
            self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
            self.screen = b""

        def shows(self, words):
            while words not in self.screen:
                assert select.select([self.ours], [], [], PATIENCE)[0], self.screen
                self.screen += os.read(self.ours, 4096)

        def type(self, line):
            os.write(self.ours, line + b"\n")

    terminal = Terminal()
    yield terminal
    os.close(terminal.ours)
    os.close(terminal.streams["stdin"])


def test_bytes_pass_unchanged_each_on_its_own_stream(run):
    source = r"import os; os.write(1, b'\xff\xfe\r\x1b[1mout'); os.write(2, b'\x80err\n')"
    out, err = run(source, stdout=subprocess.PIPE, stderr=subprocess.PIPE).process.communicate()
    assert out == b"\xff\xfe\r\x1b[1mout"
    assert err.splitlines()[1:] == [b"\x80err"]


def test_two_streams_bound_for_one_file_stay_in_order(run):
    job = run("import os\nfor n in range(500): os.write(1 + n % 2, b'%d\\n' % n)").succeeds()
    assert job.console.splitlines()[1:] == list(map(str, range(500)))


def test_a_progress_bar_is_live_and_knows_the_terminals_width(run, terminal):
    source = """
        import os, tqdm
        print("width", os.get_terminal_size(2).columns)
        bar = tqdm.tqdm(total=4, mininterval=0)
        bar.update()
        input()
    """
    job = run(source, **terminal.streams)
    terminal.shows(b"1/4")
    assert b"width 97\r\n" in terminal.screen
    terminal.type(b"")
    job.succeeds()


def test_pdb_works(run, terminal):
    job = run("secret = 6 * 7\nbreakpoint()\nprint('went', 'on')", **terminal.streams)
    terminal.shows(b"(Pdb) ")
    terminal.type(b"p secret * 101")
    terminal.shows(b"4242")
    terminal.type(b"c")
    terminal.shows(b"went on")
    job.succeeds()


@pytest.mark.parametrize("flags", ["", "--tee 3 --log-dir logs"])
def test_a_flood_with_no_newline_takes_bounded_memory_and_loses_nothing(run, flags):
    megabytes = 200
    source = f"import os, sys\nfor _ in range({megabytes}): sys.stdout.write('#' * 2**20)\ninput()"
    job = run(source, flags, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    count = peak = 0
    while count < megabytes << 20:
        count += job.process.stdout.read1(1 << 20).count(b"#")
        peak = max(peak, psutil.Process(job.process.pid).memory_info().rss)
    job.process.communicate(b"\n")
    assert job.process.returncode == 0
    assert peak < (megabytes << 20) / 2


def test_a_console_that_nobody_reads_does_not_block_a_stop(run):
    source = "open('ready', 'w')\nwhile True: print('x' * 10000)"
    job = run(source, stdout=subprocess.PIPE).wait_for_files("ready")
    unread = lambda: struct.unpack("i", fcntl.ioctl(job.process.stdout, termios.FIONREAD, bytes(4)))[0]  # noqa: E731
    wait_for(lambda: unread() > 40000, "a full pipe")
    job.process.terminate()
    job.exits(143)


def test_a_reader_that_goes_away_costs_only_the_output(run, tmp_path):
    job = run("for n in range(100000): print(n)\nopen('done', 'w')", stdout=subprocess.PIPE)
    job.process.stdout.close()
    job.succeeds()
    assert (tmp_path / "done").exists()
