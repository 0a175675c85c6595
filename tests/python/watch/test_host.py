"""A watch beside the rest of a Python program: profilers, compilers, signals, threads and tasks."""

import asyncio
import contextlib
import gc
import signal
import threading
import time
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import halfwatch
import torchscript
from models import Stack, big


def small():
    return big() / 100


def test_a_profiler_with_stacks_still_sees_modules(tmp_path):
    model = Stack().half()
    with halfwatch.watch(model) as watch, torch.profiler.profile(with_stack=True) as profiler:
        model(big())
    assert watch.report.first.scope == "layers.0.norm"
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert "nn.Module: Norm" in (tmp_path / "trace.json").read_text()


def test_a_profiler_steps_inside_scopes():
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2)
    x = small()
    with halfwatch.watch() as watch, torch.profiler.profile(schedule=schedule) as profiler:
        for _ in range(6):
            with halfwatch.Scope("step"):
                x + 1
                profiler.step()
    assert watch.report.ok
    assert [op.scope for op in watch.report.ops] == ["step"] * 6


@pytest.mark.parametrize("starts_inside", [False, True])
def test_a_profiler_overlaps_one_end_of_a_watch(starts_inside):
    profiler, x = torch.profiler.profile(), big()
    if not starts_inside:
        profiler.start()
    with halfwatch.watch() as watch:
        x + 1
        profiler.start() if starts_inside else profiler.stop()
        x * x
    x - 1
    if starts_inside:
        profiler.stop()
    assert [op.op for op in watch.report.ops] == ["aten::add", "aten::mul"]
    assert ("aten::sub" if starts_inside else "aten::add") in {e.name for e in profiler.events()}


@pytest.mark.parametrize("strict", [True, False])
def test_an_export_inside_a_watch_is_the_same_program(strict):
    model, x = Stack().half(), small()
    plain = torch.export.export(model, (x,), strict=strict)
    with halfwatch.watch(model):
        watched = torch.export.export(model, (x,), strict=strict)
    assert str(watched.graph) == str(plain.graph)


@pytest.mark.parametrize("way", ["with", "run"])
def test_a_watch_opened_inside_a_compiled_function(way):
    model, compiled_graphs = Stack().half(), []

    def backend(graph, _):
        compiled_graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def step(x):
        x = x + 1
        if way == "run":
            return halfwatch.run(lambda: model(x), model)[1]
        with halfwatch.watch(model) as watch:
            model(x)
        return watch.report

    for _ in range(2):
        first = step(big()).first
        assert (first.op, first.scope) == ("aten::pow", "layers.0.norm")
    assert not any("pow" in graph.code for graph in compiled_graphs)
    torch.compile(lambda x: x.cos(), backend=backend)(big())
    assert "cos" in compiled_graphs[-1].code


def test_a_module_that_was_compiled_in_place_keeps_its_name():
    model = Stack().half()
    norm = model.layers[0].norm
    norm.compile(backend="eager")
    compiled = norm._compiled_call_impl
    assert halfwatch.run(lambda: model(big()), model)[1].first.scope == "layers.0.norm"
    assert norm._compiled_call_impl is compiled


def stream():
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("then", ["nothing", "module", "scope", "other stream"])
def test_ops_after_an_outer_guard_has_switched_the_hook_off_are_not_ok(then):
    model, x, outer, inner = Stack().half(), big(), stream(), stream()
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch.inference_mode(False), torch._C._ForceDispatchKeyGuard(*keys):
        next(outer)
        with halfwatch.watch(model) as watch:
            x + 1
            if then == "other stream":
                next(inner)
            list(outer)
            x.pow(2)
            if then == "module":
                model.layers[0].proj(x)
            with halfwatch.Scope("a") if then == "scope" else contextlib.nullcontext():
                if then == "other stream":
                    list(inner)
    assert not watch.report.ok
    assert "switched it off" in watch.report.unobserved[0].reason


def test_a_thread_that_was_there_before_can_be_attached():
    model, opened = Stack().half(), threading.Event()

    def work():
        opened.wait()
        with watch.attach():
            model(big())

    (thread := threading.Thread(target=work)).start()
    with halfwatch.watch(model) as watch:
        opened.set()
        thread.join()
    assert (watch.report.first.scope, watch.report.unobserved) == ("layers.0.norm", [])


