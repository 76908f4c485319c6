"""The note of the training's state, which is taken at a save and before the updates after it."""

from __future__ import annotations

from typing import Mapping, NamedTuple


class Place(NamedTuple):
    """This says how far the training has come through its data. None is unknown."""

    epoch: int | None = None
    batch: int | None = None  # how many the loader has given in this pass
    batches: int | None = None  # in a whole pass
    counters: Mapping[str, int] = {}  # the script's own variables that count steps


class Note(NamedTuple):
    """A note holds enough of the training's state to show whether a resume has brought it back. None is unknown."""

    lr: float | None = None
    stateful: bool | None = None  # the first optimizer holds momentum or the like
    weights: float | None = None  # one number for them all
    # The run.
    run: int = 0  # how many the job has trained before it
    begins_run: bool = False
    labels: Mapping[str, str] = {}  # where, and in which fold or trial, its optimizer was made
    first_labels: Mapping[str, str] = {}  # those of the job's first run; the supervisor fills them in
    # Its state.
    samples: tuple[float, ...] = ()  # of some of its weights
    in_file: tuple[bool, ...] | None = None  # whether each of those was in a file that the process loaded
    with_state: int = 0  # how many of its optimizers hold any
    moments: float = 0.0  # a sample of that state
    schedule: int | None = None  # how often its schedulers have stepped
    # These four are from the step's first backward pass.
    random: Mapping[str, int] = {}  # a checksum of each generator
    drawn: tuple[str, ...] = ()  # the generators that it has drawn from
    place: Place = Place()
    loss: float | None = None
    # The script around it.
    best: Mapping[str, str] = {}  # the script's own variables that hold a best score
    site: str = ""  # stands for the lines of the script that are running
    loops: int = 0  # that those lines are in
    ends_loops: bool = False  # no work follows them in those loops
    lengths: Mapping[str, int] = {}  # of the files that the job has made, and appends to
    first_lengths: Mapping[str, int] = {}  # before it first did so; -1 if there was no such file
