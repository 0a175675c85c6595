"""`python -m halfwatch` on scripts with threads, and on exported programs."""

import importlib
import json
import sys

import pytest
import torch
from test_command_models import CONVERSIONS, CONVERTED, QUIET, Batch, Constant, Promoted

import halfwatch
from commands import MODULE, execute
from halfwatch._cli import commands as command

PRELUDE = """
import pickle, threading, time, torch
from concurrent.futures import ThreadPoolExecutor
x = torch.full((4,), 2000.0).half()
x + 1
"""
OUTPUT_TYPE = """
import dataclasses, torch
@dataclasses.dataclass
class Output:
    y: torch.Tensor
torch.export.register_dataclass(Output, serialized_type_name="own_output.Output")
"""


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turn", torch.full((8,), 300j))

    def forward(self, x, *, shift):
        return (self.turn.imag.type_as(x) * x + shift).pow(2)


class Unsaid(torch.nn.Module):
    wide = torch.float32

    def forward(self, x):
        return x.to(self.wide).pow(2).sqrt().to(x.dtype)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    x = torch.ones(2, 8)
    rows = {"x": {0: torch.export.Dim("rows", max=4)}}
    programs = {
        "constant": torch.export.export(Constant(), (x,)),
        "dynamic": torch.export.export(Constant(), (x,), dynamic_shapes=rows),
        "promoted": torch.export.export(Promoted(), (x,)),
        "mostly": torch.export.export(Promoted(first_op_narrow=True), (x,)),
        **{name: torch.export.export(model, (x,)) for name, model in CONVERTED.items()},
        "unsaid": torch.export.export(Unsaid(), (x,)),
        "batch": torch.export.export(Batch(), ({"x": x},)),
        "rotary": torch.export.export(Rotary(), (x,), {"shift": x + 1}),
    }
    for name, program in programs.items():
        torch.export.save(program, folder / f"{name}.pt2")
    inputs = {"x": x, "dict": {"x": x * 2000}, "by_name": {"batch": {"x": x * 2000}}}
    inputs |= {"loud": x * 2000, "quiet": QUIET, "faint": QUIET * 1e-9}
    for name, value in (inputs | {"3x8": torch.ones(3, 8), "9x8": torch.ones(9, 8)}).items():
        torch.save(value, folder / f"{name}.pt")
    return folder


@pytest.fixture
def script(tmp_path):
    def script(text, *options):
        (tmp_path / "script.py").write_text(PRELUDE + text)
        return execute(tmp_path, *MODULE, *options, "script.py")

    return script


@pytest.fixture
def call(folder, monkeypatch, capfd):
    """Runs in this process, which saves importing torch each time."""

    def call(line):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "argv", ["halfwatch", *line.split(" ")])
        return command.main(), capfd.readouterr().err

    return call


@pytest.mark.parametrize(
    "text",
    [
        "pool = ThreadPoolExecutor(2)\npool.submit(lambda: x * x)",  # which is never shut down
        "class Late(threading.Thread):\n"
        "    def run(self):\n"
        "        threading.main_thread().join()\n"
        "        pickle.dumps(Late)\n"
        "        threading.Timer(0.2, lambda: x * x).start()\n"
        "Late().start()",
    ],
    ids=["pool", "after_the_last_line"],
)
def test_the_threads_of_a_script_are_watched(script, text):
    code, _, err = script(text)
    assert (code, "overflow in aten::mul" in err, "script.py:" in err) == (1, True, True), err


def test_printing_a_tensor_does_not_clear_its_inf(script):
    code, out, err = script("y = x.clone()\ny[0] = 1\nprint((y * y)[:2])")
    assert (code, "[1., inf]" in out, "overflow in aten::mul" in err) == (1, True, True), err


def test_a_daemon_thread_does_not_hold_up_the_report(script):
    code, _, err = script("threading.Thread(target=threading.Event().wait, daemon=True).start()")
    assert (code, err.count("\n")) == (0, 1), err


def test_a_child_that_is_forked_beside_a_busy_thread_does_not_hang(script):
    code, out, err = script(
        "import multiprocessing\n"
        "torch.set_num_threads(1)\n"
        "large, stop, codes = torch.ones(1 << 20).half(), threading.Event(), set()\n"
        "def work():\n"
        "    while not stop.is_set(): large + 1\n"
        "threading.Thread(target=work).start()\n"
        "for _ in range(20):\n"
        "    child = multiprocessing.get_context('fork').Process(target=lambda: x + 1)\n"
        "    child.start(), child.join(5), codes.add(child.exitcode), child.kill()\n"
        "stop.set()\n"
        "print(codes)"
    )
    assert (code, out) == (0, "{0}\n"), err


