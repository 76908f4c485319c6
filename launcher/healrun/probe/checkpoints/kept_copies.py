"""Finds the kept copies that are hard links to a file, and gives them bytes of their own.

A kept copy is anything in a hidden folder, of any job: a backup, or a file that is pinned or set aside.
"""

from __future__ import annotations

import _thread
import contextlib
import os
from collections import OrderedDict

from ..protocol.files import HIDDEN, MOST_FILES_A_SAVE, folders_above
from .searches import Search

_MOST_REMEMBERED = 3 * MOST_FILES_A_SAVE

_made: OrderedDict[int, str] = OrderedDict()  # by this process, by inode. The file may since have gone far from it


def remember(status: os.stat_result, backup: str) -> None:
    _made[status.st_ino] = backup
    _made.move_to_end(status.st_ino)
    if len(_made) > _MOST_REMEMBERED:
        _made.popitem(last=False)


def linked_to(path: str, likely: str) -> list[str]:
    """Return the kept copies that share the file's bytes. `likely` is where to look first."""
    status = os.stat(path)
    places = {likely, _made.get(status.st_ino, likely)}
    if status.st_nlink > 1 + sum(is_link(place, status) for place in places):
        hidden = [os.path.join(folder, HIDDEN) for folder in folders_above(path)]
        places.update(place for links in _links.of(hidden) for place in links.get(status.st_ino, ()))
    return sorted(place for place in places if place != path and is_link(place, status))


def is_link(place: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.lstat(place), status)
    except OSError:
        return False


def separate(path: str, places: list[str]) -> None:
    """Put one copy of the file in all these places, with its mode and mtime. The file itself stays as it is."""
    import shutil

    status = os.stat(path)
    copy = None
    for place in places:
        partial = os.path.join(os.path.dirname(place), f"partial-{os.getpid()}-{_thread.get_ident()}")
        try:
            if copy:
                with contextlib.suppress(OSError):
                    os.link(copy, partial)
            if not os.path.exists(partial):
                shutil.copy2(path, partial)
            # Another rank may have been first, and have begun to write while we copied.
            if is_link(place, status) or not os.path.lexists(place):
                os.replace(partial, place)
                copy = place
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)


def _links_in(hidden: str) -> dict[int, list[str]]:
    links: dict[int, list[str]] = {}
    for folder, _, names in os.walk(hidden):
        for place in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                links.setdefault(os.lstat(place).st_ino, []).append(place)
    return links


_links = Search(_links_in)
