"""Ops that pick elements, or put some in place of others."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .table import ints, op, require

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    if indices.numel() == 0:
        return indices.long()
    low, high = map(int, indices.aminmax())
    if low < -size or high >= size:
        raise IndexError(f"index {high if high >= size else low} is outside an axis of {size}")
    return indices.long() if low >= 0 else indices.long() % size


@op("Gather", "index_select")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    if indices.dim() == 0:
        return x.select(axis, int(indices))
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return picked.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


@op("GatherElements", "gather")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


def _rows(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """`x` as one row for each place that can be indexed, and the row of each index."""
    depth = batch_dims + indices.shape[-1]
    rows = torch.arange(math.prod(x.shape[:batch_dims]))
    rows = rows.reshape(x.shape[:batch_dims] + (1,) * (indices.dim() - 1 - batch_dims))
    for size, index in zip(x.shape[batch_dims:], indices.unbind(-1), strict=False):
        rows = rows * size + _from_start(index, size)
    table = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    return table, rows.expand(indices.shape[:-1]).reshape(-1)


@op("GatherND", "index_select")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    table, rows = _rows(x, indices, batch_dims)
    return table.index_select(0, rows).reshape(indices.shape[:-1] + table.shape[1:])


@op("Slice", "index_select")
def take_slice(
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    along: Tensor | None = None,
    strides: Tensor | None = None,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] = (),
) -> Tensor:
    starts, ends = ints(first) or starts, ints(last) or ends
    axes, steps = ints(along) or axes or range(len(starts)), ints(strides) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        places = range(size)[max(start, -size) : end : step]
        if step < 0 and places:
            x = x.index_select(axis, torch.arange(places.start, places.stop, step))
        else:
            part = slice(places.start, places.stop, min(step, size)) if places else slice(0)
            x = x[(slice(None),) * (axis % x.dim()) + (part,)]
    return x


@op("ScatterElements Scatter", "scatter.src")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    require(reduction in _REDUCTIONS)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@op("ScatterND", "scatter.src")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    table, rows = _rows(x, indices)
    updates = updates.reshape(rows.shape + table.shape[1:])
    rows = rows.reshape(rows.shape + (1,) * (table.dim() - 1)).expand(updates.shape)
    return scatter_elements(table, rows, updates, reduction=reduction).reshape(x.shape)


@op("NonZero", "nonzero")
def nonzero(x: Tensor) -> Tensor:
    require(x.dim() > 0)
    return x.nonzero().T


@op("TopK", "topk")
def top_k(
    x: Tensor,
    count: Tensor | None = None,
    *,
    axis: int = -1,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Tensor, ...]:
    # Of equal values ONNX takes the first, which torch.topk does not promise.
    ordered = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(one.narrow(axis, 0, k if count is None else int(count)) for one in ordered)
