"""The kernel's limits on our memory: the host's, and those of our cgroup and its ancestors, v1 or v2."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

_NO_LIMIT = 1 << 60


@dataclass(frozen=True)
class MemoryLimit:
    """This is one limit on the job's memory, and how much of it is used now."""

    name: str
    limit: int
    used: int  # by everything under the limit, leaving out page cache that the kernel can drop

    @property
    def headroom(self) -> int:
        return self.limit - self.used


class MemoryLimits:
    """This reads the limits from the kernel's files, and how often the kernel has killed for them."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._proc = root / "proc"
        self._groups = _memory_cgroups(root)

    def read(self) -> list[MemoryLimit]:
        host = _table(self._proc / "meminfo")
        swap = host.get("SwapFree", 0) << 10
        limits = []
        if "MemAvailable" in host:
            used = (host["MemTotal"] - host["MemAvailable"]) << 10
            limits.append(MemoryLimit("the host's memory", (host["MemTotal"] << 10) + swap, used))
        for group in self._groups:
            limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
            if limit and limit < _NO_LIMIT:
                stat = _table(group / "memory.stat")
                used = sum(stat.get(name, 0) for name in ("anon", "shmem", "total_rss", "total_shmem"))
                limits.append(MemoryLimit("its cgroup's limit", limit + min(swap, _swap_left(group, limit)), used))
        return limits

    def oom_kills(self) -> int:
        """Return a count that rises when the kernel kills for memory: in our cgroup if it says, else on the host."""
        files = [group / name for group in self._groups for name in ("memory.events", "memory.oom_control")]
        counts = (_table(path).get("oom_kill") for path in (*files, self._proc / "vmstat"))
        return next((count for count in counts if count is not None), 0)


def _swap_left(group: Path, limit: int) -> int:
    """A cgroup that may swap is not killed at its limit."""
    if (group / "memory.swap.max").exists():
        allowed = _number(group / "memory.swap.max")
        return _NO_LIMIT if allowed is None else max(0, allowed - (_number(group / "memory.swap.current") or 0))
    return max(0, (_number(group / "memory.memsw.limit_in_bytes") or limit) - limit)


def _memory_cgroups(root: Path) -> list[Path]:
    """Return our own group's folder, then its ancestors'."""
    memberships = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines() if line.count(":") > 1]
    # A hybrid host lists a v2 group too, while memory is still on v1.
    v1 = next((path for _, controllers, path in memberships if "memory" in controllers.split(",")), None)
    path = v1 or next((path for number, _, path in memberships if number == "0"), None)
    for line in _text(root / "proc/self/mountinfo").splitlines() if path else ():
        before, _, after = (part.split() for part in line.partition(" - "))
        ours = after[:1] == ["cgroup"] and "memory" in after[-1].split(",") if v1 else after[:1] == ["cgroup2"]
        if ours and path and len(before) > 4:
            top = root / before[4].lstrip("/")
            # In a container the mount may begin at our own group.
            own = top / Path(path).relative_to(before[3]) if Path(path).is_relative_to(before[3]) else top
            return [group for group in (own, *own.parents) if group.is_relative_to(top)]
    return []


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _text(path), re.MULTILINE)}
