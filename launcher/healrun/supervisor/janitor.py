"""A tiny process that kills the job if the supervisor dies without doing so, as by SIGKILL.

It is run by path, with the standard library alone. Its argument is a word that is in the environment of every
process of the job. On its standard input the supervisor keeps it told of the ranks' sessions; the end of that
input means that the supervisor is gone.
"""

import contextlib
import os
import signal
import sys
import time


def members(word: bytes, sessions: set[int]) -> set[int]:
    parents, found = {}, set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            with open(f"/proc/{pid}/stat", "rb") as stat:
                state, parent, _, session = stat.read().rpartition(b")")[2].split()[:4]
            if state == b"Z":
                continue
            parents[pid] = int(parent)
            if int(session) in sessions:
                found.add(pid)
            with open(f"/proc/{pid}/environ", "rb") as environ:
                if word in environ.read():
                    found.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of the job
    sessions: set[int] = set()
    for line in sys.stdin:
        sessions = set(map(int, line.split()))
    for _ in range(100):
        doomed = members(sys.argv[1].encode(), sessions)
        if not doomed:
            break
        for pid in doomed:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


if __name__ == "__main__":
    main()
