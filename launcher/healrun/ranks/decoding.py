"""Turns a probe's packet into a message, once it has been checked against that message's annotations."""

import functools
import json
import typing
from typing import Annotated, Any

import msgspec

from healrun_policies import Error

from ..probe.protocol import messages
from ..probe.protocol.messages import ErrorReport, Message
from ..system.shapes import Count, FileName

_ContentId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,20}-")]
_BOUNDED = {"Count": Count, "FileName": FileName, "ContentId": _ContentId}
_KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}


def decode(packet: bytes) -> Message | None:
    """Return None for a packet that is cut or malformed."""
    try:
        name, fields = json.loads(packet)
        message: Message = _KINDS[name](*msgspec.convert(fields, _field_types(name)))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return message


def as_error(report: ErrorReport) -> Error:
    return Error(report.chain or ("",), report.traceback, report.place, report.facts)


@functools.cache
def _field_types(name: str) -> Any:
    hints = typing.get_type_hints(_KINDS[name], vars(messages), _BOUNDED, include_extras=True)
    return tuple.__class_getitem__(tuple(hints.values()))
