"""A result is whatever outlives the watch or is read on the host."""

import ctypes
import math
import pickle

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode

import halfwatch

pytestmark = pytest.mark.usefixtures("mode")
X = torch.tensor([[1, 300, 2], [1, 2, 3]]).half()


def ranked(x=X):
    """The overflow leaves the best of each row as it is."""
    scores = x * x
    scores.argmax(-1)
    return scores


def both_verdicts(fn):
    with halfwatch.watch() as watch:
        kept = fn()
    del kept
    return [
        report.first.op if report.first else report.ok
        for report in (watch.report, halfwatch.run(fn)[1])
    ]


class Box:
    __slots__ = ("inside",)

    def __init__(self, inside):
        self.inside = inside


WAYS_OUT = {
    "object": Box,
    "closure": lambda scores: lambda: scores,
    "set": lambda scores: {scores},
    "view": lambda scores: Box(scores.t().unsqueeze(0)),
    "parameter": lambda scores: Box(torch.nn.Parameter(scores)),
    "data": lambda scores: Box(scores.data),
    "pickle": pickle.dumps,
    "item": lambda scores: [value.item() for value in scores.flatten()],
    "float": lambda scores: float(scores.flatten()[1]),
    "tolist": lambda scores: scores.tolist(),
    "numpy": lambda scores: scores.numpy().copy(),
    "asarray": lambda scores: numpy.asarray(scores, numpy.float32),
    "dlpack": lambda scores: numpy.from_dlpack(scores).copy(),
    "capsule": lambda scores: bool(torch.utils.dlpack.to_dlpack(scores)),
    "pointer": lambda scores: ctypes.string_at(scores.data_ptr(), scores.nbytes),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_run_and_a_guard_find_it_whatever_takes_it_out(way):
    assert both_verdicts(lambda: WAYS_OUT[way](ranked())) == ["aten::mul"] * 2
    clean = (lambda: ranked()[1:] * 1) if way == "data" else (lambda: ranked()[1:])
    assert both_verdicts(lambda: WAYS_OUT[way](clean())) == [True] * 2


@pytest.mark.parametrize(
    "give",
    [lambda y: torch.from_numpy(y.numpy()), lambda y: pickle.loads(pickle.dumps(y))],
)
def test_a_result_that_no_op_wrote_need_not_come_from_another_thread(give):
    assert both_verdicts(lambda: give(X * 2)) == [True] * 2


def test_what_is_let_go_of_is_none():
    assert both_verdicts(lambda: ranked().shape) == [True] * 2


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_slice_is_judged_by_its_own_elements(context):
    steps = torch.arange(3).half()
    small = torch.tensor([1e-4, 1e-4, 1, 2]).half()
    with context():
        assert both_verdicts(lambda: Box((X / steps)[:, 1:])) == [True] * 2
        assert both_verdicts(lambda: Box((X / steps)[:, :2])) == ["aten::div"] * 2
        assert both_verdicts(lambda: Box((small * small)[2:])) == [True] * 2
        assert both_verdicts(lambda: Box((small * small)[:2])) == ["aten::mul"] * 2


class Capped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        square = x * x
        context.save_for_backward(square)
        return square.clamp_max(6)


def test_what_only_autograd_holds_is_none():
    x = X.clone().requires_grad_()
    assert both_verdicts(lambda: (x * x).clamp_max(6)) == [True] * 2
    assert both_verdicts(lambda: Capped.apply(x)) == [True] * 2
    assert both_verdicts(lambda: Box((square := x * x, square.clamp_max(6)))) == ["aten::mul"] * 2


def test_the_variables_of_a_failed_call_are_none():
    def fails():
        scores = ranked()
        raise KeyError(scores.shape)

    with pytest.raises(KeyError), halfwatch.watch() as watch:
        fails()
    assert watch.report.ok, watch.report


def test_masked_logits_may_be_read_one_by_one():
    def logits():
        return [value.item() for value in (X[1] * 2).masked_fill(X[1] > 2, -math.inf)]

    assert both_verdicts(logits) == [True] * 2


def test_a_suspect_tensor_can_be_swapped():
    with halfwatch.watch():
        scores, other = ranked(), X * 2
        scores.sum(-1)[1].item()
        torch.utils.swap_tensors(scores, other)
    assert scores.equal(X * 2)


@pytest.mark.parametrize("without_values", [lambda: torch.device("meta"), FakeTensorMode])
def test_tensors_without_values_are_no_work(without_values):
    def load_and_run():
        with without_values():
            frequencies = 1.0 / (10000 ** (torch.arange(0, 8, 2).float() / 8))
        return frequencies, X * 2

    report = halfwatch.run(load_and_run)[1]
    assert (report.ok, report.counts.ops) == (True, 1), report
