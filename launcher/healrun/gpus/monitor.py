"""Readings from the NVML helper, each with a deadline. Whatever goes wrong, there are simply no readings."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time

from healrun_policies.diagnosis.gpu_faults import Reading

_SECONDS_TO_ANSWER = 10.0


class Monitor:
    def __init__(self) -> None:
        self._readings: list[Reading] = []
        self._asked = self._answered = 0
        self._unread = b""
        # By path, so that nothing is imported from the working folder.
        command = [sys.executable, os.path.join(os.path.dirname(__file__), "nvidia", "nvml.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._helper = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes)  # type: ignore[call-overload]
        self._ended = False

    def latest(self) -> list[Reading]:
        """What has come so far. It never waits."""
        while self._receive(0):
            pass
        return self._readings

    def fresh(self) -> list[Reading]:
        """Readings taken after this call began; else the last ones that there were."""
        self.latest()
        if self._answered < self._asked:
            return self._readings  # still stuck in an earlier call, and one wait for that is enough
        self._asked += 1
        with contextlib.suppress(OSError):
            self._helper.stdin.write(b"%d\n" % self._asked)
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while self._answered < self._asked and self._receive(max(0, deadline - time.monotonic())):
            pass
        return self._readings

    def close(self) -> None:
        self._helper.kill()
        self._helper.stdin.close()
        self._helper.stdout.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._helper.wait(1)

    def _receive(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._helper.stdout, select.POLLIN)
        if self._ended or not poller.poll(seconds * 1000):
            return False
        data = self._helper.stdout.read(1 << 16)
        self._ended = not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError, TypeError, KeyError):  # drivers print warnings too
                message = json.loads(line)
                self._readings, self._answered = [Reading(**gpu) for gpu in message["gpus"]], message["answered"]
        return not self._ended
