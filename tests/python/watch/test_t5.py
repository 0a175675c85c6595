"""The real t5-small encoder, with its norms in fp16. Downloads it from huggingface.co."""

import copy

import pytest
import torch

import halfwatch
import t5 as example

OTHER_SENTENCES = [
    "Yes",
    "cola sentence: he go to store yesterday",
    "summarize: The quick brown fox jumps over the lazy dog, then runs 42 miles to New York.",
]


@pytest.fixture(scope="module")
def t5(missing):
    try:
        wide = example.Encoder()
    except OSError as error:
        missing(f"t5-small cannot be downloaded: {error}")
    return wide, copy.deepcopy(wide).half(), example.tokenize(example.SENTENCE)


@pytest.fixture(scope="module")
def plan(t5):
    _, half, ids = t5
    return halfwatch.find_plan(lambda: half(ids), half)


def test_watch_and_forecast_name_the_norm_that_an_fp32_run_points_to(t5):
    wide, half, ids = t5
    expected = ("overflow", "aten::pow", example.first_overflowing_norm(wide, ids))
    output, report = halfwatch.run(lambda: half(ids), half)
    assert not output.any()
    for first in (report.first, halfwatch.forecast(lambda: wide(ids), model=wide).first):
        assert (first.kind, first.op, first.scope) == expected
    assert halfwatch.run(lambda: wide(ids), wide)[1].ok


def test_the_plan_holds_on_other_sentences(t5, plan):
    wide, half, _ = t5
    assert plan.verified
    assert plan.passes <= 30
    assert not {entry.op for entry in plan.entries} & {"aten::linear", "aten::matmul"}
    for ids in map(example.tokenize, OTHER_SENTENCES):
        with halfwatch.apply(plan, half):
            output, report = halfwatch.run(lambda ids=ids: half(ids), half)
        assert report.ok, report
        assert torch.dist(output.float(), wide(ids)) < 0.01 * wide(ids).norm()


def test_no_entry_can_be_dropped(t5, plan):
    _, half, ids = t5
    for entry in plan.entries:
        with halfwatch.apply(halfwatch.Plan([e for e in plan.entries if e != entry]), half):
            assert not halfwatch.run(lambda: half(ids), half)[1].ok, entry
