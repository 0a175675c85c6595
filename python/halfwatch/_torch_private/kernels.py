"""Other kernels for some ATen ops. They run beneath the hook, so a watch sees each op as usual."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .dispatch import EagerMode


class Kernels(EagerMode):
    def __init__(self, kernels: Mapping[str, Callable[..., Any]]) -> None:
        """By the names of overloads, such as "aten.mm.default". Each first gets torch's own."""
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if kernel := self._kernels.get(str(func)):
            return kernel(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def onednn_mm(own: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """On AMD's CPUs, nearly three times as fast as the MKL behind torch's own."""
    if a.dtype != torch.float32 or not (
        a.numel() and b.numel() and torch.backends.mkldnn.is_available()
    ):
        return own(a, b)
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product
