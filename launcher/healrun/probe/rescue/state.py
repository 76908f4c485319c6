"""Finds the training's state: the tensors of all modules, in the order of their making, and those of the optimizers.

So an average of the weights that was made by deepcopy is found too.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import Any, Callable, Iterator

from ..protocol.counters import Counter
from ..runtime.compiler import compiling
from ..runtime.counters import counters
from ..runtime.hooks import patch
from ..training import optimizers, tensor_refs
from . import copies
from .current import Unsupported, current
from .stand_ins import tensors_in

torch: Any = sys.modules["torch"]

OWN_BUFFER = -3  # in place of a model's number, for a buffer that may differ from rank to rank
_LARGEST_OWN_BUFFER = 1 << 16  # numbers. A larger one, such as a mask, is not copied in every step
_WRAPPERS = ("DistributedDataParallel", "OptimizedModule")
_PLAIN = (int, float, bool, str, type(None))
_COUNTS = ("step", "k", "t")  # in the groups of apex's optimizers, and of those that need no schedule
_LOOSE = -1  # in place of a model's number, for weights that only an optimizer has

_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_new: list[weakref.ref[Any]] = []
_numbers = itertools.count()


def install() -> None:
    for name in "__init__", "__setstate__":
        patch(torch.nn.Module, name, _make)


def _make(real: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
    real(module, *args, **kwargs)
    if not compiling() and current.kind is None:
        _modules[next(_numbers)] = module
        note_new(module)


def note_new(module: Any) -> None:
    if current.log and current.kind is None:
        _new.append(weakref.ref(module))


def modules() -> list[Any]:
    return [module for module in list(_modules.values()) if type(module).__name__ not in _WRAPPERS]


def has_new_modules() -> bool:
    new = [reference() for reference in _new]
    _new.clear()
    return any(module is not None and next(_tensors_of(module), None) for module in new)


class State:
    """This refers weakly to all of the state as it is at the end of a step, so that the script can still free it."""

    def __init__(self) -> None:
        self._models: list[dict[str, Callable[[], Any]]] = []  # for each outermost module, its tensors by name
        self._untrained: list[list[Callable[[], Any]]] = []  # of those, the ones that are sampled apart
        self._own: list[Callable[[], Any]] = []  # the small buffers
        self._large: list[Callable[[], Any]] = []  # the other buffers
        self._owners: dict[int, int] = {}  # the model's number, by the id and by the address of each shared tensor
        every = modules()
        inner = {id(each) for module in every for each in module._modules.values()}
        seen: set[int] = set()
        trained = set(map(id, optimizers.trained_weights()))
        for module in every:
            if id(module) not in inner:
                self._add_model(module, seen, trained)
        loose = [weight for weight in optimizers.trained_weights() if id(weight) not in seen]
        self._loose = list(map(tensor_refs.to, loose))
        for weight in loose:
            self._note_owner(weight, _LOOSE)

    def tree(self) -> dict[str, Any]:
        """Return it all, as it stands in a file."""
        return {
            "models": [{name: get() for name, get in model.items()} for model in self._models],
            "other_weights": [get() for get in self._loose],
            "optimizers": [_state_of(optimizer) for optimizer in optimizers.every()],
        }

    def owner_of(self, tensor: Any) -> int | None:
        """Return the number of the model that has this tensor, or the one that it is a view of."""
        found = self._owners.get(id(tensor))
        if found is not None or not copies.is_plain(tensor):
            return found
        return self._owners.get(tensor.data_ptr()) if tensor._base is None else self._owner_of_view(tensor)

    def samples(self, step: int, stepped: Any, whole: bool) -> list[list[copies.SmallCopy]]:
        """Return samples of the optimizer that has stepped, of the others, and of the rest of each model."""

        def some(items: list[Any]) -> list[Any]:
            return items if whole or not items else [items[step % len(items)]]

        def of(optimizer: Any) -> list[Any]:
            weights = some(optimizers.weights_of([optimizer]))
            return [*weights, *tensors_in([optimizer.state.get(weight) for weight in weights])]

        others = [tensor for each in optimizers.every() if each is not stepped for tensor in of(each)]
        rest = [[get() for get in some(model)] for model in self._untrained]
        first = [tensor for model in rest for tensor in model] if stepped is None else of(stepped)
        return list(map(copies.samples, (first, others, *rest)))

    def own_buffers(self) -> list[list[Any]]:
        """Return, by kind, those that are copied in each step, since they may differ from rank to rank."""
        alike: dict[Any, list[Any]] = {}
        for get in self._own:
            if (buffer := get()) is not None:
                alike.setdefault((buffer.dtype, buffer.is_cuda), []).append(buffer)
        return list(alike.values())

    def versions(self) -> list[Any]:
        """Return what changes when a large buffer does."""
        return [(id(buffer), version_of(buffer)) for buffer in (get() for get in self._large)]

    def _add_model(self, root: Any, seen: set[int], trained: set[int]) -> None:
        model: dict[str, Callable[[], Any]] = {}
        untrained = []
        for name, tensor, get in _tensors_of(root):
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            model[name] = get
            is_buffer = not isinstance(get, tensor_refs.TensorRef)
            if is_buffer and tensor.numel() <= _LARGEST_OWN_BUFFER:
                self._own.append(get)
                self._note_owner(tensor, OWN_BUFFER)
                continue
            self._note_owner(tensor, len(self._models))
            self._large += [get] * is_buffer
            untrained += [get] * (id(tensor) not in trained)
        if model:
            self._models.append(model)
            self._untrained.append(untrained)

    def _owner_of_view(self, view: Any) -> int | None:
        return self._owners.get(view.data_ptr(), self._owners.get(view._base.data_ptr()))

    def _note_owner(self, tensor: Any, model: int) -> None:
        self._owners[id(tensor)] = model
        if copies.is_plain(tensor) and tensor.numel():
            self._owners[tensor.data_ptr()] = model


def version_of(tensor: Any) -> int:
    return 0 if tensor is None or tensor.is_inference() else int(tensor._version)


def _tensors_of(root: Any) -> Iterator[tuple[str, Any, Callable[[], Any]]]:
    for prefix, module in root.named_modules():
        dot = f"{prefix}." if prefix else ""
        for name, weight in module._parameters.items():
            if weight is not None:
                yield dot + name, weight, tensor_refs.to(weight)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield dot + name, buffer, _buffer_getter(weakref.ref(module), name)


def _buffer_getter(module: Any, name: str) -> Callable[[], Any]:
    """A module may put a new tensor in a buffer's place. What TorchScript keeps them in has no `get`."""

    def get() -> Any:
        buffers: Any = getattr(module(), "_buffers", ())
        return buffers[name] if name in buffers else None  # noqa: SIM401

    return get


