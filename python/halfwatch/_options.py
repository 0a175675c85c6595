"""Keyword arguments, models and results in the forms that the library takes."""

import dataclasses
import difflib
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch

from . import _C

T = TypeVar("T")

_KEYWORDS = sorted(
    {name for name in vars(_C.Options) if not name.startswith("_")} - {"model"}
    | {"on_finding", "compiled"}
)


class FindingError(_C.Error):
    """What on_finding="raise" raises."""

    def __init__(self, finding: _C.Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


def as_utf8(value: T) -> T:
    """Text, or a list of it, with an escape for each lone surrogate, as a file name may have."""
    if isinstance(value, str):
        return cast(T, value.encode(errors="backslashreplace").decode())
    if isinstance(value, list | tuple):
        return cast(T, [as_utf8(item) for item in value])
    return value


def modules_of(model: torch.nn.Module | None) -> _C.Modules:
    if model is None:
        return _C.Modules()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    scripted, script_class = [], None
    if isinstance(model, torch.jit.ScriptModule):
        scripted = [(path, part._c._type().name()) for path, part in model.named_modules()]
        script_class = model._c._type()
    return _C.Modules(scripted, model, script_class)


def _raising(callback: Callable[[_C.Finding], None] | None) -> Callable[[_C.Finding], None]:
    # Raised from Python, since torch would turn the C++ exception into a plain RuntimeError.
    def react(finding: _C.Finding) -> None:
        if callback is not None:
            callback(finding)
        raise FindingError(finding)

    return react


def make_options(model: torch.nn.Module | None, keywords: Mapping[str, Any]) -> _C.Options:
    options = _C.Options()
    options.model = modules_of(model)
    for name, value in keywords.items():
        if name not in _KEYWORDS:
            likely = difflib.get_close_matches(name, _KEYWORDS, n=1) or _KEYWORDS
            raise TypeError(f"there is no option {name!r}; try {', '.join(likely)}")
        if name in ("on_finding", "compiled") or value is None:
            continue
        try:
            one_rule = name in ("include", "exclude", "allow") and isinstance(value, str)
            if name == "require_dtype" and isinstance(value, str):
                setattr(options, name, _C.dtype_named(as_utf8(value)))
            elif name == "capture_dir":
                setattr(options, name, value)
            else:
                setattr(options, name, as_utf8([value] if one_rule else value))
        except TypeError:
            raise TypeError(f"option {name} cannot be {value!r}") from None
    if keywords.get("compiled") not in (None, "probes", "eager"):
        raise _C.Error(f"option compiled must be 'probes' or 'eager', not {keywords['compiled']!r}")
    on_finding = keywords.get("on_finding", "record")
    if on_finding not in ("record", "raise"):
        raise _C.Error(f"option on_finding must be 'record' or 'raise', not {on_finding!r}")
    if on_finding == "raise":
        options.callback = _raising(keywords.get("callback"))
    if options.rank is None and torch.distributed.is_available():
        options.rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else None
    return options


def tensors_in(result: object) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, Mapping):
        result = list(result.values())
    elif isinstance(result, types.SimpleNamespace):
        result = list(vars(result).values())
    elif dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in tensors_in(part)]
    return []
