"""What people run, from Python, with module names and a new watch each time.

Usage: python workloads_bench.py [part of a row's name]
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import halfwatch
from timing import side_by_side
from training import adamw_step

Work = tuple[torch.nn.Module, Callable[[], object]]


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, 30000, shape, generator=torch.Generator().manual_seed(0))


def t5(dtype: torch.dtype) -> Work:
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small", dtype=dtype)
    ids = tokens(1, 16)
    return model, lambda: model(ids)


def op_bound_t5(dtype: torch.dtype) -> Work:
    config = transformers.T5Config(num_layers=6, d_model=64, d_ff=128, d_kv=16, num_heads=4)
    model: Any = transformers.T5EncoderModel(config)
    model.to(dtype).eval()
    ids = tokens(1, 8)
    return model, lambda: model(ids)


def decode(dtype: torch.dtype) -> Work:
    """A prompt of 16 tokens, and then 8 more from the KV cache."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype
    )
    ids = tokens(1, 16)
    return model, lambda: model.generate(
        ids, attention_mask=torch.ones_like(ids), min_new_tokens=9, max_new_tokens=9
    )


def padded_bert(dtype: torch.dtype) -> Work:
    """Four sequences of 8 to 32 tokens."""
    model = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased", dtype=dtype)
    mask = (torch.arange(32) < torch.tensor([[32], [24], [16], [8]])).long()
    ids = tokens(4, 32) * mask
    return model, lambda: model(ids, attention_mask=mask)


def training_step(dtype: torch.dtype) -> Work:
    """On two sequences of 16 tokens."""
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    ids, labels = tokens(2, 16), torch.tensor([0, 1])
    return model, adamw_step(model, dtype, 1e-6, lambda: model(ids, labels=labels).loss)


CORES = len(os.sched_getaffinity(0))
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The name, the work, its dtypes, threads and rounds.
ROWS: list[tuple[str, Callable[[torch.dtype], Work], tuple[torch.dtype, ...], int, int]] = [
    ("Op-bound T5 encoder", op_bound_t5, (torch.float16,), 1, 1000),
    ("Decode loop with a KV cache", decode, FLOATS, 1, 30),
    ("Padded batch through BERT", padded_bert, FLOATS, 1, 8),
    ("Training step under autocast", training_step, FLOATS[1:], 1, 6),
    (f"t5-small encoder on {CORES} cores", t5, FLOATS[:1], CORES, 100),
    (f"Padded batch on {CORES} cores", padded_bert, FLOATS[:1], CORES, 20),
]


def measure(model: torch.nn.Module, work: Callable[[], object], rounds: int) -> str:
    def watched() -> None:
        with halfwatch.watch(model):
            work()

    watched()
    plain, (ratio,) = side_by_side([work, watched], rounds)
    return f"{plain * 1e3:.3g} ms | {ratio:.3f}"


def main(wanted: str = "") -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    print("| Work | dtype | Unwatched | Watched |\n" + "|---" * 4 + "|")
    for name, make, dtypes, threads, rounds in ROWS:
        for dtype in dtypes if wanted in name else ():
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            print(f"| {name} | {str(dtype)[6:]} | {measure(*make(dtype), rounds)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
