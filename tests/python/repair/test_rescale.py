"""repair(..., rescale=True) and --rescale, of exported programs and ONNX files."""

import io
import json
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfwatch
import onnx
import onnx_graphs
import repair_models as models
import torchscript
from commands import COMMAND, assert_refused, execute
from halfwatch._repair import highs
from repair_models import Function, noise, rms_norm, rows
from scales_alone import only_positions, rescaled


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def export(model, call):
    count = {0: torch.export.Dim("count", min=2, max=64)}
    shapes = torch.export.ShapesCollection()
    shapes[call[0]] = count
    return torch.export.export(model.eval().requires_grad_(False), call, dynamic_shapes=shapes)


def rescale(model, calls, **options):
    """As it is saved and loaded again."""
    fixed, plan = halfwatch.repair(export(model, calls[0]), calls, rescale=True, **options)
    torch.export.save(fixed, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file), plan


def run(program, call):
    return program.module()(*(x.half() if x.is_floating_point() else x for x in call))


def off(program, model, call):
    """Of the row that is furthest off."""
    want = model(*call)
    return ((run(program, call) - want).norm(dim=-1) / want.norm(dim=-1)).max()


def wide_nodes(program):
    made = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [name for name, x in made.items() if getattr(x, "dtype", None) is torch.float32]


def hot(factor=3e4, width=8, **options):
    layer = nn.Linear(width, width, **options)
    layer.weight.data *= factor
    return layer


def after_hot(norm):
    return lambda: Function(lambda first, last, x: last(first(x)), hot(), norm())


FOLDED = {
    "residual": (models.Residual, rows(10)),
    "own_casts": (lambda: Function(lambda a, b, x: b(a(x)), hot(300), models.OwnCasts()), rows(3)),
    "faint": (models.Faint, rows(0.1)),
    "layer_norm": (after_hot(lambda: nn.LayerNorm(8)), rows(10)),
    "rms_norm": (after_hot(lambda: nn.RMSNorm(8)), rows(10)),
    "group_norm": (after_hot(lambda: nn.GroupNorm(1, 8)), rows(10)),
    "normalize": (lambda: Function(lambda a, x: F.normalize(a(x)), hot()), rows(10)),
    "cosine": (
        lambda: Function(lambda a, b, x: F.cosine_similarity(a(x), b(x)), hot(), hot()),
        rows(10),
    ),
    "tied": (models.Tied, [(torch.arange(16),), (torch.arange(3),)]),
}


@pytest.mark.parametrize("name", FOLDED)
def test_exponents_fold_into_weights_numbers_and_epsilons(name):
    make, calls = FOLDED[name]
    model = make()
    fixed, plan = rescale(model, calls[:-1])
    assert plan.verified and not plan.entries and not wide_nodes(fixed), plan
    assert plan.rescaling.tensors and not plan.rescaling.multiplications, plan
    assert off(fixed, model, calls[-1]) < 0.01


def test_tied_weights_stay_one_tensor():
    make, calls = FOLDED["tied"]
    fixed, _ = halfwatch.repair(export(make(), calls[0]), calls, rescale=True)
    assert fixed.state_dict["embed.weight"] is fixed.state_dict["head.weight"]


def test_running_statistics_that_do_not_fit_are_scaled():
    model, calls = models.LargeWeight(), rows(500)
    fixed, plan = rescale(model, calls)
    assert not wide_nodes(fixed) and off(fixed, model, calls[0]) < 0.01
    assert any(x.weight and x.name == "norm.running_var" for x in plan.rescaling.tensors)


def test_an_input_has_nothing_to_fold_into_and_the_plan_lists_its_multiplication():
    model, calls = Function(rms_norm), rows(300)
    fixed, plan = rescale(model, calls)
    (added,) = plan.rescaling.multiplications
    assert (added.tensor, added.reader, added.dtype) == ("inputs_0", "aten::pow", "fp16")
    (node,) = (x for x in fixed.graph.nodes if x.args[1:] == (added.factor,))
    assert node.target is torch.ops.aten.mul.Tensor and not wide_nodes(fixed)
    squares = next(x for x in plan.rescaling.tensors if x.name == "pow_1")
    before = math.log2(65504 / max(x.pow(2).max() for (x,) in calls))
    assert squares.exponent == -2 * math.log2(added.factor) and not squares.weight
    assert (squares.headroom_before, plan.rescaling.headroom_before) == pytest.approx([before] * 2)
    assert squares.headroom_after == pytest.approx(before + squares.exponent)
    assert plan.rescaling.headroom_after >= 1
    assert "1 multiplication in fp16 at pow" in str(plan)
    again = halfwatch.Plan.from_json(plan.to_json())
    assert again.to_json() == plan.to_json() and str(again) == str(plan)


