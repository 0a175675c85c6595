"""What a GPU's programs do to memory between an op and its verdict."""

import ctypes
import math

import pytest
import torch
import torch.nn.functional as F

import halfwatch
from modes import delayed

H = torch.float16


def full(value, *shape):
    return torch.full(shape or (4, 8), value, dtype=H)


def said(fn, **options):
    report = halfwatch.run(fn, **options)[1]
    assert not report.unobserved, report
    return [(finding.kind, finding.op.split("::")[-1]) for finding in report.findings]


@pytest.fixture
def late():
    with delayed(32):
        yield


def free(tensor):
    """As FSDP does after each layer."""
    tensor.untyped_storage().resize_(0)


def free_unannounced(tensor):
    """As C++ does, which the watch cannot hear of."""
    torch._C.StorageBase.resize_(tensor.untyped_storage(), 0)


@pytest.mark.parametrize("release", [free, free_unannounced])
def test_a_weight_may_be_freed_before_the_verdict(release, late):
    x, gain = full(1, 4, 4096), full(1, 4096)
    x[0] = 0

    def run():
        y = F.rms_norm(x, (4096,), gain)
        release(gain)
        return y

    assert said(run) == []


@pytest.mark.parametrize("width", [256, 2048])
@pytest.mark.parametrize("release", [free, free_unannounced])
def test_memory_that_a_weight_gets_later_is_not_taken_for_the_old(release, width, late):
    x, weight = full(300, 1, width), full(1, width, width)
    with halfwatch.watch() as watch:
        kept = [F.linear(x, weight)]
        release(weight)
        weight.untyped_storage().resize_(weight.nbytes)
        ctypes.memset(weight.data_ptr(), 0, weight.nbytes)
        kept.append(x * x)
    linear, square = watch.report.findings
    assert (linear.kind, linear.op, square.op) == ("overflow", "aten::linear", "aten::mul")
    if release is free:
        assert linear.true_max == 300 * width


def test_the_wrapper_of_resize_is_put_back():
    before = dict(vars(torch.UntypedStorage))
    with halfwatch.watch():
        assert dict(vars(torch.UntypedStorage)) != before
    assert dict(vars(torch.UntypedStorage)) == before


@pytest.mark.parametrize("made_in_the_watch", [False, True])
def test_weights_do_not_use_up_the_budget(made_in_the_watch, late):
    """The overflow is harmless, which only a replay of ops before the weights can show."""
    weights = [torch.eye(512, dtype=H) for _ in range(9)]
    x = full(-12, 1, 512)
    x[0, 0] = 1

    def run():
        loaded = [weight.clone() for weight in weights] if made_in_the_watch else weights
        for _ in range(100):
            x + 1
        h = x / (1 + (-x).exp())
        for weight in loaded:
            h = F.linear(h, weight)
        return h

    assert said(run, replay_bytes=3 << 20) == []


@pytest.fixture(scope="module")
def serving():
    """Ops in the style of serving engines, which fill an argument and return nothing."""
    library = torch.library.Library("serving", "DEF")
    library.define("square(Tensor(a!) result, Tensor input) -> ()")
    library.impl("square", lambda result, x: (result.copy_(x * x), None)[1], "CPU")
    library.define("accumulate(Tensor(a!) total, Tensor input) -> ()")
    library.impl("accumulate", lambda total, x: (total.add_(x), None)[1], "CPU")
    yield torch.ops.serving
    library._destroy()  # after `del`, torch 2.11 keeps dead ops, which break Inductor


STALE = {value: full(value) for value in (0.0, math.inf, math.nan)}


def stale(like, value):
    """From empty(), with what the memory's last user left in it."""
    buffer = torch.empty_like(like)
    ctypes.memmove(buffer.data_ptr(), STALE[value].data_ptr(), buffer.nbytes)
    return buffer


@pytest.mark.parametrize("left", STALE)
@pytest.mark.parametrize(("value", "findings"), [(3, []), (300, [("overflow", "square")])])
def test_what_a_custom_op_overwrites_is_no_operand(value, findings, left, serving, mode):
    x = full(value)

    def run():
        result = stale(x, left)
        serving.square(result, x)
        return result + 1

    assert said(run) == findings


