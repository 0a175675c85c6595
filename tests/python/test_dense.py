"""Suspects by the million, and operands that are too large to keep."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import halfwatch
from modes import delayed
from verdicts import expect, full

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _repeatable_and_on_one_thread():
    """Thousands of small parallel kernels crawl if another process takes one of the cores."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def noise(*shape, std=1):
    return (torch.randn(shape) * std).half()


@pytest.mark.parametrize("share", [1, 0.5, 0.1])
def test_dense_overflows_are_judged_by_what_becomes_of_them(mode, share):
    x = torch.where(torch.rand(300, 400) < share, 300.0, 1).half()
    x[7, 9] = 400
    assert expect(lambda: (x * x + 1).tanh()).notes[0].evidence == "replay"
    assert "160000" in expect(lambda: (x * x * 1e-5).tanh(), "overflow", "mul").first.reason


@pytest.mark.parametrize("place", [(0, 0), (150, 201), (299, 399)])
def test_one_harmful_overflow_is_found_among_harmless_ones(mode, place):
    x, factor = full(300, 300, 400), full(1, 300, 400)
    factor[place] = 1e-5
    expect(lambda: (x * x * factor).tanh(), "overflow", "mul")


def test_a_pole_among_dense_overflows_is_no_overflow(mode):
    x = full(1e-3, 300, 400)
    x[100, 5] = 0
    assert "nan" in [finding.kind for finding in halfwatch.run(lambda: 300 / x)[1].findings]


def confident_gradient(depth):
    logits, target = torch.randn(16, depth) * 3, torch.randint(depth, (16,))
    logits[range(16), target] = 22
    return (logits.softmax(-1) - F.one_hot(target, depth)) * 2


@pytest.mark.parametrize("transposed", [False, True])
def test_a_deep_matmul_is_wrong_only_if_the_flushed_terms_add_up(mode, transposed):
    gradient, weight = confident_gradient(30_011), torch.randn(30_011, 96) * 0.02

    def through(gradient, weight):
        narrow = gradient.half().float()
        return F.linear(narrow, weight.T.contiguous()) if transposed else narrow @ weight

    expect(lambda: through(gradient, weight))
    gradient[11] = 2e-8
    expect(lambda: through(gradient, weight.abs() * 100), "underflow", "to")


@pytest.mark.parametrize("row", [0, 77, 255])
@pytest.mark.parametrize("side", ["left", "right"])
def test_one_quiet_row_among_loud_ones_is_judged_by_itself(mode, side, row):
    x, weight = torch.randn(256, 2048), torch.rand(2048, 64) * 100
    x[:, ::7] *= 1e-7

    def product():
        narrow = x.half().float()
        return narrow @ weight if side == "left" else (weight.T @ narrow.T).T * 1

    x[row] = 0
    expect(product)
    x[row] = 2e-8
    expect(product, "underflow", "to")


def test_dead_channels_are_judged_by_their_own_gain(mode):
    x, scale = noise(1, 8, 64, 64), torch.ones(8, 1, 1).half()
    x[:, 3] *= 1e-4
    scale[3] = 1e-4

    def normalize(variance, eps):
        variances = torch.ones(8).index_fill(0, torch.tensor(3), variance)
        return F.batch_norm(
            (x * scale).float(), torch.zeros(8), variances, bias=torch.ones(8), eps=eps
        )

    expect(lambda: normalize(0, 1e-5))
    expect(lambda: normalize(1e-16, 1e-30), "underflow", "mul")


@pytest.mark.parametrize("descending", [True, False])
def test_the_order_of_flushed_weights_matters_only_where_it_is_used(mode, descending):
    logits = noise(4, 20_000, std=4)
    head, tail = (0, 19_000) if descending else (19_999, 999)

    def token_at(place):
        order = logits.softmax(-1).sort(-1, descending=descending).indices
        return order.gather(-1, torch.full((4, 1), place))

    expect(lambda: token_at(head))
    expect(lambda: token_at(tail), "underflow", "softmax")
    expect(lambda: logits.softmax(-1).argsort(-1, descending=descending)[:, head].clone())
    expect(lambda: logits.softmax(-1).argsort(-1), "underflow", "softmax")


def test_a_large_embedding_is_replayed_by_the_rows_that_were_named(mode):
    ids = torch.tensor([5, 40_000, 5, 3])

    def table_gradient(gradient):
        narrow = gradient.half().float() * 1e4
        return torch.ops.aten.embedding_backward(narrow, ids, 50_000, 3, False, False)

    gradient = torch.randn(4, 64)
    gradient[:, 0] = gradient[3] = 2.9e-8  # the last row is padding
    expect(lambda: table_gradient(gradient), replay_bytes=64 * MIB)
    gradient[1] = 2.9e-8
    expect(lambda: table_gradient(gradient), "underflow", "to", replay_bytes=64 * MIB)