def test_only_an_exception_that_no_op_follows_gets_a_warning():
    model, x = Stack(), torch.ones(2, 8, requires_grad=True)
    report = halfwatch.run(lambda: checkpoint(model, x, use_reentrant=False).sum().backward())[1]
    assert (report.ok, report.warnings) == (True, [])
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, lambda saved: saved)
    with pytest.raises(ZeroDivisionError), halfwatch.watch() as watch, hooks:
        x * x
    assert "aten::mul threw" in watch.report.warnings[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_exception_from_a_signal_is_not_swallowed(error):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(100)))
    x = big()

    def interrupt(*_):
        raise error

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for i in range(100):
            with pytest.raises(error), halfwatch.watch(model):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + i * 1e-5)
                x.pow(2)
                time.sleep(1)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_lone_surrogate_in_any_name_is_escaped():
    name, escaped = "caf\udce9", "caf\\udce9"
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(8, 8).half())
    torch.nn.init.constant_(model[0].weight, 100)
    call = compile("model(x)", f"/{name}.py", "eval")
    with halfwatch.watch(model, label=name, include=[f"@{name}"]) as watch:
        eval(call, {"model": model, "x": big()})
        with halfwatch.Scope(name):
            watch.record(name, small())
        watch.unobserved(name, name)
    first = watch.report.first
    assert (first.scope, first.label, first.source) == (escaped, escaped, f"/{escaped}.py:1")
    assert first.operands[1].from_ == f"{escaped}.weight"


def test_the_weights_of_a_scripted_part_have_names():
    model = torch.nn.Sequential(torchscript.script(torch.nn.Linear(8, 8).half()))
    torch.nn.init.constant_(model[0].weight, 100)
    assert halfwatch.run(lambda: model(big()), model)[1].first.operands[1].from_ == "0.weight"


async def request(model, x, name, turns):
    with halfwatch.watch(model) as watch:
        for _ in range(turns):
            with halfwatch.Scope(name):
                await asyncio.sleep(0)
                x + 1
            model(x)
    return watch.report


@pytest.mark.parametrize("turns", [(2, 4), (4, 2)])
@pytest.mark.parametrize("broken", [0, 1])
def test_each_task_has_its_own_watch_and_scope(broken, turns):
    models = Stack().half(), Stack().half()
    inputs = [big() if i == broken else small() for i in range(2)]

    async def serve():
        return await asyncio.gather(*map(request, models, inputs, "ab", turns))

    with halfwatch.watch() as whole:
        reports = asyncio.run(serve())
    assert [report.ok for report in reports] == [i != broken for i in range(2)]
    for report, name, count in zip(reports, "ab", turns, strict=True):
        assert [op.scope for op in report.ops if "." not in op.scope] == [name] * count
        assert sum(op.scope == "layers.1.proj" for op in report.ops) == count
    assert whole.report.counts.ops == sum(report.counts.ops for report in reports)


def test_a_task_hands_its_watch_to_its_own_tasks_and_one_with_none_is_seen_by_all():
    x = small()

    async def later(op):
        await asyncio.sleep(0)
        op(x)

    async def watched(op):
        with halfwatch.watch() as watch:
            await asyncio.create_task(later(op))
        return [record.op for record in watch.report.ops]

    async def serve():
        return await asyncio.gather(watched(torch.sin), watched(torch.cos), later(torch.tanh))

    assert asyncio.run(serve())[:2] == [["aten::tanh", "aten::sin"], ["aten::tanh", "aten::cos"]]


def test_tasks_that_always_overlap_keep_no_finished_watch():
    async def serve():
        models, last = weakref.WeakSet(), None
        for _ in range(30):
            model = Stack().half()
            models.add(model)
            task = asyncio.create_task(request(model, small(), "a", 6))
            await (last or asyncio.sleep(0))
            await asyncio.sleep(0)
            last = task
        gc.collect()
        alive, running = len(models), not last.done()
        await last
        return alive, running

    alive, running = asyncio.run(serve())
    assert (alive < 5, running) == (True, True)
