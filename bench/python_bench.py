"""halfwatch from Python beside two other checkers, on the stock t5-small encoder, one thread."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.debug_utils import DebugUnderflowOverflow

import halfwatch
from same_statistics import SameStatistics
from timing import side_by_side

ROUNDS = {16: 100, 128: 12}  # by the number of tokens


def load(dtype: torch.dtype) -> Any:
    return transformers.T5EncoderModel.from_pretrained("google-t5/t5-small", dtype=dtype)


def measure(dtype: torch.dtype, tokens: int) -> str:
    model, hooked = load(dtype), load(dtype)
    hooked.load_state_dict(model.state_dict(), assign=True)  # the same weights in the same cache
    DebugUnderflowOverflow(hooked)
    ids = torch.randint(32000, (1, tokens), generator=torch.Generator().manual_seed(0))

    def under(guard: Callable[[], Any]) -> Callable[[], None]:
        def call() -> None:
            with guard():
                model(ids)

        return call

    # In pairs, since each checker leaves the caches cold for whatever runs next.
    unwatched = under(contextlib.nullcontext)
    plain, ratios = side_by_side([unwatched, under(lambda: halfwatch.watch(model))], ROUNDS[tokens])
    for other in (under(SameStatistics), lambda: hooked(ids)):
        ratios += side_by_side([unwatched, other], rounds=6)[1]
    cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
    return f"| {str(dtype)[6:]} | {tokens} | {plain * 1e3:.0f} ms | {cells} |"


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print("| dtype | Tokens | Unwatched | halfwatch | Dispatch mode | `DebugUnderflowOverflow` |")
    print("|---" * 6 + "|")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for tokens in (16, 128):
            print(measure(dtype, tokens), flush=True)


if __name__ == "__main__":
    main()
