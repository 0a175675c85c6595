"""Assertions for users' tests."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch
from typing_extensions import Unpack

from . import _C
from ._watch.models import as_module, is_model
from ._watch.options import Options
from ._watch.watch import Watch, add_diagnosis

__all__ = ["assert_no_overflow"]

T = TypeVar("T")


def _require_ok(report: _C.Report) -> None:
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError(str(report))


@contextlib.contextmanager
def _block(model: object, options: Options) -> Iterator[Watch]:
    __tracebackhide__ = True
    watch = Watch(model, **options)
    try:
        with watch:
            yield watch
    except Exception as error:
        if watch._report is not None:
            add_diagnosis(error, watch._report)
        raise
    _require_ok(watch.report)


@overload
def assert_no_overflow(
    fn: torch.nn.Module | None = None,
    model: object = None,
    **options: Unpack[Options],
) -> contextlib.AbstractContextManager[Watch]: ...
@overload
def assert_no_overflow(  # type: ignore[overload-overlap]
    fn: Callable[[], T], model: object = None, **options: Unpack[Options]
) -> T: ...
@overload
def assert_no_overflow(
    fn: object, model: None = None, **options: Unpack[Options]
) -> contextlib.AbstractContextManager[Watch]: ...
def assert_no_overflow(
    fn: Any = None,
    model: object = None,
    **options: Unpack[Options],
) -> Any:
    """Raises AssertionError with the report unless a watch is ok.

    `assert_no_overflow(lambda: model(x), model)` returns the function's result, and
    `with assert_no_overflow(model): ...` watches a block.
    """
    __tracebackhide__ = True
    if is_model(fn):
        if fn is not None and model is not None:
            raise TypeError(
                "to call a model, pass a function: assert_no_overflow(lambda: model(x))"
            )
        return _block(as_module(model if fn is None else fn), options)
    with _block(model, options) as watch:
        return watch._call(fn)
