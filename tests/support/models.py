import torch


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.proj = Norm(), torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.proj(self.norm(x))


class Stack(torch.nn.Module):
    """In fp16, its first norm fails on big()."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def big():
    return torch.linspace(300, 400, 16).view(2, 8).half()
