"""Plans, forecasts and compare, beyond the labelled cases."""

import pytest
import torch

import halfwatch
from models import Norm, Stack, big


def test_a_plan_carries_an_overflow_into_an_integer_result():
    a, b = torch.full((1, 64), 40.0).half(), torch.tensor([40.0, 41]).expand(64, 2).half()
    plan = halfwatch.find_plan(lambda: (a @ b).argmax(-1))
    assert plan.verified, plan
    with halfwatch.apply(plan):
        assert (a @ b).argmax(-1).item() == 1


def test_a_forecast_follows_guards_and_markers():
    logits = torch.tensor([[12.0, 11, -10, 8]])

    def entropy(guarded):
        p = logits.softmax(-1)
        return torch.where(p > 0 if guarded else logits < 99, p * p.log(), 0).sum()

    assert halfwatch.forecast(lambda: entropy(True)).ok
    assert halfwatch.forecast(lambda: entropy(False)).first.kind == "underflow"
    highest = torch.finfo(torch.float32).max
    assert not halfwatch.forecast(lambda: logits.masked_fill(logits < 0, highest).amin()).first
    marker = torch.tensor(highest)
    assert halfwatch.forecast(lambda: logits.index_put((logits < 0,), marker).amin()).ok


def test_a_forecast_knows_what_fails_inside_a_norm_kernel():
    x = torch.linspace(-1, 1, 1024).view(2, 512)
    for scale, kind in ((1, None), (20000, "collapse"), (0, "underflow")):
        y = x * scale
        first = halfwatch.forecast(lambda y=y: torch.cosine_similarity(y, y)).first
        assert (first and first.kind) == kind


def test_compare_lets_a_mask_swallow_the_scores():
    scores, mask = torch.randn(4, 4).half() * 3, torch.full((4, 4), -65504.0).half()
    assert halfwatch.compare(lambda: (scores + mask).softmax(-1)).ok


def test_a_plan_entry_that_matches_nothing_warns():
    plan = halfwatch.Plan([halfwatch.Plan.Entry("decoder", "pow")])
    with pytest.warns(UserWarning, match="decoder"), halfwatch.apply(plan) as applied:
        big().pow(2)
    assert applied.unmatched == plan.entries


def clamped(x):
    """As in T5."""
    y = x * x
    top = torch.where(y.isinf().any(), torch.finfo(y.dtype).max - 1000, torch.finfo(y.dtype).max)
    return y.clamp(-top, top) / 1000


class ClampsOnInf(torch.nn.Module):
    def forward(self, x):
        y = x * x
        return (y.clamp(max=60) if y.isinf().any() else y) / 1000


def test_a_test_for_inf_is_planned_too():
    model, x = torch.nn.Sequential(ClampsOnInf()), big()
    plan = halfwatch.find_plan(lambda: model(x), model)
    assert {entry.op for entry in plan.entries} == {"aten::mul", "aten::isinf", "aten::div"}


def masked(how):
    def attend(x):
        scores, lowest = x * x * 8, torch.finfo(x.dtype).min
        last = torch.arange(8) > 5
        if how == "in fp32":
            scores = (-scores.float()).masked_fill(last, lowest)
        elif how == "stored":
            scores = scores + torch.tensor([0] * 6 + [lowest] * 2, dtype=x.dtype)
        else:
            scores = scores + last.to(x.dtype) * lowest
        return scores.softmax(-1).to(x.dtype)

    return attend


@pytest.mark.parametrize("fn", [clamped, *map(masked, ("in fp32", "stored", "made"))])
def test_masks_and_clamps_at_the_limit_widen_with_a_plan(fn):
    x = big()
    plan = halfwatch.find_plan(lambda: fn(x))
    assert plan.verified, plan
    with halfwatch.apply(plan):
        output = fn(x)
    torch.testing.assert_close(output.float(), fn(x.float()), rtol=1e-3, atol=1e-3)


def test_a_widened_clamp_is_not_given_as_the_cause():
    class Clamps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Norm()

        def forward(self, x):
            y = x * x
            top = torch.finfo(y.dtype).max - 1000
            return self.norm((y + 1).clamp(-top, top))

    model, x = Clamps().half(), big()
    plan = halfwatch.find_plan(lambda: model(x), model)
    assert plan.verified and len(plan.advice) > 1, plan
    assert not any("clamp" in advice.why for advice in plan.advice), plan


def test_an_overflow_that_leaves_the_plan_is_not_excused():
    x = big()
    assert not halfwatch.find_plan(lambda: x * min((x * x).max().item(), 1e5) / 1e5).verified
    assert not halfwatch.find_plan(lambda: x / 1e6 / 1e6).verified


def test_a_plan_leads_with_the_modules_and_the_line():
    model, x = Stack().half(), big()
    model.layers[0].proj.weight.data *= 1000
    plan = halfwatch.find_plan(lambda: model(x), model)
    (advice,) = plan.advice
    assert (advice.modules, advice.count, advice.matched) == ("*.norm", 2, 2)
    assert advice.source.endswith("models.py:10") and advice.why.startswith("overflow in pow")
    assert str(plan).splitlines()[1].startswith("  keep    *.norm in fp32: pow, mean")
