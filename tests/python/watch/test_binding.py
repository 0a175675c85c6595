import concurrent.futures
import gc
import inspect
import math
import pickle
import subprocess
import sys
import weakref

import pytest
import torch

import halfwatch
import torchscript
from halfwatch.testing import assert_no_overflow
from models import Stack, big


def test_findings_carry_the_module_path_and_the_users_line(mode):
    model, x = Stack().half(), big()
    with halfwatch.watch(model) as watch:
        model(x)
    first = watch.report.first
    assert (first.kind, first.op, first.scope) == ("overflow", "aten::pow", "layers.0.norm")
    file, line = first.source.rsplit(":", 1)
    with open(file) as source:
        assert "x.pow(2)" in source.readlines()[int(line) - 1]


def test_a_bad_weight_is_named():
    model = Stack().half()
    model.layers[1].proj.weight.data[0, 0] = math.nan
    first = halfwatch.run(lambda: model(big() / 100), model)[1].first
    assert (first.kind, first.scope) == ("bad_input", "layers.1.proj")
    assert first.operands[1].from_ == "layers.1.proj.weight"


@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
def test_torchscript_paths(how, tmp_path):
    model = Stack().half().eval()
    scripted = torchscript.trace(model, big()) if how == "trace" else torchscript.script(model)
    scripted.save(tmp_path / "model.pt")
    loaded = torchscript.load(tmp_path / "model.pt")
    if how == "freeze":
        loaded = torchscript.freeze(loaded)
    first = halfwatch.run(lambda: loaded(big()), loaded)[1].first
    assert (first.op, first.scope) == (
        "aten::pow",
        "0.norm" if how == "freeze" else "layers.0.norm",
    )
    assert "models.py" in first.source


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_lists_of_the_same_class_are_told_apart(how, tmp_path):
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = Stack().layers, Stack().layers

        def forward(self, x):
            return self.down[1](self.up[1](self.down[0](x)))

    model, x = Two().half(), big()
    scripted = torchscript.trace(model, x) if how == "trace" else torchscript.script(model)
    scripted.save(tmp_path / "model.pt")
    expected = [op.scope for op in halfwatch.run(lambda: model(x), model)[1].ops]
    for module in (scripted, torchscript.load(tmp_path / "model.pt")):
        assert [op.scope for op in halfwatch.run(lambda m=module: m(x), module)[1].ops] == expected


