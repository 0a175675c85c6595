"""repair, for TorchScript and exported programs. `make repairs` has the pretrained models."""

import copy
import io
import json

import pytest
import torch
from torch.utils import _pytree as pytree

import halfwatch
import repair_models as models
import torchscript
from models import Stack
from repair_models import CASES, noise, rows

KINDS = ["traced", "scripted", "exported"]


def built(cls, *args):
    torch.manual_seed(0)
    return cls(*args).eval()


def as_kind(kind, model, args):
    if kind == "scripted":
        return torchscript.script(model)
    if kind == "exported":
        sizes = [{0: torch.export.Dim.DYNAMIC} for _ in args]
        return torch.export.export(model, args, dynamic_shapes=sizes)
    traced = torchscript.trace(model, args, strict=False, check_trace=False)
    return torchscript.freeze(traced) if kind == "frozen" else traced


def reloaded(program):
    file = io.BytesIO()
    if isinstance(program, torch.export.ExportedProgram):
        torch.export.save(program, file)
        return torch.export.load(io.BytesIO(file.getvalue())).module()
    torchscript.save(program, file)
    return torchscript.load(io.BytesIO(file.getvalue()))


def error(fixed, model, args, dtype=torch.float16):
    narrow = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args
    )
    with torch.no_grad():
        pairs = zip(*map(pytree.tree_leaves, (fixed(*narrow), model(*args))), strict=True)
    errors = []
    for got, want in pairs:
        assert got.dtype == (dtype if want.is_floating_point() else want.dtype)
        errors.append(torch.dist(got.double(), want.double()) / want.double().norm())
    return torch.stack(errors).max().item()


def repaired(kind, model, calls, **options):
    fixed, plan = halfwatch.repair(as_kind(kind, model, calls[0]), calls, **options)
    assert plan.verified
    return reloaded(fixed), plan


def ops(plan):
    return {entry.op.removeprefix("aten::") for entry in plan.entries}


