"""`halfwatch repair`, and ONNX."""

import json
import sys

import numpy
import onnx.reference
import pytest
import torch
from onnxruntime.transformers.onnx_model import OnnxModel

import halfwatch
import halfwatch._cli.commands
import onnx
import repair_models as models
import torchscript
from commands import COMMAND, assert_refused, execute
from repair_models import rows


class Scores(torch.nn.Module):
    """Its scores are out of range only where attention is made of plain ops."""

    def forward(self, x):
        y = x[None, None]
        return torch.nn.functional.scaled_dot_product_attention(y, y, y)[0, 0]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scores, self.casts, self.residual = Scores(), models.OwnCasts(), models.Residual()
        self.residual.first.weight.data *= 50
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.residual(self.casts(self.scores(x)))


*CALLS, (UNSEEN,) = rows(300)
INPUTS = ("x0.pt", "x1.pt")


def exported(model):
    return torch.export.export(model, CALLS[0], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repair")
    torchscript.script(Model()).save(folder / "model.pt")
    torch.export.save(exported(Model()), folder / "model.pt2")
    for name, (x,) in zip(INPUTS, CALLS, strict=True):
        torch.save(x, folder / name)
    return folder


@pytest.fixture
def installed(folder, monkeypatch, capfd):
    """The command that pip installs, in this process, since importing torch takes a while."""

    def call(*words):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "argv", ["halfwatch", "repair", *words])
        with pytest.raises(SystemExit) as end:
            halfwatch._cli.commands.command()
        return end.value.code, *capfd.readouterr()

    return call


def error(output, model=None):
    truth = (model or Model())(UNSEEN)
    return (torch.dist(torch.as_tensor(output).float(), truth) / truth.norm()).item()


def under_reference(model, x):
    with numpy.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(
            None, {model.graph.input[0].name: x.numpy()}
        )[0]


def test_the_written_files_run_where_halfwatch_cannot_be_imported(folder, installed):
    code, out, err = execute(folder, COMMAND, "repair", "model.pt", "-o", "fixed.pt", *INPUTS)
    assert code == 0, out + err
    assert "of the weights" in out and "keep    residual.hot in fp32: linear" in out
    code, _, _ = installed("model.pt2", "-o", "fixed.pt2", "--json", "plan.json", *INPUTS)
    plan = json.loads((folder / "plan.json").read_text())
    assert (code, plan["verified"], plan["dtype"]) == (0, True, "fp16")
    torch.save(UNSEEN.half(), folder / "unseen.pt")
    script = (
        "import sys; sys.modules['halfwatch'] = None; import torch, torchscript;"
        "x = torch.load('unseen.pt');"
        "torch.save([torchscript.load('fixed.pt')(x), torch.export.load('fixed.pt2').module()(x)],"
        " 'outputs.pt')"
    )
    assert execute(folder, sys.executable, "-c", script)[0] == 0
    assert max(map(error, torch.load(folder / "outputs.pt"))) < 0.01


@pytest.mark.parametrize("model", ["model.pt", "model.pt2"])
def test_onnx_is_right_where_it_really_computes_in_fp16(folder, installed, model):
    code, out, err = installed(model, "-o", "fixed.onnx", *INPUTS)
    assert code == 0, out + err
    assert "unfused, scaled_dot_product_attention" in out
    output = under_reference(onnx.load(folder / "fixed.onnx"), UNSEEN.half())
    assert output.dtype == numpy.float16 and error(output) < 0.01


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_failure_leaves_the_old_file(folder, installed, suffix):
    old = folder / f"old{suffix}"
    old.write_text("old")
    before = set(folder.iterdir())
    words = (f"model{suffix}", "-o", old.name, "--tolerance", "1e-6", "--json", "no.json", *INPUTS)
    code, out, _ = (
        installed(*words) if suffix == ".pt2" else execute(folder, COMMAND, "repair", *words)
    )
    assert (code, "no repair for fp16" in out) == (1, True)
    assert (old.read_text(), set(folder.iterdir())) == ("old", before)


def test_an_export_that_is_wrong_is_not_written(folder, installed, monkeypatch):
    export = halfwatch._onnx.export.export
    wrong = exported(models.Gelu())
    monkeypatch.setattr(halfwatch._onnx.export, "export", lambda _, *rest: export(wrong, *rest))
    code, out, _ = installed("model.pt2", "-o", "wrong.onnx", *INPUTS)
    assert (code, "in the written model, the result is" in out) == (1, True)
    assert not (folder / "wrong.onnx").exists()


def test_a_tuple_ends_a_call_that_could_take_more(folder):
    torch.manual_seed(0)
    torchscript.script(models.Branches()).save(folder / "branches.pt")
    torch.save(CALLS[0], folder / "short.pt")
    torch.save((*CALLS[1], 3), folder / "long.pt")
    words = (COMMAND, "repair", "branches.pt", "-o", "out.pt", "--json", "-", "short.pt", "long.pt")
    code, out, err = execute(folder, *words)
    assert code == 0, err
    assert json.loads(out)["narrow_weights"] > 0.5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("model.pt", "-o", "model.pt", "x0.pt"), "would overwrite"),
        (("model.pt", "-o", "a.pt2", "x0.pt"), "written as .pt or .onnx"),
        (("model.pt", "-o", "a.pt"), "does not take the inputs"),
        (("model.pt2", "-o", "a.pt"), "written as .pt2 or .onnx"),
        (("model.pt2", "-o", "none/a.pt2"), "there is no folder"),
        (("model.pt2", "-o", "a.pt2", "--json", "a.pt2"), "both name"),
        (("model.pt2", "-o", "a.pt2", "--dtype", "int64"), "must be fp16 or bf16"),
        (("x0.pt", "-o", "a.onnx"), "is not TorchScript"),
    ],
)
def test_misuse_names_its_cause(folder, installed, words, cause):
    compiled = words[0] == "model.pt"
    assert_refused(
        execute(folder, COMMAND, "repair", *words) if compiled else installed(*words), cause
    )