def _state_of(optimizer: Any) -> dict[str, Any]:
    """This has the form of `state_dict`, which itself may run the script's hooks, or a collective."""
    numbers = {id(weight): number for number, weight in enumerate(optimizers.weights_of([optimizer]))}
    groups = [
        {**settings_of(group), "params": [numbers[id(weight)] for weight in group["params"]]}
        for group in optimizer.param_groups
    ]
    state = {numbers.get(id(key), key): entry for key, entry in list(optimizer.state.items()) if entry}
    return {"state": state, "param_groups": groups}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)

    return {name: value for name, value in group.items() if is_plain(value)}


def on_host(value: Any, done: dict[int, Any]) -> Any:
    """Return a copy of a tree that torch.load can read with no code of the script's."""
    if isinstance(value, torch.Tensor):
        if id(value) not in done:
            done[id(value)] = copies.to_host(value)
        return done[id(value)]
    if isinstance(value, dict):
        return {on_host(key, done): on_host(item, done) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(on_host(item, done) for item in value)
    if not isinstance(value, _PLAIN):
        raise Unsupported(f"the state of its optimizer holds a {type(value).__name__}")
    return float(value) if isinstance(value, float) else value  # not numpy's


def put_back(tree: dict[str, Any], saved: dict[str, Any]) -> None:
    """The donor may have more models, such as an average that only rank 0 keeps. The rates stay the script's."""
    _put_back(tree["models"], saved["models"][: len(tree["models"])], "the models")
    _put_back(tree["other_weights"], saved["other_weights"], "the weights")
    states = [[optimizer["state"] for optimizer in each["optimizers"]] for each in (tree, saved)]
    _put_back(states[0], states[1], "the optimizers")
    if _counts(tree) != _counts(saved):
        raise Unsupported("its optimizer keeps a count beside its rates, which a skipped update does not raise")


def _counts(tree: dict[str, Any]) -> list[dict[str, int]]:
    groups = (group for optimizer in tree["optimizers"] for group in optimizer["param_groups"])
    return [{name: value for name, value in group.items() if name in _COUNTS} for group in groups]


def _put_back(own: Any, saved: Any, name: str) -> Any:
    if isinstance(own, torch.Tensor):
        own = copies.local(own)
        if not isinstance(saved, torch.Tensor) or (own.shape, own.dtype) != (saved.shape, saved.dtype):
            raise Unsupported(f"{name} has another shape than the one that was handed over")
        own.data.copy_(saved)
        counters.counts[Counter.FORWARDS] += 1  # a large state takes long, and that is no hang
        return None
    if not isinstance(own, (dict, list, tuple)):
        return saved
    keys = [set(each) if isinstance(each, dict) else set(range(len(each or ()))) for each in (own, saved)]
    if keys[0] != keys[1]:
        raise Unsupported(f"what was handed over does not match {name} of this rank")
    for key in keys[0]:
        value = _put_back(own[key], saved[key], key if isinstance(key, str) else name)
        if value is not None and value != own[key]:
            own[key] = value  # type: ignore[index]
    return None
