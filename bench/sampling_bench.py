"""What a monitor costs a healthy server, and a trainer's callback a healthy fine-tune."""

import statistics
import tempfile
import time
from typing import Any

import torch
import transformers

import halfwatch
from halfwatch.integrations.transformers import HalfwatchCallback
from timing import side_by_side

SAMPLE_EVERY, EVERY = 100, 20


def monitor_ratio(dtype: torch.dtype) -> float:
    """Request by request, since blocks of 100 would differ by more than a monitor costs."""
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small", dtype=dtype)
    ids = torch.randint(32000, (1, 16), generator=torch.Generator().manual_seed(0))
    request = torch.no_grad()(lambda: model(ids))
    scanning, watching = halfwatch.Monitor(model, sample_every=10**9), halfwatch.Monitor(model)
    _, (scanned, watched) = side_by_side(
        [request, lambda: scanning.run("", request), lambda: watching.run("", request)], rounds=300
    )
    assert scanning.report.ok and watching.report.ok
    return scanned + (watched - scanned) / SAMPLE_EVERY


def callback_ratio(bf16: bool, periods: int = 6) -> float:
    """In one run, whose unwatched steps have the callback in turn and do not."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    texts = torch.randint(50000, (64, 32), generator=torch.Generator().manual_seed(0))
    seconds: dict[str, list[float]] = {"plain": [], "passed over": [], "watched": []}

    class Timed(HalfwatchCallback):
        def on_step_begin(self, args: Any, state: Any, *rest: Any, **named: Any) -> None:
            step, self.start = state.global_step, time.perf_counter()
            self.kind = "plain" if step % 2 else "passed over" if step % EVERY else "watched"
            if self.kind != "plain":
                super().on_step_begin(args, state, *rest, **named)

        def on_step_end(self, *args: Any, **named: Any) -> None:
            super().on_step_end(*args, **named)
            seconds[self.kind].append(time.perf_counter() - self.start)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=periods * EVERY + 1,
            per_device_train_batch_size=2,
            bf16=bf16,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in texts]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.add_callback(callback := Timed(EVERY))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    assert callback.report.ok, callback.report
    plain, passed_over, watched = (statistics.median(some[1:]) for some in seconds.values())
    return ((EVERY - 1) * passed_over + watched) / EVERY / plain


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        print(f"t5-small, {dtype}, one request in {SAMPLE_EVERY}: {monitor_ratio(dtype):.3f}x")
    for name in ("fp32", "bf16"):
        print(f"distilgpt2, {name}, one step in {EVERY}: {callback_ratio(name == 'bf16'):.3f}x")


if __name__ == "__main__":
    main()
