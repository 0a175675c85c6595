"""A watch follows its work into threads and processes, and leaves other work alone."""

import asyncio
import contextlib
import ctypes
import multiprocessing
import multiprocessing.pool
import queue
import subprocess
import sys
import threading
import types
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import halfwatch
from collapsing import Norm, collapse
from halfwatch.testing import assert_no_overflow

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
FORK = multiprocessing.get_context("fork")


def verdict(work, model=None, **options):
    with halfwatch.watch(model, **options) as watch:
        torch.ones(2) + 1
        work()
    return watch.report.first.op if watch.report.first else watch.report.ok


@contextlib.contextmanager
def worker(tasks):
    """A thread that waits for tasks before any watch begins."""

    def serve():
        for task, done in iter(tasks.get, None):
            task()
            done.set()

    def call(task):
        tasks.put((task, done := threading.Event()))
        assert done.wait(60)

    (thread := threading.Thread(target=serve)).start()
    yield call
    tasks.put(None)
    thread.join()


def on_a_new_thread(task):
    (thread := threading.Thread(target=task)).start()
    thread.join()


@contextlib.contextmanager
def executor():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda task: pool.submit(task).result()


@contextlib.contextmanager
def thread_pool():
    with multiprocessing.pool.ThreadPool(1) as pool:
        yield lambda task: pool.map(lambda _: task(), [0])


