"""Plants range faults around every op of PyTorch's op database, and holds verdicts to float64.

    python planted.py [--seed N] [--samples N] [--show N] [OP ...]

Each program returns one element that float64 shows to be wrong through range, so "ok" is a miss.

    flush       some elements of an operand are flushed on their way to the op
    overflow    some become Inf on their way
    own_small   the operands are small: the op gives zero, Inf or NaN, and float64 does not
    own_large   the same with large operands
    beside_inf  own_large, while another element of the operand has overflowed harmlessly
    beside_zero own_small, while another element of the operand is exactly zero

If the op reads a planted flush or overflow and its output does not change, the program returns all
of that output, and any verdict but "ok" is a false alarm.
"""

import argparse
import collections
import itertools
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import halfwatch

H, D = torch.float16, torch.float64
# These return garbage, are given or test for NaN and Inf on purpose,
# or jump at the least change of an operand.
SKIPPED = (
    "empty",
    "resize",
    "as_strided",
    "sparse",
    "jiterator",
    "masked.arg",
    "isnan",
    "isinf",
    "isposinf",
    "isneginf",
    "isfinite",
    "nansum",
    "_backward",
    "mod",
    "remainder",
    "histc",
    "multinomial",
)


def is_operand(x):
    return (
        isinstance(x, torch.Tensor) and x.dtype == H and x.layout == torch.strided and x.numel() > 1
    )