KEPT = {
    "norm": ({"pow", "mean", "add", "rsqrt"}, "pow reaches"),
    "residual": ({"linear", "add", "layer_norm"}, "linear reaches"),
    "own_casts": ({"pow", "mean", "add", "rsqrt", "mul", "softmax"}, "pow reaches"),
    "gelu": (set(), ""),
    "in_place": ({"new_zeros", "add_", "mul_", "sum", "div"}, "mul_ reaches"),
    "mixed_dtypes": (set(), ""),
    "large_scalar": ({"clamp"}, "does not fit fp16"),
    "no_half_kernel": ({"matmul", "div", "linalg_inv"}, "matmul grows"),
    "spectrum": ({"fft_rfft", "abs"}, "another number format"),
    "cancels": ({"add", "sub"}, "from fp32"),
    "faint": ({"mul", "sum", "sqrt"}, "loses digits"),
    "large_weight": ({"batch_norm"}, "reads a weight that reaches"),
    "pieces": ({"mul", "cat", "div"}, "mul reaches"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_the_written_model_is_right_on_an_input_that_it_has_not_seen(name, kind):
    cls, (*calls, unseen) = CASES[name]
    model = built(cls)
    fixed, plan = repaired(kind, model, calls)
    assert error(fixed, model, unseen) < 0.01
    assert plan.error == pytest.approx(max(error(fixed, model, call) for call in calls), rel=0.3)
    kept, why = KEPT[name]
    assert ops(plan) == kept, plan
    assert why in str(plan)


@pytest.mark.parametrize("kind", [*KINDS, "frozen"])
def test_only_a_wide_ops_weights_stay_wide_and_they_are_the_originals(kind):
    model = built(models.Residual)
    before = copy.deepcopy(model.state_dict())
    fixed, plan = repaired(kind, model, rows(10))
    assert plan.narrow_weights == pytest.approx(144 / (216 + 16))
    assert plan.narrow_matmuls == pytest.approx(2 / 3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert error(fixed, model, rows(10)[0]) < 0.01
    for name, weight in fixed.state_dict().items():
        wide = name.startswith(("hot", "norm"))
        assert torch.equal(weight, before[name] if wide else before[name].half())
        assert weight.dtype == (torch.float32 if wide else torch.float16)


@pytest.mark.parametrize("kind", KINDS)
def test_tied_weights_stay_tied(kind):
    model, call = built(models.Tied), (torch.arange(16),)
    fixed, plan = repaired(kind, model, [call])
    assert ops(plan) == {"embedding", "linear", "div"}
    assert fixed.embed.weight.data_ptr() == fixed.head.weight.data_ptr()
    assert error(fixed, model, call) < 0.01


def test_a_frozen_model_may_throw_in_fp16():
    model, calls = torch.nn.Sequential(built(models.NoHalfKernel)).eval(), rows(1)
    _, plan = halfwatch.repair(torchscript.freeze(torchscript.script(model)), calls[:1])
    assert ops(plan) == {"linalg_inv"} and "it throws" in str(plan)


def test_the_readers_of_a_value_share_its_cast():
    class Shared(torch.nn.Module):
        def forward(self, x):
            return (x * x + x.pow(2)) / (x.square() + 1)

    calls = rows(300)
    script, _ = halfwatch.repair(as_kind("traced", Shared(), calls[0]), calls)
    assert len(script.graph.findAllNodes("aten::to")) == 2
    program, _ = halfwatch.repair(as_kind("exported", Shared(), calls[0]), calls)
    assert str(program.graph).count("aten._to_copy") == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_within_the_margin_is_kept_wide(kind):
    model, near, over = built(Stack), (torch.full((2, 8), 250.0),), (torch.full((2, 8), 300.0),)
    fixed, plan = repaired(kind, model, [near])
    assert "only 0.068 bits below" in str(plan)
    assert error(fixed, model, over) < 0.01
    fixed, plan = repaired(kind, model, [near], margin_bits=0)
    assert not plan.entries
    assert error(fixed, model, over) > 0.1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lowest", [models.LOWEST, -1e9])
def test_a_mask_is_narrow_unless_the_scores_outgrow_it(kind, lowest):
    model, everything = built(models.Attention, lowest), torch.ones(4, dtype=torch.long)
    some = torch.tensor([1, 0, 0, 1])
    for scale, wide in ((2, False), (600, True)):
        x = noise(4, 8, scale=scale)
        fixed, plan = repaired(kind, model, [(x, everything)])
        assert bool(plan.entries) == wide
        assert error(fixed, model, (x, some)) < 0.01


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_an_outlier_of_one_layer_is_allowed_for_in_the_others(kind):
    model, late, early = built(models.Outliers), models.with_feature(2), models.with_feature(1)
    fixed, plan = repaired(kind, model, [late])
    assert "*.down in fp32: linear (2 of 2 modules)" in str(plan)
    assert plan.narrow_weights == 0.5
    assert error(fixed, model, early) < 0.01
    fixed, plan = repaired(kind, model, [late], margin_bits=0)
    assert plan.narrow_weights == 0.75
    assert not error(fixed, model, early) < 0.1


def test_a_layer_that_is_large_throughout_says_nothing_of_the_others():
    model = torch.nn.Sequential(
        *(torch.nn.Linear(64, 64) for _ in range(3)), torch.nn.LayerNorm(64)
    )
    model[2].weight.data *= 3e4
    _, plan = repaired("traced", model, rows(30, 64))
    assert [entry.scope for entry in plan.entries] == ["2", "3"]


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_positions_and_epsilons_hold_beyond_the_inputs(kind):
    model = built(models.Rotary)
    fixed, plan = repaired(kind, model, rows(1)[:2])
    assert "positions" in str(plan)
    assert error(fixed, model, (noise(5000, 8),)) < 0.01
    model, x = models.Normalize(), noise(3, 8)
    fixed, plan = repaired(kind, model, [(x,)])
    assert "constant 1e-12" in str(plan)
    assert error(fixed, model, (x * torch.tensor([[1], [0], [1]]),)) < 0.01


@pytest.mark.parametrize("kind", ["scripted", "exported", "functional"])
def test_a_buffer_is_wide_if_it_must_be_and_starts_as_the_originals(kind):
    model, calls = models.Total(), rows(300)
    program = as_kind("scripted" if kind == "scripted" else "exported", model, calls[0])
    fixed, _ = halfwatch.repair(
        program.run_decompositions({}) if kind == "functional" else program, calls
    )
    assert not model.total.any()
    fixed = reloaded(fixed)
    assert fixed.total.dtype == torch.float32
    assert max(error(fixed, model, call) for call in calls) < 0.01


def test_loops_lists_and_branches_that_no_input_takes():
    model = built(models.Branches)
    fixed, plan = repaired("scripted", model, rows(1000))
    assert ["not verified" in plan.warnings[0], "without other" in plan.warnings[1]] == [True] * 2
    x = noise(4, 8, scale=1000)
    for args in ((x,), (x, 3), (x, 1, noise(8, scale=100))):
        assert error(fixed, model, args) < 0.02
    assert fixed.rare.weight.dtype == torch.float32
    assert fixed.recurrent.weight_ih_l0.dtype == torch.float16


def test_bf16_and_arguments_by_name():
    model, (x,) = built(models.Cancels), rows(1)[0]
    for program in (torch.export.export(model, (), {"x": x}), torchscript.script(model)):
        fixed, plan = halfwatch.repair(program, [{"x": x}, (x + 1,)], torch.bfloat16, tolerance=0.2)
        assert (plan.dtype, ops(plan)) == ("bf16", {"add", "sub"})
        assert reloaded(fixed)(x=x.bfloat16()).dtype == torch.bfloat16


def test_an_argument_named_input_and_a_callers_autocast():
    model, calls = built(torch.nn.Linear, 8, 8), rows(1)
    program = as_kind("exported", model, calls[0])
    with torch.autocast("cpu"):
        fixed, plan = halfwatch.repair(program, calls)
    assert plan.narrow_weights == 1
    assert error(reloaded(fixed), model, calls[0]) < 0.01


def test_what_is_not_in_the_graph_runs_as_in_the_original():
    class Choice(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.max() > 0, lambda x: x.sin(), lambda x: x * x / 1000, (x * 2,)) + 1

    x = -noise(3, 8, scale=300).abs()
    fixed, plan = repaired("exported", Choice(), [(noise(3, 8).abs(),)])
    assert "does not know what cond does" in str(plan)
    assert error(fixed, Choice(), (x,)) < 0.01


def test_what_runs_under_vmap_stays_in_fp32():
    class Mapped(torch.nn.Module):
        def forward(self, x):
            later = torch.vmap(lambda i: (i + 1) * 2 > 5)(torch.arange(8))
            return torch.vmap(lambda row: row * row / 1000)(x) + later

    calls = [(noise(3, 8, scale=300),)]
    fixed, _ = halfwatch.repair(torch.export.export(Mapped(), calls[0]), calls)
    assert error(fixed.module(), Mapped(), calls[0]) < 0.01


def test_the_plan_leads_with_advice_and_survives_json():
    class Three(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack, self.norm = Stack(), Stack().layers[0].norm

        def forward(self, x):
            return self.norm(x) + self.stack(x)

    _, plan = repaired("exported", Three(), rows(300))
    lines = str(plan).splitlines()
    assert lines[0].startswith("halfwatch: repaired for fp16, with 8 sites in fp32; ")
    assert lines[1] == "  narrow  100% of the weights, 100% of the matmul work"
    assert "models.py:10" in lines[2] and "(2 of 3 modules)" in lines[2]
    assert str(halfwatch.Plan.from_json(plan.to_json())) == str(plan)
    unmeasured = halfwatch.Plan.from_json(json.dumps(json.loads(plan.to_json()) | {"error": None}))
    assert str(unmeasured).splitlines()[0].endswith("verified, with no record of its error")


@pytest.mark.parametrize("kind", ["traced", "exported"])
@pytest.mark.parametrize(
    ("function", "scale", "options", "cause"),
    [
        (lambda x: x * x, 300, {}, "the result reaches .* does not fit fp16"),
        (lambda x: x / 100, 1e5, {}, "an input reaches"),
        (lambda x: x.log(), 1, {}, "itself returns NaN for input 1"),
        (lambda x: x + torch.rand_like(x), 1, {}, "does not repeat itself"),
        (lambda x: x + 1, 1, {"tolerance": 1e-6}, "with every op in fp32"),
        (lambda x: x + 1, 1, {"tolerance": 0}, "tolerance must be above 0"),
        (lambda x: x + 1, 1, {"margin_bits": -1}, "margin_bits must be"),
        (lambda x: x + 1, 1, {"dtype": torch.float8_e5m2}, "must be fp16 or bf16"),
    ],
)
def test_what_cannot_be_repaired_is_refused_with_the_cause(kind, function, scale, options, cause):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    with pytest.raises(halfwatch.Error, match=cause):
        repaired(kind, Model(), rows(scale), **options)


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_bad_arguments_name_their_cause(kind):
    (x,) = rows(1)[0]
    program = as_kind(kind, built(Stack), (x,))
    for inputs, cause in (
        ([], "at least one input"),
        ([(x, x)], "input"),
        ([(x[:, :4],)], "input"),
    ):
        with pytest.raises(halfwatch.Error, match=cause):
            halfwatch.repair(program, inputs)
    with pytest.raises(TypeError, match="tuple of arguments"):
        halfwatch.repair(program, [x])
    with pytest.raises(TypeError, match="not function"):
        halfwatch.repair(lambda x: x, [(x,)])
    with pytest.raises(halfwatch.Error, match="fp32 original"):
        halfwatch.repair(as_kind(kind, built(Stack).half(), (x.half(),)), [(x.half(),)])
