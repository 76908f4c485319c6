"""Reads what a script wrote into plain values, since equal tensors are not always saved as equal bytes."""

import json
import math
import pickle

import numpy as np
import torch


def plain(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return "nan" if isinstance(value, float) and math.isnan(value) else value


def parse(file):
    """Goes by the bytes, since a backup need not keep the name."""
    start = file.read(64)
    file.seek(0)
    if b".npy" in start:
        arrays = dict(np.load(file))
        return {**json.loads(arrays.pop("progress").item()), "model": arrays}
    if start.startswith(b"PK"):
        return torch.load(file)
    if start.startswith(pickle.PROTO):
        return pickle.load(file)
    if start[:1].isdigit():
        return [json.loads(b"[%s]" % row) for row in file]
    return json.load(file)


def read(path):
    """The content of a file, or None if it is torn."""
    try:
        with open(path, "rb") as file:
            return plain(parse(file))
    except Exception:  # each format has its own ways to fail
        return None


def read_folder(folder):
    """The content of each file by its name, without logs, scratch files and hidden folders."""
    names = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    shown = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    return {str(name): read(folder / name) for name in shown if name.suffix not in (".log", ".tmp")}
