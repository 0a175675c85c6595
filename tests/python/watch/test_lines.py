"""Where a finding in Python or TorchScript is said to be."""

import inspect
import io
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import halfwatch
import torchscript
from commands import execute
from models import Layer, Norm, Stack, big


def line_of(owner, text):
    lines, start = inspect.getsourcelines(owner)
    (number,) = [i for i, line in enumerate(lines, start) if text in line]
    return f"{inspect.getsourcefile(owner)}:{number}"


def test_a_finding_has_the_users_callers(mode):
    model = Stack().half()
    first = halfwatch.run(lambda: model(big()), model)[1].first
    assert first.source == line_of(Norm, "pow")
    assert first.callers[:2] == [line_of(Layer, "return"), line_of(Stack, "layer(x)")]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_an_op_in_a_stock_module_gets_the_users_line(traced, saved):
    model, x = Stack().half(), big() / 100
    torch.nn.init.constant_(model.layers[1].proj.weight, 60000)
    model.layers[1].norm.weight.data = model.layers[0](x)[0].detach().sign()
    script = torchscript.trace(model, x, check_trace=False) if traced else torchscript.script(model)
    if saved:
        script = torchscript.load(io.BytesIO(script.save_to_buffer()))
    for _ in range(3):  # the interpreter optimises it
        first = halfwatch.run(lambda: script(x), script)[1].first
        assert (first.scope, first.source) == ("layers.1.proj", line_of(Layer, "return"))
        assert first.callers[0] == line_of(Stack, "layer(x)")


def test_a_model_of_stock_modules_alone_gets_the_line_that_called_it():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8)).half()
    torch.nn.init.constant_(model[0].weight, 100)
    for script in (torchscript.script(model), torchscript.trace(model, big(), check_trace=False)):
        with halfwatch.watch() as watch:
            script(big())
        assert watch.report.first.source.startswith(f"{__file__}:")


def test_a_scope_inside_a_module_leaves_the_module_in_its_own_field():
    class Head(torch.nn.Module):
        def forward(self, x):
            with halfwatch.Scope("square"):
                return x * x

    model = torch.nn.Sequential(Head())
    first = halfwatch.run(lambda: model(big()), model)[1].first
    assert (first.scope, first.module) == ("0.square", "0")


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("scope", ["", "backward"])
def test_a_backward_op_has_the_module_of_its_forward_op(scope, checkpointed, mode):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3))).half()
    for layer, weight in zip(model, (0.001, 100, 0.125), strict=True):
        torch.nn.init.constant_(layer.weight, weight)
    x = torch.full((2, 8), 0.125).half().requires_grad_()
    with halfwatch.watch(model) as watch:
        y = checkpoint(model, x, use_reentrant=True) if checkpointed else model(x)
        with halfwatch.Scope(scope) if scope else torch.enable_grad():
            y.backward(torch.full_like(y, 1000))
    first = watch.report.first
    assert (first.op, first.scope, first.module) == ("aten::mm", scope or "1", "1")


class CallsItsMethod(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = Stack()

    def encode(self, x):
        return self.stack(x)

    def forward(self, x):
        return self.encode(x)


def test_a_method_that_freezing_has_destroyed_is_not_read():
    script = (
        "import torchscript, halfwatch, test_lines as t\n"
        "plain = torchscript.script(t.CallsItsMethod().half().eval())\n"
        "sound = torchscript.freeze(torchscript.script(t.Stack().half().eval()))\n"
        "for model in (torchscript.freeze(plain), plain, sound):\n"
        "    print(halfwatch.run(lambda: model(t.big()), model)[1].first.source)"
    )
    # glibc overwrites what is freed.
    perturbed = ("env", "MALLOC_PERTURB_=165", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0")
    code, out, err = execute(Path(__file__).parent, *perturbed, sys.executable, "-B", "-c", script)
    assert code == 0, err
    assert [line.endswith("models.py:10") for line in out.splitlines()] == [False, True, True]
