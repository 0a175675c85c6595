"""Each change that a fix line names is made to its case, which must then be right."""

import contextlib
import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

import halfwatch
from cases import CASES
from field_cases import FIELD
from neighbours import NEIGHBOURS
from verdicts import H, full

FAULTY = [case for case in CASES + FIELD + NEIGHBOURS if case.kind not in (None, "precision_loss")]
NUMBER = r"(-?\d[\d.e+-]*)"
NAMES_A_CHANGE = r"fp32|use bf16|as bf16|\d works|the loss|the constant|replace|convert '"


class Rewrite(TorchFunctionMode):
    """Passes each call through `change(function, args, kwargs)`, as an edit of the source would."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.change(function, args, kwargs or {})


def with_arguments(change, op=None):
    def call(function, args, kwargs):
        if op in (None, function.__name__):
            args, kwargs = tree_map(change, (args, kwargs))
        return function(*args, **kwargs)

    return Rewrite(call)


def with_number(old, new):
    return with_arguments(
        lambda x: new if isinstance(x, float) and math.isclose(x, old, rel_tol=1e-6) else x
    )


def with_mask(value):
    def change(x):
        if isinstance(x, torch.Tensor) and x.is_floating_point() and (x < 3 * value).any():
            return x.clamp_min(value)
        return max(x, value) if isinstance(x, float) else x

    return with_arguments(change)


def with_operand_up_to(limit, op):
    return with_arguments(lambda x: x.clamp(max=limit) if isinstance(x, torch.Tensor) else x, op)


def with_tensors_in(dtype, op):
    return with_arguments(
        lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, op
    )


def with_loss_scale(factor):
    grad = torch.autograd.grad
    return mock.patch(
        "torch.autograd.grad",
        lambda loss, *args: [g.float() / factor for g in grad(loss * factor, *args)],
    )


def in_fp32(report, last):
    """Widens each op from the origin up to the last one of that name."""
    later = [op.op for op in report.ops if op.index >= report.first.index]
    later += [hop.op for hop in report.first.trail if not hop.outputs]  # those that give integers
    stretch = later[: len(later) - later[::-1].index(f"aten::{last}")] if last else later[:1]
    return halfwatch.apply(halfwatch.Plan([halfwatch.Plan.Entry("*", op) for op in set(stretch)]))


def changes(report):
    """Yields (a name, a context to run the case in, its dtype) for each change in the line."""
    line, op = report.first.remedy, report.first.op.removeprefix("aten::")
    if found := re.search(r"compute \w+(?: \.\. (\w+))? in fp32", line):
        yield "fp32", in_fp32(report, found[1]), None
    if re.search("operands (of .* to|in) fp32", line):
        yield "fp32", with_tensors_in(torch.float32, op), None
    if re.match("convert '.*' to fp16", line):
        yield "fp16", with_tensors_in(H, op), None
    if re.search("use bf16|as bf16", line):
        yield "bf16", contextlib.nullcontext(), torch.bfloat16
    if found := re.search(f"(?:the constant|replace) {NUMBER} (?:to|with) {NUMBER}", line):
        yield "constant", with_number(float(found[1]), float(found[2])), None
    if found := re.search(f": {NUMBER} works", line):
        yield "mask", with_mask(float(found[1])), None
    if found := re.search(f"up to {NUMBER} works", line):
        yield "limit", with_operand_up_to(float(found[1]), op), None
    if found := re.search(f"scale the loss (up|down) by {NUMBER}", line):
        yield "loss", with_loss_scale(float(found[2]) ** (1 if found[1] == "up" else -1)), None


def report_of(fn):
    try:
        return halfwatch.run(fn)[1]
    except RuntimeError:
        return halfwatch.last_report()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case.name)
def test_the_fix_line_mends_its_case(case):
    broken = report_of(case.build())
    named = list(changes(broken))
    assert bool(named) == bool(re.search(NAMES_A_CHANGE, broken.first.remedy)), broken.first.remedy
    for name, context, narrow in named:
        build = {"narrow": narrow} if narrow else {}
        run = case.build(**build)
        with context:
            got, report = halfwatch.run(run)
        assert report.ok, f"{name}: {report}"
        want = case.build(wide=True, **build)()
        # Where float64 has a masked row of NaN, any finite row is better.
        known = want.isfinite()
        assert got.isfinite().all(), name
        if name != "mask":
            assert (got.double() - want)[known].abs().max() <= 0.05 * want[known].abs().max(), name


def test_a_format_that_fails_too_is_not_offered():
    torch.manual_seed(0)
    a, b = (torch.randn(2, 3, 8) * 4).half()
    for fn in (
        lambda: F.pairwise_distance(a, b, p=64),
        lambda: (full(200).exp() + 1).log(),
        lambda: full(-200).exp().log(),
    ):
        assert not re.search("fp32|bf16", report_of(fn).first.remedy)


def test_bf16_is_not_offered_where_it_is_too_coarse():
    q, k = full(32, 1, 64), torch.tensor([[-31.9375] * 64, [-32] * 64], dtype=H)
    assert (
        report_of(lambda: (q @ k.T / 128).softmax(-1)).first.remedy
        == "compute matmul .. div in fp32; or keep fp16 with halfwatch repair --rescale"
    )


def test_a_loss_scale_is_not_offered_for_a_forward_value():
    y, x = torch.tensor([[0.5, -1, 1e-4, 2], [1, 0.25, 1.2e-4, -1]], dtype=H)
    y.requires_grad_()
    assert (
        "loss"
        not in report_of(lambda: torch.autograd.grad(torch.atan2(y, x).sum(), y)).first.remedy
    )


def test_a_larger_constant_is_not_offered_where_it_changes_the_result():
    p = torch.tensor([0, 0.5], dtype=H)
    assert report_of(lambda: (p + 1e-10).log()).first.remedy == "compute add .. log in fp32"


def test_a_mask_value_is_one_that_fits_the_op():
    scores, hidden = full(0.01), torch.ones(4, 8, dtype=torch.bool)
    line = report_of(lambda: (scores.masked_fill(hidden, -1e4) * 50).softmax(-1)).first.remedy
    assert line.endswith(": -1000 works")
