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


def trainers():
    import lightning  # it takes seconds
    import transformers

    from fine_tuning import tiny_gpt2, tiny_texts

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt2 = tiny_gpt2()

        def training_step(self, ids):
            return self.gpt2(ids, labels=ids).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    return healthy_in_fp16() | {
        "transformers": transformers,
        "gpt2": tiny_gpt2(),
        "arguments": transformers.TrainingArguments("out", max_steps=2, use_cpu=True),
        "texts": [{"input_ids": ids, "labels": ids} for ids in tiny_texts()],
        "lightning": lightning,
        "module": Module(),
        "batches": torch.utils.data.DataLoader(tiny_texts(), batch_size=2),
    }


SETUPS = {
    "README.md": readme,
    "docs/watching.md": healthy_in_fp16,
    "docs/monitoring.md": trainers,
    "docs/testing.md": healthy_in_fp16,
    "docs/fixing.md": loud_in_fp32,
    "docs/onnx.md": onnx_file,
}
