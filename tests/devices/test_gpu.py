"""What real programs do on a GPU. See conftest.py for where these run.

This file is also the program whose CUDA context dies.
"""

import contextlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfwatch
from modes import delayed

aten = torch.ops.aten
CUDA_ONLY = pytest.mark.only_on("cuda")
# 300 times 300 overflows fp16.
healthy_and_broken = pytest.mark.parametrize("gain", [1, 300], ids=["healthy", "broken"])


def noise(device, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).half().to(device)


def with_an_outlier(x):
    x[(0,) * x.dim()] = 300
    return x


def same_bits(a, b):
    return torch.equal(a.view(torch.int16), b.view(torch.int16))


def blamed(report):
    assert report.first, report
    return report.first.kind, report.first.op


def assert_ok_or_blames_the_gain(report, gain):
    if gain == 1:
        assert report.ok, report
    else:
        assert blamed(report) == ("overflow", "aten::mul"), report


def soil_free_memory(**where):
    """Leaves NaN in the blocks that the allocator hands out next, so unwritten outputs show."""
    blocks = [torch.empty(1 << size, dtype=torch.uint8, **where) for size in [9, 12, 19] * 16]
    for block in blocks:
        block.fill_(255)


# Attention.

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
BACKENDS = {
    "math": (SDPBackend.MATH, ()),
    "flash": (FLASH, ()),
    "efficient": (EFFICIENT, CUDA_ONLY),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, CUDA_ONLY),
}
every_backend = pytest.mark.parametrize(
    "backend", [pytest.param(b, id=name, marks=marks) for name, (b, marks) in BACKENDS.items()]
)


def qkv(device, length=37):
    """The kernels pad their auxiliary outputs to multiples of 32 or more."""
    return [noise(device, 2, 3, length, 64, seed=seed) for seed in range(3)]


def attend_and_differentiate(backend, operands, gradient, **options):
    operands = [x.detach().requires_grad_() for x in operands]
    with sdpa_kernel(backend):
        output = F.scaled_dot_product_attention(*operands, **options)
    return output, *torch.autograd.grad(output, operands, gradient)


@every_backend
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_healthy_attention_raises_no_alarm(backend, causal, device):
    operands = qkv(device)
    gradient = noise(device, *operands[0].shape, seed=3)
    soil_free_memory(device=device)
    _, report = halfwatch.run(
        lambda: attend_and_differentiate(backend, operands, gradient, is_causal=causal)
    )
    assert report.ok, report
    fused = any("attention" in op.op and "backward" in op.op for op in report.ops)
    assert fused == (backend != SDPBackend.MATH)


@pytest.mark.parametrize(
    "backend",
    [
        # CUDA's flash kernel takes no mask.
        pytest.param(b, id=name, marks=pytest.mark.only_on("cpu") if b == FLASH else marks)
        for name, (b, marks) in BACKENDS.items()
    ],
)
@pytest.mark.parametrize("hidden", [None, -math.inf, -65504], ids=["boolean", "inf", "lowest"])
def test_healthy_masked_attention_raises_no_alarm(backend, hidden, device):
    length = 40  # the fused kernels want a mask's rows aligned to 16 bytes
    operands = qkv(device, length)
    gradient = noise(device, *operands[0].shape, seed=3)
    mask = torch.ones(2, 3, length, length, dtype=torch.bool, device=device).tril()
    mask[1, ..., 30:] = False
    if hidden is not None:
        mask = torch.zeros_like(mask, dtype=torch.half).masked_fill(~mask, hidden)
    soil_free_memory(device=device)
    results, report = halfwatch.run(
        lambda: attend_and_differentiate(backend, operands, gradient, attn_mask=mask)
    )
    assert all(x.isfinite().all() for x in results)
    assert report.ok, report


@every_backend
def test_an_overflow_that_goes_through_attention_is_blamed(backend, device):
    q, k, v = qkv(device)
    v, gradient = with_an_outlier(v), torch.ones_like(q)
    _, report = halfwatch.run(lambda: attend_and_differentiate(backend, (q, k, v * 300), gradient))
    assert blamed(report) == ("overflow", "aten::mul"), report


