"""Rescales T5 models and a VAE decoder from two inputs, and scores them on twenty others.

    python rescaling.py <folder> [t5-small flan-t5-small flan-t5-base decoder vae growth]

Prints the tables of docs/limits.md. Fails if an encoder is more than 0.5% from fp32, or another
model 1%, or if anything but positions stays in fp32.
"""

import copy
import logging
import sys
import time
import warnings
from pathlib import Path

import diffusers
import numpy
import onnx.reference
import torch
import transformers

import halfwatch
import onnx
from repairs import Encoder, kept_in_fp32, percent, row
from scales_alone import only_positions
from sentences import OTHERS, SAMPLES

FLAN = "google/flan-t5-small"


def token_ids(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [tokenizer(text, return_tensors="pt").input_ids for text in (*SAMPLES, *OTHERS)]


def encoder(name):
    tokens = torch.export.Dim("tokens", max=2048)
    return Encoder(name), [(ids,) for ids in token_ids(name)], ({1: tokens},)


class DecoderStep(torch.nn.Module):
    """Takes the keys and values of the tokens so far, and returns them with one more."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token, encoded, keys, values):
        own = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(keys, values, strict=True)):
            own.update(key, value, layer)
        cache = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        logits = self.model(
            decoder_input_ids=token, encoder_outputs=(encoded,), past_key_values=cache
        ).logits
        return logits, *stacked(own)


def stacked(cache):
    return (torch.stack([getattr(x, part) for x in cache.layers]) for part in ("keys", "values"))


def decoder():
    model = transformers.T5ForConditionalGeneration.from_pretrained(FLAN)
    model.eval().requires_grad_(False)
    calls = []
    for number, ids in enumerate(token_ids(FLAN)):
        length = 3 + number % 5
        said = model.generate(ids, min_new_tokens=length, max_new_tokens=length)
        before = model(input_ids=ids, decoder_input_ids=said[:, :-1])
        cache = stacked(before.past_key_values.self_attention_cache)
        calls.append((said[:, -1:].clone(), before.encoder_last_hidden_state, *cache))
    source, past = (torch.export.Dim(name, max=512) for name in ("source", "past"))
    return DecoderStep(model).eval(), calls, (None, {1: source}, {3: past}, {3: past})


def vae():
    torch.manual_seed(0)
    model = diffusers.AutoencoderKL(
        block_out_channels=(32, 64),
        norm_num_groups=8,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    ).decoder
    model.eval().requires_grad_(False)
    model.up_blocks[0].resnets[1].conv2.weight *= 3000
    model.up_blocks[0].upsamplers[0].conv.weight *= 300
    calls = [(torch.randn(1, 4, 8, 8),) for _ in range(22)]
    narrow = torch.func.functional_call(
        model, {name: x.half() for name, x in model.state_dict().items()}, calls[0][0].half()
    )
    assert narrow.isnan().any(), "plain fp16 is not broken"
    return model, calls, None


def error(model, calls, run):
    """Of the output and the input that are furthest off."""
    errors = []
    for call in calls:
        truths, outputs = (
            x if isinstance(x, tuple | list) else [x] for x in (model(*call), run(call))
        )
        for output, truth in zip(outputs, truths, strict=True):
            errors.append(torch.dist(torch.as_tensor(output).float(), truth) / truth.norm())
    return torch.stack(errors).max().item()


def as_exported(path):
    module = torch.export.load(path).module()
    return lambda call: module(*(x.half() if x.is_floating_point() else x for x in call))


def under_reference(path):
    evaluator = onnx.reference.ReferenceEvaluator(str(path))

    def run(call):
        with numpy.errstate(all="ignore"):
            return evaluator.run(
                None, dict(zip(evaluator.input_names, map(numpy.asarray, call), strict=True))
            )

    return run


def timed_repair(program, calls, rescale):
    start = time.perf_counter()
    return *halfwatch.repair(program, calls, rescale=rescale), time.perf_counter() - start


def side_by_side(name, folder, target, model, calls, shapes):
    samples, others = calls[:2], calls[2:]
    program = torch.export.export(model, samples[0], dynamic_shapes=shapes)
    torch.onnx.export(program, dynamo=True, verbose=False).save(folder / "model.onnx")
    for rescale in (False, True):
        fixed, plan, seconds = timed_repair(program, samples, rescale)
        torch.export.save(fixed, folder / "fixed.pt2")
        errors = [error(model, others, as_exported(folder / "fixed.pt2"))]
        fixed, of_onnx, _ = timed_repair(
            halfwatch.load_onnx(folder / "model.onnx"), samples, rescale
        )
        fixed.save(path := folder / "fixed.onnx")
        onnx.checker.check_model(path, full_check=True)
        errors.append(error(model, others, under_reference(path)))
        written = onnx.load(path)
        row(
            name,
            "rescaled" if rescale else "fp32 repair",
            *map(percent, errors),
            kept_in_fp32(written)[0],
            sum(node.op_type == "Cast" for node in written.graph.node),
            len(of_onnx.rescaling.multiplications) if rescale else "",
            f"{path.stat().st_size / 1e6:.1f} MB",
            f"{seconds:.1f} s",
        )
    assert all(one <= target for one in errors), errors
    for one in (plan, of_onnx):
        assert one.narrow_weights == 1 and only_positions(one), one


def growth():
    """flan-t5-small, and its blocks repeated until the graph is ten times as large."""
    model, calls, _ = encoder(FLAN)
    shapes = ({1: torch.export.Dim("tokens", max=256)},)  # at which the larger is run too
    first, *rest = model.encoder.block
    for count in (8, 92):
        model.encoder.block = torch.nn.ModuleList(
            [first, *(copy.deepcopy(rest[i % len(rest)]) for i in range(count - 1))]
        )
        program = torch.export.export(model, calls[0], dynamic_shapes=shapes)
        _, plan, seconds = timed_repair(program, calls[:2], rescale=True)
        row(f"{len(program.graph.nodes)} nodes", f"{seconds:.1f} s", f"{plan.passes} passes")


CASES = {
    "t5-small": (0.005, lambda: encoder("google-t5/t5-small")),
    "flan-t5-small": (0.005, lambda: encoder(FLAN)),
    "flan-t5-base": (0.005, lambda: encoder("google/flan-t5-base")),
    "decoder": (0.01, decoder),
    "vae": (0.01, vae),
}


def main(folder, *names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    Path(folder).mkdir(parents=True, exist_ok=True)
    row("Model", "Way", ".pt2", "ONNX", "Nodes in fp32", "Casts", "Multiplications", "File", "Time")
    for name in names or (*CASES, "growth"):
        if name == "growth":
            growth()
        else:
            target, make = CASES[name]
            side_by_side(name, Path(folder), target, *make())


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