def test_a_script_whose_thread_dies_is_not_ok(script):
    code, _, err = script("threading.Thread(target=lambda: x @ x[:2]).start()")
    assert (code, "Traceback" in err, "the program failed" in err) == (2, True, True)


def test_standard_output_holds_only_the_report(script):
    code, out, err = script("print('hello')", "--json", "-", "--label", 'é"', "--rank", "3")
    report = json.loads(out)
    assert (code, report["label"], report["rank"], "hello" in err) == (0, 'é"', 3, True)


def test_every_library_option_is_offered():
    options = {name for name in vars(halfwatch._C.Options) if not name.startswith("_")}
    assert options - set(vars(command.make_parser().parse_args([]))) == {"model", "callback"}


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("constant.pt2", 1, "overflow in aten::pow"),
        ("rotary.pt2", 1, "overflow in aten::pow"),
        ("rotary.pt2 x.pt x.pt", 1, "overflow in aten::pow"),
        ("constant.pt2 dict.pt", 1, "overflow in aten::mul"),
        ("dynamic.pt2 -i 3x8.pt --table", 1, "f16[3,8]"),
        ("batch.pt2 dict.pt", 1, "overflow in aten::mul"),
        ("batch.pt2 by_name.pt", 1, "overflow in aten::mul"),
        ("promoted.pt2", 3, "no op ran in fp16: 9 of 9 ran in fp32"),
        ("promoted.pt2 --allow-unobserved --max-sites 1", 3, "no op ran in fp16: 9 of 9"),
        *((line.replace(" {", ".pt2 ").replace("}", ".pt"), *rest) for line, *rest in CONVERSIONS),
        ("own_norm.pt2 loud.pt", 0, "ok"),
        ("residual.pt2 loud.pt", 1, "overflow in aten::mul"),
        ("unsaid.pt2 loud.pt", 3, "does not say which casts"),
        ("mostly.pt2", 3, "most ops did not run in fp16: 9 of 10 ran in fp32"),
    ],
)
def test_an_exported_program_runs_in_the_dtype(call, folder, line, status, text):
    code, err = call(f"{line} --dtype fp16 --json report.json")
    assert (code, text in err) == (status, True), err
    assert halfwatch.Report.load(folder / "report.json").ok == (status == 0)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("constant.pt2 3x8.pt", "x has shape [3, 8], and the program was exported for [2, 8]"),
        ("dynamic.pt2 9x8.pt", "<= 4"),
        ("constant.pt2 2x8:fp32", "not shapes"),
        ("constant.pt2 x.pt x.pt", "takes (x)"),
        ("batch.pt2 x.pt", "takes (batch: {'x': ...})"),
        ("constant.pt2 --json ./constant.pt2", "--json would overwrite constant.pt2"),
        ("constant.pt2 x.pt --html x.pt", "--html would overwrite x.pt"),
        ("constant.pt2 --json out --html ./out", "both name"),
        ("constant.pt2 --json nowhere/r.json", "no folder nowhere"),
        ("constant.pt2 --json caf\udce9/r.json", r"no folder caf\xe9"),
        ("constant.pt2 --html .", ". is a folder"),
        ("constant.pt2 --max-findings 0", "max_findings"),
        (f"constant.pt2 --rank {2**40}", "rank"),
        ("constant.pt2 --explode", "--help"),
        ("a\x1b[2J\n.py", r"a\x1b[2J\n.py"),
    ],
)
def test_misuse_gets_one_line_with_the_cause(call, line, cause):
    code, err = call(line)
    assert (code, err.count("\n")) == (2, 1), err
    assert cause in err


def test_the_module_of_an_output_type_is_imported(tmp_path, monkeypatch):
    source = tmp_path / "own/own_output.py"
    source.parent.mkdir()
    source.write_text(OUTPUT_TYPE)
    monkeypatch.syspath_prepend(source.parent)
    output = importlib.import_module("own_output").Output

    class Model(torch.nn.Module):
        def forward(self, x):
            return output(x * x)

    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Model(), (torch.ones(2),)), path)
    code, _, err = execute(source.parent, *MODULE, path)
    assert (code, err) == (0, "halfwatch: ok, 1 op observed\n")
    code, _, err = execute(tmp_path, *MODULE, path)
    assert (code, "own_output.Output" in err, "No module named" in err) == (2, True, True), err
