"""Shorthands for tests of verdicts."""

import torch

import halfwatch

H = torch.float16


def full(value, *shape):
    return torch.full(shape or (4, 8), value, dtype=H)


def expect(fn, kind=None, op=None, **options):
    report = halfwatch.run(fn, **options)[1]
    first = report.first
    assert ((first.kind, first.op.split("::")[-1]) if first else (None, None)) == (kind, op), report
    assert report.ok == (kind is None), report
    return report