def attention_gradients(attention, scale, heads=4, tokens=512):
    q, k, v = (noise(1, heads, tokens, 32).requires_grad_() for _ in range(3))
    weight, incoming = torch.randn(32, 256), noise(1, heads, tokens, 32, std=scale)
    incoming[:, :, -1] = 0  # the last token predicts nothing
    mask = full(-65504, tokens, tokens).triu(1)

    def eager():
        scores = (q.float() @ k.float().mT).half() * 32**-0.5 + mask
        return (F.softmax(scores, -1, dtype=torch.float32).half().float() @ v.float()).half()

    def run():
        y = (
            eager()
            if attention == "eager"
            else F.scaled_dot_product_attention(q, k, v, is_causal=True)
        )
        return [g.float() @ weight / scale for g in torch.autograd.grad(y, (q, k, v), incoming)]

    return run


@pytest.mark.parametrize("attention", ["eager", "fused"])
def test_attention_is_settled_though_its_scores_are_too_large_to_keep(attention):
    expect(attention_gradients(attention, 0.05), replay_bytes=3 * MIB)
    report = halfwatch.run(attention_gradients(attention, 1e-6), replay_bytes=3 * MIB)[1]
    assert not report.ok


@pytest.mark.parametrize("lost", [1e-8, 2.5e-8])
def test_true_values_that_are_too_large_to_keep_are_not_taken_for_sound(lost):
    x = torch.zeros(512, 2048)
    x[:, 0], x[300] = 1, lost
    x[:256, 1:] = 1e-8
    x.requires_grad_()

    def run(gain):
        return (x * 1).half().float() @ torch.full((2048, 8), gain)

    expect(lambda: run(1e-3)[:300] * 1, replay_bytes=2 * MIB)
    assert not halfwatch.run(lambda: run(100.0), replay_bytes=2 * MIB)[1].ok


@pytest.mark.parametrize("masking", ["none", "causal", "mask", "shared keys"])
def test_attention_backward_is_replayed_in_parts(masking):
    sizes = [(2, 4, 24, 8), *[(2, 2 if masking == "shared keys" else 4, 24, 8)] * 2]
    operands = [noise(*size) for size in sizes]
    options = {"is_causal": masking == "causal", "enable_gqa": masking == "shared keys"}
    mask = noise(2, 1, 24, 24) if masking == "mask" else None
    root = noise(*sizes[0])
    root[1, 3, 11, 5] = 400

    def gradient(incoming):
        given = [x.to(incoming.dtype).requires_grad_() for x in operands]
        added = None if mask is None else mask.to(incoming.dtype)
        y = F.scaled_dot_product_attention(*given, added, **options)
        return torch.cat(torch.autograd.grad(y, given, incoming), 1)

    truth = gradient(root.double().square()).float()
    matters = truth.abs() > 100
    assert matters.any()

    def run(near):
        """The test fails for Inf and NaN, so this is ok only if it fails for their true values."""
        return near((gradient(root.square().float()) - truth).abs() / truth.abs()) & matters

    expect(lambda: run(lambda error: (error > 0.01) & (error < 1e30)))
    expect(lambda: run(lambda error: error < 0.01), "overflow", "square")


@pytest.mark.parametrize("late", [0, 32])
@pytest.mark.parametrize("budget", [4 * MIB, 16 * MIB])
def test_a_watch_keeps_no_more_alive_than_its_budget(budget, late):
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(32)])
    old = [(StorageWeakRef(p.untyped_storage()), p.nbytes) for p in model.parameters()]
    with delayed(late), halfwatch.watch(model, replay_bytes=budget) as watch:
        model.half()
        assert sum(size for memory, size in old if not memory.expired()) <= budget
    assert watch.report.ok, watch.report


def test_ctrl_c_ends_a_replay_and_reaches_the_program():
    """The signal comes once the op's output is there, so before the end of its replay."""
    program = """
import os, signal, threading, torch, halfwatch
x, y = torch.full((1 << 26,), 12.0).half(), torch.zeros(1 << 26).half()
last = y.numpy()[-1:]

def interrupt():
    while not last.any():
        pass
    os.kill(os.getpid(), signal.SIGINT)

try:
    with halfwatch.watch() as watch:
        threading.Thread(target=interrupt).start()
        torch.exp(x, out=y).tanh_()
except KeyboardInterrupt:
    print(watch.report.ok, y[0].item(), watch.report.first.evidence)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "False",
        "inf",
        "statistics",
    ]