@every_backend
def test_an_overflow_in_the_backward_of_attention_is_blamed(backend, device):
    # The first value's weights sum to about 4 over the queries, so only its gradient overflows.
    q, k, v = (x / 64 for x in qkv(device))
    gradient = torch.full_like(q, 30000)
    (*_, of_values), report = halfwatch.run(
        lambda: attend_and_differentiate(backend, (q, k, v), gradient, is_causal=True)
    )
    assert of_values.isinf().any()
    kind, op = blamed(report)
    assert kind == "overflow", report
    assert ("attention" in op and "backward" in op) == (backend != SDPBackend.MATH), report


def by_token(*operands):
    return [x.transpose(1, 2) for x in operands]


# Each is causal, and takes operands of [batch, heads, 37, width].
PRIVATE_OPS = {
    "_scaled_dot_product_flash_attention_for_cpu": lambda op, *x: op(*x, 0.0, True),
    "_scaled_dot_product_flash_attention": lambda op, *x: op(*x, 0.0, True),
    "_scaled_dot_product_efficient_attention": lambda op, *x: op(*x, None, True, 0.0, True),
    "_scaled_dot_product_cudnn_attention": lambda op, *x: op(*x, None, True, 0.0, True),
    "_flash_attention_forward": lambda op, *x: op(
        *by_token(*x), None, None, 37, 37, 0.0, True, False
    ),
    "_efficient_attention_forward": lambda op, *x: op(
        *by_token(*x), None, None, None, None, None, 0.0, 1, True
    ),
    "_cudnn_attention_forward": lambda op, *x: op(*x, None, None, None, 37, 37, True, 0.0, True),
}


@healthy_and_broken
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.only_on("cpu" if "cpu" in name else "cuda"))
        for name in PRIVATE_OPS
    ],
)
def test_auxiliary_outputs_of_attention_are_not_results(name, gain, device):
    q, k, v = qkv(device)
    v = with_an_outlier(v)
    soil_free_memory(device=device)
    with halfwatch.watch() as watch:
        output, *_ = PRIVATE_OPS[name](getattr(aten, name), q, k, v * gain)
    assert output.isfinite().all() == (gain == 1)
    assert f"aten::{name}" in [op.op for op in watch.report.ops]
    assert_ok_or_blames_the_gain(watch.report, gain)


# Decoding.

HEADS, HEAD_WIDTH, CAPACITY, STEPS = 4, 16, 1024, 12


def decoder(device, write, gain):
    """Greedy decoding. The value of the seventh token has an outlier, which `gain` scales."""
    width = HEADS * HEAD_WIDTH
    table = noise(device, 50, width)
    weight = noise(device, width, 3 * width, seed=1) / 8
    outlier = with_an_outlier(noise(device, HEADS, 1, HEAD_WIDTH, seed=2))
    positions = torch.arange(CAPACITY, device=device)

    def run():
        # A static cache is read whole under a mask. A slice is read only where it was written.
        allocate = torch.zeros if write == "index_copy_" else torch.empty
        keys, values = (
            allocate(HEADS, CAPACITY, HEAD_WIDTH, dtype=torch.half, device=device) for _ in range(2)
        )
        token, logits = positions[:1], []
        for step in range(STEPS):
            x = F.embedding(token, table)
            q, k, v = (x @ weight).view(3, HEADS, 1, HEAD_WIDTH)
            if step == 6:
                v = outlier * gain
            if write == "index_copy_":
                keys.index_copy_(1, positions[step : step + 1], k)
                values.index_copy_(1, positions[step : step + 1], v)
                scores, seen = (q @ keys.mT).masked_fill(positions > step, -math.inf), values
            else:
                keys[:, step : step + 1], values[:, step : step + 1] = k, v
                scores, seen = q @ keys[:, : step + 1].mT, values[:, : step + 1]
            logits.append(((scores / 4).softmax(-1) @ seen).view(1, width) @ table.T)
            token = logits[-1].argmax(-1)
        return torch.cat(logits)

    return run


