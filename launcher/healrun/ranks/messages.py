"""What a probe may say: each kind of message, and its fields."""

import json
from typing import Annotated, Any

import msgspec

from ..system.shapes import Count, FileName, fits, optional, shape

Message = dict[str, Any]

_ContentId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,20}-")]
_ERROR = shape(at=float, chain=list[str], place=str, facts=dict[str, Any], traceback=optional(str))
_OPTIMIZER = {"lr": optional(float | None), "stateful": optional(bool), "weights": optional(float)}
_OPTION = shape(flag=str, dest=str, kind=str, program=str, choices=optional(list[str]), help=optional(str))
_COPY = shape(source=FileName, target=FileName)
_FILE = shape(path=FileName)

SHAPES = {
    # Who it is.
    "hello": shape(slot=Count, parent=Count),
    "rank": shape(rank=Count, world_size=Count | None),
    "heart": shape(thread=Count, main=int),
    "device": shape(visible=str | None, assigned=bool, cuda=bool, index=int, uuid=str | None),
    # The script.
    "options": shape(options=list[_OPTION]),  # type: ignore[valid-type]
    "fact": shape(name=str, value=Any),
    "sources": shape(paths=list[FileName]),
    "wrote": _FILE,
    "folder": _FILE,
    "temporary_folder": _FILE,
    "imports": shape(wanted=list[Any], barred=list[str]),
    "imports_end": shape(count=Count, main=str),
    # Training.
    "step": shape(at=float, number=Count, awaited=bool, **_OPTIMIZER),
    "fingerprint": shape(step=Count, model=Count, names=list[str], norms=list[float]),
    "description": shape(
        asked=int,
        stacks=list[list[tuple[str, int, str]]],
        groups=dict[str, tuple[int, int | None]],
        pending=list[dict[str, Any]] | None,
    ),
    # Checkpoints.
    "saving": shape(
        number=Count,
        path=FileName | None,
        step=Count,
        kinds=list[str],
        nan=str | None,
        background=bool,
        optimizer=shape(**_OPTIMIZER) | None,
    ),
    "saved": shape(number=Count, content_id=_ContentId | None, backup=FileName | None),
    "framework_save": shape(path=FileName | None, resume_from=FileName | None, step=Count, done=bool, loop=Count),
    "sidecar": shape(path=FileName, step=Count),
    "kept": shape(path=FileName, content_id=_ContentId, backup=FileName, replaced=bool),
    "moved": _COPY,
    "copied": _COPY,
    "loaded": shape(path=FileName | None, content_id=_ContentId | None, kinds=list[str]),
    "original": shape(path=FileName, kept=FileName),
    "unprotected": shape(path=FileName, error=str | None),
    # Trouble.
    "error": _ERROR,
    "lost_batch": _ERROR,
    "child_exit": shape(pid=Count, code=int),
    "bad_loss": shape(step=Count, where=optional(str)),
    "weights_sound": shape(step=Count),
    "non_finite": shape(at=float, what=str),
    "nan_behind_error": shape(what=str),
    "fault": shape(hook=str, error=str),
}
_ANY = shape(kind=str)


def parse(packet: bytes) -> Message | None:
    """None for one that is cut or malformed."""
    try:
        message: Message = json.loads(packet)
    except (ValueError, RecursionError):
        return None
    return message if fits(message, _ANY) and fits(message, SHAPES.get(message["kind"], _ANY)) else None
