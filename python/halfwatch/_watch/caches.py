"""Takes narrow tensors back out of caches that no model holds: globals, classes and lru_cache."""

import copy
import functools
import gc
import sys

import torch

from .snapshot import refill

_MEMOIZED = type(functools.cache(len))


class Caches:
    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._memoized = [
            (one, one.cache_info().misses) for one in gc.get_objects() if type(one) is _MEMOIZED
        ]
        others = sys.stdlib_module_names | {"torch"}
        owners: list[object] = [
            module
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] not in others
        ]
        owners += {base for part in model.modules() for base in type(part).__mro__}
        self._owners = [(one, dict(vars(one))) for one in owners if hasattr(one, "__dict__")]
        self._tables = [
            (value, copy.copy(value))
            for _, names in self._owners
            for name, value in names.items()
            if type(value).__name__ in ("dict", "OrderedDict", "defaultdict", "list")
            and name != "__builtins__"
        ]

    def _is_narrow(self, value: object, depth: int = 3) -> bool:
        if isinstance(value, torch.Tensor):
            return value.dtype == self._dtype
        if not isinstance(value, dict | list | tuple) or depth == 0:
            return False
        parts = list(value.values()) if isinstance(value, dict) else value
        return any(self._is_narrow(part, depth - 1) for part in parts)

    def restore(self) -> None:
        for function, misses in self._memoized:
            if function.cache_info().misses != misses and self._is_narrow(
                gc.get_referents(function), 4
            ):
                function.cache_clear()
        for owner, old in self._owners:
            for name, value in list(vars(owner).items()):
                if value is not old.get(name) and self._is_narrow(value):
                    setattr(owner, name, old[name]) if name in old else delattr(owner, name)
        for table, contents in self._tables:
            refill(table, contents, only_if=self._is_narrow)
