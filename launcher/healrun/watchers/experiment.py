"""Follows what the script reads and makes, to tell whether a restart is still the same experiment."""

import os
import time

from ..probe.protocol import messages
from ..probe.protocol.messages import Message
from ..ranks.probed_process import ProbedProcess
from ..ranks.sources import Sources
from ..system.text import short
from .watcher import AttemptContext, Watcher


class SourceWatcher(Watcher):
    """This watcher notes which of the user's files the script reads, and which it writes itself."""

    def __init__(self, context: AttemptContext, sources: Sources, has_wrapper: bool) -> None:
        """`has_wrapper` says that a program of the user's starts the ranks' Python, and may generate code first."""
        super().__init__(context)
        self._sources = sources
        self._has_wrapper = has_wrapper
        self._first_read: float | None = None

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        match message:
            case messages.ReadSources():
                self._first_read = self._first_read or time.time()
                self._sources.note_read(message.paths, self._first_read if self._has_wrapper else self._sources.began)
            case messages.Wrote():
                self._sources.note_written(message.path)


class FolderWatcher(Watcher):
    """This watcher warns when a restarted script sends its output to a new folder, such as one named for the time."""

    def __init__(self, context: AttemptContext, made_before: list[str]) -> None:
        """`made_before` lasts for the whole job, and gets this attempt's folders as they are made."""
        super().__init__(context)
        self._made = made_before
        self._earlier = list(made_before)

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        if not isinstance(message, messages.MadeFolder) or message.path in self._made:
            return
        self._made.append(message.path)
        if beside := [old for old in self._earlier if os.path.dirname(old) == os.path.dirname(message.path)]:
            new = short(message.path)
            old = short(beside[0])
            self.context.warn(f"the restarted script writes to a new folder, {new}, beside {old}")
