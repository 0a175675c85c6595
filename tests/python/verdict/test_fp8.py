"""Casts to fp8 as they are written, and the matmuls that read them."""

import pytest
import torch
import torch.nn.functional as F

import halfwatch
from verdicts import H, expect

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
ONE = torch.ones(())
pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assigned(x, top):
    x[x > top] = top
    x[x < -top] = -top
    return x


CLAMPS = {
    "assigned": assigned,
    "nested": lambda x, top: torch.where(x > top, top, torch.where(x < -top, -top, x)),
    "clamp": lambda x, top: x.clamp(-top, top),
    "clamp_": lambda x, top: x.clamp_(-top, top),
    "hardtanh": lambda x, top: F.hardtanh(x, -top, top),
    "clamp_min": lambda x, top: x.clamp_min(-top).clamp_max(top),
    "minimum": lambda x, top: x.minimum(x.new_tensor(top)).maximum(x.new_tensor(-top)),
    "round": lambda x, top: x.clamp(-top, top).round(),
    "sign": lambda x, top: x.sign() * x.abs().clamp(max=top),
    "limit_first": lambda x, top: x.new_tensor(top).minimum(x.new_tensor(-top).maximum(x)),
    "by_row": lambda x, top: x.clamp(*(x.new_full((len(x), 1), end) for end in (-top, top))),
    "where": lambda x, top: torch.where(x.abs() > top, x.sign() * top, x),
    "masked_fill": lambda x, top: x.masked_fill(x > top, top).masked_fill(x < -top, -top),
    "masked_fill_": lambda x, top: x.masked_fill_(x > top, top).masked_fill_(x < -top, -top),
    "clip": lambda x, top: x.clip(-top, top).t().contiguous().t().float(),
}


@pytest.mark.parametrize("op", CLAMPS)
@pytest.mark.parametrize("narrow", [E4M3, E5M2, torch.float8_e4m3fnuz, H])
def test_a_clamp_before_a_cast_is_saturation(op, narrow):
    x, top = torch.randn(64, 64) * 4, torch.finfo(narrow).max

    def quantise(scale):
        return CLAMPS[op](x / scale, top).to(narrow).float() * scale

    report = expect(lambda: quantise(0.5 / top), "overflow", "to")
    assert (
        report.first.remedy.startswith("scale the tensor down by")
        and "cut it off" in report.first.reason
    )
    assert report.first.true_max == pytest.approx(x.abs().max().item() * top / 0.5, rel=0.01)
    expect(lambda: quantise(x.abs().max() / top))
    # With no cast, the clamp is the program's own affair.
    assert not expect(lambda: CLAMPS[op](x * top, top) / top).notes


@pytest.mark.parametrize("op", CLAMPS)
def test_a_saturated_value_is_no_mask_to_a_sum(op):
    x, weight = torch.randn(8, 128) * 6e4, (torch.randn(128, 32) * 0.02).half()
    expect(lambda: CLAMPS[op](x * 1, 65504.0).half() @ weight, "overflow", "to")
    expect(lambda: CLAMPS[op](x * 1, 65504.0).half().mean(-1), "overflow", "to")


def test_an_assignment_saturates_a_tensor_that_is_too_large_to_replay_whole():
    x = torch.randn(64, 512) * 1000
    expect(lambda: assigned(x * 1, 448).to(E4M3), "overflow", "to", replay_bytes=2**20)


def test_no_single_scale_is_offered_for_rows_that_lie_too_far_apart():
    x = torch.tensor([[1e6, 5e5], [1, 0.5]])

    def quantise(scale):
        return (x / scale).to(E4M3).float() * scale

    report = expect(lambda: quantise(x.max() / 448), "underflow", "to")
    assert "with a factor for each row or block" in report.first.remedy
    expect(lambda: quantise(x.amax(-1, keepdim=True) / 448))


def test_a_clamp_on_one_side_is_saturation():
    x = torch.tensor([-5000.0, 1, 3000])
    expect(lambda: x.clamp_min(-448)[:2].to(E4M3).float(), "overflow", "to")


def test_a_choice_of_the_limit_is_no_saturation_where_nothing_larger_is_cut_off():
    x, first = torch.tensor([3.0, -9000, 5000]), torch.tensor([True, True, False])
    expect(lambda: x.masked_fill(first, 448)[:2].to(E4M3).float())
    expect(
        lambda: torch.tensor([440.0, 9000]).masked_fill_(torch.tensor([False, True]), 0).to(E4M3)
    )


