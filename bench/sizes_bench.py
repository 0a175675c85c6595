"""Healthy work at real sizes, beside two other checkers, on one thread.

Usage: python sizes_bench.py [part of a row's name]
"""

import concurrent.futures
import functools
import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers.debug_utils import DebugUnderflowOverflow

import halfwatch
from same_statistics import SameStatistics
from timing import side_by_side
from training import adamw_step
from wide_kernels import through_fp32

Work = tuple[torch.nn.Module | None, Callable[[], object]]
GPT2 = "distilbert/distilgpt2"
TEXT = (
    "The harbour master wrote down each boat that came in before the storm, with the name of its"
    " owner and the weight of its catch. By evening the list filled three pages, and two boats were"
    " still missing. "
)


def tokens(count: int, name: str = GPT2) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(TEXT * 40, return_tensors="pt").input_ids[:, :count]


def inference(model: Any, given: torch.Tensor) -> Work:
    model.eval().half()
    return model, torch.no_grad()(lambda: model(given)[0])


def resnet() -> Work:
    picture = F.interpolate(torch.randn(1, 3, 14, 14), 224, mode="bicubic").half()
    name = "microsoft/resnet-50"
    return inference(transformers.AutoModelForImageClassification.from_pretrained(name), picture)


def experts() -> Work:
    config = transformers.OlmoeConfig(
        vocab_size=8000,
        hidden_size=512,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=8,
        num_experts=32,
        num_experts_per_tok=4,
        eos_token_id=2,
    )
    model: Any = transformers.OlmoeForCausalLM
    return inference(model(config), torch.randint(8000, (1, 256)))


def eager_attention() -> Work:
    model = transformers.AutoModel.from_pretrained(GPT2, attn_implementation="eager")
    return inference(model, tokens(1024))


def llama() -> Work:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    return inference(model, tokens(512, name))


def sampler() -> Work:
    logits = (torch.randn(16, 128_256) * 3).half()

    def sample() -> torch.Tensor:
        weights, order = (logits / 0.7).softmax(-1).sort(-1, descending=True)
        weights[weights.cumsum(-1) - weights > 0.9] = 0
        drawn = torch.multinomial((weights / weights.sum(-1, keepdim=True)).float(), 1)
        return order.gather(-1, drawn)

    return None, sample


def backward() -> Work:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    weights, ids = list(model.eval().half().parameters()), tokens(64)
    return model, lambda: torch.autograd.grad(model(ids, labels=ids).loss * 16384, weights)


def training(dtype: torch.dtype) -> Work:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    ids = tokens(64)
    return model, adamw_step(model, dtype, 2e-5, lambda: model(ids, labels=ids).loss)


def overflows() -> Work:
    x = torch.full((1000, 4000), 300, dtype=torch.float16)
    return None, lambda: (x * x).tanh()


ROWS: dict[str, Callable[[], Work]] = {
    "ResNet-50, pretrained": resnet,
    "A mixture of 32 experts, 256 tokens": experts,
    "distilgpt2 with eager attention, 1,024 tokens": eager_attention,
    "SmolLM2-135M with eager attention, 512 tokens": llama,
    "A top-p sampler, 16 x 128,256": sampler,
    "distilgpt2, backward in fp16, 64 tokens": backward,
    "distilgpt2, an AdamW step under fp16 autocast": functools.partial(training, torch.float16),
    "The same under bf16 autocast": functools.partial(training, torch.bfloat16),
    "`(x * x).tanh()`, 4 million overflows": overflows,
}


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def debug_hooks(model: torch.nn.Module | None, work: Callable[[], object], plain: float) -> str:
    """Its hooks stay on the model, so it comes last."""
    if model is None:
        return "no modules"
    DebugUnderflowOverflow(model)
    try:
        return f"{side_by_side([work], rounds=3)[0] / plain:.2f}"
    except ValueError:
        return "stops at a harmless Inf"


def measure(name: str) -> str:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with through_fp32():
        model, work = ROWS[name]()

        def watched() -> None:
            report = halfwatch.run(work, model)[1]
            assert report.ok, report

        side_by_side([work], rounds=2)
        before = peak_mib()
        plain, (ratio,) = side_by_side([work, watched], rounds=5)
        added = peak_mib() - before
        (mode,) = side_by_side([work, lambda: under_mode(work)], rounds=2)[1]
        hooks = debug_hooks(model, work, plain)
    return f"| {name} | {plain * 1e3:.0f} ms | {ratio:.2f} | {added} MiB | {mode:.2f} | {hooks} |"


def under_mode(work: Callable[[], object]) -> None:
    with SameStatistics():
        work()


def main(wanted: str = "") -> None:
    print(
        "| Work | Unwatched | halfwatch | Its memory | Dispatch mode | `DebugUnderflowOverflow` |"
    )
    print("|---" * 6 + "|")
    for name in (name for name in ROWS if wanted in name):
        # Each has a process of its own, whose peak memory is its alone.
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            print(pool.submit(measure, name).result(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
