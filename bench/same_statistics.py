"""A dispatch mode that takes halfwatch's statistics with tensor ops, to compare with."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class SameStatistics(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        floating = isinstance(out, torch.Tensor) and out.is_floating_point()
        if floating and out.numel() > 0 and not func.is_view:
            found = (*out.aminmax(), out.isnan().sum(), out.isinf().sum(), out.count_nonzero())
            self.last = [value.item() for value in found]
        return out
