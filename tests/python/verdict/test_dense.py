"""Suspects by the million, and operands that are too large to keep."""

import _thread
import signal
import subprocess
import sys
import warnings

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


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("column", [0, 1300, 2047])
def test_a_few_errors_meet_their_own_slices_of_the_weight(mode, linear, column):
    x, weight, bias = torch.randn(64, 2048), torch.randn(2048, 96), torch.zeros(96)
    x[9] = x[9].sign() * 1e-4
    x[:, column] = 0
    x[9, column] = 2e-8
    weight[:, 5] = 0

    def product():
        narrow = x.half().float()
        if linear:
            return F.linear(narrow, weight.T.contiguous(), bias)
        return torch.addmm(bias, narrow, weight, beta=2, alpha=0.5)

    weight[column - 1, 40] = 1
    weight[column, 40] = 1e4
    expect(product)
    weight[column, 40] = 1e7
    expect(product, "underflow", "to")


def test_a_dense_flush_of_gradients_is_offered_a_loss_scale(mode):
    hidden, head = torch.randn(64, 96, requires_grad=True), torch.randn(96, 4000)
    incoming = torch.randn(64, 4000) * 3e-8

    def gradient():
        logits = (hidden @ head).half().float()
        return torch.autograd.grad((logits * incoming).sum(), hidden)[0] * 1e4

    assert "scale the loss up" in str(expect(gradient, "underflow", "to").first)


def test_a_flush_that_is_twice_wrong_for_a_moment_has_not_stayed_wrong(mode):
    x = torch.full((4, 8), 2e-8)
    x[0] = 1

    def run(lasting):
        narrow, total = x.half().float(), torch.ones(4, 8)
        for _ in range(2):
            wrong = (narrow + 1e-8) * 1e6
            for _ in range(70 if lasting else 1):
                wrong = -wrong
            total = total + wrong * 1e-6
            for _ in range(70):
                total = -total
        return total

    expect(lambda: run(lasting=True), "underflow", "to")
    expect(lambda: run(lasting=False))


def test_a_long_trail_of_tiny_dense_values_keeps_its_true_values(mode):
    x = noise(2, 8, 64, 64, std=1e-4)

    def run(gain):
        y = x * 1e-4
        for _ in range(8):
            y = y * 0.9
        return F.adaptive_avg_pool2d(y.abs(), 1).float() * gain + 1

    expect(lambda: run(1))
    expect(lambda: run(1e9), "underflow", "mul")


def test_a_loose_bound_that_is_measured_later_loses_no_true_value(mode):
    x, weight, inner = noise(256, 128), noise(512, 128), noise(256, 512, std=0.2)
    weight[0, 0], inner[:, 0], x[0, 0] = 3000, 0, 3000
    inner[9, 0], weight[1:, 0], x[9, 0] = 1.5e-4, 0, 0

    def stream(gain):
        hidden = x + (inner * inner) @ weight
        for _ in range(6):
            wide = hidden.float()
            normal = wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()
            hidden = hidden + normal.half() * 0.1
        return hidden[9, :1].float() * gain + 1

    expect(lambda: stream(1))
    expect(lambda: stream(1e4), "underflow", "mul")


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


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_a_sum_of_outer_products_is_settled_though_they_are_too_large_to_keep(dtype):
    x, decay = torch.randn(8, 64, 64).to(dtype), torch.rand(8, 64, 64, 64)
    x[:, 50:] = 0  # padding
    x[:, 3, 5] = -19

    def run():
        keys = F.normalize(F.silu(x).float(), dim=-1, eps=1e-3)
        scores = (keys[:, :, None] * keys[:, None] * decay).sum(-1).tril(-1)
        for i in range(1, 24):
            row, before = scores[:, i, :i].clone(), scores[:, :i, :i].clone()
            scores[:, i, :i] = row + (row[..., None] * before).sum(-2)
        return F.layer_norm(scores, (64,))

    expect(run, replay_bytes=4 * MIB)


