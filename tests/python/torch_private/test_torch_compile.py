"""torch.compile under a watch."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import halfwatch
from models import Stack, big

F = nn.functional
pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


def ramp():
    return big() * torch.arange(8).half()


def test_the_result_is_the_compiled_one_unless_eager_is_asked_for():
    model, x = Stack().half(), big()
    compiled = torch.compile(model, fullgraph=True)
    plain = compiled(x)
    watched, report = halfwatch.run(lambda: compiled(x), model, require_dtype="fp16")
    assert (report.ok, report.warnings, watched.equal(plain)) == (True, [], True), report
    graphs = counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert halfwatch.run(lambda: compiled(x), model)[1].ok
        assert compiled(x).equal(plain)
    assert counters["stats"]["unique_graphs"] == graphs

    eager, report = halfwatch.run(lambda: compiled(x), model, compiled="eager")
    assert eager.equal(model(x))
    assert (report.first.op, report.first.scope) == ("aten::pow", "layers.0.norm")
    assert halfwatch.find_plan(lambda: compiled(x), model).verified
    with pytest.raises(halfwatch.Error, match="compiled must be"):
        halfwatch.watch(compiled="lazy")


class Broken(Stack):
    def forward(self, x):
        x = self.layers[0](x)
        torch._dynamo.graph_break()
        return self.layers[1](x)


@pytest.mark.parametrize("way", ["whole", "as model", "graph break", "each layer"])
def test_a_fault_gets_its_module_and_line(way):
    torch._dynamo.reset()
    model = (Broken if way == "graph break" else Stack)().half()
    model.layers[1].norm.weight.fill_(60000)
    compiled = model if way == "each layer" else torch.compile(model)
    for layer in model.layers if way == "each layer" else ():
        layer.compile()
    first = halfwatch.run(lambda: compiled(ramp()), compiled if way == "as model" else model)[
        1
    ].first
    scope = "_orig_mod." * (way == "as model") + "layers.1.norm"
    assert (first.op, first.scope, first.evidence) == ("aten::mul", scope, "replay")
    assert first.source.endswith("models.py:10")
    assert all("/tests/" in line or "pytest" in line for line in first.callers[:3])


def test_cached_kernels_keep_their_probes_and_their_lines():
    def one(x):
        return x * 1000

    def other(x):
        return x * 1000

    x = big()
    for _ in range(2):
        torch._dynamo.reset()
        hits = counters["inductor"]["fxgraph_cache_hit"]
        for function in (one, other):
            compiled = torch.compile(function)
            compiled(x)
            first = halfwatch.run(lambda compiled=compiled: compiled(x))[1].first
            assert first.source == f"{__file__}:{function.__code__.co_firstlineno + 1}"
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 4


def test_instrumented_copies_do_not_use_up_the_recompile_limit():
    if not hasattr(torch._C._dynamo.eval_frame, "set_eval_frame_isolate_recompiles_id"):
        pytest.skip("this torch counts all the code of a function together")
    compiled = torch.compile(lambda x, name: x * 1000)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for name in ("first", "second"):
            plain = compiled(big(), name)
            assert halfwatch.run(lambda name=name: compiled(big(), name))[0].equal(plain)


def test_another_back_end_runs_eagerly_with_a_warning():
    compiled = torch.compile(lambda x: x * x, backend="aot_eager", fullgraph=True)
    report = halfwatch.run(lambda: compiled(big()))[1]
    assert report.first.op == "aten::mul"
    assert ["results may differ" in line and "aot_eager" in line for line in report.warnings] == [1]


def test_code_that_inductor_cannot_compile_runs_eagerly_with_a_warning():
    compiled = torch.compile(lambda x: x / 77)
    with torch._inductor.config.patch({"post_grad_custom_pre_pass": lambda graph: 1 / 0}):
        report = halfwatch.run(lambda: compiled(big()))[1]
    assert report.ok
    assert "division by zero" in report.warnings[0]


def test_a_training_step_is_watched_through_its_backward_pass():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(50, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.GELU(), nn.Linear(16, 4)
    ).half()
    compiled, ids = torch.compile(model), torch.randint(50, (6, 5))

    def step(scale=1):
        torch.manual_seed(1)
        model.zero_grad()
        with torch.enable_grad():
            (scale * compiled(ids).float().square().mean()).backward()
        return [weight.grad for weight in model.parameters()]

    plain = step()
    watched, report = halfwatch.run(step, model)
    assert report.ok, report
    assert all(map(torch.equal, watched, plain))
    first = halfwatch.run(lambda: step(2e6), model)[1].first
    assert (first.kind, first.scope, first.evidence) == ("overflow", "4", "replay")

    with torch.enable_grad():
        loss = compiled(ids).sum()
    (unseen,) = halfwatch.run(loss.backward)[1].unobserved
    assert "watch the forward too" in unseen.reason


def test_the_watch_goes_on_after_a_kernel_throws():
    compiled = torch.compile(lambda table, index: table[index] * 2)
    with halfwatch.watch() as watch:
        with pytest.raises(RuntimeError, match="out of bounds"):
            compiled(big(), torch.tensor([5]))
        big().pow(2)
    assert watch.report.first.op == "aten::pow"


class Each(nn.Module):
    """One graph with a module for each function, so that one compilation serves them all."""

    def __init__(self, functions):
        super().__init__()
        for name, function in functions.items():
            self.add_module(name, type(name, (nn.Module,), {"forward": staticmethod(function)})())

    def forward(self, inputs):
        return [part(x) for part, x in zip(self.children(), inputs, strict=True)]


def run_each(functions, inputs, **options):
    torch._dynamo.reset()
    model = Each(functions)
    compiled = torch.compile(model, fullgraph=True, **options)
    return lambda: halfwatch.run(lambda: compiled(inputs))[1]


def rows_of(x):
    return torch.arange(x.size(0)).flip(0) // 2


FORMULAS = {
    "pointwise": lambda x: F.gelu(x) + F.silu(x) * x.cos() - x.abs().log1p().sqrt() / x.exp(),
    "selects": lambda x: torch.where(x > 0, x.floor() % 3, x.clamp(-1, 1).tanh()),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "columns": lambda x: x.var(0) + x.amax(0) * x.amin(0),
    "softmax": lambda x: x.softmax(-1).t() + 1,
    "total": lambda x: x.square().sum() / x.numel(),
    "argmax": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
    "gathers": lambda x: x[rows_of(x) - 2, 1::3].t().reshape(-1),
    "pads": lambda x: F.pad(x, (2, 1, 1, 0), value=0.5).roll(3, 1),
    "pools": lambda x: F.avg_pool2d(F.max_pool2d(x[None], 2), 2, 1, 1),
    "rotates": lambda x: torch.cat([-x[:, 20:], x[:, :20]], 1) * x,
}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_kernel_is_replayed_to_what_it_computes_in_fp64(dynamic):
    def overflowing(function):
        return lambda x: (function(x.float()) * 1e6).half()

    torch.manual_seed(0)
    chosen = dict(list(FORMULAS.items())[2:9:2]) if dynamic else FORMULAS
    functions = {name: overflowing(function) for name, function in chosen.items()}
    inputs = [torch.randn(6, 40).half() for _ in functions]
    report = run_each(functions, inputs, dynamic=dynamic)()
    found = {finding.scope: finding.true_max for finding in report.findings}
    pairs = zip(chosen.items(), inputs, strict=True)
    true = {name: 1e6 * function(x.double()).abs().max().item() for (name, function), x in pairs}
    assert found == pytest.approx(true, rel=1e-5)


def stored(x):
    """A matmul with the identity, so that x is really stored."""
    return x @ torch.eye(x.size(-1), dtype=x.dtype)


def masked_softmax(x, fill):
    future = torch.ones_like(x, dtype=torch.bool).triu(1)
    return stored(x.masked_fill(future, fill).softmax(-1))


def padded_attention(x):
    keep = (torch.arange(8) > 2)[None, None, :, None].expand(1, 1, 8, 8).tril()
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=keep, dropout_p=1e-9)


def overflowing_mask(x):
    mask = torch.full_like(x, -65504).triu(1) + (x - 100)
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=mask[None, None])


def overflowed(x):
    return (x.abs() + 300) @ torch.full((8, 8), 100).half()


SOUND = {
    "infinite_mask": lambda x: masked_softmax(x, -torch.inf),
    "finite_mask": lambda x: masked_softmax(x, -65504),
    "empty_rows": padded_attention,
    "overflowing_mask": overflowing_mask,
    "softmax_tails": lambda x: stored((x * 30).softmax(-1)),
    "all_rectified": lambda x: stored((-x.abs()).relu()),
    "zeros": lambda x: stored(x * 0),
    "absorbed": lambda x: overflowed(x).sigmoid(),
    "discarded": lambda x: torch.where(x > 99, overflowed(x), x),
    "tiny_inside": lambda x: x * 1e-9 * x * 1e9,
    "drowned_flush": lambda x: stored(x * 1e-9) + x,
}
FAULTY = {
    "divides_by_inf": (lambda x: x * 6e3 / overflowed(x), "overflow", "aten::mm"),
    "clamped": (lambda x: overflowed(x).clamp(max=65504) / 1e4, "overflow", "aten::mm"),
    "flushed": (lambda x: (x * 1e-9).neg(), "underflow", "aten::mul"),
    "scaled_back": (lambda x: stored(x * 1e-9) * 3e4 * 3e4, "underflow", "aten::mul"),
    "pole": (lambda x: (x.relu().log() + 1) * 2, "nan", "aten::log"),
    "domain": (lambda x: x.sqrt() + 1, "nan", "aten::sqrt"),
    "empty_row": (lambda x: x.masked_fill(x < 99, -torch.inf).softmax(-1), "nan", "aten::_softmax"),
    "exponential": (lambda x: (x * 20).exp().abs(), "overflow", "aten::exp"),
    "past_fp32": (lambda x: (x + 100).exp() / ((x + 100).exp() + 1), "overflow", "aten::exp"),
    "scatters": (
        lambda x: (x + 1).index_put((torch.tensor([2, 0]),), x[:2] * 1e5),
        "overflow",
        "aten::mul",
    ),
}


@pytest.fixture(scope="module")
def verdicts():
    torch.manual_seed(0)
    functions = SOUND | {name: case[0] for name, case in FAULTY.items()}
    return run_each(functions, [torch.randn(8, 8).half() for _ in functions])


def test_the_verdict_follows_true_values_through_kernels(verdicts, mode):
    report = verdicts()
    found = {finding.scope: (finding.kind, finding.op) for finding in report.findings}
    assert found == {name: case[1:] for name, case in FAULTY.items()}
    assert not report.unobserved
    (past_fp32,) = (finding for finding in report.findings if finding.scope == "past_fp32")
    assert "up to 88 works" in past_fp32.remedy


def test_a_kernel_that_scales_an_overflowed_mask_down_weakens_it():
    torch._dynamo.reset()
    scores, mask = torch.randn(8, 8).half() - 100, torch.full((8, 8), -65504.0).half().triu(1)
    weigh = torch.compile(lambda x, factor: (x * factor).softmax(-1))
    assert halfwatch.run(lambda: weigh(scores + mask, torch.tensor(0.125)))[1].ok
    first = halfwatch.run(lambda: weigh(scores + mask, torch.tensor(1e-4)))[1].first
    assert (first.kind, first.op) == ("overflow", "aten::add")
