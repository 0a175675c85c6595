"""A forecast is held to what `.half()` really does."""

import collections
import copy
import functools
import random
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfwatch
import torchscript
from models import Norm
from repair_models import Function, noise, rms_norm


def pool(x, mask):
    weights = mask.to(x.dtype)[..., None]
    return (x * weights).sum(1) / weights.sum(1)


def loud_table():
    table = nn.Embedding(10, 8)
    table.weight.data *= 1000
    return table


def with_constant(model):
    model.layers[0].offset = torch.ones(8)
    return model


def into_linear(make):
    return Function(lambda f, x: f(make(x)), nn.Linear(8, 8))


def ranked(x):
    scores = x @ x.T
    return scores.argmax(-1), scores


def checked(x):
    if x.dtype != torch.float32:
        raise ValueError("fp32 only")
    return x * 2


X, LOUD = noise(4, 8), noise(4, 8, scale=400)
LOWEST = torch.finfo(torch.float32).min
BROKEN = {
    "masked_fill": lambda: (Function(lambda x: x.masked_fill(x > 1, -1e9).softmax(-1)), X),
    "lowest_of_fp32": lambda: (Function(lambda x: x.masked_fill(x > 1, LOWEST).softmax(-1)), X),
    "full_like": lambda: (
        Function(lambda x: x.where(x < 1, torch.full_like(x, -1e9)).softmax(-1)),
        X,
    ),
    "clamp": lambda: (Function(lambda x: x.clamp(max=1e6)), X),
    "state": lambda: (Function(lambda gru, x: gru(x, torch.zeros(1, 8))[0], nn.GRU(8, 8)), X),
    "positions": lambda: (Function(lambda f, x: f(x + torch.arange(8) / 8), nn.Linear(8, 8)), X),
    "noise": lambda: (Function(lambda f, x: f(f(x) + torch.randn(4, 8)), nn.Linear(8, 8)), X),
    "no_cast_back": lambda: (Function(lambda f, x: f(x.float()), nn.Linear(8, 8)), X),
    "like_a_cast": lambda: (into_linear(lambda x: torch.zeros_like(x.float())), X),
    "like_a_wide_result": lambda: (into_linear(lambda x: (x.float() * 2).new_ones(4, 8)), X),
    "like_but_fp32": lambda: (into_linear(lambda x: torch.ones_like(x, dtype=torch.float32)), X),
    "like_integers": lambda: (into_linear(lambda x: x.long().new_ones(8, dtype=torch.float32)), X),
    "type_as_wide": lambda: (into_linear(lambda x: (x * 2).type_as(x.float().exp())), X),
    "type_as_made": lambda: (into_linear(lambda x: x.type_as(torch.zeros(1))), X),
    "no_kernel": lambda: (Function(lambda x: torch.linalg.inv(x @ x.T)), X),
    "spectrum": lambda: (Function(lambda x: torch.fft.fft(x).real), X),
    "fused_layer": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        LOUD[None] * 5,
    ),
    "pooling": lambda: (Function(pool), noise(2, 512, 8) + 200, torch.ones(2, 512).long()),
    "cast_to_weights": lambda: (
        Function(lambda table, ids: rms_norm(table(ids).to(table.weight.dtype)), loud_table()),
        torch.arange(4),
    ),
    "scores": lambda: (Function(ranked), LOUD),
    "faint_input": lambda: (Function(lambda x: x * 1e4 * 1e4), X * 1e-9),
}
ONLY_A_RUN_SHOWS = {
    "attribute": lambda: (
        with_constant(Function(lambda f, x: f(x + f.offset), nn.Linear(8, 8))),
        X,
    ),
    "own_check": lambda: (Function(checked), X),
    "faint_column": lambda: (
        Function(lambda x: x[:, 0] * 1e4 * 1e4),
        X * torch.tensor([1e-9, *[1] * 7]),
    ),
}
HEALTHY = {
    "own_casts": lambda: (Function(lambda x: rms_norm(x.float()).to(x.dtype)), LOUD),
    "finfo": lambda: (
        Function(lambda x: x.masked_fill(x > 1, torch.finfo(x.dtype).min).softmax(-1)),
        X,
    ),
    "state": lambda: (
        Function(lambda gru, x: gru(x, torch.zeros(1, 8, dtype=x.dtype))[0], nn.GRU(8, 8)),
        X,
    ),
    "fused_layer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), X[None]),
    "script": lambda: (torchscript.script(nn.Linear(8, 8)), X),
}


