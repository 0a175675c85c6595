"""PyTorch's own op database, under a watch. `make opinfo` runs every pair; the default, a slice."""

import math
import random
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import halfwatch

PAIRS = [
    (op, dtype)
    for op in op_db
    for dtype in (torch.float16, torch.bfloat16)
    if op.supports_dtype(dtype, "cpu")
]
SLICE = 120


def pytest_generate_tests(metafunc):
    pairs = PAIRS if metafunc.config.getoption("all_ops") else random.Random(0).sample(PAIRS, SLICE)
    names = [f"{op.full_name}-{str(dtype)[6:]}" for op, dtype in pairs]
    metafunc.parametrize(("op", "dtype"), pairs, ids=names)


def samples(op, dtype):
    torch.manual_seed(0)
    random.seed(0)
    return list(op.sample_inputs("cpu", dtype))


def outcome(op, sample):
    """The results or the exception, and the RNG state after."""
    torch.default_generator.manual_seed(1)
    try:
        result = op.op(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        result = (type(error), str(error))
    return tree_leaves(result), torch.get_rng_state()


def values_of(tensor):
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def bits(leaf):
    if not isinstance(leaf, torch.Tensor):
        return repr(leaf)
    flat = values_of(leaf).flatten().clone(memory_format=torch.contiguous_format)
    return leaf.dtype, leaf.shape, flat.view(torch.uint8).numpy().tobytes()


def reference(tensor):
    x = values_of(tensor).double().flatten()
    finite = x[x.isfinite()]
    sizes = finite[finite != 0].abs()
    counts = [int(mask.sum()) for mask in (x.isnan(), x == math.inf, x == -math.inf, x == 0)]
    ranges = [(finite, torch.min), (finite, torch.max), (sizes, torch.min)]
    return [x.numel(), *counts, *(pick(v).item() if v.numel() else None for v, pick in ranges)]


def recorded(stats):
    ranges = (None if math.isnan(x) else x for x in (stats.min, stats.max, stats.min_abs))
    return [stats.numel, stats.nan, stats.pos_inf, stats.neg_inf, stats.zeros, *ranges]


def storages(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {values_of(tensor).untyped_storage().data_ptr() for tensor in tensors}


def watched(op, sample):
    with halfwatch.watch() as watch:
        result = outcome(op, sample)
    return *result, watch.report


def compared(op, sample):
    """compare() replays every op, and so shows that replay is free of side effects."""
    results = []
    report = halfwatch.compare(lambda: results.append(outcome(op, sample)))
    return *results[0], report


@pytest.mark.parametrize("under", [watched, compared])
def test_results_and_statistics(op, dtype, under):
    warnings.simplefilter("ignore")
    unwritten = "empty" in op.name or op.name.startswith("resize")
    for plain, sample in zip(samples(op, dtype), samples(op, dtype), strict=True):
        if unwritten and op.name != "empty_like":
            plain = sample
        operands = storages((sample.input, sample.args, sample.kwargs))
        expected, expected_rng = outcome(op, plain)
        results, rng, report = under(op, sample)
        assert torch.equal(rng, expected_rng)
        assert report.unobserved == []
        if unwritten:
            assert [getattr(x, "shape", x) for x in results] == [
                getattr(x, "shape", x) for x in expected
            ]
            continue
        assert [bits(x) for x in results] == [bits(x) for x in expected]
        inputs = [tree_leaves((s.input, s.args, s.kwargs)) for s in (sample, plain)]
        for after, untouched in zip(*inputs, strict=True):
            assert not isinstance(after, torch.Tensor) or bits(after) == bits(untouched)

        seen = [recorded(output.stats) for record in report.ops for output in record.outputs]
        for result in results:
            if not isinstance(result, torch.Tensor) or not (
                result.is_floating_point() or result.is_complex()
            ):
                continue
            if values_of(result).numel() == 0:
                continue
            assert recorded(halfwatch.stats(result)) == reference(result)
            if not storages(result) <= operands:  # a view of an operand is not scanned
                base = result if result._base is None else result._base
                assert reference(result) in seen or reference(base) in seen, report.to_table()
