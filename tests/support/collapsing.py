"""Work for other threads and processes, which import it by name."""

import torch


class Norm(torch.nn.Module):
    def forward(self, x):
        return x * x.pow(2).mean(-1, keepdim=True).rsqrt()


def collapse(size):
    """Whether the norm of a row of that size is all zeros, as it is from 256 on."""
    return not Norm()(torch.full((8,), size).half()).any()