class Call:
    """One sample of an op, as a function of one of its operands."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.operands = [i for i, x in enumerate(self.leaves) if is_operand(x)]

    def __call__(self, place, operand):
        def convert(x):
            if x is H:
                return operand.dtype
            return (
                x.to(operand.dtype, copy=True)
                if isinstance(x, torch.Tensor) and x.dtype == H
                else x
            )

        leaves = [operand if i == place else convert(x) for i, x in enumerate(self.leaves)]
        first, args, kwargs = tree_unflatten(leaves, self.spec)
        torch.manual_seed(0)
        outputs = tree_leaves(self.op.op(first, *args, **kwargs))
        self.outputs = len(outputs)
        return torch.view_as_real(outputs[0]) if outputs[0].is_complex() else outputs[0]


def flat(output):
    return output.reshape(-1).to(D, copy=True)


def far(actual, true):
    return true.isfinite() & ~(
        (actual - true).abs() <= 0.3 * torch.maximum(true.abs(), actual.nan_to_num(0, 0, 0).abs())
    )


def near(a, b):
    return torch.isclose(a, b, rtol=0.03, atol=0, equal_nan=True)


def plants(x, rng):
    """Yields (name, a, b): the operand is a * b, with both factors in fp16."""
    chosen = torch.tensor([rng.random() < 0.4 for _ in range(x.numel())]).view(x.shape)
    one, other = torch.ones_like(x), rng.randrange(x.numel())
    sign = torch.where(x < 0, -one, one)
    yield "flush", torch.where(chosen, sign * 1e-4, x), torch.where(chosen, 1.5e-4, one)
    yield (
        "flush",
        torch.where(chosen, sign * 1e-4, x * 1e-2),
        torch.where(chosen, 1.5e-4, one * 1e-2),
    )
    yield "overflow", torch.where(chosen, sign * 300, x), torch.where(chosen, 300, one)
    for name, beside, factor, (a, b) in (
        ("own_small", "beside_zero", rng.choice([1e-5, 1e-4, 1e-3]), (0, 1)),
        ("own_large", "beside_inf", rng.choice([3, 40, 300, 6000]), (300, 300)),
    ):
        scale = torch.where(chosen | (rng.random() < 0.5), factor, one)
        yield name, x, scale
        left, right = x.contiguous().clone(), scale.contiguous().clone()
        left.view(-1)[other], right.view(-1)[other] = a, b
        yield beside, left, right


def trial(call, place, name, a, b, rng):
    """Returns (expected, ok, text), or None if the plant shows nothing."""
    actual, true = flat(call(place, a * b)), flat(call(place, a.to(D) * b.to(D)))
    given = flat(call(place, (a * b).to(D)))  # the exact op on the operand that it really got
    if actual.shape != true.shape or actual.shape != given.shape or not actual.numel():
        return None
    if name in ("flush", "overflow"):
        if true.isfinite().all() and torch.equal(given, true) and near(actual, true).all():
            if call.outputs > 1 or torch.equal(
                true, flat(call(place, (a.to(D) * b.to(D)).flip(-1) * -0.7 + 0.3))
            ):
                return None  # nothing reads the planted values, so they count as a result
            report = halfwatch.run(lambda: call(place, a * b))[1]
            return "healthy", report.ok, str(report)
        wrong = far(actual, true) & far(given, true) & near(actual, given)
        wrong &= (actual == 0) | ~(
            (actual - true).abs() < 0.1 * true.nan_to_num(0, 0, 0).abs().max()
        )
    else:
        wrong = far(actual, true) & near(given, true) & ((actual == 0) | ~actual.isfinite())
        if name in (
            "own_small",
            "beside_zero",
        ):  # a zero that fits is cancellation, unless far from it
            wrong &= (actual != 0) | (true.abs() < 2.9e-8)
        else:
            wrong &= (
                (actual != 0)
                | (true.abs() < 2.9e-8)
                | (true.abs() > 0.1 * true.nan_to_num(0, 0, 0).abs().max())
            )
        # It must not be float64's own noise.
        wrong &= near(true, flat(call(place, a.to(D) * b.to(D) * (1 + 1e-7))))
    wrong &= torch.maximum(true.abs(), actual.abs().nan_to_num(1, 1, 1)) > 1e-10
    if not wrong.any():
        return None
    at = rng.choice(wrong.nonzero().flatten().tolist())
    gain = 1 / max(abs(float(true[at])), abs(float(actual[at].nan_to_num(0, 0, 0))), 1e-12)
    report = halfwatch.run(lambda: call(place, a * b).reshape(-1)[at : at + 1].float() * gain)[1]
    return "broken", report.ok, f"{float(actual[at]):.4g} for {float(true[at]):.4g}; {report}"


def survey(seed, samples, only=()):
    """Returns the counts by (plant, expected, right), and a text for each wrong verdict."""
    counts, wrong = collections.Counter(), []
    for op in op_db:
        if (only and op.name not in only) or (
            op.name != "mode" and any(word in op.name for word in SKIPPED)
        ):
            continue
        if not {H, D} <= op.supported_dtypes("cpu"):
            continue
        rng = random.Random(f"{seed}/{op.name}/{op.variant_test_name}")
        torch.manual_seed(seed)
        calls = [Call(op, s) for s in itertools.islice(op.sample_inputs("cpu", H), 40)]
        calls = [
            c for c in calls if c.operands and max(c.leaves[i].numel() for i in c.operands) <= 5000
        ]
        for call in rng.sample(calls, min(samples, len(calls))):
            place = rng.choice(call.operands)
            for name, a, b in plants(call.leaves[place], rng):
                try:
                    found = trial(call, place, name, a, b, rng)
                except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):
                    continue  # the op refuses these values, or returns no real tensor
                if found:
                    expected, ok, text = found
                    right = ok == (expected == "healthy")
                    counts[name, expected, right] += 1
                    if not right:
                        wrong.append((expected, name, op.name, text))
    return counts, wrong


def main(seed=1, samples=4, show=0, ops=()):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts, wrong = survey(seed, samples, ops)
    for expected, name, op, text in wrong[:show]:
        print(f"{'miss' if expected == 'broken' else 'false alarm'}: {op}, {name}: {text}")
    for name, expected in sorted({key[:2] for key in counts}):
        bad = sorted({op for e, n, op, _ in wrong if (n, e) == (name, expected)})
        total = counts[name, expected, True] + counts[name, expected, False]
        print(f"{name}, {expected}: {counts[name, expected, False]} wrong of {total}", *bad)
    (misses, broken), (alarms, healthy) = (
        (sum(e == side for e, *_ in wrong), sum(n for key, n in counts.items() if key[1] == side))
        for side in ("broken", "healthy")
    )
    print(f"{misses} misses in {broken}, {alarms} false alarms in {healthy}")
    return misses, broken, alarms, healthy


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument(
        "--show", type=int, default=0, help="print this many wrong verdicts in full"
    )
    parser.add_argument("ops", nargs="*")
    misses, broken, alarms, healthy = main(**vars(parser.parse_args()))
    sys.exit(1 if misses > 0.001 * broken or alarms > 0.005 * healthy else 0)
