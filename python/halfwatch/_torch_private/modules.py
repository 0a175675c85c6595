"""Tells the library of each module's call, from a wrapper around Module._call_impl.

Forward hooks would not do: their mere presence makes some modules leave their fused path, which
changes results. Nor would Module.__call__, whose code and locals the profiler reads.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _C
from .frames import not_compiled
from .patch import Patch

IfUnknown = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], None]


class ModuleCalls(Patch):
    def __init__(self, if_unknown: IfUnknown) -> None:
        super().__init__(lambda patch: patch.wrap(torch.nn.Module, "_call_impl", self._named))
        self._if_unknown = if_unknown

    def _named(self, original: Callable[..., Any]) -> Callable[..., Any]:
        tracing, if_unknown = torch.compiler.is_dynamo_compiling, self._if_unknown

        def call(*args: Any, **kwargs: Any) -> Any:
            if tracing():
                return original(*args, **kwargs)
            return _C.call_module(args[0], original, args, kwargs, if_unknown)

        return call

    def add_compiled(self, module: torch.nn.Module) -> None:
        """Module.compile() has bound _call_impl already."""
        attributes, if_unknown = vars(module), self._if_unknown
        compiled = attributes["_compiled_call_impl"]

        @not_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return compiled(*args, **kwargs)
            return _C.call_module(module, compiled, args, kwargs, if_unknown)

        def restore() -> None:
            if attributes.get("_compiled_call_impl") is call:
                attributes["_compiled_call_impl"] = compiled

        if getattr(compiled, "__code__", None) is not call.__code__:
            self.undo.append(restore)
            attributes["_compiled_call_impl"] = call


def holder_of(modules: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
    """A module with these as its children. Unlike add_module, it takes any names."""
    holder = torch.nn.Module()
    holder._modules.update(modules)
    return holder


def hold(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Makes these its only buffers, under any names, and keeps them out of its state_dict."""
    module._buffers = dict(tensors)
    module._non_persistent_buffers_set = set(tensors)


class ConvertsItself(torch.nn.Module):
    """`half()`, `to()` and the like call `convert`, on it or on a module that holds it."""

    def convert(self, dtype: torch.dtype) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        wide, narrow = (fn(torch.empty(0, dtype=one)) for one in (torch.float32, torch.float16))
        if not wide.is_cpu:
            raise _C.Error(f"an ONNX model runs on the CPU, and cannot move to {wide.device}")
        if wide.dtype == narrow.dtype:
            self.convert(wide.dtype)
        return self
