"""A training step as the benchmarks take it."""

from collections.abc import Callable

import torch


def adamw_step(
    model: torch.nn.Module, dtype: torch.dtype, rate: float, loss_of: Callable[[], torch.Tensor]
) -> Callable[[], object]:
    """Forward under autocast, backward and AdamW, with a loss scale for fp16."""
    optimizer = torch.optim.AdamW(model.train().parameters(), rate)
    scaler = torch.GradScaler("cpu", init_scale=1024, enabled=dtype == torch.float16)

    @torch.enable_grad()
    def step() -> None:
        with torch.autocast("cpu", dtype):
            loss = loss_of()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step
