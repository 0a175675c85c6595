"""A monitor in Python. tests/cpp/watch/monitor_test.cpp has the rules that both languages share."""

import asyncio
import concurrent.futures
import dataclasses
import itertools
import math

import numpy
import pytest
import torch

import halfwatch
from models import Stack, big

QUIET = torch.full((2, 8), 3.0).half()


def after_the_sampled_one(**options):
    monitor = halfwatch.Monitor(sample_every=1000, **options)
    monitor.run("first", lambda: QUIET * QUIET)
    return monitor


def test_a_bad_result_is_counted_and_the_next_requests_are_watched(tmp_path):
    model, called = Stack().half(), []
    model.layers[0].proj.weight.data *= 1e5
    monitor = after_the_sampled_one(model=model, callback=called.append, capture_dir=tmp_path)
    reports = [monitor.run(i, lambda: model(QUIET))[1] for i in range(100)]
    assert "not ok: 1 bad result is unexplained" in str(reports[0])
    assert {(one.first.scope, one.first.op) for one in reports[1:]} == {
        ("layers.0.proj", "aten::linear")
    }
    assert dict(monitor.counters) == {
        "requests": 101,
        "watched": 100,
        "findings": 99,
        "bad_results": 100,
        "not_reproduced": 0,
    }
    (finding,) = monitor.report.findings
    assert (finding.label, finding.count, len(called)) == ("1", 99, 1)
    assert [str(file) for file in tmp_path.iterdir() if file.name[0] != "."] == [finding.capture]


@dataclasses.dataclass
class Answer:
    text: str
    scores: object


CIRCLE = [torch.tensor([math.nan])]
CIRCLE.append(CIRCLE)


@pytest.mark.parametrize(
    "result",
    [
        torch.zeros(3),
        {"a": [QUIET, torch.tensor([1, -math.inf])]},
        Answer("", [0.5, math.nan]),
        numpy.array([1, math.inf], ">f2")[::-1],
        numpy.float32("nan"),
        [0.0, 0.0],
        [[1, 2], ["a"], [], [0.5] * 9 + [math.inf]],
        CIRCLE,
    ],
    ids=type,
)
def test_a_result_is_scanned_whatever_holds_it(result):
    monitor = after_the_sampled_one()
    output, report = monitor.run("second", lambda: result)
    assert output is result
    assert (report.ok, monitor.report.ok, monitor.counters.bad_results) == (False, False, 1)


@pytest.mark.parametrize("result", [0.0, torch.zeros(3).long(), torch.zeros(0), "text"], ids=str)
def test_results_that_are_not_bad(result):
    monitor = after_the_sampled_one()
    assert monitor.run("second", lambda: result)[1] is None
    assert monitor.report.ok
    unscanned = isinstance(result, str) or getattr(result, "dtype", None) == torch.long
    assert ("no floating-point values" in str(monitor.report)) == unscanned


def test_a_nan_that_numpy_made_is_never_taken_as_meant():
    monitor = halfwatch.Monitor()
    for _ in range(2):
        assert not monitor.run("", lambda: (QUIET + 1).numpy() * math.nan)[1].ok
    assert monitor.counters.bad_results == 2


def test_a_rerun_names_the_op_and_the_caller_gets_the_first_result():
    monitor, results = after_the_sampled_one(rerun=True, on_finding="raise"), []
    output, report = monitor.run("loud", lambda: results.append(big() * big()) or results[-1])
    assert (len(results), output is results[0]) == (2, True)
    assert (report.first.op, report.first.label) == ("aten::mul", "loud")
    assert report.first.source.startswith(__file__)
    assert monitor.report.counts.unexplained == 0


def test_a_rerun_that_is_right_or_throws():
    monitor, factors = after_the_sampled_one(rerun=True), iter([math.nan, 1])
    report = monitor.run("flaky", lambda: QUIET * next(factors))[1]
    assert "right the second time" in str(report) and "a race" in str(monitor.report)
    assert (report.ok, monitor.counters.not_reproduced) == (False, 1)

    monitor, factors = after_the_sampled_one(rerun=True), iter([math.nan])
    output, report = monitor.run("once", lambda: QUIET * next(factors))
    assert output.isnan().all() and "threw when it ran again" in str(report)


