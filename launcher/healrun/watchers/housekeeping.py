"""Passes on the two kinds of message that concern no failure."""

from ..probe.protocol import messages
from ..probe.protocol.messages import Message
from ..ranks.probed_process import ProbedProcess
from ..record.redact import Redactor
from ..system.processes import Processes
from .watcher import AttemptContext, Watcher


class Housekeeping(Watcher):
    """This watcher tells the cleanup process of temporary folders, and the redactor of the script's secrets."""

    def __init__(self, context: AttemptContext, processes: Processes, redactor: Redactor) -> None:
        super().__init__(context)
        self._processes = processes
        self._redactor = redactor

    def on_message(self, process: ProbedProcess, message: Message) -> None:
        match message:
            case messages.TemporaryFolder():
                self._processes.note_temporary_folder(message.path)
            case messages.Options():  # a secret may be an option's default
                self._redactor.learn((o.dest, o.value) for o in message.options if isinstance(o.value, str))
