"""Prints halfwatch's verdicts on pretrained models beside the truth from fp32 runs.

Usage: python table.py [part of a model's name]
Exits with 1 if any verdict is wrong.
"""

import contextlib
import math
import random
import sys
import warnings

import torch

import halfwatch
from pretrained import MODELS

AGREES = {torch.float16: 0.01, torch.bfloat16: 0.05}  # relative L2 distance from fp32
LIMIT = torch.finfo(torch.float16).max
LAYERS = {"Linear": "aten::linear", "Conv1D": "aten::addmm", "Conv2d": "aten::conv2d"}
PLANTS_OF_EACH_KIND = 3
MODES = {
    "fp16": (torch.float16, None),
    "bf16": (torch.bfloat16, None),
    "autocast fp16": (torch.float32, torch.float16),
    "autocast bf16": (torch.float32, torch.bfloat16),
}


def peaks(loaded):
    """The largest output of each module's last call, in the order they finish, by plain hooks.

    Of generate's first call, only one position reaches the result.
    """
    found = {}

    def look(path, output):
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            found[path] = output.abs().max().item()

    with contextlib.ExitStack() as hooks:
        for path, module in loaded.model.named_modules():
            hooks.enter_context(
                module.register_forward_hook(lambda _m, _i, out, p=path: look(p, out))
            )
        return loaded.run(), found


def judge(loaded, autocast, truth, fp32_peaks):
    """One cell of the table, and whether the verdict is right."""
    with torch.autocast("cpu", autocast or torch.bfloat16, enabled=autocast is not None):
        output, report = halfwatch.run(loaded.run, loaded.model)
    error = ((output.double() - truth).norm() / truth.norm()).item()
    distance = f"{error:.1%}" if math.isfinite(error) else "NaN"
    narrow = autocast or loaded.model.dtype
    if error <= AGREES[narrow]:
        return f"{'ok' if report.ok else 'not ok'} {distance}", report.ok
    if report.ok:
        fp16 = narrow == torch.float16
        in_range = math.isfinite(error) and (not fp16 or max(fp32_peaks.values()) < LIMIT)
        return f"ok {distance}, rounding only", in_range
    if not report.first:
        return "unobserved", False
    first = report.first
    too_large = next((path for path, peak in fp32_peaks.items() if peak > LIMIT), None)
    return f"{first.kind} {distance} in `{first.op}` at `{first.scope}`", first.scope == too_large


@contextlib.contextmanager
def changed(weight, change):
    original = weight.clone()
    change(weight)
    yield
    weight.copy_(original)


def planted_faults(loaded, fp32_peaks, seed):
    """Yields each fault as a context, with the kind, op and module that it must be blamed on."""
    modules = dict(loaded.model.named_modules())
    shared = [id(weight) for _, weight in loaded.model.named_parameters(remove_duplicate=False)]
    layers = [
        path
        for path in fp32_peaks
        if type(modules[path]).__name__ in LAYERS
        and modules[path].weight.dtype == torch.float16
        and shared.count(id(modules[path].weight)) == 1
        and "pooler" not in path
    ]
    scales = {path: 8 * LIMIT / fp32_peaks[path] for path in layers}
    scalable = [p for p in layers if scales[p] * modules[p].weight.abs().max().item() < LIMIT]
    pick = random.Random(seed)
    for _ in range(PLANTS_OF_EACH_KIND):
        path = pick.choice(scalable)
        op = LAYERS[type(modules[path]).__name__]
        yield (
            changed(modules[path].weight, lambda w, p=path: w.mul_(scales[p])),
            ("overflow", op, path),
        )

        path = pick.choice(layers)
        op = LAYERS[type(modules[path]).__name__]
        spot = tuple(pick.randrange(size) for size in modules[path].weight.shape)
        yield (
            changed(modules[path].weight, lambda w, s=spot: w[s].fill_(math.nan)),
            ("bad_input", op, path),
        )

        # Scaled down and up again, which changes nothing in fp32.
        path = pick.choice(layers)
        hook = modules[path].register_forward_hook(
            lambda _m, _i, out: out * 1e-12 * 1e4 * 1e4 * 1e4
        )
        yield hook, ("underflow", "aten::mul", path)


def plant(loaded, fp32_peaks, seed):
    right = 0
    for fault, expected in planted_faults(loaded, fp32_peaks, seed):
        with fault:
            report = halfwatch.run(loaded.run, loaded.model)[1]
        found = [(finding.kind, finding.op, finding.scope) for finding in report.findings]
        if found[:1] == [expected]:
            right += 1
        else:
            print(f"planted {expected}, got {report}", file=sys.stderr)
    return f"{right} of {3 * PLANTS_OF_EACH_KIND}", right == 3 * PLANTS_OF_EACH_KIND


def row(name, load, attention):
    reference = load(torch.float32, attention)
    if reference is None:
        return []
    truth, fp32_peaks = peaks(reference)
    cells, planted = [], ("n/a", True)
    for mode, (dtype, autocast) in MODES.items():
        loaded = reference if autocast else load(dtype, attention)
        cells.append(judge(loaded, autocast, truth.double(), fp32_peaks))
        if mode == "fp16" and cells[0][0].startswith("ok"):
            planted = plant(loaded, fp32_peaks, f"{name} {attention}")
    cells.append(planted)
    texts = [text if right else f"**wrong:** {text}" for text, right in cells]
    print(f"| {name} | {attention} | {' | '.join(texts)} |", flush=True)
    return [right for _, right in cells]


def main(only=""):
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    print(f"| Model | Attention | {' | '.join(MODES)} | Planted faults named |")
    print("|---" * (len(MODES) + 3) + "|")
    results = [
        right
        for name, load in MODELS.items()
        for attention in ("eager", "sdpa")
        if only in name
        for right in row(name, load, attention)
    ]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
