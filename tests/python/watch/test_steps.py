"""Steps, their history and trends, and what goes wrong in an optimizer or a backward pass."""

import json
import math
import random
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import halfwatch
from models import Stack, big


def mlp():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, 8))


def loss_of(model, scale=1):
    x = torch.randn(16, 64, dtype=model[0].weight.dtype) * scale
    return torch.nn.functional.cross_entropy(model(x), torch.arange(16) % 8)


def train(model, optimizer, steps=3, after=lambda: None):
    with halfwatch.watch(model) as watch:
        for _ in range(steps):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            after()
    return watch.report


def with_peaks(peaks, **options):
    """A run in which the one op of the scope "a" gives these values."""
    one = torch.ones(2).half()
    with halfwatch.watch(**options) as watch:
        for peak in peaks:
            with halfwatch.Scope("a"):
                one * peak
            watch.step()
    return watch.report


def test_a_finding_has_its_step(mode):
    report = with_peaks([1, 2, 4, 1e5, 1e5])
    assert (report.first.step, report.first.count) == (3, 2)
    assert "  run     step 3\n" in str(report)
    (module,) = report.history
    assert (module.scope, module.steps) == ("a", [0, 1, 2, 3, 4])
    assert module.headroom == pytest.approx([16, 15, 14, -math.inf, -math.inf], abs=0.002)


def test_a_run_with_no_steps_has_no_history():
    report = halfwatch.run(lambda: big() * big())[1]
    assert (report.first.step, report.history, report.trends) == (0, [], [])
    assert "step" not in str(report.first).replace(__file__, "")


@pytest.mark.parametrize("how", ["plain", "by hand too", "two optimizers", "closure", "scaler"])
def test_an_optimizers_step_ends_one(how):
    model = mlp()
    parts = [model[0], model[2:]] if how == "two optimizers" else [model]
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in parts]
    scaler = torch.GradScaler("cpu", 2.0**24, enabled=how == "scaler")  # it skips the first steps
    with halfwatch.watch(model) as watch:
        for step in range(4):

            def backward(step=step):
                with torch.autocast("cpu", torch.half):
                    loss = loss_of(model, 1e5 if step == 3 else 1)
                scaler.scale(loss).backward()

            if how == "closure":
                optimizers[0].step(backward)
                continue
            backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            if how == "by hand too":
                watch.step()
    assert (watch.report.first.step, watch.report.first.scope) == (3, "0"), watch.report
    assert "autocast" not in watch.report.first.remedy
    assert next(one for one in watch.report.history if one.scope == "0").steps[:3] == [0, 1, 2]


def test_a_new_optimizer_loses_no_step():
    model = mlp()
    with halfwatch.watch(model) as watch:
        for part in (model[3], model, model[0]):
            loss_of(model).backward()
            torch.optim.SGD(part.parameters()).step()
    assert next(one for one in watch.report.history if one.scope == "0").steps == [0, 1, 2]


def test_another_threads_optimizer_ends_none_and_is_not_disturbed():
    optimizer, done, failures = torch.optim.SGD(mlp().parameters()), threading.Event(), []

    def other():
        try:
            while not done.is_set():
                optimizer.step()
        except Exception as error:
            failures.append(error)

    (thread := threading.Thread(target=other)).start()
    reports = [halfwatch.run(lambda: big() + 1)[1] for _ in range(300)]
    done.set()
    thread.join()
    assert (failures, [report for report in reports if report.history]) == ([], [])


@pytest.mark.parametrize("max_ops", [65536, 16])
def test_a_long_history_is_thinned_and_keeps_its_worst_and_latest_steps(max_ops):
    report = with_peaks((4096 if step == 777 else 1 for step in range(20_000)), max_ops=max_ops)
    (module,) = report.history
    assert 100 < len(module.steps) <= 192
    assert module.steps[-64:] == list(range(19_936, 20_000))
    (worst,) = [step for step, bits in zip(module.steps, module.headroom, strict=True) if bits < 5]
    assert 777 <= worst < 777 + 512


def noisy(peaks, bits=0.15):
    noise = random.Random(0)
    return [peak * 2 ** noise.gauss(0, bits) for peak in peaks]


