"""Makes TorchScript as users' older versions of torch did. The newest have only private names."""

from torch.jit._async import fork, wait
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["fork", "freeze", "load", "save", "script", "trace", "wait"]