def test_a_model_that_fits_is_left_as_it_is():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    fixed, plan = rescale(model, rows(1))
    assert not plan.rescaling.tensors and not plan.rescaling.multiplications
    assert all(fixed.state_dict[k].equal(x.half()) for k, x in model.state_dict().items())


def test_the_result_repeats_and_the_original_is_unchanged():
    model = models.Residual()
    program, before = export(model, rows(10)[0]), model.hot.weight.clone()
    plans = [halfwatch.repair(program, rows(10), rescale=True)[1].to_json() for _ in range(2)]
    assert plans[0] == plans[1] and program.state_dict["hot.weight"].equal(before)


def test_an_outlier_in_another_layer_fits_too():
    model = models.Outliers()
    fixed, _ = rescale(model, [models.with_feature(1)])
    assert not wide_nodes(fixed) and off(fixed, model, models.with_feature(2)) < 0.01


@pytest.mark.parametrize("seen", [True, False])
def test_a_row_of_zeros_gives_zeros_although_the_epsilon_is_scaled_away(seen):
    model = Function(lambda a, x: rms_norm(a(x)), hot(bias=False))
    padded = noise(4, 8, scale=10) * torch.tensor([[1], [0], [1], [1]])
    fixed, _ = rescale(model, [(padded,)] if seen else rows(10))
    assert not wide_nodes(fixed)
    torch.testing.assert_close(run(fixed, (padded,)).float(), model(padded), atol=0.01, rtol=0)


def test_an_epsilon_that_does_more_than_guard_stays_in_fp32():
    model = Function(lambda a, x: a((x.relu() + 1e-12).log()), nn.Linear(8, 8))
    fixed, plan = rescale(model, [(noise(3, 8).abs() + 1,)])
    assert "no scale serves: add's constant 1e-12 does not fit" in str(plan)
    assert off(fixed, model, (noise(3, 8),)) < 0.01 and plan.narrow_weights == 1


def outlier_beside_quiet_rows(outlier):
    x = noise(6, 512)
    x[0, 0] = outlier
    return (x,)


def test_a_mean_of_squares_is_a_sum_where_it_would_be_subnormal():
    model, call = Function(rms_norm), outlier_beside_quiet_rows(60000)
    plan, fixed, alone = rescaled(torch.export.export(model, call), [call])
    assert "aten::mean" in [x.reader for x in plan.rescaling.multiplications]
    assert not wide_nodes(fixed) and off(fixed, model, call) < 0.001
    torch.testing.assert_close(alone.module()(*call), model(*call))


def test_a_range_wider_than_fp16_has_stays_in_fp32_with_that_reason():
    model = Function(lambda a, b, x: b(rms_norm(a(x))), hot(1e3, bias=False), nn.Linear(8, 8))
    call = (noise(4, 8) * torch.tensor([[1e4], [1e-3], [1], [1]]),)
    fixed, plan = rescale(model, [call])
    assert "a wider range than fp16 has" in str(plan) and off(fixed, model, call) < 0.01
    assert plan.narrow_weights == 1 and not any("linear" in name for name in wide_nodes(fixed))


def test_rotary_positions_stay_in_fp32_and_the_rest_is_scaled():
    model = Function(lambda a, b, x: b(rms_norm(a(x))), hot(), models.Rotary())
    _, plan = rescale(model, rows(10))
    assert plan.entries and only_positions(plan) and plan.rescaling.tensors


def test_an_op_with_no_rule_gets_unscaled_operands():
    def both(first, x):
        y = first(x)
        return rms_norm(y) + torch.atan(y)

    model = Function(both, hot(300))
    fixed, plan = rescale(model, rows(10))
    assert len(plan.rescaling.multiplications) == 1 and not wide_nodes(fixed)
    assert off(fixed, model, rows(10)[2]) < 0.01


class CachedAttention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.stream, self.qkv, self.out, self.fused = hot(), nn.Linear(8, 24), hot(), fused

    def forward(self, x, keys, values, keep):
        x = self.stream(x)
        q, k, v = self.qkv(rms_norm(x)).chunk(3, -1)
        keys, values = torch.cat([keys, k]), torch.cat([values, v])
        mask = (1.0 - keep.to(x.dtype)) * models.LOWEST
        if self.fused:
            y = F.scaled_dot_product_attention(q, keys, values, mask[None])
        else:
            y = (q @ keys.T + mask).softmax(-1) @ values
        return rms_norm(x + self.out(y)), keys, values


