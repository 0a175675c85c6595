"""Plans, forecasts and compare, beyond the labelled cases."""

import pytest
import torch

import halfwatch
from models import big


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
    assert halfwatch.forecast(lambda: logits.masked_fill(logits < 0, highest).amin()).ok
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
