"""Diagnoses the real t5-small encoder, with its norms as converters emit them.

transformers computes T5's norm in fp32. A converter that turns a traced fp32 graph into fp16 sees
a cast that does nothing, and drops it.

Usage: python t5.py <report.html>
"""

import sys
import types
from pathlib import Path
from typing import Any

import torch
import transformers

import halfwatch

NAME = "google-t5/t5-small"
SENTENCE = "translate English to German: The house is wonderful, and the garden is in full bloom."


def plain_norm(self: Any, hidden: torch.Tensor) -> torch.Tensor:
    variance = hidden.pow(2).mean(-1, keepdim=True)
    scaled: torch.Tensor = self.weight * (hidden * torch.rsqrt(variance + self.variance_epsilon))
    return scaled


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.T5EncoderModel.from_pretrained(NAME, attn_implementation="eager")
        self.encoder = model.encoder
        for _, norm in self.norms():
            norm.forward = types.MethodType(plain_norm, norm)
        self.eval().requires_grad_(False)

    def norms(self) -> list[tuple[str, torch.nn.Module]]:
        return [item for item in self.named_modules() if item[0].endswith("layer_norm")]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.encoder(input_ids=ids).last_hidden_state
        return hidden


def tokenize(sentence: str) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids: torch.Tensor = tokenizer(sentence, return_tensors="pt").input_ids
    return ids


def first_overflowing_norm(model: Encoder, ids: torch.Tensor) -> str:
    """From an fp32 run with plain hooks: the first norm whose squares would not fit in fp16."""
    found: list[str] = []

    def look(path: str, hidden: torch.Tensor) -> None:
        if hidden.pow(2).max() > torch.finfo(torch.float16).max:
            found.append(path)

    hooks = [
        norm.register_forward_pre_hook(lambda _, args, path=path: look(path, args[0]))
        for path, norm in model.norms()
    ]
    model(ids)
    for hook in hooks:
        hook.remove()
    return found[0]


def watched(model: Encoder, ids: torch.Tensor) -> halfwatch.Report:
    with halfwatch.watch(model) as watch:
        output = model(ids)
    zeros = halfwatch.stats(output).zeros
    print(f"In {output.dtype}, {zeros} of {output.numel()} outputs are zero.\n\n{watch.report}")
    return watch.report


def main(picture: Path) -> bool:
    model, ids = Encoder(), tokenize(SENTENCE)
    module = first_overflowing_norm(model, ids)
    wide = watched(model, ids)
    narrow = watched(model.half(), ids)
    narrow.save(picture)
    first = narrow.first
    confirmed = first is not None and (first.op, first.scope) == ("aten::pow", module)
    print(f"In an fp32 run without halfwatch, the first square past 65504 is in {module}: ", end="")
    print("the same place." if confirmed else "NOT the same place.")
    print(f"The picture: {picture}")
    return confirmed and wide.ok


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