@pytest.mark.parametrize("fused", [False, True])
def test_a_cache_goes_in_and_out_unscaled_and_a_mask_still_masks(fused):
    model, keep = CachedAttention(fused).eval(), torch.ones(5, dtype=torch.long)
    call = (noise(1, 8, scale=10), noise(4, 8), noise(4, 8, seed=1), keep)
    fixed, plan = halfwatch.repair(torch.export.export(model, call), [call], rescale=True)
    assert not wide_nodes(fixed) and plan.rescaling.headroom_after >= 1
    other = (*call[:2], call[2].index_fill(0, torch.tensor(1), 1e3), torch.tensor([1, 0, 1, 1, 1]))
    for got, want in zip(run(fixed, other), model(*other), strict=True):
        assert torch.dist(got.float(), want) < 0.005 * want.norm()


def test_a_buffer_that_is_written_keeps_its_scale_from_call_to_call():
    model, calls = models.Total(), [(noise(4, 8, scale=300, seed=i),) for i in range(3)]
    fixed, _ = halfwatch.repair(torch.export.export(model, calls[0]), calls, rescale=True)
    assert not wide_nodes(fixed)
    module, model = fixed.module(), models.Total()
    for (x,) in calls:
        torch.testing.assert_close(module(x.half()).float(), model(x), rtol=0.005, atol=0)


def test_a_result_that_does_not_fit_is_refused():
    with pytest.raises(halfwatch.Error, match=r"the result reaches .* does not fit fp16"):
        rescale(hot(), rows(10))


@pytest.mark.parametrize("make", [lambda model: model, torchscript.script])
def test_a_model_with_no_graph_of_ops_is_told_to_export(make):
    with pytest.raises(halfwatch.Error, match=r"use torch\.export\.export first"):
        halfwatch.repair(make(nn.Linear(8, 8)), rows(1), rescale=True)


def test_bf16_is_refused():
    with pytest.raises(halfwatch.Error, match="rescaling is for fp16"):
        rescale(models.Residual(), rows(10), dtype=torch.bfloat16)


def test_without_the_solver_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    with pytest.raises(halfwatch.Error, match=r"pip install 'halfwatch\[rescale\]'"):
        rescale(models.Residual(), rows(10))


def test_the_solver_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(highs, "SECONDS", 0)
    with pytest.raises(halfwatch.Error, match="found no scales in 0 s"):
        rescale(models.Outliers(), [models.with_feature(1)])


@pytest.mark.parametrize(
    ("then", "works"), [(rms_norm, True), (lambda y: (y @ y.T).softmax(-1), False)]
)
def test_the_fix_line_mentions_rescaling_where_it_works(then, works):
    model, calls = Function(lambda a, x: then(a(x)), hot(300)), rows(10)[:1]
    _, plan = rescale(model, calls, tolerance=0.5)
    report = halfwatch.run(lambda: model.half()(calls[0][0].half()))[1]
    assert ("--rescale" in str(report)) == works == (not plan.entries)


def fp32_nodes(proto):
    """Other than the casts at the edges."""
    graph = onnx.shape_inference.infer_shapes(proto).graph
    wide = {x.name for x in graph.value_info if x.type.tensor_type.elem_type == 1}
    return [node.op_type for node in graph.node if node.output[0] in wide]


def rescale_onnx(folder, proto, *inputs):
    given = [tuple(map(torch.from_numpy, inputs))]
    fixed, plan = halfwatch.repair(onnx_graphs.loaded(folder, proto), given, rescale=True)
    fixed.save(folder / "fixed.onnx")
    written = onnx.load(folder / "fixed.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert (written.graph.input, written.graph.output) == (proto.graph.input, proto.graph.output)
    return written, plan


def onnx_off(written, proto, **feeds):
    got, want = (onnx_graphs.under_reference(x, **feeds)[0] for x in (written, proto))
    return onnx_graphs.distance(got, want)


def test_an_onnx_file_is_all_fp16_between_its_edges(tmp_path):
    written, plan = rescale_onnx(tmp_path, proto := onnx_graphs.norm(), onnx_graphs.LOUD)
    assert not fp32_nodes(written) and not plan.rescaling.multiplications
    assert plan.block_list is None and plan.narrow_weights == 1
    assert onnx_off(written, proto, x=onnx_graphs.OTHER) < 0.005


def test_a_fused_norm_is_right_on_a_row_far_quieter_than_any_given(tmp_path):
    text = """g (float[N, 8] x) => (float[N, 8] y) {
      h = Gemm(x, w, bias) y = LayerNormalization(h, bias) }"""
    array = onnx_graphs.noise
    proto = onnx_graphs.model(text, w=array(8, 8, scale=1e4), bias=array(8))
    written, _ = rescale_onnx(tmp_path, proto, array(4, 8))
    got, want = (onnx_graphs.under_runtime(x, x=array(1, 8, scale=0))[0] for x in (written, proto))
    assert not fp32_nodes(written) and onnx_graphs.distance(got, want) < 0.005


def test_an_initializer_that_a_caller_may_replace_is_not_scaled(tmp_path):
    proto = onnx_graphs.norm()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [8, 8]))
    given = [(torch.from_numpy(onnx_graphs.LOUD),)]
    _, plan = halfwatch.repair(onnx_graphs.loaded(tmp_path, proto), given, rescale=True)
    assert plan.rescaling.multiplications and not plan.entries
    assert "w" not in [x.name for x in plan.rescaling.tensors]


