"""Few CPUs have 16-bit matmuls, and slow ones would hide what a watch costs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

NARROW = (torch.float16, torch.bfloat16)
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu_backward"


def widened(kernel: Any, keys: Any, *args: Any, **named: Any) -> Any:
    dtype = args[0].dtype
    has_one_row = any(getattr(x, "ndim", 0) == 2 and len(x) == 1 for x in args)  # those are fast
    if dtype not in NARROW or has_one_row:
        return kernel.call_boxed(keys, *args, **named)
    args, named = tree_map_only(torch.Tensor, torch.Tensor.float, (args, named))
    return tree_map_only(
        torch.Tensor, lambda y: y.to(dtype), kernel.call_boxed(keys, *args, **named)
    )


@contextlib.contextmanager
def through_fp32() -> Iterator[None]:
    """Below the hook, such kernels compute in fp32 and round once, as a GPU's do."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in (*PRODUCTS, ATTENTION):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(widened, kernel), "CPU", with_keyset=True)
        yield
