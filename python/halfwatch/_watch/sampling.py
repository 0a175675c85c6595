"""The watches of a monitor or of a trainer's callback."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _C
from .._base.text import as_utf8
from .models import leaves_of
from .options import make_options
from .watch import Watch


class Sampling:
    """Makes watches that call back and capture only once for each site between them."""

    def __init__(self, sample_every: int, rerun: bool, options: dict[str, Any]) -> None:
        if not isinstance(sample_every, int):
            raise TypeError(f"sample_every must be an int, not {sample_every!r}")
        self.sampler = _C.Sampler(make_options(None, options), sample_every, rerun)
        self._options = dict(options)
        if callback := options.get("callback"):
            self._options["callback"] = _once_for_each_site(self.sampler, callback)

    def watch(self, model: torch.nn.Module | None, **options: Any) -> Watch:
        watch = Watch(model, **self._options | options)
        watch._sampler = self.sampler
        return watch

    def look_at(self, output: object, report: _C.Report | None) -> _C.Attempt:
        numpy: Any = sys.modules.get("numpy")
        tensors, arrays = [], []
        numbers: list[float] = []
        for leaf in leaves_of(output):
            if isinstance(leaf, torch.Tensor):
                tensors.append(leaf)
            elif isinstance(leaf, list | tuple) and isinstance(leaf[0], float):
                numbers += leaf
            elif isinstance(leaf, float) or (numpy and isinstance(leaf, numpy.floating)):
                numbers.append(float(leaf))
            elif numpy and isinstance(leaf, numpy.ndarray) and leaf.dtype.char in "efd":
                # A copy, since torch takes no array that is read-only, reversed or big-endian.
                arrays.append(torch.from_numpy(numpy.array(leaf, leaf.dtype.char, order="C")))
        return self.sampler.look_at(tensors, numbers, arrays, report)

    def close(
        self, label: str, first: _C.Attempt, second: _C.Attempt | None = None
    ) -> _C.Report | None:
        return self.sampler.close(as_utf8(label), first, second)


def _once_for_each_site(
    sampler: _C.Sampler, callback: Callable[[_C.Finding], object]
) -> Callable[[_C.Finding], object]:
    return lambda finding: sampler.is_news(finding) and callback(finding)