def test_data_near_a_limit_is_no_clamp():
    x, floor = torch.tensor([-6e4, 3], dtype=H), torch.tensor([-57024, 1], dtype=H)
    expect(lambda: (x * 1000).maximum(floor))


def test_a_scale_that_is_a_power_of_two_may_clip_a_little():
    x = torch.randn(64, 32).clamp(-1.99, 1.99)
    expect(lambda: (x * 256).clamp(-448, 448).to(E4M3).float() / 256)


def test_weights_that_are_mostly_subnormal_are_found():
    x, weight = torch.randn(8, 64), torch.randn(64, 64) * 0.002
    expect(lambda: x @ weight.to(E4M3).float(), "underflow", "to")
    expect(lambda: x @ (weight * 4096).to(E4M3).float() / 4096)


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("size", [32, 3000])
def test_a_scaled_matmul_is_replayed(public, by_row, size):
    if by_row and torch.__version__ < (2, 12):
        pytest.skip("this torch has no scales by row on the CPU")
    a, b = torch.randn(16, size), torch.randn(size, size).to(E4M3).T
    a[3] *= 100
    scales = (torch.rand(16, 1) + 1, torch.rand(1, size) + 1) if by_row else (ONE, ONE)

    def product(a, gain, dtype):
        if not public:
            return torch._scaled_mm(a.to(E4M3), b, scales[0] * gain, scales[1], out_dtype=dtype)
        how = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise
        return F.scaled_mm(a.to(E4M3), b, scales[0] * gain, how, scales[1], how, output_dtype=dtype)

    try:
        want = product(a, 100, BF16).float().abs().max()
    except (NotImplementedError, ValueError) as error:
        pytest.skip(f"this torch has no such kernel for the CPU: {error}")
    op = "_scaled_mm_v2" if public else "_scaled_mm"
    report = expect(lambda: product(a, 100, H), "overflow", op, replay_bytes=32 << 20)
    assert report.first.true_max == pytest.approx(want.item(), rel=0.01)
    expect(lambda: product(a, 100, H).tanh()[3] if size == 32 else product(a, 0.1, H))
    expect(lambda: product(a * 1e-5, 1e5, BF16), "underflow", "to")


def test_a_scaled_result_is_replayed():
    a = torch.full((16, 32), 20.0).to(E4M3)

    def product(scale):
        return torch._scaled_mm(a, a.T, ONE, ONE, scale_result=ONE * scale, out_dtype=E4M3).float()

    assert expect(lambda: product(2), "overflow", "_scaled_mm").first.true_max == 6400
    expect(lambda: product(12800 / 448))


@pytest.mark.parametrize(
    "shapes", [((32, 16), (2, 16, 16)), ((2, 16, 16), (16, 32)), ((16, 32), (32, 16))]
)
def test_a_grouped_matmul_is_replayed(shapes):
    a, b = (torch.randn(shape) for shape in shapes)
    ends = torch.tensor([16, 32], dtype=torch.int32)
    want = torch._grouped_mm(a.half().float() * 256, b.half().float() * 256, ends).abs().max()
    a, b = a.half(), b.half()
    report = expect(lambda: torch._grouped_mm(a * 256, b * 256, ends), "overflow", "_grouped_mm")
    assert report.first.true_max == pytest.approx(want.item(), rel=1e-4)
    expect(lambda: torch._grouped_mm(a, b, ends))


