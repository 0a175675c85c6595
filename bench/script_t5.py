"""Saves the t5-small encoder as TorchScript, for the C++ benchmark.

Usage: python script_t5.py <folder>
"""

import sys
import warnings
from pathlib import Path

import torch
from torch.jit._trace import trace

import t5

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    ids = t5.tokenize(t5.SENTENCE)
    torch.save(ids, folder / "ids.pt")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trace(t5.Encoder(), ids, check_trace=False).save(folder / "t5.pt")
