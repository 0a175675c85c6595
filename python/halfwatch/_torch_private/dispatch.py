"""The hook's dispatch key, and the ops that torch dispatches in Python."""

import sysconfig
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _C
from .._base import version

_KEY: Any = torch._C._parse_dispatch_key(_C.hook_key())
_KEYS = torch.DispatchKeySet(_KEY)


def unwatched() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it


class _PlainOps(EagerMode):
    """Active during one op on a wrapper subclass, such as DTensor or one of torchao's.

    LibTorch hides the hook from whatever a subclass runs, but not a dispatch mode.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # DTensor works out shapes on fake tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs or {})
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        with torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
            return func(*args, **kwargs or {})


def _let_higher_order_ops_through() -> None:
    """torch.cond, flex_attention and the like dispatch in Python, and refuse a key they lack."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(_KEY)


_let_higher_order_ops_through()
_C.become_host(
    [f"{folder}/" for folder in (version.HERE, *torch.__path__)],
    [f"{sysconfig.get_path('stdlib')}/", "<frozen "],
    _PlainOps(),
)
_C.find_host_reads(torch.Tensor.data_ptr, torch._C._to_dlpack, torch._C._to_dlpack_versioned)
