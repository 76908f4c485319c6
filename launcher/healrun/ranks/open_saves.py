"""The saves that are under way, which count as activity and hold off a shutdown."""

from dataclasses import dataclass

from ..checkpoints.catalog import File
from ..checkpoints.formats import stamp_of
from .probe_server import ProbedProcess

WHOLE = -1  # in place of a save's number, for a framework's save of many files
_STALLED = 60.0  # seconds that a save may go without its file growing, and still be waited for
_BETWEEN_FILES = 0.3  # after a save, time for the rename or the next file that may follow


@dataclass
class _Save:
    file: File | None  # None while it goes to a buffer
    moved_at: float
    stamp: tuple[int, int] | None = None


class OpenSaves:
    def __init__(self) -> None:
        self._saves: dict[tuple[ProbedProcess, int], _Save] = {}
        self._last: tuple[ProbedProcess, float] | None = None
        self._backwards = 0  # of that rank, at that moment

    def begin(self, peer: ProbedProcess, number: int, file: File | None, now: float) -> None:
        self._saves[peer, number] = _Save(file, now)

    def end(self, peer: ProbedProcess, number: int, now: float) -> File | None:
        self._last, self._backwards = (peer, now), peer.count("backwards")
        if whole := self._saves.get((peer, WHOLE)):
            whole.moved_at = now
        return self._saves.pop((peer, number), _Save(None, now)).file

    def activity(self) -> object:
        """Changes whenever a save begins, ends or grows."""
        return self._last and self._last[1], [stamp_of(save.file.path) for save in self._saves.values() if save.file]

    def worth_waiting_for(self, now: float) -> bool:
        for (peer, _), save in self._saves.items():
            if save.file and (stamp := stamp_of(save.file.path)) != save.stamp:
                save.stamp, save.moved_at = stamp, now
            if peer.gone_at is None and now < save.moved_at + _STALLED:
                return True
        if self._last is None or self._last[0].count("backwards") != self._backwards:  # it has gone back to training
            return False
        return self._last[0].gone_at is None and now < self._last[1] + _BETWEEN_FILES