@pytest.mark.parametrize("dim", [1, 2])
def test_values_whose_operands_are_lost_keep_their_own_errors(dim):
    x = torch.randn(16, 32, 2048, dtype=torch.double)
    x[..., ::3] *= 1e-8
    x[12] *= 1e-12
    x.requires_grad_()
    gain = torch.ones(16, 1, 1)

    def run():
        return torch.cat((x * 1).half().chunk(2, -1), dim).float() * gain + 1

    gain[12] = 1e9
    expect(run, replay_bytes=7 * MIB)
    gain[12] = 1e12
    expect(run, "underflow", "to", replay_bytes=7 * MIB)


def test_a_lost_gradient_of_attention_is_found_though_it_is_too_large_for_patches():
    rows, scores, values = torch.rand(600, 8), noise(4, 600, 600, std=0.1), torch.randn(600, 8)

    def run(scale):
        x = scores.clone().requires_grad_()
        weights = (x * 0.5).softmax(-1)
        incoming = ((rows * scale).half().float() * 1 * 1 * 1 @ values.T).half()
        (gradient,) = torch.autograd.grad(weights, x, incoming.expand_as(x))
        return gradient.float() @ values * 1e3

    expect(lambda: run(1e-3), replay_bytes=24 * MIB)
    expect(lambda: run(1e-5), "underflow", "_softmax_backward_data", replay_bytes=24 * MIB)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_gradient_that_is_zero_in_theory_is_judged_against_its_terms(mode, steps):
    terms = torch.randn(64, 96) * torch.logspace(-2, -6, 96)
    terms -= terms.mean(0)

    def run(scale):
        bias = torch.zeros(96, requires_grad=True)
        for _ in range(steps):
            (torch.zeros(64, 96, dtype=torch.half) + bias.half()).float().backward(terms * scale)
        return bias.grad

    expect(lambda: run(0.2))
    terms.abs_()
    expect(lambda: run(1e-6), "underflow", "to")


@pytest.mark.parametrize("trained", [False, True])
def test_weights_that_are_mapped_from_a_file_are_replayed_like_others(mode, tmp_path, trained):
    (torch.rand(2048, 64) * 100).numpy().tofile(tmp_path / "weights")
    weight = torch.from_file(str(tmp_path / "weights"), size=2048 * 64).view(2048, 64)
    x = torch.randn(256, 2048)
    x[:, ::7] *= 1e-7
    weight.requires_grad_(trained)
    expect(lambda: x.half().float() @ weight * 1e3)
    x[77] = 2e-8
    expect(lambda: x.half().float() @ weight * 1e3, "underflow", "to")


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norm_bounds_lost_flushes_only_by_its_epsilon(norm):
    x = torch.randn(512, 2048)

    def run(lost, dtype, eps):
        x[:, ::2] = x[7] = lost
        x[7, 0] = lost - 1
        return norm((x * 1).exp().to(dtype)[:8].float() * 1, (2048,), eps=eps)

    expect(lambda: run(-200, torch.float, 1e-5), replay_bytes=2 * MIB)
    assert not halfwatch.run(lambda: run(-18, torch.half, 1e-20), replay_bytes=2 * MIB)[1].ok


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


IMAGE_LAYERS = {
    "batch norm": lambda: nn.BatchNorm2d(8),
    "batch norm by running averages": lambda: nn.BatchNorm2d(8).eval(),
    "group norm": lambda: nn.GroupNorm(4, 8),
    "max pool": lambda: nn.MaxPool2d(2),
    "average pool": lambda: nn.AvgPool2d(2),
    "adaptive pool": lambda: nn.AdaptiveAvgPool2d(5),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "convolution": lambda: nn.Conv2d(8, 16, 3),
}