@contextlib.contextmanager
def event_loop():
    async def run(task):
        await asyncio.sleep(0)
        task()

    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield lambda task: asyncio.run_coroutine_threadsafe(run(task), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@contextlib.contextmanager
def done_callback():
    def call(task):
        (future := Future()).add_done_callback(lambda _: task())
        elsewhere(lambda: future.set_result(None))

    with worker(queue.SimpleQueue()) as elsewhere:
        yield call


THREADS = {
    "event_loop": event_loop,
    "done_callback": done_callback,
    "thread": lambda: contextlib.nullcontext(on_a_new_thread),
    "executor": executor,
    "thread_pool": thread_pool,
    "to_thread": lambda: contextlib.nullcontext(lambda task: asyncio.run(asyncio.to_thread(task))),
    "queue": lambda: worker(queue.Queue()),
    "lifo_queue": lambda: worker(queue.LifoQueue()),
}


@pytest.mark.parametrize("way", THREADS)
def test_work_on_another_thread_is_seen_with_its_modules(way):
    model = torch.nn.Sequential(Norm())
    with THREADS[way]() as call:
        assert verdict(lambda: call(lambda: model(torch.ones(8).half())), model) is True
        with pytest.raises(AssertionError, match="aten::pow"), assert_no_overflow(model) as watch:
            call(lambda: model(torch.full((8,), 300).half()))
    assert watch.report.first.scope == "0"


@pytest.mark.parametrize("way", ["executor", "thread_pool", "queue"])
def test_a_shared_worker_keeps_other_requests_apart(way):
    with THREADS[way]() as call, worker(queue.SimpleQueue()) as other_request:

        def work():
            call(lambda: collapse(1))
            other_request(lambda: call(lambda: collapse(300)))

        assert verdict(work) is True


def test_a_model_that_runs_where_the_watch_cannot_follow_is_unobserved():
    model, x = Norm(), torch.ones(8).half()
    with worker(queue.SimpleQueue()) as elsewhere:
        assert verdict(lambda: elsewhere(lambda: model(x)), model) is False
        # That is another request, unless it goes on with this one's tensor.
        assert verdict(lambda: (model(x), elsewhere(lambda: model(x))), model) is True
        assert verdict(lambda: (y := model(x), elsewhere(lambda: model(y))), model) is False
        made = []
        elsewhere(lambda: made.append(model(x)))
        assert not halfwatch.run(lambda: (x + 1, made[0])[1])[1].ok


def test_a_forecast_follows_too():
    x = torch.full((8,), 300.0)
    with executor() as call:
        assert halfwatch.forecast(lambda: call(lambda: Norm()(x))).first.op == "aten::pow"


def in_a_process(method):
    def call(size):
        (child := multiprocessing.get_context(method).Process(target=collapse, args=[size])).start()
        child.join()

    return contextlib.nullcontext(call)


@contextlib.contextmanager
def process_pool():
    with FORK.Pool(1) as pool:
        yield lambda size: pool.map(collapse, [size])


@contextlib.contextmanager
def process_executor():
    with ProcessPoolExecutor(1, FORK) as pool:
        pool.submit(int).result()
        yield lambda size: pool.submit(collapse, size).result()


@contextlib.contextmanager
def fed_by_a_queue():
    sizes, answers = FORK.Queue(), FORK.Queue()

    def serve():
        for size in iter(sizes.get, None):
            answers.put(collapse(size))

    (child := FORK.Process(target=serve)).start()
    yield lambda size: (sizes.put(size), answers.get())
    sizes.put(None)
    child.join()


def in_a_new_pool(size):
    with FORK.Pool(2) as pool:
        pool.apply(collapse, [size])


def in_a_program(size):
    code = f"import collapsing; collapsing.collapse({size})"
    subprocess.run([sys.executable, "-c", code], check=True)


def in_a_loader(size):
    batches = torch.utils.data.DataLoader(
        [size] * 8,
        num_workers=1,
        collate_fn=lambda one: collapse(*one),
        multiprocessing_context=FORK,
    )
    next(iter(batches))


PROCESSES = {
    "fork": lambda: in_a_process("fork"),
    "spawn": lambda: in_a_process("spawn"),
    "old_pool": process_pool,
    "old_executor": process_executor,
    "old_process": fed_by_a_queue,
    "new_pool": lambda: contextlib.nullcontext(in_a_new_pool),
    "program": lambda: contextlib.nullcontext(in_a_program),
    "loader": lambda: contextlib.nullcontext(in_a_loader),
}


@pytest.mark.parametrize("way", PROCESSES)
def test_work_in_another_process_is_seen(way):
    with PROCESSES[way]() as call:
        assert verdict(lambda: call(1)) is True
        assert verdict(lambda: call(300)) == "aten::pow"


def test_a_child_has_the_options_and_its_findings_are_raised():
    assert verdict(lambda: in_a_new_pool(300), allow="pow", require_dtype="fp16") is True
    with pytest.raises(halfwatch.FindingError, match="aten::pow"):
        verdict(lambda: in_a_new_pool(300), on_finding="raise")


def test_a_child_that_dies_unheard_is_unobserved_and_one_without_torch_is_not():
    def python(code):
        return lambda: subprocess.run([sys.executable, "-c", code])

    assert (
        verdict(python("import ctypes, os, torch; ctypes.CDLL(None).kill(os.getpid(), 9)")) is False
    )
    assert verdict(python("import os; os.kill(os.getpid(), 9)")) is True


def test_a_merge_of_healthy_reports_does_not_excuse_a_child_that_dies():
    def work():
        in_a_new_pool(1)
        (child := FORK.Process(target=lambda: ctypes.CDLL(None)["raise"](9))).start()
        child.join()

    assert verdict(work) is False
    assert verdict(work, allow_unobserved=True) is True


class Pipeline:
    def __init__(self):
        self.parts = {"norms": [Norm()]}
        self.config = types.SimpleNamespace(pipeline=self)

    def __call__(self, size=300):
        return self.parts["norms"][0](torch.full((8,), size).half())


def test_the_model_may_be_anything_that_holds_modules():
    pipeline = Pipeline()
    with pytest.raises(AssertionError), assert_no_overflow(pipeline) as watch:
        pipeline()
    assert watch.report.first.scope == "parts.norms.0"
    with pytest.raises(TypeError, match="this dict holds none"):
        halfwatch.watch({"weight": torch.ones(2)})
