"""Copies and calls an eager model, and records what each submodule does in fp32."""

import copy
import dataclasses
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _C
from .._base.text import cause_of
from .._watch.models import slots_of, tensors_in

Call = tuple[tuple[Any, ...], dict[str, Any]]

# At or below this, edges.cast takes a value for a mask.
MASK = -1e9


def leaves_of(value: object, seen: set[int] | None = None) -> Iterator[Any]:
    """The tensors, arrays and numbers, also in objects such as a cache or a distribution."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor | int | float | complex) or hasattr(
        type(value), "__array_interface__"
    ):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves_of(part, seen)
    elif id(value) not in seen and not callable(value) and not isinstance(value, types.ModuleType):
        seen.add(id(value))
        slots = [getattr(value, name, None) for name in slots_of(value)]
        yield from leaves_of([getattr(value, "__dict__", {}), slots], seen)


def tensors_of(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def with_tensors(call: Call, tensors: list[torch.Tensor], dtype: torch.dtype) -> Call:
    """A copy of the call, with copies of those tensors for its own, and `dtype` for fp32."""
    memo = {
        id(old): new.detach().to(dtype if new.dtype == torch.float32 else None, copy=True)
        for old, new in zip(tensors_of(call), tensors, strict=True)
    }
    return copy.deepcopy(call, memo)


def copy_of(model: torch.nn.Module) -> torch.nn.Module:
    # deepcopy refuses what autograd has computed, such as the weight under weight_norm.
    computed = [x for part in model.modules() for x in tensors_in(vars(part)) if not x.is_leaf]
    try:
        return copy.deepcopy(model, {id(x): x.detach().clone() for x in computed})
    except Exception as error:
        raise _C.Error(f"repair: the model cannot be copied: {cause_of(error)}") from None


def peak_of(tensor: torch.Tensor) -> float:
    """The largest finite magnitude, masks aside."""
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return 0
    seen = _C.stats(tensor)
    if seen.min <= MASK:
        seen = _C.stats(tensor.masked_fill(tensor <= MASK, 0))
    return max((abs(x) for x in (seen.min, seen.max) if math.isfinite(x)), default=0)


@dataclasses.dataclass
class Seen:
    """Of one submodule."""

    callers: set[str] = dataclasses.field(default_factory=set)
    called: bool = False
    inputs: float = 0  # the peak
    outputs: float = 0
    faintest: float = math.inf  # the least peak of an output that is not all zero
    least_number: float = math.inf  # of those above zero that its own ops are given
    outlier: float = 0  # the largest output of those that stand far above the rest


class Profile(TorchFunctionMode):
    """Gathers facts from the calls of a model of its own, while it is entered."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.seen = {path: Seen() for path, _ in model.named_modules()}
        self.owners: dict[torch.Tensor, set[str]] = {}
        self.readers: dict[torch.Tensor, set[str]] = {}
        self._stack: list[str] = []
        for path, module in model.named_modules():
            for weight in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if weight.dtype == torch.float32:
                    self.owners.setdefault(weight, set()).add(path)
            if not isinstance(module, torch.jit.ScriptModule):
                self._hook(path, module)

    def _hook(self, path: str, module: torch.nn.Module) -> None:
        seen = self.seen[path]

        def enter(_: object, args: object, kwargs: object) -> None:
            seen.called = True
            seen.callers.update(self._stack[-1:])
            self._stack.append(path)
            given = [x for x in tensors_in((args, kwargs)) if x not in self.owners]
            seen.inputs = max([seen.inputs, *map(peak_of, given)])

        def leave(_: object, args: object, outputs: object) -> None:
            for output in tensors_in(outputs):
                if (peak := peak_of(output)) > seen.outlier and _C.has_outlier(output, peak):
                    seen.outlier = peak
                seen.outputs = max(seen.outputs, peak)
                seen.faintest = min(seen.faintest, peak or math.inf)
            self._stack.pop()

        module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        module.register_forward_hook(leave, always_call=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if tensors_in(result):  # and not only a dtype or a shape
            for weight in filter(self.owners.__contains__, tensors_in((args, kwargs))):
                self.readers.setdefault(weight, set()).update(self._stack[-1:])
        # A norm's kernel adds its epsilon in fp32.
        if self._stack and not getattr(func, "__name__", "").endswith("_norm"):
            numbers = [
                x for x in (*args, *(kwargs or {}).values()) if isinstance(x, float) and x > 0
            ]
            seen = self.seen[self._stack[-1]]
            seen.least_number = min([seen.least_number, *numbers])
        return result
