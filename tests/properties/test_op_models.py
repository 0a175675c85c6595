"""Tries to refute what each op's model claims of its output, on PyTorch's own samples."""

import itertools
import math
import random
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing._internal.common_methods_invocations import (
    foreach_binary_op_db,
    foreach_pointwise_op_db,
    foreach_unary_op_db,
    op_db,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import halfwatch

H, D = torch.float16, torch.float64
NEGLIGIBLE = 1 / 128
FAMILIES = Path(__file__).parents[2] / "src" / "ops"
# A bound is a claim only as far as fp64 can check it.
NOISE = 1e-11


class Calls(TorchDispatchMode):
    """In inference mode it sees ops as the hook does, before they are decomposed."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))))
        return op(*args, **(kwargs or {}))


def base_name(op):
    return op._schema.name.removeprefix("aten::").removeprefix("_foreach_").removesuffix("_")


def modelled():
    text = " ".join(file.read_text() for file in FAMILIES.glob("*.cpp"))
    return {name for names in re.findall(r'"([\w ]+)"', text) for name in names.split()}


def is_operand(x):
    return isinstance(x, torch.Tensor) and x.dtype == H and x.layout == torch.strided and x.numel()


def calls_of(info, count):
    torch.manual_seed(0)
    samples = list(itertools.islice(info.sample_inputs("cpu", H), 60))
    for sample in random.Random(0).sample(samples, min(count, len(samples))):
        with torch.inference_mode(), Calls() as calls:
            try:
                if info.name.startswith("_foreach"):
                    info.method_variant(sample.input, *sample.args)
                else:
                    info.op(sample.input, *sample.args, **sample.kwargs)
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue
        yield from calls.seen


def run(op, leaves, spec, wide=False):
    def convert(x):
        if isinstance(x, torch.Tensor):
            return x.to(D if wide and x.is_floating_point() else x.dtype, copy=wide)
        return D if wide and isinstance(x, torch.dtype) and x.is_floating_point else x

    args, kwargs = tree_unflatten([convert(x) for x in leaves], spec)
    torch.manual_seed(0)
    return tree_leaves(op(*args, **kwargs))


def plantings(x):
    """Yields (operand, its true values, error, small)."""
    chosen, noise = torch.rand(x.shape) < 0.4, (torch.rand(x.shape, dtype=D) * 2 - 1).sign()
    for scale, error, small in (
        (1, 1e-3, 0),
        (1, 0.02, 0.25),
        (1e-3, 2**-25, 2**-20),
        (1, 1e-4, 0),
    ):
        operand = torch.where(chosen, x.clamp(-1, 1) * small, x * scale)
        operand = operand.abs() if error == 1e-4 else operand
        yield operand, operand.to(D) + chosen * noise * error, error, small


def refutations(op, arguments):
    leaves, spec = tree_flatten(arguments)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if any(x.is_complex() or x.layout != torch.strided or x.numel() > 5000 for x in tensors):
        return
    if op.is_view or op._schema.is_mutable or not all(x.isfinite().all() for x in tensors):
        return
    for place in [i for i, x in enumerate(leaves) if is_operand(x)][:4]:
        for operand, truth, error, small in plantings(leaves[place]):
            given, true = (
                [x if i == place else y for i, y in enumerate(leaves)] for x in (operand, truth)
            )
            try:
                wide, exact = run(op, given, spec, wide=True), run(op, true, spec, wide=True)
                claims = halfwatch._C.claims(
                    lambda given=given: run(op, given, spec)[:0], operand, error, small
                )
            except (RuntimeError, IndexError):
                continue  # the op refuses these values
            for claim in claims if len(wide) == len(exact) >= len(claims) else ():
                got, want = (outputs[int(claim["output"])] for outputs in (wide, exact))
                if got.shape == want.shape and not got.is_complex():
                    yield from (
                        f"{op}, operand {place}, error {error}: {what}; {claim}"
                        for what in refuted(op, claim, got, want)
                    )
                    yield None


def refuted(op, claim, got, want):
    ranks = (
        not got.is_floating_point()
        and claim["error"] == 0
        and re.search("sort|topk|max|min", str(op))
    )
    got, want = got.to(D).flatten(), want.to(D).flatten()
    values = got[got.isfinite() & ~((got.abs() >= 9984) & (claim["mask_peak"] > 0))]
    slack = NOISE * (1 + values.abs())
    if ((values < claim["low"] - slack) | (values > claim["high"] + slack)).any():
        yield f"values from {values.min()} to {values.max()}"
    if ((values != 0) & (values.abs() < claim["least"] * (1 - 1e-6))).any():
        yield f"a value of {values[values != 0].abs().min()}"
    if (got == 0).sum() < claim["zeros"]:
        yield f"only {(got == 0).sum()} zeros"
    gap = (
        (got - want)
        .abs()
        .masked_fill((got == want) | want.isnan() | got.isnan(), 0)
        .nan_to_num(math.inf)
    )
    off = gap > NEGLIGIBLE * want.abs().nan_to_num(0, 0, 0) + NOISE * (
        1 + got.abs().nan_to_num(0, 0, 0)
    )
    if ranks:  # among elements that are within rounding of each other, either may come first
        return
    if (gap[off] > claim["error"] * (1 + 1e-6)).any():
        yield f"an error of {gap[off].max()}"
    elif (got[off].abs() > claim["small"] * (1 + 1e-6)).any():
        yield f"an element of {got[off].abs().max()} is off"


INFOS = [
    info
    for info in op_db + foreach_unary_op_db + foreach_binary_op_db + foreach_pointwise_op_db
    if {H, D} <= info.supported_dtypes("cpu") and not re.search("empty|jiterator", info.name)
]
GROUPS = 8


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_bound_is_below_the_error_and_no_range_excludes_an_output(group, request):
    warnings.simplefilter("ignore")
    count, names = (60 if request.config.getoption("all_ops") else 3), modelled()
    found = [
        refutation
        for info in INFOS[group::GROUPS]
        for op, arguments in calls_of(info, count)
        if base_name(op) in names
        for refutation in refutations(op, arguments)
    ]
    assert len(found) > 200
    assert not (wrong := sorted({text.split(",")[0]: text for text in found if text}.values())), (
        "\n".join(wrong)
    )


def backward_calls():
    torch.manual_seed(0)
    aten, (q, k, v, gradient) = torch.ops.aten, torch.randn(4, 2, 3, 9, 8).half()
    yield aten._softmax_backward_data.default, (gradient, q.softmax(-1), -1, H)
    _, mean, scale = aten.native_layer_norm(q, [8], None, None, 1e-5)
    one = torch.ones(8).half()
    yield (
        aten.native_layer_norm_backward.default,
        (gradient, q, [8], mean, scale, one, one, [True] * 3),
    )
    yield aten.embedding_dense_backward.default, (q[0], torch.randint(4, (3, 9)), 6, 1, False)
    for causal in (False, True):
        given = [x.double() for x in (q, k, v)]
        out, sums = aten._scaled_dot_product_flash_attention_for_cpu(*given, 0.0, causal)
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        yield op, (gradient, q, k, v, out.half(), sums.float(), 0.0, causal)


def test_no_bound_of_a_backward_op_is_below_the_error():
    for op, args in backward_calls():
        found = list(refutations(op, (args, {})))
        assert found and not any(found), found


def test_a_claim_can_be_refuted():
    x = torch.tensor([0, 1], dtype=H)
    (claim,) = halfwatch._C.claims(lambda: [x * 8][:0], x, 1e-3, 0)
    assert claim["error"] == pytest.approx(8e-3) and claim["high"] == 8
    got, op = torch.tensor([0.0, 8]), torch.ops.aten.mul.Tensor
    assert not list(refuted(op, claim, got, torch.tensor([8e-3, 8], dtype=D)))
    assert list(refuted(op, claim, got, torch.tensor([9e-3, 8], dtype=D)))
    assert list(refuted(op, claim, got + 1, got + 1))
