"""Healthy fp16 work that holds Inf or flushed zeros, watched over unwatched, on one thread."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import halfwatch
from timing import side_by_side

ROUNDS = 9


def noise(*shape: int, std: float = 1) -> torch.Tensor:
    return (torch.randn(shape) * std).half()


def softmax_by_hand(scores: torch.Tensor) -> torch.Tensor:
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def fill_rows(rows: int, row: torch.Tensor) -> None:
    buffer = torch.full((rows, len(row)), -torch.inf, dtype=torch.half)
    for i in range(rows):
        buffer[i] = row * 2


def workloads() -> Iterator[tuple[str, Callable[[], object]]]:
    x = noise(2048, 768)
    x[-1] = 0
    yield "`layer_norm` of 2048 x 768 with a padding row", lambda: F.layer_norm(x, (768,))
    half_zeros = x.relu()
    yield "`(x + 1e-8).sqrt()`, half of `x` zero", lambda: (half_zeros + 1e-8).sqrt()
    scores, buffer = noise(8, 512, 512, std=10), noise(8, 512, 512)
    mask = torch.full((512, 512), -65504, dtype=torch.half).triu(1)
    yield "Softmax by hand under a mask that overflows", lambda: softmax_by_hand(scores + mask)
    yield (
        "Softmax tails written into a buffer",
        lambda: [buffer[i].copy_(scores[i].softmax(-1)) for i in range(8)],
    )
    for rows in (200, 2000):
        yield (
            f"{rows} rows written into a buffer of -Inf",
            functools.partial(fill_rows, rows, noise(8000)),
        )
    ones = torch.ones(10_000_000, dtype=torch.half)
    ones[5] = 300
    yield "`(x * x).tanh()`, one overflow in 10 million", lambda: (ones * ones).tanh()
    large = ones[:1_000_000] * 0 + 300
    yield "The same, all of a million overflowing", lambda: (large * large).tanh()


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Work | Unwatched | Watched |\n|---|---|---|")
    for name, fn in workloads():
        assert halfwatch.run(fn)[1].ok, name
        plain, (ratio,) = side_by_side([fn, functools.partial(halfwatch.run, fn)], ROUNDS)
        print(f"| {name} | {plain * 1e3:.1f} ms | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