@torch.no_grad()
def breaks(model, *args):
    torch.manual_seed(0)
    want = model(*args)
    torch.manual_seed(0)
    try:
        got = copy.deepcopy(model).half()(*(x.half() if x.is_floating_point() else x for x in args))
    except (RuntimeError, ValueError):
        return True
    got, want = (x[-1] if isinstance(x, tuple) else x for x in (got, want))
    return not torch.dist(got.float(), want) < 0.1 * want.norm()


@torch.no_grad()
def forecast(model, *args, given=True, **options):
    return halfwatch.forecast(lambda: model(*args), model=model if given else None, **options)


@pytest.mark.parametrize("name", BROKEN | ONLY_A_RUN_SHOWS)
def test_what_breaks_in_fp16_is_not_ok(name):
    case = (BROKEN | ONLY_A_RUN_SHOWS)[name]()
    assert breaks(*case)
    report = forecast(*case)
    assert report.first or "it threw: fp32 only" in str(report), report
    assert name in ONLY_A_RUN_SHOWS or not forecast(*case, given=False).ok


@pytest.mark.parametrize("name", HEALTHY)
def test_what_works_in_fp16_is_ok_and_without_the_model_is_not_accused(name):
    case = HEALTHY[name]()
    assert not breaks(*case)
    assert forecast(*case).ok
    alone = forecast(*case, given=False)
    assert not alone.first and (alone.ok or "give forecast the model" in str(alone))


@pytest.mark.parametrize(
    "make", [torch.ones_like, lambda x: x.new_ones(8), lambda x: x.float().softmax(-1).type_as(x)]
)
def test_a_tensor_that_takes_a_narrow_ones_dtype_raises_no_doubt(make):
    assert forecast(into_linear(make), X, given=False).ok


def test_an_exception_that_is_sure_is_a_finding_without_the_model_too():
    for name, kind in (("masked_fill", "scalar_overflow"), ("no_kernel", "unsupported_dtype")):
        assert forecast(*BROKEN[name](), given=False).first.kind == kind


def test_the_headroom_is_that_of_the_fp32_run():
    report = forecast(nn.Sequential(Norm()), torch.full((2, 8), 512.0))
    assert (report.target, report.first.op, report.first.scope) == ("fp16", "aten::pow", "0")
    assert report.sites[0].headroom == pytest.approx(-2, abs=0.01)


def test_a_weight_that_the_cast_ruins_is_one_finding_with_its_name():
    model = nn.BatchNorm1d(8).eval()
    model.running_var.fill_(1e6)
    (finding,) = forecast(model, X).findings
    assert "running_var" in finding.reason and "would not survive" in finding.reason


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(8), nn.Dropout()
        self.calls, self.history, self.total = 0, [], torch.zeros(8)
        self.holder = types.SimpleNamespace(last=None)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x, cache):
        self.calls += 1
        y = self.drop(self.norm(x.mul_(2))) * random.random()
        y = y + torch.rand(8, generator=self.generator, dtype=x.dtype)
        self.history.append(y.detach())
        self.total += y.detach().sum(0)
        self.holder.last = y.detach()
        cache["keys"] = torch.cat([cache["keys"], y.detach()])
        return y


