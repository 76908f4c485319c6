"""One catalog on several nodes. Each looks after the files that its own ranks wrote, and hears of the rest."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from . import storage
from .catalog import Catalog, File, SavedCheckpoint

_RECENT = 4


@dataclass(frozen=True)
class NodeCheckpoints:
    """A node's part of the checkpoints that may still matter."""

    owner: str
    sets: list[SavedCheckpoint]


def export(catalog: Catalog, node: str, everyones: bool = False) -> list[SavedCheckpoint]:
    recent = {*catalog.candidates()[:_RECENT], *catalog.sets[-_RECENT:]}
    sets = []
    for saved in catalog.sets:
        files = saved.files if everyones else saved.own_files
        if (files or saved.saves) and (saved in recent or any(file.backup for file in saved.own_files)):
            sets.append(replace(saved, files=[replace(file, owner=file.owner or node) for file in files]))
    return sets


def absorb(catalog: Catalog, holding: NodeCheckpoints) -> None:
    for theirs in holding.sets:
        ours = next((saved for saved in catalog.sets if saved.key == theirs.key), None)
        if ours is None:
            ours = SavedCheckpoint(theirs.step, theirs.attempt, theirs.origin)
            earlier = [n for n, s in enumerate(catalog.sets) if (s.attempt, s.step) <= (ours.attempt, ours.step)]
            catalog.sets.insert(earlier[-1] + 1 if earlier else 0, ours)
        ours.files = [*theirs.files, *(file for file in ours.files if file.owner != holding.owner)]
        ours.world_size = max(ours.world_size, theirs.world_size)
        ours.saves = {
            rank: max(ours.saves.get(rank, 0), theirs.saves.get(rank, 0)) for rank in ours.saves | theirs.saves
        }
        ours.background |= theirs.background
        ours.flaw, ours.optimizer = ours.flaw or theirs.flaw, ours.optimizer or theirs.optimizer
        if not ours.own_files or not ours.framework.get("resume_from"):
            ours.framework = (
                theirs.framework if theirs.framework.get("resume_from") else ours.framework or theirs.framework
            )
        ours.folder = (ours.folder or theirs.folder) if ours.own_files else theirs.folder
        ours.sealed |= theirs.sealed or ours.finished_by_all


def forget_the_lost(catalog: Catalog, holdings: Collection[NodeCheckpoints], node: str) -> None:
    """A lost node's files come again in its successor's holding. Those too old for that stay, to show what is whole."""
    owners = {"", *(holding.owner for holding in holdings if holding.owner != node)}
    held = {(saved.key, file.path) for holding in holdings for saved in holding.sets for file in saved.files}

    def stays(saved: SavedCheckpoint, file: File) -> bool:
        settled = saved.sealed and file.checked and not file.flaw
        return file.owner in owners or (settled and (saved.key, file.path) not in held)

    for saved in catalog.sets:
        saved.files = [file for file in saved.files if stays(saved, file)]


def inherit(catalog: Catalog, owners: Collection[str]) -> None:
    """Takes charge of the files of nodes that are gone."""
    for file in (file for saved in catalog.sets for file in saved.files if file.owner in owners):
        file.owner = ""


def can_read(saved: SavedCheckpoint) -> bool:
    """Whether this node sees the model. Where each node saves a copy or a shard to its own disk, that will do."""
    kind = "weights" if saved.holds("weights") else "optimizer"
    return any(storage.locate(file) for file in reversed(saved.sound_files) if kind in file.kinds)
