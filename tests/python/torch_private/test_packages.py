"""AOTInductor packages with probes."""

import concurrent.futures
import sys
from zipfile import ZipFile

import pytest
import torch
from torch import nn

import compiled_models
import halfwatch
from commands import COMMAND, MODULE, PROGRAMS, assert_refused, execute

INSTALLED = (sys.executable, "-c", "from halfwatch._cli.commands import command; command()")
ODD_NAME = 'say "it\'s" \\ ??/ é'


class RmsNorm(nn.Module):
    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.weight = nn.Parameter(torch.full((64,), float(gain)))

    def forward(self, x):
        return x * self.weight


class Hundredfold(nn.Module):
    def forward(self, x):
        return x * 100


class Mixed(nn.Module):
    """Sound for inputs near 300, and overflows in its odd gain for those near 3000."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.first, self.second = RmsNorm(), nn.Linear(64, 64), nn.Linear(64, 64)
        self.gains = nn.ModuleDict({"plain": Gain(1), ODD_NAME: Hundredfold()})
        self.taken, self.skipped = Gain(2), Gain(3)
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x):
        normed = self.norm(x)
        hidden = self.second(self.first(normed).relu() + 1)
        joined = torch.cat([hidden, *(gain(x) for gain in self.gains.values())])
        attended = nn.functional.scaled_dot_product_attention(*[hidden[None, None]] * 3)
        self.total.add_(normed.sum(0))
        chosen = torch.cond(normed.sum() > 0, self.taken, self.skipped, (hidden,))
        special = torch.special.polygamma(1, hidden.float().abs() + 1).kthvalue(2).values
        return normed, joined, attended, hidden.topk(3).values, chosen, special


def near(value, rows=5):
    return (value * (1 + torch.rand(rows, 64) / 10)).half()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    rows = {0: torch.export.Dim("rows", min=2)}
    model = Mixed().half().requires_grad_(False)
    program = torch.export.export(model, (near(1),), dynamic_shapes=(rows,))
    torch.export.save(program, folder / "model.pt2")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        built = pool.submit(execute, folder, *INSTALLED, "compile", "model.pt2", "-o", "probed.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "stock.pt2"))
    assert built.result()[0] == 0, built.result()
    return folder


def load(path):
    return torch._inductor.aoti_load_package(str(path))


@pytest.fixture
def mixed(folder):
    return load(folder / "probed.pt2")


def test_results_are_those_of_the_stock_package_to_the_bit(folder):
    # In a process of its own, where halfwatch is imported last.
    code = """import torch, torch._inductor.codecache
