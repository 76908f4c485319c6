"""Checks the catalog's files, one at a time and off the loop."""

import threading
from collections.abc import Callable

from ..probe.protocol.files import content_id_at
from . import storage
from .catalog import GONE, UNREAD, Catalog, File, SavedCheckpoint
from .formats import flaw_in, flaw_in_sidecar, stamp_of

Call = Callable[[], None]


class Checker:
    def __init__(self, catalog: Catalog, call_soon: Callable[[Call], None], on_checked: Call) -> None:
        self.busy = False
        self._catalog, self._call_soon, self._on_checked = catalog, call_soon, on_checked

    def go_on(self) -> None:
        if not self.busy and (file := self._catalog.next_to_check()):
            self.busy = True
            threading.Thread(target=self._check, args=(file,), daemon=True).start()

    def take_stock(self) -> None:
        """Once nothing writes any more. What was checked and has not changed since is not read again."""
        for saved in self._catalog.sets:
            self._read_sidecars(saved)
        for file in self._catalog.files():
            if file.content_id and file.flaw in (None, GONE) and file.checked:
                stamps = [stamp_of(path) for path in (file.backup, *file.names) if path]
                if file.stamp is None or file.stamp not in stamps:
                    file.checked, file.flaw = False, None

    def _read_sidecars(self, saved: SavedCheckpoint) -> None:
        for file in [file for file in saved.own_files if file.content_id == UNREAD]:
            file.content_id, file.stamp = content_id_at(file.path), stamp_of(file.path)
            if saved.sealed and (not file.content_id or self._catalog.file_at(file.path) is not file):
                saved.files.remove(file)  # the script has since done away with it
            elif not saved.sealed:
                file.flaw = flaw_in_sidecar(file.path)

    def _check(self, file: File) -> None:
        flaw, stamp = None, None
        try:
            flaw, stamp = _inspect(file)
        finally:
            self._call_soon(lambda: self._checked(file, flaw, stamp))

    def _checked(self, file: File, flaw: str | None, stamp: tuple[int, int] | None) -> None:
        self.busy = False
        if flaw != GONE or not storage.locate(file):  # else it was on the move, and gets another turn
            file.checked, file.flaw, file.stamp = True, flaw, stamp
        self._on_checked()


def _inspect(file: File) -> tuple[str | None, tuple[int, int] | None]:
    path = storage.locate(file)
    if not path:
        return GONE, None
    stamp = stamp_of(path)
    flaw = None if file.sidecar else flaw_in(path, saved_whole=True)
    return GONE if flaw and content_id_at(path) != file.content_id else flaw, stamp
