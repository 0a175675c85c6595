"""Puts a model, and the objects that it is given, back as they were."""

import collections
import copy
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._torch_private.dispatch import unwatched
from .graph_model import GraphModel
from .models import slots_of

# From a module: a cache, its list of layers, a layer, and the tensor in that.
_DEEPEST = 5
_PLAIN_OBJECTS = (types.SimpleNamespace, collections.UserDict, collections.UserList)
_CONTAINERS = (list, set, collections.deque)


def _contents(holder: Any) -> list[Any]:
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def refill(holder: Any, old: Any, only_if: Callable[[Any], bool] = lambda _: True) -> None:
    if list(map(id, _contents(holder))) == list(map(id, _contents(old))) or not only_if(holder):
        return
    holder.clear()
    (holder.update if isinstance(holder, dict | set) else holder.extend)(old)


def _is_own_object(value: object) -> bool:
    """Locks, queues, loggers and the like are shared with other threads, and are left alone."""
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_data = not standard or isinstance(value, _PLAIN_OBJECTS)
    return is_data and not isinstance(value, type)


class Snapshot:
    """Remembers containers and objects, and gives each tensor in them other memory to work on."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        self._values: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def add_generators(self) -> None:
        self._keep(torch.get_rng_state, torch.set_rng_state)
        self._keep(random.getstate, random.setstate)
        if torch.cuda.is_initialized():
            self._keep(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)
        if legacy := sys.modules.get("numpy.random"):
            self._keep(legacy.get_state, legacy.set_state)

    def _keep(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        state = read()
        self._undo.append(lambda: write(state))

    def swap(self, tensor: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Once for each tensor. It stays the same object, so all who hold it see the change."""
        if tensor in self._values:
            return
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            with unwatched():
                own, gradient = tensor.data, tensor.grad if tensor.is_leaf else None
            values = make(own)
            self._values[tensor] = own, gradient
            with unwatched():
                if gradient is not None:
                    tensor.grad = None
                tensor.data = values

    def add(
        self, values: Iterable[object], found: Callable[[torch.Tensor], None], depth: int = _DEEPEST
    ) -> None:
        for value in values:
            if isinstance(value, torch.Tensor):
                found(value)
            elif isinstance(value, tuple):
                self.add(value, found, depth)
            elif isinstance(value, GraphModel):
                continue  # a run changes nothing in it
            elif id(value) not in self._seen and (depth > 0 or isinstance(value, torch.nn.Module)):
                self._add_object(value, found, depth)

    def _add_object(self, value: Any, found: Callable[[torch.Tensor], None], depth: int) -> None:
        if self._add_state(value):
            self._seen[id(value)] = value
        elif type(value) in (dict, collections.OrderedDict, collections.defaultdict, *_CONTAINERS):
            self._seen[id(value)] = value
            old = copy.copy(value)
            self._undo.append(lambda: refill(value, old))
            self.add(_contents(old), found, depth - 1)
        elif _is_own_object(value) or isinstance(value, (dict, *_CONTAINERS)):
            self._seen[id(value)] = value
            if isinstance(value, (dict, *_CONTAINERS)):
                self.add(_contents(value), found, depth - 1)
            deeper = _DEEPEST + 1 if isinstance(value, torch.nn.Module) else depth
            self.add([getattr(value, "__dict__", None)], found, deeper)
            for name in slots_of(value):
                if hasattr(value, name):
                    self._keep_attribute(value, name)
                    self.add([getattr(value, name)], found, deeper - 1)

    def _keep_attribute(self, owner: object, name: str) -> None:
        old = getattr(owner, name)

        def undo() -> None:
            if getattr(owner, name, None) is not old:
                setattr(owner, name, old)

        self._undo.append(undo)

    def _add_state(self, value: Any) -> bool:
        """Of a random generator or an array. Returns whether it is one."""
        numpy = sys.modules.get("numpy")
        if isinstance(value, random.SystemRandom):
            return True
        if isinstance(value, random.Random):
            self._keep(value.getstate, value.setstate)
        elif isinstance(value, torch.Generator) or (
            numpy and isinstance(value, numpy.random.RandomState)
        ):
            self._keep(value.get_state, value.set_state)
        elif numpy and isinstance(value, numpy.random.Generator):
            self._keep_attribute(value.bit_generator, "state")
        elif numpy and type(value) is numpy.ndarray and value.flags.writeable:
            self._keep(value.copy, functools.partial(numpy.copyto, value))
        else:
            return False
        return True

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()
        for tensor, (own, gradient) in list(self._values.items()):
            with torch.inference_mode(own.is_inference()), unwatched():
                tensor.data = own
                if tensor.is_leaf and tensor.grad is not gradient:
                    tensor.grad = gradient
        self._values.clear()
        self._seen.clear()