def converted(wide, x, names):
    converter = OnnxModel(onnx.load_from_string(wide.SerializeToString()))
    converter.convert_float_to_float16(use_symbolic_shape_infer=False, node_block_list=names)
    converter.topological_sort()
    return under_reference(converter.model, x)


class Alibi(torch.nn.Module):
    def forward(self, x):
        return (x[:, 0] + 2.7 * torch.arange(x.shape[0])).softmax(0)


class Padded(torch.nn.Module):
    def forward(self, x):
        return (x + (1 - (x > 0).to(x.dtype)) * -1e9).softmax(-1)


def test_a_block_list_follows_a_mask_and_a_forecast_counts_the_inside_of_attention():
    model, x = Padded().eval(), torch.tensor([[1.0, -1], [-1, -1]])
    wide = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    report = halfwatch.forecast(lambda: model(x), model=model, narrow_casts=True)
    assert converted(wide, x, halfwatch.node_block_list(report, wide)).tolist() == model(x).tolist()
    assert not halfwatch.forecast(lambda: Scores()(UNSEEN), narrow_casts=True).ok


class Waves(torch.nn.Module):
    def forward(self, x):
        return (x[:, None].float() * torch.tensor([1, 0.3, 0.01])).sin()


@pytest.mark.parametrize(
    ("model", "given", "other"),
    [
        (torch.nn.Sequential(torch.nn.RMSNorm(8, 1e-6), torch.nn.Linear(8, 8)), UNSEEN, UNSEEN),
        (Scores(), UNSEEN, UNSEEN),
        (Alibi(), UNSEEN[:4] / 300, models.noise(4000, 8)),
        (Waves(), torch.arange(4), torch.arange(4096)),
    ],
)
def test_a_block_list_covers_the_insides_of_ops_and_positions(model, given, other):
    sizes = [{0: torch.export.Dim.DYNAMIC}]
    wide = torch.onnx.export(
        model.eval(), (given,), dynamo=True, dynamic_shapes=sizes, verbose=False
    ).model_proto
    names = halfwatch.node_block_list(
        halfwatch.forecast(lambda: model(given), model=model, narrow_casts=True), wide
    )
    truth = model(other)
    mended, plain = (
        torch.dist(torch.tensor(converted(wide, other, one)), truth) / truth.norm()
        for one in (names, [])
    )
    assert mended < 0.01 and not plain < 0.05
    assert not [node for node in wide.graph.node if node.op_type == "Gemm" and node.name in names]


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_onnx_in_bf16_is_valid_and_a_replaced_file_stays_private(folder, installed, suffix):
    model, x = (
        torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.MaxPool2d(2)),
        models.noise(1, 3, 8, 8),
    )
    torch.save(x, folder / "image.pt")
    if suffix == ".pt":
        torchscript.trace(model, x).save(folder / "conv.pt")
    else:
        torch.export.save(torch.export.export(model, (x,)), folder / "conv.pt2")
    output = folder / f"conv{suffix}.onnx"
    output.touch(0o600)
    code, out, err = installed(f"conv{suffix}", "--dtype", "bf16", "-o", output.name, "image.pt")
    assert code == 0, out + err
    onnx.checker.check_model(output, full_check=True)
    assert output.stat().st_mode & 0o777 == 0o600


def test_an_invalid_onnx_file_is_not_written(folder, installed, monkeypatch):
    monkeypatch.setattr(halfwatch._onnx.export, "BF16_OPSET", 20)
    torch.export.save(torch.export.export(torch.nn.Conv1d(8, 1, 1), (UNSEEN.T,)), folder / "c.pt2")
    code, _, err = installed("c.pt2", "--dtype", "bf16", "-o", "invalid.onnx")
    assert code == 2 and "unsupported type" in err
    assert not (folder / "invalid.onnx").exists()


def test_a_block_list_mends_what_the_converter_breaks():
    model = Model()
    model.scores = torch.nn.Identity()

    def forecast(**options):
        return halfwatch.forecast(lambda: [model(*call) for call in CALLS], model=model, **options)

    assert forecast().first.scope == "residual.hot"
    report = forecast(narrow_casts=True)
    assert (report.first.scope, report.first.op) == ("casts", "aten::pow")

    wide = torch.onnx.export(exported(model), dynamo=True, verbose=False).model_proto
    names = halfwatch.node_block_list(report, wide)
    assert error(converted(wide, UNSEEN, names), model) < 0.01
    assert not error(converted(wide, UNSEEN, []), model) < 0.25
    matmuls = [node.name in names for node in wide.graph.node if node.op_type == "Gemm"]
    assert matmuls == [False, False, True, False]

    with pytest.raises(halfwatch.Error, match="not of a watch"):
        halfwatch.node_block_list(halfwatch.run(lambda: model(UNSEEN))[1], wide)
    with pytest.raises(halfwatch.Error, match="as model="):
        halfwatch.node_block_list(
            halfwatch.forecast(lambda: model(UNSEEN), narrow_casts=True), wide
        )
    for node in wide.graph.node:
        node.ClearField("metadata_props")
    with pytest.raises(halfwatch.Error, match="dynamo=True"):
        halfwatch.node_block_list(report, wide)
