"""Exports the flan-t5-small encoder, and compiles it to AOTInductor packages with probes.

fp16.pt2 has every weight in fp16, as `.half()` leaves it, and overflows. fp32.pt2 is sound.

Usage: python export_package.py <folder>
"""

import sys
from pathlib import Path

import torch
import transformers

import halfwatch

NAME = "google/flan-t5-small"
SENTENCE = "translate English to German: The house is wonderful, and the garden is in full bloom."


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.encoder = transformers.T5EncoderModel.from_pretrained(NAME).encoder
        self.eval().requires_grad_(False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.encoder(input_ids=ids).last_hidden_state
        return hidden


def example() -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids: torch.Tensor = tokenizer(SENTENCE, return_tensors="pt").input_ids
    return ids


def export(dtype: torch.dtype) -> torch.export.ExportedProgram:
    tokens = torch.export.Dim("tokens", max=2048)
    return torch.export.export(Encoder().to(dtype), (example(),), dynamic_shapes=({1: tokens},))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(example(), folder / "ids.pt")
    for name, dtype in (("fp32", torch.float32), ("fp16", torch.float16)):
        halfwatch.compile_package(export(dtype), package_path=folder / f"{name}.pt2")
