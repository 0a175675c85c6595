"""How the `halfwatch` command converts a TorchScript model, binds its inputs and saves results."""

import json
from typing import NamedTuple

import pytest
import torch

import torchscript
from commands import COMMAND, assert_refused, execute, rewrite_archive
from models import Norm


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.full((8,), 2000.0)

    def forward(self, x):
        return (x * self.scale).pow(2)


class Containers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.listed = [torch.full((8,), 10.0)]
        self.nested = {"a": (torch.full((8,), 200.0), torch.arange(8))}

    def forward(self, x):
        scale, order = self.nested["a"]
        return (x * self.listed[0] * scale)[:, order].pow(2)


class Numbers(torch.nn.Module):
    def forward(self, x):
        return x * 1e-8


class Promoted(torch.nn.Module):
    def __init__(self, first_op_narrow=False):
        super().__init__()
        self.norm, self.first_op_narrow = Norm(), first_op_narrow

    def forward(self, x):
        return self.norm((x * 2 if self.first_op_narrow else x) + torch.ones(x.shape[0], 8) * 1000)


class Recast(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(8, 8)

    def forward(self, x):
        y = (x.to(x.device) * 2 + 1).masked_fill(x > 1, torch.finfo(x.dtype).min).softmax(-1)
        return self.proj(y.to(x.dtype) + torch.ones(8, dtype=x.dtype))


class OwnNorm(torch.nn.Module):
    def forward(self, x):
        wide = x.to(torch.float32)
        y = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return y.to(x.dtype)


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = OwnNorm()

    def forward(self, x):
        return (self.norm(x) + x * x) / 1000


class CastsBackIfNarrow(torch.nn.Module):
    """As T5's norm does."""

    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(8, 8)

    def forward(self, x):
        y = x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True))
        return self.proj(y if x.dtype == torch.float32 else y.to(x.dtype))


class Amplifies(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((8,), weight))

    def forward(self, x):
        return x * self.weight * 1e4 * 1e4


# Traced or exported, with a loud, quiet or faint input: the exit status, and a text.
CONVERTED = {"recast": Recast(), "own_norm": OwnNorm(), "residual": Residual()}
CONVERTED |= {
    "if_narrow": CastsBackIfNarrow(),
    "amplifies": Amplifies(1.0),
    "faint_weight": Amplifies(1e-9),
}
CONVERSIONS = [
    ("recast {quiet}", 0, "ok"),
    ("own_norm {quiet}", 0, "ok"),
    ("if_narrow {loud}", 3, "export it in fp16"),
    ("amplifies {faint}", 1, "underflow in aten::copy_"),
    ("faint_weight {quiet}", 1, "underflow in aten::copy_"),
]
QUIET = torch.linspace(-2, 2, 16).view(2, 8)


class Batch(torch.nn.Module):
    def forward(self, batch: dict[str, torch.Tensor]):
        return batch["x"] * batch["x"]


class Pair(NamedTuple):
    x: torch.Tensor
    scale: float


class Nested(torch.nn.Module):
    def forward(self, rows: list[dict[str, torch.Tensor]], pair: Pair, sizes: list[int] | None):
        return rows[0]["x"] * pair.x * pair.scale


class Plain(torch.nn.Module):
    def forward(
        self, x, times: int, scale: float, negate: bool, mode: str = "", cap: int | None = 1
    ):
        y = x * (times * scale * (-1 if negate else 1) + len(mode))
        return y if cap is None else y.clamp(max=cap)


class InPlace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def forward(self, x):
        x += 1000.0
        return self.norm(x)