def test_the_model_its_inputs_and_the_generators_end_as_after_one_plain_call():
    def after(call):
        torch.manual_seed(0)
        random.seed(0)
        model, x, cache = Stateful(), X.clone(), {"keys": X.clone()}
        call(lambda: model(x, cache).sum().backward(), model)
        held = [
            model.state_dict(),
            model.history,
            model.total,
            model.holder.last,
            model.norm.weight.grad,
        ]
        drawn = [torch.rand(1), random.random(), model.generator.get_state()]
        return [*held, *drawn, x, cache, model.calls, len(vars(model)), len(vars(model.norm))]

    plain = after(lambda fn, _: fn())
    torch.testing.assert_close(
        after(lambda fn, model: halfwatch.forecast(fn, model=model)), plain, rtol=0, atol=0
    )


TABLES = {}


class Cached(nn.Linear):
    shared = None

    @functools.lru_cache  # noqa: B019
    def memoized(self):
        return torch.eye(8).to(self.weight.dtype)

    def forward(self, batch):
        if Cached.shared is None:
            Cached.shared = torch.eye(8).to(self.weight.dtype)
        self.counts += self.dice.random()
        table = TABLES.setdefault("eye", torch.eye(8).to(self.weight.dtype))
        return batch["x"] @ self.memoized() @ Cached.shared @ table


def test_caches_outside_the_model_keep_no_narrow_tensor():
    model, batch = Cached(8, 8), collections.UserDict(x=X)
    model.counts, model.dice = numpy.zeros(1), numpy.random.default_rng(0)
    assert forecast(model, batch).ok
    assert model.counts == numpy.random.default_rng(0).random()
    assert torch.equal(model(batch), X)


def test_a_method_that_was_bound_beforehand_hides_no_exception():
    model, x = BROKEN["positions"]()
    forward = model.forward
    assert not halfwatch.forecast(lambda: forward(x), model=model).ok


def test_an_optimizer_takes_one_step():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(X).sum().backward()
        optimizer.step()

    halfwatch.forecast(step, model=model)
    state = optimizer.state[model.weight]
    assert (state["step"], state["exp_avg"].dtype) == (1, torch.float32)


def test_inputs_are_cast_at_any_method_and_in_any_mode():
    class Coder(nn.Linear):
        def encode(self, batch):
            return rms_norm(batch["x"] @ self.weight)

    with torch.inference_mode():
        model = Coder(8, 8)
        quiet, loud = (
            halfwatch.forecast(lambda x=x: model.encode({"x": x.clone()}), model={"coder": model})
            for x in (X, LOUD * 5)
        )
    assert quiet.ok and loud.first.op == "aten::pow"
    assert model.weight.dtype == torch.float32


def test_code_around_the_model_that_is_not_ready_for_fp16_is_simulated():
    model, table = nn.Linear(8, 8), noise(8, 8)
    assert halfwatch.forecast(lambda: F.linear(model(X), table), model=model).ok
    assert halfwatch.forecast(lambda: rms_norm(LOUD), model=model).first.op == "aten::pow"
    batches = iter([X])
    assert halfwatch.forecast(lambda: [model(x) for x in batches], model=model).ok


def test_each_finding_is_delivered_once_and_an_interrupt_puts_the_model_back():
    model, found = nn.Sequential(nn.Linear(8, 8), Norm()), []
    assert forecast(model, LOUD * 5, callback=found.append).first.op == "aten::pow"
    assert [one.op for one in found] == ["aten::pow"]
    with pytest.raises(halfwatch.FindingError):
        forecast(model, LOUD * 5, on_finding="raise")

    def interrupted():
        model(X)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        halfwatch.forecast(interrupted, model=model)
    assert (model[0].weight.dtype, X.dtype) == (torch.float32, torch.float32)


def test_a_tensor_that_outlives_a_simulation_is_a_result():
    kept = []
    assert not halfwatch.forecast(lambda: kept.extend(ranked(LOUD))).ok
    assert halfwatch.forecast(lambda: kept.append(LOUD.pow(3).tanh())).ok
