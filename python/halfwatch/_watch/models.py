"""What a user passes as the model, and what a function returns."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _C
from .._torch_private import script
from .._torch_private.modules import holder_of

# A pipeline in a dict in an application's object is three deep.
_DEEPEST = 4
_PLAIN = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, torch.Tensor)
_FLAT = ({int}, {float}, {str})


def slots_of(holder: object) -> list[str]:
    names = (name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ()))
    return [name for name in names if not name.startswith("__")]


def _parts(holder: object) -> Iterable[tuple[object, object]]:
    if isinstance(holder, dict):
        return holder.items()
    if isinstance(holder, list | tuple):
        return enumerate(holder)
    return [
        *getattr(holder, "__dict__", {}).items(),
        *((name, getattr(holder, name, None)) for name in slots_of(holder)),
    ]


def _modules_in(holder: object) -> Iterator[tuple[str, torch.nn.Module]]:
    """The nearest first, so that a module that is held twice gets its shortest path."""
    level, seen = [("", holder)], {id(holder)}
    for _ in range(_DEEPEST):
        holders, level = level, []
        for prefix, one in holders:
            for name, part in _parts(one):
                if part is None or isinstance(part, _PLAIN) or id(part) in seen:
                    continue
                seen.add(id(part))
                if isinstance(part, torch.nn.Module):
                    yield f"{prefix}{name}", part
                else:
                    level.append((f"{prefix}{name}.", part))


def as_module(model: object) -> torch.nn.Module | None:
    """A module itself, or one that has the modules that `model` holds, under their attributes."""
    if model is None or isinstance(model, torch.nn.Module):
        return model
    modules = {} if isinstance(model, _PLAIN) else dict(_modules_in(model))
    if not modules:
        raise TypeError(
            "model must be a torch.nn.Module or hold one, as a pipeline does, "
            f"and this {type(model).__name__} holds none"
        )
    return holder_of(modules)


def is_model(given: object) -> bool:
    """Whether it is meant as a model, where a function with no arguments could stand too."""
    if isinstance(given, torch.nn.Module) or not callable(given):
        return True
    if inspect.isroutine(given) or isinstance(given, functools.partial | type):
        return False
    return any(_modules_in(given)) and bool(inspect.signature(given).parameters)


def modules_of(model: torch.nn.Module | None) -> _C.Modules:
    if model is None:
        return _C.Modules()
    if not isinstance(model, torch.jit.ScriptModule):
        return _C.Modules([], model, None)
    scripted = [(path, script.class_of(part).name()) for path, part in model.named_modules()]
    return _C.Modules(scripted, model, script.class_of(model))


def leaves_of(result: object) -> list[object]:
    """What a result holds in its mappings, sequences, dataclasses and the like, in order.

    A sequence of nothing but numbers or text is one leaf.
    """
    leaves, waiting = [], [result]
    above: dict[int, object] = {}  # so that a circle ends
    while waiting:
        one = waiting.pop()
        if one is above:
            above.popitem()
        elif isinstance(one, _PLAIN) or (parts := _contents(one)) is None:
            leaves.append(one)
        elif id(one) not in above:
            above[id(one)] = one
            waiting += [above, *reversed(parts)]
    return leaves


def _contents(holder: Any) -> Sequence[object] | None:
    if isinstance(holder, list | tuple):
        return None if set(map(type, holder)) in _FLAT else holder
    if isinstance(holder, Mapping):
        return list(holder.values())
    if isinstance(holder, types.SimpleNamespace) or hasattr(type(holder), "__pydantic_fields__"):
        return list(vars(holder).values())
    if dataclasses.is_dataclass(holder):
        return [getattr(holder, field.name, None) for field in dataclasses.fields(holder)]
    return None


def tensors_in(result: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(result) if isinstance(leaf, torch.Tensor)]