stock, probed = map(torch._inductor.aoti_load_package, ("stock.pt2", "probed.pt2"))
inputs = [(300 * torch.rand(rows, 64)).half() for rows in (2, 5, 300)]
alone = [probed(x) for x in inputs]
import halfwatch  # only now, and it must still see inside
for x, outputs in zip(inputs, alone):
    watched, report = halfwatch.run(lambda: probed(x))
    same = [a.equal(b) and a.equal(c) for a, b, c in zip(stock(x), outputs, watched)]
    print(report.ok, all(same))"""
    assert execute(folder, sys.executable, "-c", code)[:2] == (0, "True True\n" * 3)


def test_a_norm_that_fails_eagerly_is_ok_compiled(mixed, mode):
    x = near(300)
    assert not RmsNorm()(x).any()
    outputs, report = halfwatch.run(lambda: mixed(x))
    assert report.ok, report
    torch.testing.assert_close(outputs[0].float(), RmsNorm()(x.float()), rtol=1e-3, atol=0)


def test_each_op_is_seen_once_in_its_module(mixed):
    x = near(1)
    outputs, report = halfwatch.run(lambda: mixed(x))
    ops = [(op.op.split("::")[1], op.scope) for op in report.ops]
    names = [name for name, _ in ops]
    assert [scope for name, scope in ops if name == "addmm"] == ["first", "second"]
    assert [op.op for op in report.ops if op.outputs[0].stats.max == outputs[4].max()] == [
        "aten::mul"
    ]
    assert names.count("topk") == names.count("kthvalue") == 1
    assert sum("attention" in name for name in names) == 1
    (plain,) = (op for op in report.ops if op.scope == "gains.plain")
    assert plain.outputs[0].shape == [5, 64]
    assert plain.outputs[0].stats.max == outputs[1][5:10].max()


def test_a_write_into_a_concatenation_is_blamed(mixed, mode):
    x = near(3000)
    first = halfwatch.run(lambda: mixed(x))[1].first
    assert (first.kind, first.op, first.scope) == ("overflow", "aten::mul", f"gains.{ODD_NAME}")
    assert first.source == f"{__file__}:{Hundredfold.forward.__code__.co_firstlineno + 1}"
    assert (first.evidence, first.true_max) == ("replay", 100 * x.max().item())


def test_a_buffer_that_overflows_over_many_calls_is_blamed(mixed, mode):
    x = near(1, 8000)
    with halfwatch.watch() as watch:
        for _ in range(9):
            mixed(x)
    first = watch.report.first
    assert (first.kind, first.op) == ("overflow", "aten::add")
    assert 65504 < first.true_max < 75000


def test_a_bad_weight_is_named(mixed):
    mixed.load_constants(
        {"gains.plain.weight": torch.full((64,), torch.nan).half()}, check_full_update=False
    )
    x = near(1)
    first = halfwatch.run(lambda: mixed(x))[1].first
    assert (first.kind, first.scope) == ("bad_input", "gains.plain")
    assert "from gains.plain.weight" in first.reason


def test_threads_on_one_loader_get_their_own_verdicts(folder):
    shared = torch._C._aoti.AOTIModelPackageLoader(
        str(folder / "probed.pt2"), "model", False, 3, -1
    )

    def verdicts(value):
        x = near(value)
        return {halfwatch.run(lambda: shared.run([x]))[1].ok for _ in range(10)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(verdicts, [1, 3000, 300, 3000])) == [{True}, {False}, {True}, {False}]


def test_a_package_may_be_unloaded_before_its_watch_ends(folder, mode):
    with halfwatch.watch() as watch:
        package = load(folder / "probed.pt2")
        package(near(3000))
        del package
    assert watch.report.first.scope == f"gains.{ODD_NAME}"


def test_a_package_without_probes_is_unobserved_only_where_it_runs(folder):
    x = near(3000)

    def unobserved(work):
        with halfwatch.watch() as watch:
            x + 1
            work()
        return [unseen.op for unseen in watch.report.unobserved]

    stock = load(folder / "stock.pt2")
    assert unobserved(lambda: stock(x)) == ["AOTInductor package"]
    assert unobserved(lambda: None) == []
    assert unobserved(lambda: load(folder / "stock.pt2")(x)) == ["AOTInductor package"]


class Flagged(nn.Linear):
    def forward(self, double, x):
        return super().forward(x) * (2 if double else 1)


def test_the_command_takes_a_flag_and_weights_that_lie_apart(tmp_path):
    model, x = Flagged(8, 2).half(), torch.full((1, 8), 100).half()
    nn.init.constant_(model.weight, 50)
    apart = {
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "pickle_weights",
    }
    program = torch.export.export(model, (True, x))
    halfwatch.compile_package(program, tmp_path / "apart.pt2", inductor_configs=apart)
    torch.save((True, x), tmp_path / "call.pt")
    for words, status in [("1x8:fp16", 0), ("true 1x8:fp16", 0), ("call.pt", 1)]:
        assert execute(tmp_path, COMMAND, "run", "apart.pt2", *words.split())[0] == status

    def repacked(rename):
        with ZipFile(tmp_path / "apart.pt2") as old, ZipFile(tmp_path / "new.pt2", "w") as new:
            for name in old.namelist():
                new.writestr(rename(name), old.read(name))
        return "new.pt2"

    renamed = repacked(lambda name: name.replace("/model/", "/encoder/"))
    assert execute(tmp_path, COMMAND, "run", renamed, "call.pt")[0] == 1
    bare = repacked(lambda name: name.replace("weights_config", "other"))
    assert_refused(execute(tmp_path, COMMAND, "run", bare, "call.pt"), "does not hold its weights")


def test_raise_reaches_the_caller_as_it_is(mixed):
    x = near(3000)
    with pytest.raises(halfwatch.FindingError):
        halfwatch.run(lambda: mixed(x), on_finding="raise", strict=True, synchronous=True)


def test_a_program_without_halfwatch_runs_it_and_exec_sees_inside(folder):
    host = (PROGRAMS / "package_host", "probed.pt2")
    assert execute(folder, *host, "300", "1") == (0, "1\n", "")
    code, out, err = execute(folder, COMMAND, "exec", "--", *host, "300", "3")
    assert (code, out) == (0, "1\n"), err
    code, _, err = execute(folder, COMMAND, "exec", "--", *host, "3000", "3")
    assert (code, "overflow in aten::mul" in err, "at      gains.say" in err) == (1, True, True)


def test_one_command_runs_a_package_and_an_exported_program(folder):
    torch.save(near(300), folder / "x.pt")
    assert execute(folder, COMMAND, "run", "probed.pt2", "x.pt")[0] == 0
    code, out, _ = execute(folder, *INSTALLED, "run", "probed.pt2", "-i", "4x64:fp16:3000")
    assert (code, "overflow in aten::mul" in out) == (1, True)
    code, out, _ = execute(folder, COMMAND, "run", "stock.pt2", "x.pt")
    assert (code, "halfwatch compile model.pt2" in out) == (3, True)
    code, _, err = execute(folder, *INSTALLED, "run", "model.pt2", "-i", "x.pt")
    assert (code, "overflow in aten::pow" in err) == (1, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run probed.pt2", "takes the tensors among (arg0)"),
        ("run probed.pt2 4x8:fp16", "unmatched dim"),
        ("run probed.pt2 4x64:fp32", "unmatched dtype"),
        ("run probed.pt2 4x64 --dtype fp16", "leave out --dtype"),
        ("forecast probed.pt2 4x64:fp16", "before it was compiled"),
        ("run model.pt2", "python -m halfwatch model.pt2"),
        ("compile model.pt2 -o other.pt2", "pip"),
    ],
)
def test_the_compiled_command_refuses(folder, words, cause):
    assert_refused(execute(folder, COMMAND, *words.split()), cause)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("model.pt2 -o ./model.pt2", "would overwrite"),
        ("probed.pt2 -o other.pt2", "compiled AOTInductor package"),
        ("model.pt2 -o package.so", "must end in .pt2"),
        ("model.pt2 -o nowhere/package.pt2", "cannot write there"),
        ("missing.pt2 -o other.pt2", "no such file"),
        ("model.pt2", "--output"),
    ],
)
def test_compile_refuses(folder, words, cause, monkeypatch, capsys):
    from halfwatch._cli import commands

    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["halfwatch", "compile", *words.split()])
    assert_refused((commands.main(commands.compile_exported), *capsys.readouterr()), cause)


def test_the_module_points_from_a_package_to_the_command(folder):
    assert_refused(execute(folder, *MODULE, "probed.pt2"), "halfwatch run probed.pt2")


@pytest.mark.parametrize("missing", ["Scheduler._codegen", "NopKernelSchedulerNode"])
def test_another_inductor_is_refused_by_version(tmp_path, monkeypatch, missing):
    from halfwatch._torch_private.compiler import inductor as _inductor

    class Changed:
        Scheduler = object if "." in missing else _inductor.scheduling.Scheduler

    monkeypatch.setattr(_inductor, "scheduling", Changed)
    (old := tmp_path / "package.pt2").write_text("the last one")
    with pytest.raises(halfwatch.Error, match="cannot attach") as refusal:
        halfwatch.compile_package(torch.export.export(RmsNorm(), (near(1),)), package_path=old)
    assert torch.__version__ in str(refusal.value)
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "the last one")


@pytest.mark.parametrize("name", compiled_models.CASES)
def test_a_model_is_ok_and_its_planted_faults_are_placed(name, tmp_path, pytestconfig):
    real = pytestconfig.getoption("real_models")
    case = compiled_models.CASES[name](real)
    program = torch.export.export(case.module, case.calls[0], dynamic_shapes=case.dynamic_shapes)
    package = load(halfwatch.compile_package(program, package_path=tmp_path / "probed.pt2"))
    watched = [halfwatch.run(lambda call=call: package(*call)) for call in case.calls]
    assert all(report.ok for _, report in watched), [str(report) for _, report in watched]
    if real:
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/s.pt2")
        stock = load(path)
        assert all(y.equal(stock(*x)) for x, (y, _) in zip(case.calls, watched, strict=True))

    for module in case.faults:
        weight = case.module.get_submodule(module).weight.data
        with_nan = weight.clone()
        with_nan.view(-1)[1] = torch.nan
        for kind, bad in ("overflow", compiled_models.overflowing(weight)), ("bad_input", with_nan):
            package = load(tmp_path / "probed.pt2")
            package.load_constants({f"{module}.weight": bad}, check_full_update=False)
            first = halfwatch.run(lambda package=package: package(*case.calls[0]))[1].first
            assert (first.kind, first.scope) == (kind, module)