def test_a_request_that_throws():
    monitor = halfwatch.Monitor()
    monitor.run("", lambda: QUIET + 1)
    with pytest.raises(ZeroDivisionError):
        monitor.run("refused before any op", lambda: 1 / 0)
    assert monitor.report.ok
    with pytest.raises(RuntimeError) as raised:
        monitor.run("sampler", lambda: torch.multinomial((big() * big()).softmax(-1), 1))
    assert "overflow in aten::mul" in raised.value.__notes__[0]
    assert (monitor.report.first.label, monitor.counters.watched) == ("sampler", 3)


@pytest.mark.parametrize("rerun", [False, True])
def test_an_unwatched_request_that_throws_over_a_nan(rerun):
    monitor = after_the_sampled_one(rerun=rerun)
    with pytest.raises(RuntimeError, match="probability tensor") as raised:
        monitor.run("sampler", lambda: torch.multinomial((big() * big()).softmax(-1), 1))
    expected = "overflow in aten::mul" if rerun else "an exception about NaN or Inf"
    assert expected in raised.value.__notes__[0] and expected in str(monitor.report)
    assert monitor.run("next", lambda: QUIET + 1)[1].ok


def test_an_exception_from_work_that_no_watch_saw_is_never_taken_as_meant():
    monitor = halfwatch.Monitor()
    monitor.run("", lambda: QUIET + 1)
    for _ in range(2):
        failed = concurrent.futures.Future()  # as a worker that runs batches leaves it
        failed.set_exception(RuntimeError("probability tensor contains `nan`"))
        with pytest.raises(RuntimeError):
            monitor.run("", failed.result)
    assert (monitor.report.ok, monitor.counters.bad_results) == (False, 2)


def test_a_programs_own_check_for_inf_does_not_pass_for_meant():
    def checked():
        if not (big() * big()).isfinite().all():
            raise ValueError("the output has Inf")

    monitor = halfwatch.Monitor()
    with pytest.raises(ValueError):
        monitor.run("", checked)
    assert (monitor.report.first.op, monitor.counters.bad_results) == ("aten::mul", 1)


def test_a_stream_is_not_ok():
    monitor = halfwatch.Monitor()
    report = monitor.run("", lambda: (x * x for x in [big()]))[1]
    assert "it is a stream" in str(report) and not monitor.report.ok


def test_threads_share_a_model_and_keep_their_verdicts_apart():
    model = Stack().half()
    monitor = halfwatch.Monitor(model, sample_every=3)

    def serve(i):
        return monitor.run(i, lambda: model(big() if i % 5 == 0 else QUIET))[1]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        reports = [(i, one) for i, one in enumerate(pool.map(serve, range(300))) if one]
    assert len(reports) == monitor.counters.watched == 100
    assert all(report.ok == (i % 5 != 0) for i, report in reports)


@pytest.mark.parametrize("form", ["async def", "lambda", "to_thread", "blocking"])
def test_asyncio_tasks_keep_their_verdicts_apart(form):
    model = Stack().half()
    monitor = halfwatch.Monitor(model, sample_every=3)

    async def slowly(x):
        for layer in model.layers:
            await asyncio.sleep(0)
            x = layer(x)
        return x

    async def serve(i):
        x = big() if i % 2 else QUIET

        async def own():
            return await slowly(x)

        if form == "blocking" and i % 3:
            return monitor.run(i, lambda: model(x))
        others = {"lambda": lambda: slowly(x + 0), "to_thread": lambda: asyncio.to_thread(model, x)}
        return await monitor.run(i, others.get(form, own))

    async def main():
        return await asyncio.gather(*map(serve, range(30)))

    served = asyncio.run(main())
    for i, (output, report) in enumerate(served):
        assert torch.equal(output, model(big() if i % 2 else QUIET))
        assert (report and report.ok) == (None if i % 3 else i % 2 == 0), report
    assert len({report.counts.ops for _, report in served if report}) == 1
    assert (monitor.report.first.scope, monitor.report.first.count) == ("layers.0.norm", 5)
    assert not halfwatch._C.hook_active()


def test_a_coroutine_is_rerun():
    monitor, calls = after_the_sampled_one(rerun=True), itertools.count()

    async def square():
        next(calls)
        await asyncio.sleep(0)
        return big() * big()

    report = asyncio.run(monitor.run("loud", square))[1]
    assert (report.first.op, next(calls)) == ("aten::mul", 2)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(halfwatch.Error, match="sample_every must be at least 1, not 0"):
        halfwatch.Monitor(sample_every=0)
    with pytest.raises(TypeError, match=r"sample_every must be an int, not 0\.01"):
        halfwatch.Monitor(sample_every=0.01)
    with pytest.raises(halfwatch.Error, match="max_ops"):
        halfwatch.Monitor(max_ops=0)
