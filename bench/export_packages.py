"""Compiles the flan-t5-small encoder with and without probes, for package_bench.cpp.

Usage: python export_packages.py <folder>
"""

import sys
from pathlib import Path

import torch

import export_package
import halfwatch

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # a package keeps the count that it was compiled for
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        program = export_package.export(dtype)
        stock = str(folder / f"{name}-stock.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=stock)
        halfwatch.compile_package(program, package_path=folder / f"{name}-probed.pt2")