@healthy_and_broken
@pytest.mark.parametrize("write", ["index_copy_", "slice"])
def test_a_decode_loop_is_judged_and_keeps_its_bits(write, gain, device):
    run = decoder(device, write, gain)
    soil_free_memory(device=device)
    logits, report = halfwatch.run(run)
    assert logits.isfinite().all() == (gain == 1)
    assert_ok_or_blames_the_gain(report, gain)
    assert same_bits(logits, run())


# The device-side assert.


def sample_from_nan(device, form, path):
    logits = with_an_outlier(noise(device, 2, 50))

    def sample():
        return (logits * 300).softmax(-1).multinomial(1).sum().item()

    watch = halfwatch.watch()
    with delayed(3 if device == "cpu" else 0), pytest.raises(RuntimeError) as raised:
        if form == "run":
            halfwatch.run(sample)
        else:
            with watch:
                sample()
    (halfwatch.last_report() if form == "run" else watch.report).save(path)
    assert not isinstance(raised.value, halfwatch.Error)
    print(raised.value)


@pytest.mark.parametrize("form", ["run", pytest.param("watch", marks=CUDA_ONLY)])
def test_a_finding_survives_the_assert_in_multinomial(form, device, tmp_path):
    path = tmp_path / "report.json"
    command = [sys.executable, __file__, device, form, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert ("device-side assert" if device == "cuda" else "probability tensor") in done.stdout
    assert blamed(halfwatch.Report.load(path)) == ("overflow", "aten::mul")


# Work that is still on its way.


@contextlib.contextmanager
def behind_slow_work(device):
    """What the block enqueues starts half a second late, and has finished when the block has."""
    if device == "cuda":
        torch.cuda._sleep(10**9)
        assert not torch.cuda.current_stream().query()
    yield
    if device == "cuda":
        torch.cuda.synchronize()


@healthy_and_broken
@pytest.mark.parametrize("how", ["copy_", "to"])
def test_a_copy_to_the_host_is_not_read_before_it_arrives(how, gain, device):
    x, pinned = with_an_outlier(noise(device, 32, 64)), device == "cuda"
    buffer = torch.empty(x.shape, dtype=x.dtype, pin_memory=pinned).fill_(math.nan)
    soil_free_memory(pin_memory=pinned)

    def run():
        y = x * gain
        with behind_slow_work(device):
            if how == "copy_":
                host = buffer.copy_(y, non_blocking=True)
            else:
                host = y.to("cpu", non_blocking=True, copy=True)
        return host / 2

    output, report = halfwatch.run(run)
    assert_ok_or_blames_the_gain(report, gain)
    assert same_bits(output, (x * gain).cpu() / 2)


@pytest.fixture
def one_rank(device, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device=device))  # the first one sets up, and waits for the device
    yield
    dist.destroy_process_group()


@healthy_and_broken
@pytest.mark.parametrize("async_op", [False, True], ids=["sync", "async"])
def test_an_all_reduce_is_watched(async_op, gain, device, one_rank):
    x = with_an_outlier(noise(device, 32, 64))

    def run():
        y = x * gain
        with behind_slow_work(device):
            work = dist.all_reduce(y, async_op=async_op)
            aside = x.abs()
            if async_op:
                work.wait()
            return y + aside

    output, report = halfwatch.run(run)
    assert_ok_or_blames_the_gain(report, gain)
    assert report.rank == 0  # known only from a collective
    assert same_bits(output, x * gain + x.abs())


# cuBLAS.


@pytest.fixture
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_fp16_accumulation_is_named_when_only_partial_sums_overflow(device, fp16_accumulation):
    # Any eight neighbouring products overflow, and all of them sum to 256.
    a = torch.full((128, 512), 256, dtype=torch.half, device=device)
    b = torch.full((512, 128), 64, dtype=torch.half, device=device)
    b[256:], b[0] = -64, 65
    output, report = halfwatch.run(lambda: a @ b)
    if output.isfinite().all():  # the switch allows cuBLAS to, and means nothing on the CPU
        assert report.ok, report
    else:
        assert device == "cuda"
        assert blamed(report)[1] == "aten::matmul", report
        assert "allow_fp16_accumulation" in report.first.remedy, report


