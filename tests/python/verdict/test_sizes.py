"""The verdict does not depend on how an op is cut up, nor on the size of its tensors."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import halfwatch

H = torch.float16
SMALL_BUDGET = 1 << 20


def weights(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1)).add(0.5).div(64).half()


def W(x, *shape):
    return weights(*shape).to(x.dtype)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


# Each takes a tensor of 4 x 8 x 64 x 64, which is more than SMALL_BUDGET in fp64.
OPS = {
    "pointwise": lambda x: x.transpose(1, 3) * W(x, 64, 1),
    "reshape": lambda x: x.transpose(0, 2).reshape(-1) / 64,
    "sum": lambda x: x.mean((1, 3)),
    "cumsum": lambda x: x.cumsum(2) / 64,
    "cat": lambda x: torch.cat([x, x], 1) / 64,
    "pad": lambda x: F.pad(x, (1, 2)) / 64,
    "index_select": lambda x: x.index_select(2, torch.tensor([62, 0])) / 64,
    "layer_norm": lambda x: F.layer_norm(x, (64,), W(x, 64)),
    "softmax": lambda x: x.softmax(2),
    "linear": lambda x: F.linear(x, W(x, 600, 64), W(x, 600)),
    "as_weight": lambda x: F.linear(W(x, 3, 64), x.view(-1, 64)),
    "matmul": lambda x: W(x, 8, 5, 64) @ x,
    "vector": lambda x: W(x, 64) @ x,
    "baddbmm": lambda x: torch.baddbmm(W(x, 9), x.flatten(0, 1), W(x, 32, 64, 9)),
    "einsum": lambda x: torch.einsum("bhij,bhjk->bhik", x, W(x, 4, 8, 64, 3)),
    "conv": lambda x: F.conv2d(x, W(x, 4, 4, 3, 3), W(x, 4), (2, 1), (2, 1), (3, 1), groups=2),
    "conv1d": lambda x: F.conv1d(x.flatten(2), W(x, 2, 8, 5), padding=2),
    "sum_of_all": lambda x: (x / 4096).sum(),
    "mean_of_all": lambda x: x[:, :, :63].mean(),
    "long_rows": lambda x: x.view(2, -1).amax(1, keepdim=True) / 64,
    "norm_of_all": lambda x: (x / 64).norm(),
    "flip": lambda x: x.transpose(1, 2).flip(0, 3) / 64,
    "stack": lambda x: torch.stack([x[:, :, 62], W(x, 4, 8, 64), *x.unbind(2)[:32]], 2) / 64,
    "index": lambda x: x[torch.tensor([3, 0, 2, 3]), :, :, torch.arange(64)[:, None]] / 64,
    "index_put": lambda x: W(x, 4, 8, 64, 64).index_put_((torch.tensor([3, 0, 2, 1]),), x) / 64,
    "reflect": lambda x: F.pad(x[:, :, ::2], (2, 2, 2, 2), "reflect") / 64,
    "unfold": lambda x: F.unfold(x, 1) / 64,
    "group_norm": lambda x: F.group_norm(x.view(2, 256, 16, 16), 64, W(x, 256), W(x, 256) + 1),
    "batch_norm": lambda x: F.batch_norm(x.view(2, 16, 64, 64), W(x, 16), W(x, 16) * 4096),
    "pool": lambda x: F.avg_pool2d(x.view(2, 16, 64, 64), 2),
    "causal": lambda x: attend(W(x, 4, 16, 64, 64) * 8, W(x, 4, 8, 64, 64) * 64, x, is_causal=True),
    "value": lambda x: attend(W(x, 4, 16, 7, 64), W(x, 4, 8, 64, 64), x, attn_mask=W(x, 7, 64)),
}


@pytest.mark.parametrize("place", [(0, 0, 0, 0), (3, 7, 62, 63), (2, 5, 0, 17)])
@pytest.mark.parametrize("name", OPS)
def test_an_op_that_is_replayed_in_parts_gives_the_true_values(name, place):
    x = torch.rand(4, 8, 64, 64, generator=torch.Generator().manual_seed(0)).half()
    x[place] = 400
    op = OPS[name]
    truth = op(
        x.square().double().index_put(tuple(torch.tensor(place)), torch.tensor(160000.0).double())
    )
    spoiled = ~op(x.square()).isfinite() & (truth.abs() > 1e-30)
    assert spoiled.any()

    def verdict(near):
        """The test fails for Inf and NaN, so this is ok only if it fails for their true values."""

        def run():
            return (
                near((op(x.square()).float() - truth.float()).abs() / truth.float().abs()) & spoiled
            )

        return halfwatch.run(run, replay_bytes=SMALL_BUDGET)[1]

    far = verdict(lambda error: (error > 0.01) & (error < 1e30))
    assert far.ok, far
    near = verdict(lambda error: error < 0.01)
    assert (near.first.op, near.first.evidence) == ("aten::square", "replay"), near


def test_a_layer_of_a_7b_model_is_replayed():
    weight, x = torch.full((11008, 4096), 4, dtype=H), torch.full((1, 4096), 5, dtype=H)
    report = halfwatch.run(lambda: (F.linear(x, weight) * 1e-5).tanh())[1]
    assert report.first.op == "aten::linear" and "81920" in report.first.reason
    assert halfwatch.run(lambda: F.linear(x, weight).tanh())[1].ok


def test_damage_that_does_not_fit_the_budget_is_worked_out_again():
    x = torch.full((100_000,), 300, dtype=H)
    assert halfwatch.run(lambda: (x * x + 1).tanh(), replay_bytes=SMALL_BUDGET)[1].ok
    report = halfwatch.run(lambda: (x * x * 1e-5).tanh(), replay_bytes=SMALL_BUDGET)[1]
    assert (report.first.op, report.first.evidence) == ("aten::mul", "replay")


@pytest.mark.parametrize("overflowing", [1, 10_000_000])
def test_memory_stays_within_the_budget(overflowing):
    program = f"""
import resource, torch, halfwatch
x = torch.ones(10_000_000).half()
x[:{overflowing}] = 300
(x * x).tanh()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert halfwatch.run(lambda: (x * x).tanh())[1].ok
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) <= 256