@pytest.mark.parametrize(
    ("nodes", "share"),
    [
        ("y = Resize(h, , scales)", 1),
        ("d = MatMul(x, v) c = Cast<to=7>(d) n = Reshape(c, two) y = Tile(h, n)", 0.5),
    ],
)
def test_a_weight_that_decides_a_size_counts_and_a_resizes_scales_do_not(nodes, share, tmp_path):
    text = f"g (float[1, 2] x) => (float[A, B] y) {{ h = MatMul(x, w) {nodes} }}"
    ones = torch.ones(2, 2).numpy()
    proto = onnx_graphs.model(text, w=ones, v=ones, scales=ones[0] * 2, two=[2])
    assert rescale_onnx(tmp_path, proto, ones[:1])[1].narrow_weights == share


def test_an_onnx_input_is_cast_before_it_is_sliced(tmp_path):
    text = """g (float[2, 8] x) => (float[1, 8] y) {
      a, b = Split<num_outputs=2>(x) c = Relu(a) y = Add(b, c) }"""
    written, _ = rescale_onnx(tmp_path, onnx_graphs.model(text), onnx_graphs.noise(2, 8))
    assert not fp32_nodes(written)


@pytest.mark.parametrize("opset", [11, 17, 21])
def test_an_onnx_mean_is_a_sum_in_each_opset(opset, tmp_path):
    mean = "ReduceMean(squares, last)" if opset >= 18 else "ReduceMean<axes=[-1]>(squares)"
    text = f"""g (float[N, 512] x) => (float[N, 512] y) <float eps = {{1e-6}}> {{
      squares = Mul(x, x) mean = {mean} guarded = Add(mean, eps) root = Sqrt(guarded)
      y = Div(x, root) }}"""
    proto, (x,) = onnx_graphs.model(text, opset, last=[-1]), outlier_beside_quiet_rows(30000)
    written, _ = rescale_onnx(tmp_path, proto, x.numpy())
    assert "ReduceSum" in [node.op_type for node in written.graph.node]
    assert not fp32_nodes(written) and onnx_off(written, proto, x=x.numpy()) < 0.001


@pytest.mark.parametrize(
    ("given", "output"), [("m.pt2", "f.pt2"), ("m.pt2", "f.onnx"), ("m.onnx", "f.onnx")]
)
def test_the_command_writes_a_rescaled_file(given, output, tmp_path, monkeypatch, capfd):
    (x,) = call = rows(200)[0]
    torch.export.save(export(models.Residual(), call), tmp_path / "m.pt2")
    onnx.save(onnx_graphs.norm(), tmp_path / "m.onnx")
    torch.save(x, tmp_path / "x.pt")
    line = f"repair {given} x.pt -o {output} --rescale --json plan.json"
    code, out, _ = onnx_graphs.command(monkeypatch, capfd, tmp_path, line)
    assert code == 0 and out.startswith("halfwatch: rescaled for fp16, with 0 ")
    assert json.loads((tmp_path / "plan.json").read_text())["rescaling"]["tensors"]
    if output == "f.onnx":
        assert not fp32_nodes(onnx.load(tmp_path / output))
    else:
        assert not wide_nodes(torch.export.load(tmp_path / output))


def test_the_command_refuses_torchscript(tmp_path, monkeypatch, capfd):
    torchscript.save(torchscript.script(nn.Linear(8, 8)), tmp_path / "m.pt")
    line = "repair m.pt f32:2x8 --rescale -o"
    code, _, error = onnx_graphs.command(monkeypatch, capfd, tmp_path, f"{line} f.onnx")
    assert code == 2 and "use torch.export.export first" in error
    assert_refused(execute(tmp_path, COMMAND, *line.split(), "f.pt"), "--rescale takes an")