CLIMBS = {
    "exponential": ([2 ** (6 + step / 20) for step in range(100)], 200),
    "linear": ([200 + 327 * step for step in range(100)], 200),
    "sudden, late": ([64 * 2 ** max((step - 4970) / 6, 0) for step in range(5000)], 5030),
    "slow, long": ([2 ** (8 + step / 1000) for step in range(4000)], 8000),
}


@pytest.mark.parametrize(("peaks", "overflow"), CLIMBS.values(), ids=CLIMBS)
def test_a_climb_is_foreseen(peaks, overflow):
    report = with_peaks(noisy(peaks))
    (trend,) = report.trends
    assert (trend.scope, trend.op, trend.step) == ("a", "aten::mul", len(peaks) - 1)
    assert trend.overflow_step - trend.step == pytest.approx(overflow - trend.step, rel=0.35)
    assert report.ok and f"it would overflow at about step {trend.overflow_step}\n" in str(report)


CALM = {
    "flat": [8000] * 150,
    "one jump": [100] * 75 + [8000] * 75,
    "levelled off": [2 ** min(4 + step / 5, 12) for step in range(150)],
    "far away": [1 + step / 5 for step in range(150)],
    "fast, while small": [2 ** (step / 15 - 5) for step in range(150)],
    "falling": [2 ** (14 - step / 20) for step in range(150)],
}


@pytest.mark.parametrize("name", CALM)
def test_no_climb_is_seen_where_there_is_none(name):
    peaks = noisy(CALM[name])
    ends = range(70 if name == "levelled off" else 1, 151)
    assert [end for end in ends if with_peaks(peaks[:end]).trends] == []


def test_a_harmless_overflow_hides_no_trend_and_gradients_make_none():
    x, weight = big(), torch.ones(2, dtype=torch.half, requires_grad=True)
    with halfwatch.watch() as watch:
        for step in range(12):
            with halfwatch.Scope("a"):
                torch.tanh(x.pow(3)) * 2**step
            with halfwatch.Scope("b"):
                loss = (weight * 1).sum().float() * 2**step
                torch.autograd.grad(loss / 1e9 * 1e9, weight)
            watch.step()
    assert [(one.scope, one.overflow_step) for one in watch.report.trends] == [("a", 16)]


def test_steps_and_history_are_stored_and_merged():
    reports = [with_peaks([1, 2, 1e5], rank=0), with_peaks([4, 1e5], rank=1)]
    merged = halfwatch.merge([halfwatch.Report.from_json(one.to_json()) for one in reports])
    assert [(one.rank, one.step) for one in merged.findings] == [(1, 1), (0, 2)]
    assert merged.history[0].headroom == pytest.approx([14, -math.inf, -math.inf], abs=0.002)
    damaged = json.loads(merged.to_json())
    damaged["history"]["steps"].pop()
    with pytest.raises(halfwatch.Error, match="the rows of 'history' do not fit its steps"):
        halfwatch.Report.from_json(json.dumps(damaged))


KERNELS = [{}, {"foreach": True}, {"fused": True}]


@pytest.mark.parametrize("kernels", KERNELS, ids=str)
def test_adamw_in_fp16_is_told_that_its_eps_is_zero(kernels):
    model = mlp().half()
    (finding,) = train(model, torch.optim.AdamW(model.parameters(), **kernels), 8).findings
    assert (finding.kind, finding.op, finding.step) == ("underflow", "AdamW.step", 0)
    assert "the eps of AdamW, 1e-8, is zero in fp16" in finding.reason
    assert finding.remedy.startswith("keep the weights in fp32")


def test_it_is_told_so_also_if_it_is_too_large_to_replay():
    model = mlp().half()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss_of(model).backward()
    finding = halfwatch.run(optimizer.step, replay_bytes=0)[1].first
    assert (finding.kind, finding.op) == ("underflow", "AdamW.step")
    assert "gradients are zero in fp16; the eps of AdamW, 1e-8, is zero" in finding.reason


