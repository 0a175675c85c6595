"""Forks, finalizers and interrupts, each in a program of its own that must not hang."""

import inspect
import sys

import pytest

from commands import execute

PROGRAMS = {
    "a child uses threads after a scan has": """
        import os
        torch.set_num_threads(2)
        with halfwatch.watch():
            torch.nn.Linear(2048, 2048)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            torch.ones(1 << 22) + 1
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """,
    "a fork while another thread opens a watch": """
        import os, threading
        # Autograd has a lock in each weight, which a fork may copy while it is held.
        other = torch.nn.Linear(4, 4)
        def serve():
            while True:
                halfwatch.run(lambda: other(x), other)
        halfwatch.run(lambda: model(x), model)
        sys.setswitchinterval(1e-5)
        threading.Thread(target=serve, daemon=True).start()
        for _ in range(40):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                halfwatch.run(lambda: model(x), model)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """,
    "the collector ends a watch at any allocation": """
        import gc
        small = torch.full((64,), 1e-4).half()
        def layer(depth):
            return layer(depth - 1) if depth else small * small + 1
        def stream():
            with halfwatch.watch(model):
                while True:
                    yield layer(4)
        for threshold in range(1, 200, 5):
            request = {"stream": stream()}
            request["self"] = request
            next(request["stream"])
            gc.collect(0)
            gc.set_threshold(threshold, 1, 1000)
            del request
            for _ in range(20):
                layer(4)
        gc.collect()
        assert patched() == stock
    """,
    "a custom op ends the watch that it runs under": """
        @torch.library.custom_op("test::end", mutates_args=())
        def end(x: torch.Tensor) -> torch.Tensor:
            watches.pop().__exit__(None)
            return x + 1
        watches = [halfwatch.watch().__enter__()]
        assert end(x).equal(x + 1) and patched() == stock
    """,
    "an interrupt while a watch opens or closes": """
        import random
        plan = halfwatch.Plan()
        def planned():
            with halfwatch.apply(plan, model):
                model(x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for work in [lambda: halfwatch.run(lambda: model(x), model), planned] * 1500:
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                work()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                assert patched() == stock and not halfwatch._C.hook_active()
    """,
}
START = """
import queue, signal, subprocess, sys, threading, torch, halfwatch
model, x = torch.nn.Linear(4, 4), torch.ones(4)
def patched():
    return [torch.nn.Module._call_impl, torch.inference_mode.__exit__, threading.Thread.start,
            queue.Queue._get, subprocess.Popen.__init__]
stock = patched()
"""


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_comes_through(name, tmp_path):
    program = START + inspect.cleandoc(PROGRAMS[name])
    code, _, err = execute(tmp_path, sys.executable, "-c", program)
    assert code == 0, err
