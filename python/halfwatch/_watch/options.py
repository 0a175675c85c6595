"""Keyword arguments in the form that the library takes."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

import torch

from .. import _C
from .._base.text import as_utf8
from .models import modules_of


class Options(TypedDict, total=False):
    """The keywords that every kind of watch takes. Those left out have their defaults."""

    on_finding: Literal["record", "raise"]
    """With "raise", FindingError is raised from the op at which a fault is judged."""
    callback: Callable[[_C.Finding], object] | None
    """Called once for each new finding. Its own tensor ops are not watched."""
    include: str | Sequence[str] | None
    """Only ops that match one of these rules are watched: `op`, `@scope` or `op@scope`."""
    exclude: str | Sequence[str] | None
    """Ops that match one of these rules are not watched."""
    allow: str | Sequence[str] | None
    """Findings that match one of these rules become notes, and unsettled suspects are accepted."""
    strict: bool | None
    """Every note is a finding, unless it is allowed."""
    allow_unobserved: bool | None
    """A run may be ok although part of it could not be read."""
    nested: bool | None
    """Watches the ops that custom ops call, too."""
    synchronous: bool | None
    """Waits for each GPU op's statistics before the next op starts."""
    poison_empty: bool | None
    """Fills memory from `empty` with NaN, so that reading it fails every time."""
    near_miss_bits: float | None
    """An op with less headroom than this gets a note; 0 turns that off. The default is 1."""
    min_headroom_bits: float | None
    """An op with less headroom than this is a finding."""
    require_dtype: torch.dtype | str | None
    """A run in which no op computes in this dtype is not ok."""
    replay_bytes: int | None
    """Bounds what a watch keeps between ops, and one replay. A watch adds at most twice this."""
    max_ops: int | None
    """How many of the latest ops the report keeps."""
    max_findings: int | None
    """How many findings the report keeps, and how many notes. The earliest stay."""
    max_sites: int | None
    """How many sites are totalled."""
    capture_dir: str | PathLike[str] | None
    """If set, each finding is saved to this folder with its operands, for `replay`."""
    capture_bytes: int | None
    """The most that `capture_dir` may hold."""
    compiled: Literal["probes", "eager"] | None
    """With "eager", code under `torch.compile` runs op by op, in place of kernels with probes."""
    label: str | None
    """A name for the run, which the report and its findings carry."""
    rank: int | None
    """This process's rank. The default is that of `torch.distributed`, else the launcher's."""


_KEYWORDS = sorted(Options.__annotations__)


class FindingError(_C.Error):
    """What `on_finding="raise"` raises."""

    finding: _C.Finding
    """The finding that was raised."""

    def __init__(self, finding: _C.Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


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