def swizzled(scales):
    tiles = scales.view(len(scales) // 128, 4, 32, -1, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten()


@pytest.fixture
def kernels():
    """Stands in for kernels that only a GPU has: each gives the result that the test has set."""
    library, results = torch.library.Library("aten", "IMPL"), []
    for name in ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"):
        library.impl(name, lambda *args, **named: results[-1].half(), "CPU")
    yield results
    library._destroy()


@pytest.mark.filterwarnings(
    "ignore:.*Overriding a previously registered kernel", "ignore:Warning only once"
)
@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("blocks", [(1, 1, 128), (1, 128, 128), (128, 1, 128), (1, 1, 32)])
def test_scales_by_block_are_replayed(public, blocks, kernels):
    rows, columns, depth = blocks
    a, b = torch.randn(256, 384).to(E4M3), torch.randn(512, 384).to(E4M3)
    scales = [
        2.0 ** torch.randint(9, (len(x) // n, 384 // depth)) for x, n in ((a, rows), (b, columns))
    ]
    left, right = (
        x.float() * s.repeat_interleave(n, 0).repeat_interleave(depth, 1)
        for x, s, n in zip((a, b), scales, blocks[:2], strict=True)
    )
    kernels.append(left @ right.T)

    def given(scale, size, side):
        if depth == 32:
            return swizzled(scale).to(torch.float8_e8m0fnu), F.ScalingType.BlockWise1x32
        if not public:
            return (scale.T if side else scale), None
        if size == 1:
            return scale, F.ScalingType.BlockWise1x128
        return F.pad(scale, (0, 1)).T, F.ScalingType.BlockWise128x128

    (scale_a, how_a), (scale_b, how_b) = given(scales[0], rows, 0), given(scales[1], columns, 1)
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if depth == 32 else None

    def product():
        if public:
            return F.scaled_mm(
                a, b.T, scale_a, how_a, scale_b, how_b, swizzle, swizzle, output_dtype=H
            )
        return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=H)

    report = expect(product, "overflow", "_scaled_mm_v2" if public else "_scaled_mm")
    assert report.first.true_max == pytest.approx(kernels[-1].abs().max().item(), rel=1e-4)


@pytest.mark.filterwarnings(
    "ignore:.*Overriding a previously registered kernel", "ignore:Warning only once"
)
def test_a_scaled_grouped_matmul_is_replayed(kernels):
    a, b = torch.randn(32, 16).to(E4M3), torch.randn(2, 48, 16).to(E4M3).mT
    scale_a, scale_b = torch.rand(32) * 300, torch.rand(2, 48) * 300
    ends = torch.tensor([16, 32], dtype=torch.int32)
    kernels.append(
        torch._grouped_mm(a.float() * scale_a[:, None], b.float() * scale_b[:, None], ends)
    )
    report = halfwatch.run(lambda: torch._scaled_grouped_mm(a, b, scale_a, scale_b, ends))[1]
    assert report.first.true_max == pytest.approx(kernels[-1].abs().max().item(), rel=1e-4)


NEWER = pytest.mark.skipif(not hasattr(F, "scaled_addmm"), reason="this torch does not have it")


@pytest.fixture
def library():
    """For stand-ins of kernels that only a GPU has."""
    library = torch.library.Library("aten", "IMPL")
    yield library
    library._destroy()


@NEWER
def test_e5m3fnu_is_scanned_and_saturates():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e5m3fnu)
    stats = halfwatch.stats(every)
    assert (stats.nan, stats.zeros, stats.min_abs, stats.max) == (1, 1, 2**-17, 114688)
    sizes = torch.tensor([0.5, 3, 1e5])
    expect(lambda: sizes.to(torch.float8_e5m3fnu))
    expect(lambda: (sizes * 10).to(torch.float8_e5m3fnu), "overflow", "to")


@NEWER
@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("beta", [1, 2])
def test_a_scaled_addmm_is_replayed(library, beta):
    a, b = torch.rand(16, 32).to(E4M3), torch.rand(48, 32).to(E4M3).T
    addend, scale = torch.full((16, 48), 32000).half(), torch.tensor(10.0)
    true = beta * addend.float() + 3 * 100 * (a.float() @ b.float())
    library.impl("_scaled_addmm", lambda *args, **named: true.half(), "CPU")
    whole = F.ScalingType.TensorWise

    def product():
        return F.scaled_addmm(addend, a, b, scale, whole, scale, whole, beta=beta, alpha=3)

    if beta == 1:
        expect(product)
    else:
        report = expect(product, "overflow", "_scaled_addmm")
        assert report.first.true_max == pytest.approx(true.max().item(), rel=1e-4)


@NEWER
def test_quantizing_by_block_passes_a_fault_on_and_makes_none(library):
    def quantize(x, **_):
        blocks = x.float().unflatten(-1, (-1, 32))
        scales = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        data = (blocks / scales).where(scales.isfinite(), torch.nan)
        return [data.flatten(-2).to(E4M3), scales[..., 0].to(torch.float8_e8m0fnu)]

    def quantized(x):
        return torch.ops.aten._quantize_tensor(
            x * 4, dim=[0, 1], scaling_type=3, qdata_dtype=E4M3, scaling_algorithm=0, swizzle_type=0
        )

    library.impl("_quantize_tensor", quantize, "CPU")
    x = torch.randn(8, 64).half()
    x[0, :2] = torch.tensor([448, 1e-4])  # at the limit, and flushed
    expect(lambda: quantized(x))
    x[0, 0] = 30000
    expect(lambda: quantized(x), "overflow", "mul")
