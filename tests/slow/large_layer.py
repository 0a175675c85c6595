"""A Llama layer at the width of a 7B model, with 4,096 tokens, in fp16.

Usage: python large_layer.py [eager | sdpa] [TOKENS] [WIDTH]

The healthy layer must be ok, forward and backward, and each planted fault must be named.
"""

import resource
import sys
import time
from pathlib import Path

import torch
import transformers

import halfwatch

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from wide_kernels import through_fp32


def model_of(attention, tokens, width):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=width * 11008 // 4096,
        num_hidden_layers=1,
        num_attention_heads=width // 128,
        max_position_embeddings=tokens,
        attn_implementation=attention,
    )
    return transformers.LlamaForCausalLM(config).half().eval(), torch.randint(256, (1, tokens))


def reports(attention, tokens, width):
    """Yields what was run, the op and module to blame, and the report."""
    model, ids = model_of(attention, tokens, width)

    def forward():
        with torch.no_grad():
            return model(ids, use_cache=False).logits

    def backward(scale):
        loss = model(ids, labels=ids, use_cache=False).loss * scale
        return torch.autograd.grad(loss, list(model.parameters()))

    yield "forward", None, halfwatch.run(forward, model)[1]
    yield "backward", None, halfwatch.run(lambda: backward(4 * tokens), model)[1]
    mlp = model.model.layers[0].mlp
    for projection in (mlp.gate_proj, mlp.up_proj):
        projection.weight.data[7] *= 400 * (4096 / width) ** 0.5
    blamed = ("aten::mul", "model.layers.0.mlp")
    yield "forward with a loud channel", blamed, halfwatch.run(forward, model)[1]
    yield "backward with it", blamed, halfwatch.run(lambda: backward(4 * tokens), model)[1]


def is_right(blamed, report):
    return (
        report.ok
        if blamed is None
        else report.first and (report.first.op, report.first.scope) == blamed
    )


def main(attention="", tokens=4096, width=4096):
    wrong = 0
    with through_fp32():
        for kind in [attention] if attention else ["eager", "sdpa"]:
            start = time.perf_counter()
            for name, blamed, report in reports(kind, int(tokens), int(width)):
                seconds, start = time.perf_counter() - start, time.perf_counter()
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
                said = "right" if is_right(blamed, report) else f"WRONG\n{report}"
                print(f"{kind}, {name}: {seconds:.0f} s, peak {peak} MiB, {said}", flush=True)
                wrong += not is_right(blamed, report)
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
