"""A tiny process that clears up after killed ranks, and kills the job if the supervisor dies without doing so.

It is run by path, with the standard library alone. Its argument is a word that is in the environment of every
process of the job. The supervisor writes to its standard input, and the end of that means that it is gone.
"""

import contextlib
import json
import os
import signal
import stat
import sys
import time

# Once their clients have died, these remove the shared memory that those left, and exit by themselves.
_CLEANERS = (b"torch_shm_manager", b"multiprocessing.resource_tracker")
_SECONDS_FOR_CLEANERS = 5.0
_MOST_FOLDERS = 1024


def members(word: bytes, sessions: set[int]) -> set[int]:
    parents = {}
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ValueError):
            state, parent, _, session = _read(pid, "stat").rpartition(b")")[2].split()[:4]
            if state != b"Z":
                parents[pid] = int(parent)
                if int(session) in sessions or word in _read(pid, "environ"):
                    found.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found


def is_cleaner(pid: int) -> bool:
    command = _read(pid, "cmdline")
    return any(name in command for name in _CLEANERS)


def kill_job(word: bytes, sessions: set[int]) -> dict[int, float]:
    """Return when each process was last seen."""
    seen: dict[int, float] = {}
    began = time.monotonic()
    while (alive := members(word, sessions)) and time.monotonic() < began + 2 * _SECONDS_FOR_CLEANERS:
        for pid in alive:
            if time.monotonic() > began + _SECONDS_FOR_CLEANERS or not is_cleaner(pid):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        seen.update(dict.fromkeys(alive, time.time()))
        time.sleep(0.05)
    return seen


def remove_sockets(folders: list[str]) -> None:
    """A loader worker hands its batches over through a socket in a temporary folder, and removes both as it exits."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(folder)):
                if stat.S_ISSOCK(entry.stat(follow_symlinks=False).st_mode):
                    os.unlink(entry.path)
            os.rmdir(folder)


def remove_shared_memory(died_at: dict[int, float], folder: str = "/dev/shm") -> None:
    """torch unlinks each torch_PID_* file a moment after making it, unless it is killed in that moment.

    The time must fit too, since a container that shares the folder may have a living process with the same id.
    """
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError, ValueError, KeyError):
                maker, pid, _ = name.split("_", 2)
                status = os.lstat(os.path.join(folder, name))
                if (
                    maker == "torch"
                    and status.st_uid == os.geteuid()
                    and -0.1 < died_at[int(pid)] - status.st_ctime < 3
                ):
                    os.unlink(os.path.join(folder, name))


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of the job
    sessions: set[int] = set()
    folders: list[str] = []
    for line in (line for line in sys.stdin if line.endswith("\n")):
        match json.loads(line):
            case {"sessions": pids}:
                sessions = set(pids)
            case {"folder": path}:
                folders = [*(filter(os.path.isdir, folders) if len(folders) > _MOST_FOLDERS else folders), path]
            case {"died_at": pairs}:
                remove_sockets(folders)
                remove_shared_memory(dict(pairs))
                folders = []
    died_at = dict.fromkeys(sessions, time.time())  # by their parent-death signal
    remove_shared_memory(died_at | kill_job(sys.argv[1].encode(), sessions))
    remove_sockets(folders)


if __name__ == "__main__":
    main()