@pytest.mark.parametrize("first_layer", [False, True])
@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_gradients_of_images_are_replayed_in_parts(name, first_layer):
    layer, x = IMAGE_LAYERS[name](), torch.randn(8, 8, 16, 16)
    wanted = [*layer.parameters()]
    if not first_layer or not wanted:
        wanted.append(x.requires_grad_())
    root = noise(*layer(x).shape)
    root[5, 3, 2, 1] = 400

    def gradients(incoming):
        found = torch.autograd.grad(layer(x), wanted, incoming)
        return torch.cat([one.flatten() for one in found])

    truth = gradients(root.float().square())
    matters = truth.abs() > 2000
    assert matters.any()

    def run(near):
        return near((gradients(root.square().float()) - truth).abs() / truth.abs()) & matters

    budget = (4 if name in {"nearest", "bilinear"} else 2) * MIB // 3
    expect(lambda: run(lambda error: (error > 0.01) & (error < 1e30)), replay_bytes=budget)
    expect(lambda: run(lambda error: error < 0.01), "overflow", "square", replay_bytes=budget)


def test_a_training_batch_norm_is_replayed_by_channel_and_keeps_its_averages():
    x, scale = noise(8, 16, 16, 16), torch.ones(16, 1, 1).half()
    x[:, 3] *= 1e-4
    scale[3] = 1e-4
    plain, watched = nn.BatchNorm2d(16), nn.BatchNorm2d(16)
    for norm in (plain, watched):
        nn.init.ones_(norm.bias)
    plain((x * scale).float())
    expect(lambda: watched((x * scale).float()), replay_bytes=MIB)
    assert torch.equal(plain.running_var, watched.running_var)
    watched.eps = 1e-30
    expect(lambda: watched((x * scale).float()), "underflow", "mul", replay_bytes=MIB)


@pytest.mark.parametrize("late", [0, 32])
@pytest.mark.parametrize("budget", [4 * MIB, 16 * MIB])
def test_a_watch_keeps_no_more_alive_than_its_budget(budget, late):
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(32)])
    old = [(StorageWeakRef(p.untyped_storage()), p.nbytes) for p in model.parameters()]
    with delayed(late), halfwatch.watch(model, replay_bytes=budget) as watch:
        model.half()
        assert sum(size for memory, size in old if not memory.expired()) <= budget
    assert watch.report.ok, watch.report


@pytest.mark.parametrize("accumulated", [False, True])
def test_a_narrow_gradient_is_replayed_from_its_wide_copy(mode, accumulated):
    weight, x = torch.zeros(32, 16, requires_grad=True), full(1e-4, 8, 32)
    x[:, 0] = 1
    narrow = []

    def gradient(gain):
        weight.grad = None
        for _ in range(2 if accumulated else 1):
            half = weight.half()
            half.register_hook(lambda g: narrow.append(StorageWeakRef(g.untyped_storage())))
            (x @ half).backward(full(2e-5, 8, 16))
        assert mode == "late" or all(memory.expired() for memory in narrow)
        return weight.grad * gain + 1e-2

    expect(lambda: gradient(1))
    expect(lambda: gradient(1e7)[1:].clone(), "underflow", "mm")


@pytest.fixture
def _heeds_ctrl_c():
    """A job that a shell has put in the background ignores it, and so would its children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_heeds_ctrl_c")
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


@pytest.mark.usefixtures("_heeds_ctrl_c")
def test_ctrl_c_in_the_last_op_of_a_block_still_ends_the_watch():
    x = torch.ones(2)

    class Pressed:
        """Python looks for signals after a call, but not after an operator."""

        __neg__ = staticmethod(_thread.interrupt_main)

    with pytest.raises(KeyboardInterrupt), halfwatch.watch() as watch:
        x = x + 1
        x = -Pressed()
    assert watch.report.ok


@pytest.mark.usefixtures("_heeds_ctrl_c")
def test_ctrl_c_in_the_replay_of_a_python_kernel_reaches_the_program():
    def kernel(keys, x, original=torch.library.get_kernel("aten::cosh", "CPU")):  # noqa: B008
        if x.dtype == torch.double:
            raise KeyboardInterrupt
        return original.call_boxed(keys, x)

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("cosh", kernel, "CPU", with_keyset=True)
        with pytest.raises(KeyboardInterrupt):
            halfwatch.run(lambda: full(20).cosh().tanh())
