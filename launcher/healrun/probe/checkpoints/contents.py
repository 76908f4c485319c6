"""Tells what a saved object holds: weights, optimizer state, other training state, or none of these."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

from ..protocol.files import holds_state
from ..runtime import channel, frames
from ..runtime.guard import raised_by_signal_handler
from ..training import optimizers, runs, steps, weights

_WEIGHT = re.compile(r"(^|[._])(weight|bias|running_mean|running_var)(_\w+)?$")
_MODEL = re.compile(r"(^|_)(model|module|net|network|state_dict|params|generator|discriminator|ema)(_|$)")
_GRADIENTS = re.compile(r"(^|_)grad(ient)?s?(_|$)")
_PLACE = re.compile(r"(^|_)(step|epoch|iter|iteration)s?(_|$)")
_DEEPEST = 4
_MOST_COMPARED = 16
_MOST_VISITS = 200_000  # a file of results may hold millions of values
_LONGEST_LIST = 32  # a list of optimizers is short; a list of predictions is not worth walking
_MANY_WEIGHTS = 2000

_of_a_large_model: dict[int, set[int]] = {}  # by step. It may be saved as thousands of files


def _trained_addresses() -> set[int]:
    step = steps.position()
    addresses = _of_a_large_model.get(step) or set(map(weights.address, optimizers.trained_weights())) - {0}
    _of_a_large_model.clear()
    if step and len(addresses) > _MANY_WEIGHTS:
        _of_a_large_model[step] = addresses
    return addresses


def _arrays_in(archive: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {}
    for name in archive:
        with contextlib.suppress(ValueError):  # it holds objects, which the script has not let be unpickled
            arrays[name] = archive[name]
    return arrays


class Contents:
    """This finds the tensors in an object that the script saves or has loaded, and tells what kinds they are."""

    def __init__(self, saved: Any, path: str | None = None) -> None:
        self._torch = sys.modules["torch"]
        self._trained = _trained_addresses()
        self._tensors: list[tuple[str, Any]] = []
        self.kinds: set[str] = set()
        self._has_place = False
        self._has_state_dict = False
        self._visits = 0
        self._walk(saved, "", 0)
        if self._has_place and "weights" in self.kinds:
            self.kinds.add("place")
        # A pointer called "latest" is text. What torch.save writes under that name, with no weights, is results.
        if not self.kinds and path and holds_state(path) and not os.path.basename(path).startswith("latest"):
            self.kinds.add("extra")

    @property
    def tensors(self) -> list[Any]:
        return [tensor for _, tensor in self._tensors]

    def is_a_dump(self) -> bool:
        """Tell whether it only looks like the model. With NaN in it, it cannot be a copy of weights that are sound."""
        if self._has_state_dict or channel.reported("sharded"):  # then the optimizer may have copies of its own
            return False
        is_live = any(weights.address(tensor) in self._trained for tensor in self.tensors)
        trained = runs.current_weights()
        return "optimizer" not in self.kinds and not is_live and bool(trained) and not weights.with_nan(trained)

    def has_trained_state(self) -> bool:
        """Tell this by the values themselves, and not by the names that they are saved under."""
        if "optimizer" in self.kinds or any(weights.address(tensor) in self._trained for tensor in self.tensors):
            return True
        first_of_shape = {tensor.shape: tensor for tensor in reversed(self.tensors)}
        alike = [weight for weight in runs.current_weights() if weight.shape in first_of_shape][:_MOST_COMPARED]
        return any(weights.sample(weight) == weights.sample(first_of_shape[weight.shape]) != 0 for weight in alike)

    def first_nan(self) -> str | None:
        return next((name for name, tensor in self._tensors if weights.has_nan(tensor)), None)

    def _walk(self, value: Any, name: str, depth: int) -> None:
        self._visits += 1
        if self._visits > _MOST_VISITS:
            return
        try:
            self._look_into(value, name, depth)
        except Exception as error:
            # The script's own classes may raise when they are read, as OmegaConf does for a value of "???".
            if raised_by_signal_handler(error):
                raise

    def _look_into(self, value: Any, name: str, depth: int) -> None:
        torch = self._torch
        if isinstance(value, torch.nn.Module):
            self._add("weights", list(value.named_parameters()))
        elif isinstance(value, torch.optim.Optimizer):
            self._add_optimizer(value.state)
        elif isinstance(value, torch.Tensor):
            if isinstance(value, torch.nn.Parameter) or weights.address(value) in self._trained:
                self._add("weights", [(name, value)])
        elif type(value) is int:
            self._has_place |= bool(_PLACE.search(name.lower()))
        elif depth > _DEEPEST or _GRADIENTS.search(name.lower()):
            return
        elif isinstance(value, dict):
            self._look_into_dict(value, name, depth)
        elif type(value).__name__ == "NpzFile":  # it reads an array each time that it is asked for it
            self._look_into_dict(_arrays_in(value), name, depth)
        elif isinstance(value, Mapping):
            for item in frames.attributes_of(value).values():
                self._walk(item, name, depth + 1)
        elif isinstance(value, (list, tuple)):
            for item in value[:_LONGEST_LIST]:
                self._walk(item, name, depth + 1)
        elif hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__"):
            self._walk(vars(value), name, depth + 1)

    def _look_into_dict(self, given: dict[Any, Any], name: str, depth: int) -> None:
        """This calls none of a subclass's own methods, which may compute a value or make the key that is asked for."""
        items = dict(islice(dict.items(given), _MOST_VISITS))
        if "param_groups" in items and isinstance(items.get("state"), Mapping):
            self._add_optimizer(items["state"])
            return
        has_metadata = sys.modules["inspect"].getattr_static(given, "_metadata", None) is not None
        self._add("weights", self._weights_in(items, name, has_metadata))
        for key, item in islice(items.items(), 1000):
            if not isinstance(item, self._torch.Tensor):
                self._walk(item, str(key), depth + 1)

    def _weights_in(self, mapping: dict[Any, Any], name: str, has_metadata: bool) -> list[tuple[str, Any]]:
        """Where weights can be told from other buffers, only they count: a buffer may hold NaN on purpose."""
        items = ((str(key), self._as_tensor(item)) for key, item in mapping.items())
        tensors = [(key, item) for key, item in items if item is not None]
        found = [
            (key, tensor)
            for key, tensor in tensors
            if weights.address(tensor) in self._trained or (_WEIGHT.search(key) and "." in key)
        ]
        self._has_state_dict |= bool(found) and has_metadata
        is_state_dict = has_metadata or _MODEL.search(name.lower())
        return found or (tensors if is_state_dict else [])

    def _as_tensor(self, item: Any) -> Any:
        if isinstance(item, self._torch.Tensor):
            return item
        is_array = type(item) is getattr(sys.modules.get("numpy"), "ndarray", None)
        if is_array and item.dtype.str in ("<f2", "<f4", "<f8") and item.flags.writeable and item.flags.forc:
            return self._torch.from_numpy(item)
        return None

    def _add_optimizer(self, state: Mapping[Any, Any]) -> None:
        self.kinds.add("optimizer")
        for entry in state.values():
            if isinstance(entry, Mapping):
                self._tensors += [(f"the optimizer's {key}", item) for key, item in entry.items()]

    def _add(self, kind: str, tensors: list[tuple[str, Any]]) -> None:
        if tensors:
            self.kinds.add(kind)
            self._tensors += tensors
