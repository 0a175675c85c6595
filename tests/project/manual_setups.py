"""What each page of the manual takes for granted.

A set-up runs in the page's empty folder. It makes the files that the page's commands read, and
returns the names that its Python blocks use. A page that is not listed gets nothing.
"""

from pathlib import Path

import numpy
import torch

import halfwatch
import onnx
from commands import PROGRAMS
from models import Stack, big
from onnx_graphs import LOUD, QUIET, norm

IMPORTS = {"halfwatch": halfwatch, "torch": torch, "Path": Path}


def readme():
    x = big().float()
    torch.export.save(torch.export.export(Stack(), (x,)), "model.pt2")
    torch.save(x, "x.pt")
    torch.save(x / 2, "y.pt")
    Path("app").symlink_to(PROGRAMS / "decode")
    return {}


def healthy_in_fp16():
    Path("build").symlink_to(PROGRAMS)
    return IMPORTS | {"model": Stack().half(), "x": big() / 100}


def loud_in_fp32():
    return IMPORTS | {"model": Stack(), "x": big().float(), "y": big().float() / 2}


def onnx_file():
    onnx.save(norm(), "model.onnx")
    numpy.savez("x.npz", x=LOUD)
    numpy.savez("y.npz", x=QUIET)
    return IMPORTS | {"x": LOUD, "y": QUIET}


SETUPS = {
    "README.md": readme,
    "docs/watching.md": healthy_in_fp16,
    "docs/testing.md": healthy_in_fp16,
    "docs/fixing.md": loud_in_fp32,
    "docs/onnx.md": onnx_file,
}