class Asserting(torch.nn.Module):
    def forward(self, x):
        assert x.dim() == 3, "give a batch\nof sequences"
        return x


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    x = torch.full((2, 8), 2000.0)
    traced = {"constant": Constant(), "numbers": Numbers(), "promoted": Promoted()}
    traced |= {"mostly": Promoted(first_op_narrow=True), **CONVERTED}
    for name, model in traced.items():
        torchscript.trace(model, x).save(folder / f"{name}.pt")
    for kind in (Containers, Batch, Nested, Plain, InPlace, Asserting, OwnNorm, torch.nn.Identity):
        torchscript.script(kind()).save(folder / f"{kind.__name__.lower()}.pt")
    inputs = {
        "x": x,
        "quiet": QUIET,
        "faint": QUIET * 1e-9,
        "dict": {"x": x},
        "dict_in_tuple": ({"x": x},),
        "dict_by_name": {"batch": {"x": x}},
        "nest": ([{"x": x}], (x, 1), [2, 8]),
    }
    for name, value in inputs.items():
        torch.save(value, folder / f"{name}.pt")
    torch.save(x, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    rewrite_archive(
        folder / "x.pt",
        folder / "gpu.pt",
        lambda _, data: data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:7"),
    )
    (folder / "link.pt").symlink_to("x.pt")
    with (folder / "huge.pt").open("wb") as sparse:
        sparse.truncate((8 << 30) + 1)
    return folder


@pytest.fixture
def call(folder):
    return lambda line: execute(folder, COMMAND, *line.split())


@pytest.fixture
def report(call):
    def report(line, status):
        code, out, err = call(f"{line} --json -")
        assert code == status, err
        return json.loads(out)

    return report


@pytest.mark.parametrize("model", ["constant.pt", "containers.pt"])
def test_dtype_converts_every_tensor_that_the_model_holds(report, model):
    found = report(f"run {model} --dtype fp16 -i 2x8:fp32:1", 1)
    assert found["findings"][0]["op"] == "aten::pow"
    assert {site["dtype"] for site in found["sites"]} == {"fp16"}


def test_dtype_leaves_traced_python_numbers_unrounded(report):
    stats = report("run numbers.pt --dtype fp16 -i 2x8:fp32:5e4", 0)["sites"][0]["stats"]
    assert stats["max"] == pytest.approx(5e-4, rel=0.01)


@pytest.mark.parametrize("more", ["", "--allow-unobserved", "--max-sites 1"])
def test_a_run_with_no_op_in_the_dtype_is_not_ok(report, more):
    found = report(f"run promoted.pt --dtype fp16 -i 2x8 {more}", 3)
    assert not found["ok"]
    assert "no op ran in fp16: 9 of 9 ran in fp32" in found["unobserved"][0]["reason"]


@pytest.mark.parametrize("command", ["run", "compare", "plan"])
def test_each_command_says_how_much_ran_in_another_dtype(call, command):
    code, out, _ = call(f"{command} promoted.pt --dtype fp16 -i 2x8")
    assert (code, "no op ran in fp16" in out) == (3, True)
    code, out, err = call(f"{command} mostly.pt --dtype fp16 -i 2x8")
    assert (code, "most ops did not run in fp16: 9 of 10 ran in fp32" in out + err) == (3, True)


@pytest.mark.parametrize("command", ["run", "forecast"])
@pytest.mark.parametrize(
    ("line", "status", "text"), [*CONVERSIONS, ("own_norm {loud}", 3, "does not say which casts")]
)
def test_a_trace_really_runs_in_the_dtype_or_is_not_ok(call, command, line, status, text):
    name, given = line.format(loud="x.pt", faint="faint.pt", quiet="quiet.pt").split()
    code, out, err = call(f"{command} {name}.pt --dtype fp16 -i {given}")
    assert code == status and (text in out or command == "forecast"), out + err


def test_a_script_says_which_casts_are_its_own(call):
    assert call("run ownnorm.pt --dtype fp16 -i x.pt")[0] == 0


@pytest.mark.parametrize(
    "line",
    [
        "batch.pt dict.pt",
        "batch.pt dict_in_tuple.pt",
        "batch.pt dict_by_name.pt",
        "nested.pt nest.pt",
        "constant.pt gpu.pt",
    ],
)
def test_inputs_are_converted_and_take_the_types_of_the_arguments(report, line):
    first = report(f"run {line} --dtype fp16", 1)["findings"][0]
    assert (first["kind"], first["op"]) == ("overflow", "aten::mul")


@pytest.mark.parametrize(
    ("inputs", "low", "high"),
    [
        ("999:fp32:1e4 1 1 false x None", 2e4, 2e4),
        ("999:fp32:-1e3..1E+3 1 1 False x none", -2e3, 2e3),
        ("999:fp32:.5 -i -3 -i .5 -i true -i xx -i 9", 1.75, 1.75),
        ("999:fp32:-.5...5 2 1e-1 false", -0.1, 0.1),
        ("999:fp64:1e300 1 1 true", -1e300, -1e300),
    ],
)
def test_ranges_and_plain_values(report, inputs, low, high):
    stats = report(f"run plain.pt {inputs}", 0)["ops"][-1]["outputs"][0]["stats"]
    assert (stats["min"], stats["max"]) == pytest.approx((low, high), rel=0.02)


def test_a_model_that_changes_its_input_gets_a_plan(report):
    plan = report("plan inplace.pt --dtype fp16 -i 2x8:fp32:-500..500", 0)
    assert "aten::pow" in [entry["op"] for entry in plan["entries"]]
    assert report("run inplace.pt -i 2x8", 0)["ops"][0]["op"] == "aten::add_"  # and not the copy


def test_no_plan_is_made_when_nothing_is_observed(call, folder):
    code, out, _ = call("plan identity.pt -i 2x8 --json plan.json")
    assert (code, "no floating-point op was observed" in out) == (3, True)
    assert not (folder / "plan.json").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run constant.pt -i legacy.pt", "legacy format"),
        ("run constant.pt -i huge.pt", "larger than the limit of 8192 MiB"),
        ("replay huge.pt", "larger than the limit of 8192 MiB"),
        ("run batch.pt -i x.pt", "forward(Dict[str, Tensor] batch)"),
        ("run constant.pt -i 2x8:fp32:1e39", "does not fit fp32"),
        ("run constant.pt -i 2x8:fp64:1e999", "does not fit fp64"),
        ("run constant.pt -i 2x8:uint8:0..999", "does not fit uint8"),
        ("run constant.pt -i 2x8:int64:.5", "whole numbers"),
        ("run plain.pt 2x8 1.5", "not the int that 'times' takes"),
        ("run asserting.pt -i 2x8", "AssertionError: give a batch of sequences"),
        ("plan constant.pt -i 2x9", "the model threw"),
        ("run constant.pt -i x.pt --json ./constant.pt", "--json would overwrite constant.pt"),
        ("run constant.pt -i x.pt --html link.pt", "--html would overwrite x.pt"),
        ("show x.pt --html x.pt", "--html would overwrite x.pt"),
        ("run constant.pt -i x.pt --json out --html ./out", "both name"),
        ("run constant.pt -i x.pt --html .", ". is a folder"),
        ("run constant.pt -i x.pt --json - --html -", "both name"),
        ("diff a.json b.json --html", "diff takes no --json"),
        ("diff a.json b.json --json c.json", "diff takes no --json"),
    ],
)
def test_misuse_gets_one_line_with_the_cause(call, line, cause):
    assert_refused(call(line), cause)
