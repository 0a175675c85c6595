"""Matmuls."""

import torch
from torch import Tensor

from .rounding import multiplying, summing
from .table import op, require


@op("MatMul", "matmul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    with multiplying(a, b):
        return a @ b


@op("Gemm", "linear")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.is_floating_point())
    a, b = a.mT if transA and a.dim() > 1 else a, b.T if transB else b
    if c is None:
        return scaled_matmul(a, b, alpha)
    shape, rows = (*a.shape[:-1], b.shape[1]), a.shape[:-1].numel()
    if c.dim() > 1:
        c = c.expand(shape).reshape(rows, b.shape[1])
    with summing(a):
        return torch.addmm(c, a.reshape(rows, len(b)), b, alpha=alpha, beta=beta).reshape(shape)


@op("com.microsoft.FusedMatMul", "matmul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = x.movedim(0, -2) if batch else x
        return x.mT if matrix and x.dim() > 1 else x

    a, b = turned(a, transBatchA, transA), turned(b, transBatchB, transB)
    return scaled_matmul(a, b, alpha)


def scaled_matmul(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """A fused kernel scales the sum before it rounds it."""
    if scale == 1 or min(a.dim(), b.dim()) < 2:
        return matmul(a, b) if scale == 1 else matmul(a * scale, b)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(batch.numel(), *x.shape[-2:]) for x in (a, b))
    with summing(a):
        product = torch.baddbmm(a.new_zeros(()), a, b, beta=0, alpha=scale)
    return product.reshape(*batch, *product.shape[1:])


@op("Einsum", "matmul")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    with summing(operands[0]):
        return torch.einsum(equation, *operands).to(operands[0].dtype)