def test_a_fault_goes_through_a_custom_op_that_reads_what_it_writes(serving, mode):
    x = full(300)

    def run():
        total = x * x
        serving.accumulate(total, x)
        return total

    assert said(run) == [("overflow", "mul")]


@pytest.mark.parametrize("reader", [torch.rsqrt, torch.reciprocal, lambda x: 1 / (x + 1)])
def test_an_inf_from_a_foreign_kernel_is_found_where_it_vanishes(reader, mode):
    x = full(1)
    assert not halfwatch.run(lambda: x * reader(stale(x, math.inf)))[1].ok


def write_token(how, cache, place, token):
    index = torch.tensor([place])
    if how == "index_copy_":
        cache.index_copy_(0, index, token)
    elif how == "index_put_":
        cache[index] = token
    else:
        cache.scatter_(0, index[:, None].expand_as(token), token)


@pytest.mark.parametrize("how", ["index_copy_", "index_put_", "scatter_"])
class TestCache:
    def test_a_token_that_overflowed_is_followed_into_it(self, how, mode):
        cache, small, big = full(0, 64, 8), full(2, 1, 8), full(300, 1, 8)

        def run():
            cache.zero_()
            for place, x in enumerate([small, small, big, small]):
                write_token(how, cache, place, x * x)
            return cache[:4].sum(0)

        assert said(run) == [("overflow", "mul")]

    def test_its_unwritten_rest_is_nobodys_fault(self, how, mode):
        token = full(2, 1, 8)

        def run(read):
            cache = torch.empty(64, 8, dtype=H)
            for place in range(3):
                write_token(how, cache, place, token)
            return cache[:read].sum(0)

        assert said(lambda: run(3), poison_empty=True) == []
        assert said(lambda: run(4), poison_empty=True) == [("uninitialized", "sum")]

    def test_a_nan_that_it_held_before_is_found_when_it_is_read(self, how, mode):
        cache, token = full(0, 64, 8), full(2, 1, 8)
        cache[9, 1] = math.nan

        def run():
            write_token(how, cache, 0, token)
            return cache.sum(0)

        assert [kind for kind, _ in said(run)] == ["bad_input"]


@pytest.mark.parametrize(("scale", "ok"), [(1, True), (2**-9, False)])
def test_fp8_layers_are_healthy_unless_the_scale_flushes_much(scale, ok, mode):
    torch.manual_seed(0)
    x, weight = torch.randn(32, 256).half(), (torch.randn(256, 256) / 16).to(torch.float8_e4m3fn)
    back, one = torch.tensor(1 / scale), torch.tensor(1.0)

    def run():
        h = x
        for _ in range(4):
            narrow = (h * scale).to(torch.float8_e4m3fn)
            h = F.layer_norm(
                h + torch._scaled_mm(narrow, weight.t(), back, one, out_dtype=H), [256]
            )
        return h

    report = halfwatch.run(run)[1]
    assert report.ok == ok, report


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(("weight_there", "ok"), [(1, True), (448, False)])
def test_an_fp8_flush_is_weighed_by_the_other_operand(weight_there, ok, by_row, mode):
    """The flushed half of each row is tiny beside the other, and only its weights differ."""
    x = torch.cat([torch.ones(16, 32), torch.full((16, 32), 2**-11)], 1).half()
    weight = torch.cat([torch.full((16, 32), 2**-3), torch.full((16, 32), weight_there)], 1)
    weight = weight.to(torch.float8_e4m3fn).t()
    scales = [torch.ones(16, 1), torch.ones(1, 16)] if by_row else [torch.tensor(1.0)] * 2

    def run():
        return torch._scaled_mm(x.to(torch.float8_e4m3fn), weight, *scales, out_dtype=H)

    if by_row and torch.__version__ < "2.14":
        pytest.skip("this torch may have no scales by row on the CPU")
    report = halfwatch.run(run)[1]
    assert report.ok == ok, report
    assert not report.unobserved
    if not ok:
        assert (report.first.kind, report.first.op) == ("underflow", "aten::to")
