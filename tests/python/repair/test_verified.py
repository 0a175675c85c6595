"""What "verified" covers: every part of each output, the model's own casts, and all its sizes."""

import io
import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import halfwatch
import torchscript
from repair_models import Function, noise, rms_norm

KINDS = ["traced", "exported", "eager"]


def exact(*shape, scale=1.0, shift=0.0):
    return (noise(*shape, scale=scale) + shift).half().float()


def repaired(kind, model, calls, size=None, **options):
    if kind == "traced":
        model = torchscript.trace(model, calls[0], check_trace=False)
    elif kind == "exported":
        model = torch.export.export(model, calls[0], dynamic_shapes=size and (({1: size},),))
    fixed, plan = halfwatch.repair(model, calls, **options)
    return fixed.module() if kind == "exported" else fixed, plan


def error(got, want):
    return (torch.dist(got.double(), want.double()) / want.double().norm()).item()


def loudness(x):
    return x / (x.pow(2).sum(-1, keepdim=True) / x.shape[-1] + 1e-5).sqrt()


@pytest.mark.parametrize(
    ("kind", "size", "covered"),
    [
        ("exported", Dim("n", max=160_000), "inputs_0.shape[1] = 160000"),
        ("exported", 2 * Dim("n", max=80_000), "inputs_0.shape[1] = 160000"),
        ("exported", Dim("n", max=2**30), "a larger inputs_0.shape[1], by"),
        ("exported", Dim("n"), "a larger inputs_0.shape[1], by"),
        ("traced", None, "a larger shape[1] of tensor 1, by"),
        ("eager", None, "a larger shape[1] of tensor 1, by"),
    ],
)
def test_a_sum_holds_at_any_length(kind, size, covered):
    calls = [(noise(1, 1600),), (noise(1, 2400),)]
    fixed, plan = repaired(kind, Function(loudness), calls, size)
    assert covered in " ".join(plan.covered) and plan.covered[0] == "the 2 given inputs"
    long = noise(1, 160_000)
    assert error(fixed(long.half()), loudness(long)) < 0.01


@pytest.mark.parametrize("size", [Dim("n", max=1500), Dim("n")])
def test_positions_that_are_added_to_scores_stay_exact(size):
    def attend(x):
        n = x.shape[1]
        scores = x @ x.mT / 4 + 2.7 * torch.arange(n)
        return scores.masked_fill(torch.ones(n, n).triu(1).bool(), -math.inf).softmax(-1) @ x

    fixed, _ = repaired("exported", Function(attend), [(noise(1, 2, 4),)], size)
    long = noise(1, 1500, 4)
    assert error(fixed(long.half()), attend(long)) < 0.01


def test_a_result_that_does_not_fit_at_the_limit_is_refused():
    with pytest.raises(
        halfwatch.Error, match=r"result reaches .* with inputs_0.shape\[1\] = 100000"
    ):
        repaired(
            "exported", Function(lambda x: x.abs().sum(1)), [(noise(1, 99),)], Dim("n", max=10**5)
        )


def test_a_size_at_which_fp32_fails_is_named_as_not_covered():
    model = Function(lambda x: (20 - x.abs().sum(1)).sqrt())
    _, plan = repaired("exported", model, [(noise(1, 4) / 9,)], Dim("n", max=1000))
    assert "shape[1] = 1000 is not covered" in plan.warnings[0] and "1000" not in str(plan.covered)


