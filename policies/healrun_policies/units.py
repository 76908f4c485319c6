"""Figures as people read them."""

import math
from collections.abc import Sequence


def size(count: float) -> str:
    for unit, name in (1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{math.ceil(count / 1024)} KiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def listed(items: Sequence[object], most: int) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def ranks(numbers: list[int]) -> str:
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {listed(numbers, 8)}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