def test_work_forked_by_torchscript_is_watched():
    class Forking(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = Stack()

        def forward(self, x):
            return torchscript.wait(torchscript.fork(self.stack, x)) + 1

    model = torchscript.script(Forking().half())
    report = halfwatch.run(lambda: model(big()), model)[1]
    assert (report.first.op, report.first.scope) == ("aten::pow", "stack.layers.0.norm")
    assert report.ops[-1].op == "aten::add"


def test_the_report_is_there_after_an_exception_and_not_before():
    with (
        pytest.raises(RuntimeError, match="without overflow") as caught,
        halfwatch.watch() as watch,
    ):
        with pytest.raises(halfwatch.Error, match="after the with block"):
            _ = watch.report
        big().masked_fill(big() > 0, -1e9)
    assert type(caught.value) is RuntimeError
    assert watch.report.first.kind == "scalar_overflow"


def test_raise_and_callback():
    model, heard = Stack().half(), []
    with (
        pytest.raises(halfwatch.FindingError) as caught,
        halfwatch.watch(model, on_finding="raise", callback=heard.append) as watch,
    ):
        model(big())
    assert caught.value.finding.scope == heard[0].scope == "layers.0.norm"
    assert watch.report.first.op == "aten::pow"
    with pytest.raises(KeyError), halfwatch.watch(on_finding="raise"):
        _ = big() * big(), {}["the block's own"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stirct": True}, "no option 'stirct'; try strict"),
        ({"max_ops": "many"}, "option max_ops cannot be 'many'"),
        ({"max_ops": 0}, "option max_ops must be at least 1"),
        ({"on_finding": "abort"}, "option on_finding"),
        ({"allow": "pwo"}, "option allow: there is no op aten::pwo"),
        ({"model": 3}, "model must be a torch.nn.Module"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    original = torch.nn.Module._call_impl
    with (
        pytest.raises((TypeError, halfwatch.Error), match=message),
        halfwatch.watch(**{"model": Stack()} | options),
    ):
        pass
    assert torch.nn.Module._call_impl is original


def test_fused_fast_paths_are_still_taken():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 4, 16)
    with torch.no_grad():
        output, report = halfwatch.run(lambda: layer(x), layer)
        assert torch.equal(output, layer(x))
    assert [op.op for op in report.ops] == ["aten::_transformer_encoder_layer_fwd"]


def test_nothing_is_kept_alive():
    model = Stack().half()
    with halfwatch.watch(model) as watch:
        model(big())
    report, gone = watch.report, weakref.ref(model)
    del model, watch
    gc.collect()
    assert gone() is None
    assert pickle.loads(pickle.dumps(report)).to_json() == report.to_json()


def test_compiled_code_runs_eagerly_only_while_watched():
    runs = []

    def backend(graph, _):
        return lambda *args: (runs.append(1), graph(*args))[1]

    model = Stack().half()
    compiled = torch.compile(model, backend=backend)
    compiled(big())
    assert halfwatch.run(lambda: compiled(big()), model)[1].first.scope == "layers.0.norm"
    assert len(runs) == 1
    compiled(big())
    assert len(runs) == 2


def python(code):
    return subprocess.run(
        [sys.executable, "-c", inspect.cleandoc(code)], capture_output=True, text=True
    )


def test_code_first_compiled_inside_a_watch_runs_eagerly():
    done = python("""
        import torch, halfwatch
        with halfwatch.watch() as watch:
            torch.compile(lambda x: x * x, backend=lambda *_: 1 / 0)(torch.full((2,), 300.0).half())
        print(watch.report.first.op)
    """)
    assert done.stdout == "aten::mul\n", done.stderr


def test_another_torch_version_is_refused_at_import():
    done = python("import torch; torch.__version__ = '2.99.0+cpu'; import halfwatch")
    assert "ImportError: halfwatch was built for torch 2." in done.stderr
    assert "2.99.0+cpu is installed" in done.stderr


def test_wrapper_tensors_are_unharmed_and_only_vmaps_are_unobserved():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    x = big()

    def fake():
        with FakeTensorMode():
            return (torch.ones(4) * 2).shape

    def batched():
        return torch.vmap(torch.neg)(x)

    for fn in (fake, lambda: (TwoTensor(x, x) * 2).a, batched):
        output, report = halfwatch.run(lambda fn=fn: (x + 1, fn())[1])
        assert report.ok == (fn is not batched), report
        assert repr(output) == repr(fn())


def test_a_dispatch_mode_does_not_see_replays():
    from torch.utils._python_dispatch import TorchDispatchMode

    seen, x = [], big()

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    with Log(), halfwatch.watch() as watch:
        x * x
    assert seen == ["aten.mul.Tensor"]
    assert "true maximum" in watch.report.first.reason


def test_higher_order_ops_run_and_are_looked_into():
    from torch.nn.attention.flex_attention import flex_attention

    x, q = big(), torch.randn(1, 1, 4, 16)

    def branch():
        return torch.cond(torch.tensor(True), lambda x: x * x, lambda x: x + 1, (x,))

    def loop():
        return torch.while_loop(
            lambda i, _: i < 2, lambda i, y: (i + 1, y / 2), (torch.tensor(0), x)
        )[1]

    for fn, op in ((branch, "aten::mul"), (loop, None), (lambda: flex_attention(q, q, q), None)):
        output, report = halfwatch.run(fn)
        assert torch.equal(output, fn())
        assert report.first.op == op if op else report.ok, report


def test_printing_is_not_watched():
    x = torch.tensor([300.0, 1]).half()
    with halfwatch.watch() as watch:
        text = str(x * x)
    assert text == str(x * x)
    assert watch.report.first.op == watch.report.ops[-1].op == "aten::mul"


def test_a_fault_in_the_result_comes_after_its_cause():
    _, report = halfwatch.run(lambda: torch.tensor(big().square().sum().item()))
    assert [finding.op for finding in report.findings] == ["aten::square", "result"]


def test_a_forked_child_is_not_watched_and_can_watch():
    done = python("""
        import os, torch, halfwatch
        x = torch.full((2,), 300.0).half()
        with halfwatch.watch() as inherited:
            if os.fork():
                os._exit(os.wait()[1])
            with halfwatch.watch() as own:
                x * x
        print(inherited.report.ok, inherited.report.unobserved[0].op, own.report.first.op)
    """)
    assert done.stdout == "False fork aten::mul\n", done.stderr


def test_a_running_watch_takes_names_and_declarations():
    model = Stack().half()
    with halfwatch.watch() as watch:
        watch.name_modules(model)
        watch.unobserved("engine", "another runtime")
        model(big())
    assert watch.report.first.scope == "layers.0.norm"
    assert watch.report.unobserved[0].reason == "another runtime"


def test_an_assertion_adds_its_report_to_an_ops_exception():
    with pytest.raises(RuntimeError, match="either float or double") as caught:
        assert_no_overflow(lambda: big().quantile(0.5))
    assert "aten::quantile" in caught.value.__notes__[0]
    assert "no fp16 kernel" in caught.value.__notes__[0]


def test_gradients_are_the_same_under_a_watch():
    def gradients():
        torch.manual_seed(0)
        model = Stack().bfloat16()
        model(big().bfloat16()).square().sum().backward()
        return [weight.grad for weight in model.parameters()]

    watched, report = halfwatch.run(gradients)
    assert report.ok, report
    assert all(map(torch.equal, watched, gradients()))


def test_threads_have_their_own_watches_and_may_attach(mode):
    model = Stack().half()

    def own(i):
        return halfwatch.run(lambda: model(big() / (1 if i % 2 else 100)), model)[1].ok

    def attached(_):
        with watch.attach():
            model(big())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(own, range(40))) == [True, False] * 20
        with halfwatch.watch(model) as watch:
            list(pool.map(attached, range(40)))
    assert (watch.report.first.scope, watch.report.first.count) == ("layers.0.norm", 40)


def test_assert_no_overflow_in_both_forms():
    model = Stack().half()
    assert assert_no_overflow(lambda: model(big() / 100), model).shape == (2, 8)
    with assert_no_overflow(), halfwatch.Scope("small"):
        model(big() / 100)
    with pytest.raises(AssertionError, match=r"layers\.0\.norm"):
        assert_no_overflow(lambda: model(big()), model)
    with pytest.raises(AssertionError, match=r"layers\.0\.norm"), assert_no_overflow(model):
        model(big())
    with pytest.raises(AssertionError, match="no floating-point op"):
        assert_no_overflow(lambda: None)


def test_a_capture_of_python_scalars_and_autocast_replays(tmp_path):
    x = big().float()
    with halfwatch.watch(capture_dir=tmp_path) as watch:
        x.half() * 300
        with torch.autocast("cpu", torch.float16):
            x @ x.T
    replays = [halfwatch.replay(finding.capture) for finding in watch.report.findings]
    assert [(r.op, r.reproduced, r.narrow[0].dtype) for r in replays] == [
        ("aten::mul", True, "fp16"),
        ("aten::matmul", True, "fp16"),
    ]


def test_the_stubs_match_the_binding():
    import ast
    from pathlib import Path

    stubs = ast.parse(Path(halfwatch.__file__).with_name("_C.pyi").read_text())
    for node in stubs.body:
        if (
            isinstance(node, ast.ClassDef)
            and getattr(halfwatch, node.name, None) is getattr(halfwatch._C, node.name)
            and node.name != "Error"
        ):
            members = [item for item in node.body if not isinstance(item, ast.Expr)]
            declared = {getattr(item, "name", None) or item.target.id for item in members}
            actual = set(vars(getattr(halfwatch._C, node.name)))
            public = [{name for name in names if name[0] != "_"} for names in (declared, actual)]
            assert public[0] == public[1], node.name
