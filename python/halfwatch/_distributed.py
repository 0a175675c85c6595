"""DTensor and the results of functional collectives are watched through their local tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import _C

_KEY: Any = torch._C._parse_dispatch_key(_C.hook_key())


class LocalOps(TorchDispatchMode):
    """Active during one op on such tensors.

    LibTorch hides the hook from whatever a subclass runs, but not a dispatch mode.
    """

    supports_higher_order_operators = True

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
        if any(_C.is_distributed(kind) for kind in types):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        # DTensor works out shapes on fake tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs or {})
        with torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
            return func(*args, **kwargs or {})
