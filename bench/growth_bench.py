"""Watched over unwatched at one, three and ten times the size, on one thread."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import halfwatch
from timing import side_by_side
from training import adamw_step
from wide_kernels import through_fp32


def deep_matmul(times: int) -> Callable[[], object]:
    """Confident tokens leave rows of small gradients, nearly all of which fp16 flushes."""
    depth = 50_000 * times
    logits, target = torch.randn(16, depth) * 3, torch.randint(depth, (16,))
    logits[range(16), target] = 22
    gradient = (logits.softmax(-1) - F.one_hot(target, depth)) * 2
    weight = torch.randn(depth, 512) * 0.02
    return lambda: gradient.half().float() @ weight


def long_attention(times: int) -> Callable[[], object]:
    """The size is the number of scores."""
    tokens = round(1536 * times**0.5)
    q, k, v = ((torch.randn(8, tokens, 64) * spread).half() for spread in (1.5, 1.5, 1))
    mask = torch.full((tokens, tokens), -65504, dtype=torch.half).triu(1)
    out = (torch.randn(512, 512) * 0.04).half()

    def attend() -> torch.Tensor:
        weights = F.softmax(q @ k.mT / 8 + mask, -1, dtype=torch.float32).half()
        return F.layer_norm(F.linear((weights @ v).transpose(0, 1).flatten(1), out), (512,))

    return attend


def large_embedding(times: int) -> Callable[[], object]:
    rows = 25_000 * times
    model = torch.nn.Sequential(
        torch.nn.Embedding(rows, 512, padding_idx=0),
        torch.nn.Linear(512, 512),
        torch.nn.GELU(),
        torch.nn.Linear(512, 2),
    )
    ids = torch.randint(rows, (512,))
    return adamw_step(model, torch.half, 2e-5, lambda: F.cross_entropy(model(ids), ids % 2))


ROWS = {
    "A gradient through a head of 50,000 tokens, in fp32": deep_matmul,
    "Eager attention, 8 heads of 1,536 x 1,536 scores": long_attention,
    "An AdamW step on an embedding of 25,000 x 512": large_embedding,
}


def watched(work: Callable[[], object]) -> None:
    report = halfwatch.run(work)[1]
    assert report.ok, report


def main() -> None:
    torch.set_num_threads(1)
    print("| Work | That size | 3 times | 10 times |\n" + "|---" * 4 + "|")
    with through_fp32():
        for name, make in ROWS.items():
            cells = []
            for times in (1, 3, 10):
                torch.manual_seed(0)
                work = make(times)
                work()
                plain, (ratio,) = side_by_side([work, functools.partial(watched, work)], rounds=3)
                cells.append(f"{ratio:.2f} of {plain * 1e3:.0f} ms")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
