"""Reports multiprocessing's temporary folders, each with a socket in it, which a killed process leaves behind."""

from __future__ import annotations

import os
from typing import Any

from ..protocol.messages import TemporaryFolder
from ..runtime import channel
from ..runtime.hooks import on_audit


def install() -> None:
    on_audit("tempfile.mkdtemp", _making_folder)


def _making_folder(path: Any) -> None:
    if isinstance(path, str) and os.path.basename(path).startswith("pymp-"):
        channel.send(TemporaryFolder(path=os.path.abspath(path)))
