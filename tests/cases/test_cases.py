import contextlib

import pytest
import torch

import halfwatch
from cases import CASES
from field_cases import FIELD
from neighbours import NEIGHBOURS

ALL = CASES + NEIGHBOURS
# Out of fp32's range too.
BEYOND_PLANS = {"rmsnorm_bf16", "log_of_exp_bf16"}
REPAIRABLE = [c for c in ALL if c.kind in ("overflow", "underflow") and c.name not in BEYOND_PLANS]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def error(out, ref):
    worst = (out.double() - ref).abs().max() / ref.abs().max()
    return worst.nan_to_num(torch.inf).item()


def assert_verdict(report, case):
    if case.kind is None:
        assert report.ok, report
    else:
        assert report.first, report
        assert report.first.kind == case.kind, report
        assert report.first.op.removeprefix("aten::") in case.ops, report


@over(NEIGHBOURS)
def test_float64_bears_out_the_neighbours_label(case):
    distance = error(case.build()(), case.build(wide=True)())
    assert distance < 0.02 if case.kind is None else distance > 0.2


WATCHED = [case for case in ALL + FIELD if case.kind != "precision_loss"]


def watched(case, **options):
    run, kept = case.build(), []
    with halfwatch.watch(**options) as watch, contextlib.suppress(RuntimeError):
        kept.append(run())
    return watch.report


@over(WATCHED)
def test_watch_gives_the_right_verdict(case, mode):
    assert_verdict(watched(case), case)


@over(WATCHED)
def test_run_gives_the_right_verdict_and_its_evidence(case, mode):
    run = case.build()
    try:
        report = halfwatch.run(run)[1]
    except RuntimeError:
        report = halfwatch.last_report()
    assert_verdict(report, case)
    for finding in report.findings:
        assert finding.evidence in ("replay", "bound", "mask", "statistics", "exception")
    for note in report.notes:
        assert note.kind == "near_miss" or note.evidence in ("replay", "bound", "mask")


# Their labels are true only of the CPU's kernels.
CPU_ONLY = {
    "cross_entropy_mean",  # CUDA sums the losses in fp32
    "half_spectrogram",  # cuFFT has fp16
    "nearest_unmasked",  # CUDA refuses a scalar that the CPU rounds to Inf
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, id=c.name, marks=[pytest.mark.only_on("cpu")] * (c.name in CPU_ONLY))
        for c in WATCHED
    ],
)
def test_the_verdict_holds_on_every_device(case, device):
    with torch.device(device):
        run = case.build()
        try:
            output, report = halfwatch.run(run)
        except RuntimeError:
            if case.kind not in ("scalar_overflow", "dtype_mismatch", "unsupported_dtype"):
                raise
            report = halfwatch.last_report()
        else:
            assert output.device.type == device
        assert_verdict(report, case)
        if case.kind is None:
            assert torch.equal(output, case.build()())


@over([case for case in WATCHED if case.kind is not None])
def test_with_no_budget_a_fault_is_found_or_unsettled(case):
    report = watched(case, replay_bytes=0)
    assert report.first or "unsettled" in report.unobserved[0].reason, report


@pytest.mark.parametrize("budget", [0, 100, 2000])
@over([case for case in WATCHED if case.kind in ("overflow", "underflow", "collapse")])
def test_with_a_small_budget_a_faulty_result_is_not_ok(case, budget, mode):
    assert not halfwatch.run(case.build(), replay_bytes=budget)[1].ok


@over([case for case in FIELD if case.kind == "precision_loss"])
def test_compare_blames_the_rounding_behind_an_exception(case):
    with pytest.raises(IndexError):
        halfwatch.compare(case.build())
    assert_verdict(halfwatch.last_report(), case)


@over([case for case in ALL if case.kind in (None, "precision_loss", "overflow", "underflow")])
def test_compare_gives_the_right_verdict(case):
    assert_verdict(halfwatch.compare(case.build()), case)


@over([case for case in ALL if case.kind is None])
def test_watching_changes_no_bit(case):
    output, _ = halfwatch.run(case.build())
    assert torch.equal(output, case.build()())


@over(REPAIRABLE)
def test_plan_repairs_and_has_nothing_to_spare(case):
    run = case.build()
    plan = halfwatch.find_plan(run)
    assert plan.verified, plan
    with halfwatch.apply(plan):
        output, report = halfwatch.run(run)
    assert report.ok, report
    assert error(output, case.build(wide=True)()) < 0.02
    for entry in plan.entries:
        with halfwatch.apply(halfwatch.Plan([other for other in plan.entries if other != entry])):
            worse, report = halfwatch.run(run)
        assert not report.ok or (worse - output).double().norm() > 0.005 * output.double().norm()


@over([c for c in ALL if c.kind in ("bad_input", "uninitialized") or c.name in BEYOND_PLANS])
def test_find_plan_says_when_no_plan_helps(case):
    plan = halfwatch.find_plan(case.build())
    assert not plan.verified
    assert case.kind in plan.reason
