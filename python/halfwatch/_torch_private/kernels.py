"""Other kernels for some ATen ops. They run beneath the hook, so a watch sees each op as usual."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Kernels(TorchDispatchMode):
    def __init__(self, kernels: Mapping[str, Callable[..., Any]]) -> None:
        """By the names of overloads, such as "aten.mm.default". Each first gets torch's own."""
        super().__init__()
        self._kernels = kernels

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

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
