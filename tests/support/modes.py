"""The switches that only tests use."""

import contextlib

import halfwatch


@contextlib.contextmanager
def delayed(batch):
    halfwatch._C.delay_scans(batch)
    try:
        yield
    finally:
        halfwatch._C.delay_scans(0)


@contextlib.contextmanager
def without_shortcuts():
    halfwatch._C.use_shortcuts(False)
    try:
        yield
    finally:
        halfwatch._C.use_shortcuts(True)


@contextlib.contextmanager
def always_dense():
    halfwatch._C.always_dense(True)
    try:
        yield
    finally:
        halfwatch._C.always_dense(False)
