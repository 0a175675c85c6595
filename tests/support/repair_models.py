"""Small fp32 models that each go wrong in fp16 in their own way, with inputs for several calls."""

import torch
import torch.nn.functional as F
from torch import nn

from models import Stack

LOWEST = torch.finfo(torch.float32).min


def noise(*shape, scale=1.0, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * scale


def rows(scale, width=8):
    return [(noise(count, width, scale=scale, seed=count),) for count in (3, 5, 40)]


def rms_norm(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


class Function(nn.Module):
    """fn(*layers, *inputs)"""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.fn(*self.layers, *inputs)


class Residual(nn.Module):
    """As in flan-t5: one matmul's output, and the stream after it, are out of range."""

    def __init__(self):
        super().__init__()
        self.first, self.hot, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.hot.weight.data *= 3e4

    def forward(self, x):
        x = self.first(x)
        x = x + F.dropout(self.hot(x), 0.1, self.training)
        return self.last(self.norm(x.t().contiguous().t()))


class OwnCasts(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        wide = x.float()
        y = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)
        return self.proj(F.softmax(y, -1, dtype=torch.float32).to(x.dtype))


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x.pow(3))))


class InPlace(nn.Module):
    def forward(self, x):
        both = x.new_zeros([2, x.size(0), 8])
        both[1].add_(x).mul_(x)
        before = both.sum(0)
        both.mul_(1e-3)
        return before / 1000 + both[1]


class MixedDtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        return self.proj(x + torch.ones(x.size(0), 8) + torch.arange(8) / 8)


class LargeScalar(nn.Module):
    def forward(self, x):
        return torch.clamp(x, -1e6, 1e6) + x.masked_fill(x > 0, -1e9).softmax(-1)


class NoHalfKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        y = self.proj(x)
        return torch.linalg.inv(y.t() @ y / y.size(0) + torch.eye(8)) @ self.proj.weight


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x * 2).abs() + 1


class Cancels(nn.Module):
    """Everything is in range, and fp16 rounds the answer away."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.after((self.before(x) + 4096) - 4096)


class Faint(nn.Module):
    def forward(self, x):
        y = x * 1e-3
        return y / (y * y).sum(-1, keepdim=True).sqrt()


class LargeWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.proj = nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.norm.running_var.fill_(250000)

    def forward(self, x):
        return self.proj(self.norm(x))


class Pieces(nn.Module):
    def forward(self, x):
        left, right = x.chunk(2, -1)
        joined = torch.cat([left * left, right], -1)
        top, places = (joined / 512).max(-1)
        return {"top": top, "place": places, "right": right + 1}


CASES = {
    "norm": (Stack, rows(300)),
    "residual": (Residual, rows(10)),
    "own_casts": (OwnCasts, rows(300)),
    "gelu": (Gelu, rows(60)),
    "in_place": (InPlace, rows(300)),
    "mixed_dtypes": (MixedDtypes, rows(1)),
    "large_scalar": (LargeScalar, rows(1)),
    "no_half_kernel": (NoHalfKernel, rows(1)),
    "spectrum": (Spectrum, rows(1)),
    "cancels": (Cancels, rows(1)),
    "faint": (Faint, rows(0.1)),
    "large_weight": (LargeWeight, rows(500)),
    "pieces": (Pieces, rows(300)),
}


class Attention(nn.Module):
    def __init__(self, lowest=LOWEST):
        super().__init__()
        self.qk, self.lowest = nn.Linear(8, 8, bias=False), lowest

    def forward(self, x, keep):
        y = self.qk(x)
        mask = (1.0 - keep.to(x.dtype)) * self.lowest
        return (y @ y.t() + mask).softmax(-1) @ (x / x.abs().max())


class Block(nn.Module):
    """Makes an outlier where its input has that feature."""

    def __init__(self, feature):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)
        self.up.weight.data[0] = 1000 * torch.eye(64)[feature]
        self.up.bias.data[0] = -4000
        self.down.weight.data[:, 0] = 30 * torch.eye(64)[63]

    def forward(self, x):
        return x + self.down(self.up(F.layer_norm(x, (64,))).relu())


class Outliers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(1), Block(2))

    def forward(self, x):
        return F.layer_norm(self.blocks(x), (64,))


def with_feature(feature):
    x = noise(4, 64)
    x[0, feature] = 30
    return (x,)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
        self.embed.weight.data *= 200
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids)) / 1000


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 0.7 ** torch.arange(8.0))

    def forward(self, x):
        with torch.no_grad():
            angles = torch.arange(x.size(0)).float()[:, None] @ self.frequencies[None]
        return x * angles.cos()


class Normalize(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-12)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total.add_((x * x).mean(0))
        return self.total.sqrt()


class Branches(nn.Module):
    """For torch.jit.script."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.rare = nn.Linear(8, 8)
        self.recurrent = nn.GRU(8, 8)

    def forward(self, x, steps: int = 2, bias: torch.Tensor | None = None):
        found: list[torch.Tensor] = []
        for _ in range(steps):
            for layer in self.layers:
                x = F.relu(layer(x))
            x = x * x
            found.append(x.sqrt())
            x = x / x.max() * 1000
        if steps > 2:
            x = self.rare(x)
        if bias is not None:
            x = x + bias
        if x.dtype == torch.float16:
            x = x.clamp(max=1)
        return self.recurrent(x / 1000)[0], found

    @torch.jit.export
    def other(self, x):
        return self.rare(x)
