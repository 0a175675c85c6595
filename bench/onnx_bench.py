"""A watched run of MiniLM's ONNX file beside ONNX Runtime, and the memory that it takes."""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import halfwatch

TOKENS, ROUNDS = 128, 30


def inputs() -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 30000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def median_seconds(call: Callable[[], object]) -> float:
    """Each runtime's rounds are together, since its idle threads spin for a while."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_memory(path: Path) -> None:
    """In a new process, whose peak so far is that of importing torch."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = halfwatch.load_onnx(path)
    assert halfwatch.run(lambda: model(**inputs()), model)[1].ok
    added = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    print(f"peak memory: {added / 1e6:.0f} MB, {added / path.stat().st_size:.2f}x the file")


def main() -> None:
    import huggingface_hub
    import onnxruntime

    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    subprocess.run([sys.executable, __file__, path], check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    model, given = halfwatch.load_onnx(path), inputs()
    feeds = {name: tensor.numpy() for name, tensor in given.items()}
    plain = median_seconds(lambda: session.run(None, feeds))
    watched = median_seconds(lambda: halfwatch.run(lambda: model(**given), model))
    print(
        f"ONNX Runtime {1e3 * plain:.1f} ms, watched {1e3 * watched:.1f} ms: {watched / plain:.2f}x"
    )


if __name__ == "__main__":
    print_memory(Path(sys.argv[1])) if sys.argv[1:] else main()