def test_made_up_positions_count_on():
    made = halfwatch._C.resized(torch.tensor([[3, 4, 5]]), [2, 7], torch.half)
    assert made.tolist() == [[3, 4, 5, 6, 7, 8, 9]] * 2
    assert halfwatch._C.resized(torch.tensor([3, 9, 5]), [4], torch.half).tolist() == [3, 9, 5, 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: rms_norm(x.float()).to(x.dtype),
        lambda x: rms_norm((x.to(torch.float32) + 1).float()).type_as(x),
        lambda x: rms_norm(x.float()),
        lambda x: rms_norm(rms_norm(x.float()).to(x.dtype).add(x).float()),
        lambda x: (x.float() @ x.float().T).softmax(-1).to(x.dtype) @ x,
        lambda x: (
            x / (x.abs().sum(-1, keepdim=True, dtype=torch.float32).square()).sqrt().to(x.dtype)
        ),
    ],
)
def test_the_models_own_casts_still_protect_a_louder_input(kind, norm):
    fixed, _ = repaired(kind, Function(norm), [(noise(4, 8),)])
    loud = exact(4, 8, scale=400)
    assert error(fixed(loud.half()), norm(loud)) < 0.01


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_what_follows_the_cast_back_is_narrow(kind):
    norm = Function(lambda x: rms_norm(x.float()).to(x.dtype).relu())
    model = Function(lambda norm, f, x: f(norm(x)).tanh(), norm, nn.Linear(8, 8))
    _, plan = repaired(kind, model, [(noise(4, 8),)])
    assert [entry.op[6:] for entry in plan.entries] == ["pow", "mean", "add", "rsqrt", "mul"]


def standardised(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / (((x * x).mean(-1, keepdim=True) - mean * mean).abs() + 1e-2).sqrt()


LAST = torch.arange(64) > 60


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "beside",
    [
        lambda y: y.masked_fill(LAST, -1e4),
        lambda y: y + LAST * -3e4,
        lambda y: y.masked_fill(LAST, 5e3),
        lambda y: y.masked_fill(LAST, -math.inf),
        lambda y: torch.cat([y / 100, (torch.arange(64) - 30.0).expand(64, 64)]),
    ],
)
def test_a_large_part_does_not_hide_the_error_of_a_small_one(kind, beside):
    model, x = Function(lambda x: beside(standardised(x))), exact(8, 64, scale=0.5, shift=60)
    fixed, _ = repaired(kind, model, [(x,)])
    assert error(fixed(x.half())[:8, :61], model(x)[:8, :61]) < 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_one_wrong_integer_is_too_many(kind):
    model, x = Function(lambda x: torch.ones_like(x).cumsum(0).long() + 10**6), noise(2049)
    fixed, _ = repaired(kind, model, [(x,)])
    assert torch.equal(fixed(x.half()), model(x))
    with pytest.raises(halfwatch.Error, match="50% of the integers in output 1 differ"):
        repaired(kind, Function(lambda x: x > 1), [(torch.tensor([1.0001, 2]),)])


class WithVariance(nn.Module):
    def forward(self, x):
        return x * 2, ((x * x).mean() - x.mean() ** 2).item()


@pytest.mark.parametrize("kind", ["scripted", "exported", "eager"])
def test_a_returned_number_is_compared(kind):
    model, x = WithVariance(), exact(100, 101, shift=100)
    fixed, _ = repaired(kind, torchscript.script(model) if kind == "scripted" else model, [(x,)])
    assert fixed(x.half())[1] == pytest.approx(model(x)[1], rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_the_search_leaves_room_in_the_tolerance_for_other_inputs(kind):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in range(9)))
    x = noise(16, 32)
    plain = error(model.bfloat16()(x.bfloat16()), model.float()(x))
    _, plan = repaired(kind, model, [(x,)], dtype=torch.bfloat16)
    assert plan.error < 0.003 and 0.005 < plain < 0.01
    assert (
        repaired(kind, model[:1], [(x,)], tolerance=0.02, dtype=torch.bfloat16)[1].narrow_weights
        == 1
    )


def test_a_program_without_an_example_does_not_get_an_input_as_one():
    program, file = torch.export.export(nn.Linear(8, 2), (noise(1, 8),)), io.BytesIO()
    program.example_inputs = None
    torch.export.save(halfwatch.repair(program, [(noise(1, 8),)])[0], file)
    assert not torch.export.load(io.BytesIO(file.getvalue())).example_inputs
