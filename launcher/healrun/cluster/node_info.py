"""What a node says of itself when it joins, and what keeps two nodes from being one job."""

import difflib
import hashlib
import os
import shlex
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass

PROTOCOL = 4  # raise it when nodes of this release and the last could misread each other


@dataclass(frozen=True)
class NodeInfo:
    """This is what a node says of itself when it joins a job."""

    id: str
    name: str  # its host's, with a number if that has several nodes
    ranks: int = 1
    host: str = ""  # as in Address
    node_rank: int | None = None
    nodes: tuple[int, int] = (1, 1)
    role: str = "default"
    script: str = ""
    args: tuple[str, ...] = ()
    protocol: int = PROTOCOL

    @property
    def command(self) -> str:
        """Return a short name for what the node runs."""
        return hashlib.sha256(ascii((self.role, os.path.basename(self.script), *self.args)).encode()).hexdigest()[:16]


def other_job(new: NodeInfo, leader: NodeInfo, commands: Collection[str]) -> str | None:
    """Return why a node is taken for another job's, given the commands with which a job that has no id began."""
    if not commands or new.command in commands:
        return None
    same_script = os.path.basename(new.script) == os.path.basename(leader.script)
    what = other_arguments(new, leader) if same_script else _differ(new, leader, new.script, leader.script)
    return (
        f"a job with no --rdzv-id already runs at this endpoint, and {what or f'{new.name} has another --role'}; "
        "give each job an endpoint or an --rdzv-id of its own, and all nodes of one job the same"
    )


def conflict(new: NodeInfo, leader: NodeInfo, present: Collection[NodeInfo], strict: bool) -> str | None:
    """Return why a node cannot join."""
    if new.protocol != leader.protocol:
        return f"{new.name} and {leader.name} run releases of healrun that cannot work together"
    if new.nodes != leader.nodes:
        return _differ(new, leader, f"--nnodes {_nodes(new)}", f"--nnodes {_nodes(leader)}")
    if new.role == leader.role and os.path.basename(new.script) != os.path.basename(leader.script):
        return _differ(new, leader, new.script, leader.script)
    for other in present:
        if new.node_rank is not None and other.node_rank == new.node_rank:
            return f"{new.name} and {other.name} were both given --node-rank {new.node_rank}"
    return other_arguments(new, leader) if strict else None


def other_arguments(new: NodeInfo, leader: NodeInfo) -> str | None:
    """A script may well take its node's number or folder as an argument, so by itself this is only a warning."""
    if new.role != leader.role:
        return None
    for change, a, b, c, d in difflib.SequenceMatcher(None, new.args, leader.args, autojunk=False).get_opcodes():
        if change != "equal":
            flag = int(a > 0 and new.args[a - 1].startswith("-"))
            return _differ(new, leader, _words(new.args[a - flag : b]), _words(leader.args[c - flag : d]))
    return None


def host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def free_name(name: str, taken: Collection[str]) -> str:
    return next(n for n in (name, *(f"{name}.{number}" for number in range(2, len(taken) + 3))) if n not in taken)


def _differ(new: NodeInfo, leader: NodeInfo, its: str, ours: str) -> str:
    return f"the nodes were given different commands: {new.name} has {its} where {leader.name} has {ours}"


def _nodes(info: NodeInfo) -> str:
    return ":".join(map(str, dict.fromkeys(info.nodes)))


def _words(words: Sequence[str]) -> str:
    return shlex.join(words[:8]) or "nothing"
