"""From a finding to a fix. See docs/fixing.md."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from typing_extensions import Unpack

from .. import _C
from .._torch_private.frames import eagerly
from .graph_model import GraphModel
from .models import as_module, modules_of, tensors_in
from .names import Patched
from .narrow_run import run_narrow
from .options import Options, make_options
from .watch import add_diagnosis

T = TypeVar("T")


@eagerly
def _call(
    function: Callable[[Callable[[], list[torch.Tensor]], _C.Options], T],
    fn: Callable[[], object],
    model: object,
    options: Options,
) -> T:
    module = as_module(model)
    chosen = make_options(module, options)
    with Patched(module, eagerly=True):
        return function(lambda: tensors_in(fn()), chosen)


def _analyse(
    function: Callable[[Callable[[], list[torch.Tensor]], _C.Options], _C.Report],
    fn: Callable[[], object],
    model: object,
    options: Options,
) -> _C.Report:
    started = False

    def start() -> object:
        nonlocal started
        started = True
        return fn()

    try:
        return _call(function, start, model, options)
    except BaseException as error:
        if started:
            add_diagnosis(error, _C.last_report())
        raise


def simulate(
    fn: Callable[[], object],
    dtype: torch.dtype,
    model: object,
    narrow_casts: bool,
    options: Options,
) -> _C.Report:
    return _analyse(lambda f, o: _C.simulate(f, dtype, o, narrow_casts), fn, model, options)


@eagerly
def forecast(
    fn: Callable[[], object],
    dtype: torch.dtype = torch.float16,
    model: object = None,
    *,
    narrow_casts: bool = False,
    **options: Unpack[Options],
) -> _C.Report:
    """Runs `fn` as it is, and reports what would fail if its model were converted to `dtype`.

    With `model`, `fn` is first called once more with the model really in `dtype`, which is then put
    back. With `narrow_casts`, the model's own casts to fp32 are narrowed too, as converters do.
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    module = as_module(model)
    react = make_options(module, options).callback
    muted: Options = {**options, "callback": None, "on_finding": "record"}
    is_graph = isinstance(module, GraphModel)  # whose real conversion narrows its casts
    can_run = dtype in (torch.float16, torch.bfloat16) and (is_graph or not narrow_casts)
    narrow_casts |= is_graph
    if not can_run or not (real := run_narrow(fn, model, dtype, muted)):
        return simulate(fn, dtype, module, narrow_casts, options)

    def with_simulation(of: Callable[[], object]) -> _C.Report:
        simulated = simulate(of, dtype, module, narrow_casts, {**muted, "capture_dir": None})
        return _C.with_real_run(simulated, real.report, real.thrown, is_graph)

    # A graph's real run has the true headroom, unless an overflow or a fault has spoilt it.
    fits = is_graph and all(site.headroom >= 0 for site in real.report.sites)
    if not (fits and (report := with_simulation(list)).ok):
        report = with_simulation(fn)
    for finding in report.findings if react else ():
        react(finding)  # type: ignore[misc]
    return report


def compare(
    fn: Callable[[], object],
    model: object = None,
    *,
    tolerance: float = 0.1,
    **options: Unpack[Options],
) -> _C.Report:
    """Watches `fn` beside an fp64 shadow of it, which also finds precision_loss."""
    return _analyse(lambda f, o: _C.compare(f, o, tolerance), fn, model, options)


def repeat(
    fn: Callable[[], object], times: int, model: object = None, **options: Unpack[Options]
) -> _C.Difference | None:
    """Calls `fn` `times` times, and names the first op whose statistics vary."""
    return _call(lambda f, o: _C.repeat(f, times, o), fn, model, options)


def find_plan(
    fn: Callable[[], object],
    model: object = None,
    *,
    tolerance: float = 0.01,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[Options],
) -> _C.Plan:
    """Finds the sites to compute in fp32. If none help, `verified` is false and `reason` tells."""
    return _call(lambda f, o: _C.find_plan(f, o, tolerance, progress), fn, model, options)


class Apply:
    """Enforces a plan in a `with` block, and warns about entries that matched no op."""

    unmatched: list[_C.Plan.Entry]
    """After the block, the entries that matched no op."""

    def __init__(self, plan: _C.Plan, model: object = None) -> None:
        self._plan, self._model = plan, as_module(model)
        self._modules = modules_of(self._model)
        self._patched: Patched | None = None
        self._guard: _C.Apply | None = None
        self.unmatched = []

    @_C.entering
    @eagerly
    def __enter__(self) -> "Apply":
        self._patched = Patched(self._model, eagerly=True)
        self._patched.__enter__()
        self._guard = _C.Apply(self._plan, self._modules)
        return self

    def _close(self) -> None:
        if self._guard:
            self._guard.close()
        if self._patched:
            self._patched._close()

    @_C.leaving
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.unmatched = self._guard.unmatched() if self._guard else []
        if self.unmatched and kind is None:
            warnings.warn(f"halfwatch: plan entries matched no op: {self.unmatched}", stacklevel=2)


def apply(plan: _C.Plan, model: object = None) -> Apply:
    """Makes an Apply: `with halfwatch.apply(plan, model): ...`, for the model it was found with."""
    return Apply(plan, model)