@pytest.mark.parametrize("kernels", KERNELS, ids=str)
def test_bf16_weights_that_lose_their_updates(kernels):
    model = mlp().bfloat16()
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    (finding,) = train(model, torch.optim.AdamW(model.parameters(), 1e-5, **kernels), 1).findings
    lost = (torch.nn.utils.parameters_to_vector(model.parameters()) == before).double().mean()
    assert (finding.kind, finding.op) == ("precision_loss", "AdamW.step")
    assert finding.reason.startswith(f"{lost:.0%} of the updates were lost")
    assert finding.source.startswith(__file__)
    assert (
        finding.remedy == "keep the weights in fp32, and run the forward pass under bf16 autocast"
    )


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "SGD"])
def test_a_flush_in_fp32_is_lost_in_a_fused_optimizer_that_is_too_large_to_replay(mode, name):
    weights = [torch.nn.Parameter(torch.ones(4096)) for _ in range(8)]
    optimizer = getattr(torch.optim, name)(weights, fused=True)
    x = torch.tensor([1, 1e-30]).repeat(2048)
    with halfwatch.watch(replay_bytes=256 << 10) as watch:
        for _ in range(3):
            for weight in weights:
                weight.grad = x * x
            optimizer.step()
            optimizer.zero_grad()
    assert watch.report.ok, watch.report


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_the_fix_for_both_works(dtype):
    model, scaler = mlp(), torch.GradScaler("cpu", enabled=dtype == torch.half)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with halfwatch.watch(model) as watch:
        for _ in range(3):
            with torch.autocast("cpu", dtype):
                loss = loss_of(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert watch.report.ok, watch.report


class Compensated(torch.optim.Optimizer):
    """SGD that carries what rounding takes off into the next step."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            exact = self.state[weight].setdefault("exact", weight.float())
            weight.copy_(exact.sub_(weight.grad, alpha=1e-5))


def test_updates_that_are_not_lost():
    model = mlp().bfloat16()
    assert train(model, torch.optim.AdamW(model.parameters(), 3e-3)).ok
    assert train(model, Compensated(model.parameters(), {})).ok
    assert train(model, torch.optim.AdamW(model.parameters(), 0)).ok
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=100)
    assert train(model, optimizer, after=warm_up.step).ok


def test_a_warm_up_by_hand_is_told_from_a_groups_own_rate():
    model = mlp().bfloat16()
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "lr": 1e-6}])
    (group,) = optimizer.param_groups
    assert train(model, optimizer, after=lambda: group.update(lr=2 * group["lr"])).ok
    assert train(model, optimizer).first.kind == "precision_loss"


@pytest.mark.parametrize("recompute", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize("fault", ["overflow", "collapse", "logits"])
def test_a_forward_fault_is_not_reported_again_from_the_backward_pass(mode, fault, recompute):
    model = Stack() if fault != "collapse" else Stack().half()
    x = big().to(model.layers[0].norm.weight.dtype).requires_grad_()
    if fault != "collapse":
        model.layers[fault == "logits"].proj.weight.data *= 2e5
    with halfwatch.watch(model) as watch:
        with torch.autocast("cpu", torch.half, enabled=fault != "collapse"):
            reentrant = recompute == "reentrant"
            logits = checkpoint(model, x, use_reentrant=reentrant) if recompute else model(x)
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1]))
        loss.backward()
        torch.optim.AdamW(model.parameters()).step() if fault != "collapse" else None
    assert [(one.kind, one.count) for one in watch.report.findings] == [("overflow", 1)], (
        watch.report
    )


def test_the_backward_pass_leaves_the_explanation_as_it_was():
    head = torch.nn.Linear(8, 8)
    head.weight.data.fill_(100)

    def step(backward):
        with torch.autocast("cpu", torch.half):
            loss = torch.nn.functional.cross_entropy(head(big()), torch.tensor([0, 1]))
        if backward:
            loss.backward()
        return loss

    forward, both = (halfwatch.run(lambda b=b: step(b))[1].first for b in (False, True))
    assert (both.consequence, both.remedy) == (forward.consequence, forward.remedy)


def test_a_fault_of_the_backward_pass_alone_is_still_reported():
    x = torch.zeros(2, dtype=torch.half, requires_grad=True)
    report = halfwatch.run(lambda: torch.autograd.grad((x * x).sqrt().sum(), x))[1]
    assert [one.kind for one in report.findings] == ["nan"]