# AOTInductor.


class Hundredfold(nn.Module):
    def forward(self, x):
        return x * 100


class Packaged(nn.Module):
    """A fused reduction, a library call and a pointwise kernel. Only the last can overflow."""

    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(64, 64), Hundredfold()

    def forward(self, x):
        normed = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.linear(normed), self.gain(x)


@pytest.mark.default_device("cuda")  # test_packages.py has the CPU
def test_a_probed_package_is_seen_inside(device, tmp_path):
    torch.manual_seed(0)
    model = Packaged().half().to(device).requires_grad_(False)
    small = (noise(device, 5, 64) * 10).abs() + 300  # its square overflows, but only eagerly
    large = small * 10
    path = halfwatch.compile_package(torch.export.export(model, (small,)), tmp_path / "probed.pt2")
    package = torch._inductor.aoti_load_package(path)

    outputs, report = halfwatch.run(lambda: package(small))
    assert report.ok, report
    assert "linear" in [op.scope for op in report.ops]
    (scaled,) = (op for op in report.ops if op.scope == "gain")
    assert scaled.outputs[0].stats.max == outputs[1].max().item()
    assert all(map(same_bits, outputs, package(small)))

    report = halfwatch.run(lambda: package(large))[1]
    assert blamed(report) == ("overflow", "aten::mul"), report
    assert (report.first.scope, report.first.true_max) == ("gain", 100 * large.max().item())


@pytest.mark.default_device("cuda")  # test_torch_compile.py has the CPU
@pytest.mark.parametrize("mode_", ["default", "reduce-overhead"])
def test_torch_compile_is_seen_inside(device, mode_):
    torch.compiler.reset()
    model = Packaged().half().to(device).requires_grad_(False)
    compiled = torch.compile(model, mode=mode_)
    small = (noise(device, 5, 64) * 10).abs() + 300
    for _ in range(3):  # the third replays a CUDA graph
        plain = [output.clone() for output in compiled(small)]
    outputs, report = halfwatch.run(lambda: compiled(small), model)
    assert report.ok, report
    assert all(map(same_bits, outputs, plain))
    large = small * 10
    report = halfwatch.run(lambda: compiled(large), model)[1]
    assert (*blamed(report), report.first.scope) == ("overflow", "aten::mul", "gain"), report


# CUDA graphs.


@CUDA_ONLY
def test_a_replayed_graph_is_unobserved_and_gives_its_result(device):
    x = noise(device, 4, 64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * x
    with halfwatch.watch() as watch:
        x.fill_(3)
        graph.replay()
    assert [unseen.op for unseen in watch.report.unobserved] == ["CUDA graph"]
    assert (y == 9).all()


# The verdict of cuda/check.sh, on programs that exit with 0.

SKIPPED = '<testsuite><testcase name="a"/><testcase><skipped message="why"/></testcase></testsuite>'


@pytest.mark.parametrize(
    ("file", "results", "code", "row"),
    [
        ("tests.xml", '<testsuite><testcase name="a"/></testsuite>', 0, "| 1 passed | 7 s |"),
        ("tests.xml", SKIPPED, 1, "1 skipped (why)"),
        ("tests.xml", "<testsuite/>", 1, "nothing ran"),
        ("benchmarks.json", {"error_occurred": True, "error_message": "why"}, 1, "`decode`: why"),
        ("benchmarks.json", {"watched/plain": 2}, 0, "| 2.00 | at most 1.5: missed |"),
    ],
    ids=["passed", "skipped", "empty", "benchmark_error", "missed_target"],
)
def test_the_summary_fails_unless_everything_ran(file, results, code, row, tmp_path):
    path = tmp_path / file
    if path.suffix == ".json":
        results = json.dumps({"benchmarks": [{"name": "decode/iterations:5", **results}]})
    path.write_text(results)
    path.with_suffix(".status").write_text("0 7")
    command = [sys.executable, Path(__file__).parents[2] / "cuda/summary.py", tmp_path, path.stem]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == code, done.stderr
    assert row in done.stdout


if __name__ == "__main__":
    sample_from_nan(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
