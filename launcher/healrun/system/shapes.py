"""Checks JSON from outside this process once, as it comes in, so that the code behind may trust its types."""

from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
# With none of the characters at which the calls of `os` raise ValueError.
FileName = Annotated[str, msgspec.Meta(pattern="\\A[^\0\ud800-\udc7f\udd00-\udfff]+\\Z")]


def shape(**fields: Any) -> Any:
    """Return an object with fields of these types, and any others."""
    declared: Any = [(name, *kind) if isinstance(kind, tuple) else (name, kind) for name, kind in fields.items()]
    return msgspec.defstruct("Shape", declared, kw_only=True)


def optional(kind: Any) -> tuple[Any, None]:
    """Return the type of a field that may be absent."""
    return kind, None


def fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except (ValueError, OverflowError, RecursionError):
        return False
    return True
