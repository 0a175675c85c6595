"""Ops that ask for a shape, change one, or fill one."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from .table import VIEW, ints, op, require


@op("Identity", VIEW, any_dtype=True)
def identity(x: Any) -> Any:
    return x


@op("Shape", any_dtype=True)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@op("Size", any_dtype=True)
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(math.prod(x.shape))


@op("Reshape", VIEW)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(ints(shape))])


@op("Flatten", VIEW)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", VIEW)
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    if given is None and not axes:
        return x.squeeze()
    dims = ints(given) or list(axes)
    if any(x.shape[dim] != 1 for dim in dims):
        raise ValueError(f"axes {dims} of {list(x.shape)} are not all of size 1")
    return x.squeeze(dims)


@op("Unsqueeze", VIEW)
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    dims = ints(given) or axes
    rank = x.dim() + len(dims)
    for dim in sorted(dim + rank if dim < 0 else dim for dim in dims):
        x = x.unsqueeze(dim)
    return x


@op("Transpose", VIEW)
def transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(list(perm or reversed(range(x.dim()))))


@op("Expand", VIEW)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(numpy.broadcast_shapes(x.shape, tuple(ints(shape))))


@op("Split", VIEW)
def split(
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    split: Sequence[int] = (),
    outputs: int,
) -> tuple[Tensor, ...]:
    if not (sizes := ints(given) or list(split)):
        total, count = x.shape[axis], num_outputs or outputs
        ends = [min(-(-total // count) * i, total) for i in range(count + 1)]
        sizes = [end - start for start, end in itertools.pairwise(ends)]
    return tuple(x.split(sizes, axis))


@op("Concat", "cat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@op("Tile", "repeat")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(ints(repeats))


@op("ConstantOfShape", "full")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    if value is None:
        return torch.zeros(ints(shape), dtype=torch.float32)
    return torch.full(ints(shape), value.item(), dtype=value.dtype)


@op("Range", "arange.start_step")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = start.item(), limit.item(), delta.item()
    if (end - first) * step <= 0:
        return torch.zeros(0, dtype=start.dtype)
    return torch.arange(first, end, step, dtype=start.dtype)


@op("Trilu", "tril")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """On its last axes."""
    pads = [n for pair in zip(reversed(before), reversed(after), strict=True) for n in pair]
    # What is cut from one end may be what was added to the other.
    for part in ([max(n, 0) for n in pads], [min(n, 0) for n in pads]):
        x = functional.pad(x, part, value=value) if any(part) else x
    return x


def repeated(x: Tensor, before: Sequence[int], after: Sequence[int], mode: Any) -> Tensor:
    """Padded with its own elements, in one of NumPy's modes."""
    for axis, widths in enumerate(zip(before, after, strict=True), -len(before)):
        if any(widths):
            places = numpy.pad(numpy.arange(x.shape[axis]), widths, mode)
            x = x.index_select(axis, torch.from_numpy(places))
    return x


@op("Pad", "constant_pad_nd")
def pad(
    x: Tensor,
    given: Tensor | None = None,
    constant: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0,
) -> Tensor:
    sizes = ints(given) or pads
    before, after = [0] * x.dim(), [0] * x.dim()
    for i, axis in enumerate(ints(axes) or range(x.dim())):
        before[axis], after[axis] = sizes[i], sizes[i + len(sizes) // 2]
    if mode == "constant":
        return padded(x, before, after, constant.item() if ints(constant) else value)  # type: ignore[union-attr]
    require(min(sizes, default=0) >= 0)
    return repeated(x, before, after, mode)


@op("DepthToSpace", VIEW)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)
