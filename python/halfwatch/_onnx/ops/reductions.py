"""Sums, extremes and softmax along axes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .rounding import as_defined, softmax, summing
from .table import inner, ints, op, require

Reduce = Callable[[Tensor, list[int], bool], Tensor]


def _sum(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    with summing(x):
        return x.sum(dims, keep)


def _mean(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    require(x.is_floating_point())
    with summing(x):
        return x.mean(dims, keep)


def _product(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, keep)
    return x


def _length(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    require(x.is_floating_point())
    with summing(x):
        length: Tensor = torch.linalg.vector_norm(x, 2, dims, keep)
    return length


def _log_sum_exp(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    with summing(x):
        return x.logsumexp(dims, keep)


def _reduction(reduce: Reduce) -> Callable[..., Tensor]:
    def kernel(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        require(x.numel() > 0 or reduce is _sum)
        dims = [dim + x.dim() if dim < 0 else dim for dim in ints(given) or axes]
        if not dims and (noop_with_empty_axes or x.dim() == 0):
            return reduce(x.unsqueeze(0), [0], False).to(x.dtype)
        return reduce(x, dims or list(range(x.dim())), bool(keepdims)).to(x.dtype)

    return kernel


_REDUCTIONS: dict[str, tuple[str, Reduce]] = {
    "ReduceL1": ("sum.dim_IntList", lambda x, *how: _sum(x.abs(), *how)),
    "ReduceL2": ("linalg_vector_norm", _length),
    "ReduceLogSum": ("logsumexp", lambda x, *how: inner(_sum(x, *how)).log()),
    "ReduceLogSumExp": ("logsumexp", _log_sum_exp),
    "ReduceMax": ("amax", torch.amax),
    "ReduceMean": ("mean.dim", _mean),
    "ReduceMin": ("amin", torch.amin),
    "ReduceProd": ("prod.dim_int", _product),
    "ReduceSum": ("sum.dim_IntList", _sum),
    "ReduceSumSquare": ("sum.dim_IntList", lambda x, *how: _sum(x.square(), *how)),
}
for _name, (_like, _reduce) in _REDUCTIONS.items():
    op(_name, _like)(_reduction(_reduce))


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return kernel


op("ArgMax", "argmax")(_position(torch.argmax))
op("ArgMin", "argmin")(_position(torch.argmin))


@op("CumSum", "cumsum")
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    dim = int(axis)
    x = x.flip(dim) if reverse else x
    if exclusive and x.shape[dim]:
        x = torch.cat(
            [torch.zeros_like(x.narrow(dim, 0, 1)), x.narrow(dim, 0, x.shape[dim] - 1)], dim
        )
    with summing(x):
        x = x.cumsum(dim).to(x.dtype)
    return x.flip(dim) if reverse else x


def _log_softmax(x: Tensor, dim: int) -> Tensor:
    with as_defined():
        return x.log_softmax(dim)


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def kernel(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        axis = 1 if axis is None else axis  # and it spans all the axes from there on
        if axis % x.dim() == x.dim() - 1:
            return function(x, -1)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)

    return kernel


op("Softmax", "_softmax")(_softmax(softmax))
op("LogSoftmax", "_log_softmax")(_softmax(_log_softmax))
