"""Rescaling alone changes no result in fp32 or fp64, whatever the exponents are."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import scales_alone
import zoo
from onnx_graphs import loaded, model, noise
from repair_models import LOWEST, rms_norm
from test_zoo import built

WIDTH = GRAPHS = 8


def layers():
    """Each takes two [2, WIDTH, WIDTH] tensors. Those that are modules take one."""
    causal = torch.ones(WIDTH, WIDTH, dtype=torch.bool).triu(1)
    norm = nn.BatchNorm1d(WIDTH).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(1, 3)
    return [
        nn.Linear(WIDTH, WIDTH),
        nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
        nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1, bias=False),
        nn.LayerNorm(WIDTH),
        nn.LayerNorm(WIDTH, elementwise_affine=False),
        nn.RMSNorm(WIDTH, eps=0.01),
        nn.GroupNorm(2, WIDTH),
        nn.InstanceNorm1d(WIDTH, affine=True),
        norm,
        nn.PReLU(),
        nn.GELU(),
        nn.Softmax(-1),
        nn.AvgPool1d(3, 1, 1),
        nn.MaxPool1d(3, 1, 1),
        lambda a, b: torch.add(a, b, alpha=3) - 2,
        lambda a, b: 1 - a * b,
        lambda a, b: a / (b.abs() + 1),
        lambda a, b: a @ b.mT / 3,
        lambda a, b: torch.baddbmm(a, a, b, beta=2),
        lambda a, b: torch.einsum("bij,bjk,bik->bik", a, b, a) / 8,
        lambda a, b: torch.addcmul(b, a, b, value=0.5),
        lambda a, b: rms_norm(a),
        lambda a, b: F.normalize(a, dim=-1),
        lambda a, b: (a - a.mean(-1, keepdim=True)) / (a.var(-1, keepdim=True) + 1).sqrt(),
        lambda a, b: (a.abs() + 1).pow(1.5) + (b.square() + 2).reciprocal(),
        lambda a, b: (a.abs() + 1).pow(0.3),
        lambda a, b: a.clamp(-1, 2) + F.hardtanh(b) + F.relu6(b),
        lambda a, b: torch.maximum(a, b).cumsum(-1) / 4,
        lambda a, b: torch.cat([a, b], -1)[..., 2 : 2 + WIDTH].flip(1),
        lambda a, b: F.pad(a[..., 2:], (1, 1), value=0.75),
        lambda a, b: a.masked_fill(causal, 0.5).where(causal.T, b),
        lambda a, b: a.tanh().masked_fill(causal, LOWEST).softmax(-1) @ b,
        lambda a, b: F.scaled_dot_product_attention(a.tanh(), b.tanh(), a, is_causal=True),
        lambda a, b: a.clone().mul_(3).add_(b).relu_(),
        lambda a, b: a + torch.full_like(b, 2.5) + torch.zeros_like(b) + torch.ones_like(b),
        lambda a, b: a * torch.arange(WIDTH) / 4 + causal,
        lambda a, b: a.chunk(2, -1)[1].repeat(1, 1, 2) + b.max(-1, keepdim=True).values,
        lambda a, b: a - torch.var_mean(b, -1, keepdim=True)[1],
    ]


class RandomGraph(nn.Module):
    """Has every `GRAPHS`th of the layers and some more, in a random order, on random operands."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        chance, every = random.Random(seed), layers()
        chosen = every[seed % GRAPHS :: GRAPHS] + chance.sample(every, 5)
        chance.shuffle(chosen)
        self.held = nn.ModuleList(layer for layer in chosen if isinstance(layer, nn.Module))
        self.steps = [(layer, chance.randint(0, i + 1)) for i, layer in enumerate(chosen)]
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)

    def forward(self, *values):
        values = list(values)
        for layer, other in self.steps:
            operands = [values[-1]] if isinstance(layer, nn.Module) else [values[-1], values[other]]
            values.append(layer(*operands) / 2 + values[other] / 2)
        return values[-1]


@pytest.fixture(autouse=True)
def any_rounding(monkeypatch):
    """These graphs need not be well conditioned."""
    monkeypatch.setattr(scales_alone, "OPTIONS", scales_alone._C.RepairOptions(0.3, 1, None))


@pytest.mark.parametrize("seed", range(2 * GRAPHS))
def test_a_random_graph_with_random_exponents(seed, monkeypatch):
    scales_alone.scramble(monkeypatch, seed)
    graph = RandomGraph(seed).eval().requires_grad_(False)
    given, other = (tuple(torch.randn(2, 2, WIDTH, WIDTH)) for _ in range(2))
    program = torch.export.export(graph, tuple(x.clone() for x in given))
    plan, _, alone = scales_alone.rescaled(program, [given])
    assert len(plan.rescaling.tensors) > 20 and plan.rescaling.multiplications
    for dtype, rounding in ((torch.float32, 1e-5), (torch.float64, 1e-13)):
        inputs = [x.to(dtype) for x in other]
        got, want = (copy.deepcopy(x.module()).to(dtype)(*inputs) for x in (alone, program))
        assert got.dtype == dtype and torch.dist(got, want) <= rounding * want.norm()


# Each gives y from a and b, of [2, 8, 8], with the weights w, of [8, 8], and u and v, of [8].
ONNX_NODES = [
    "y = MatMul(a, w)",
    "f = Flatten<axis=2>(a) g = Gemm<beta=2.0>(f, w, u) s = Shape(a) y = Reshape(g, s)",
    "y = Conv(a, filter, u)",
    'y = Einsum<equation="bij,bjk->bik">(a, b)',
    "y = LayerNormalization<epsilon=0.1>(a, u, v)",
    "y = LayerNormalization(a, u)",
    "y = InstanceNormalization<epsilon=0.1>(a, u, v)",
    "y = GroupNormalization<num_groups=2, epsilon=0.1>(a, u, v)",
    "y = BatchNormalization<epsilon=0.1>(a, u, v, mean, variance)",
    "y = SimplifiedLayerNormalization<epsilon=0.1>(a, u)",
    "n, , , t = com.microsoft.SkipLayerNormalization<epsilon=0.1>(a, b, u, v, mean) y = Add(n, t)",
    "y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(a, b, u, v)",
    "y = com.microsoft.MultiHeadAttention<num_heads=2>(a, b, a)",
    "y = com.microsoft.MultiHeadAttention<num_heads=2>(a, b, a, packed)",
    "p = Pow(a, two) m = ReduceMean(p, last) g = Add(m, two) r = Sqrt(g) y = Div(b, r)",
    "c = Clip(a, , two) m = Max(c, b, two) y = Mul(m, two)",
    "s = Shape(a) c = ConstantOfShape<value=float[1] {3}>(s) y = Sum(a, b, c)",
    "c = Concat<axis=2>(a, b, a) y = Gather<axis=2>(c, some)",
    "e = Erf(a) p = PRelu(b, u) y = Sub(e, p)",
    "c = Cast<to=1>(a) y = If<then_branch = t () => (float[2, 8, 8] r) { r = Mul(c, u) },"
    " else_branch = e () => (float[2, 8, 8] q) { q = Identity(b) }>(yes)",
]


@pytest.mark.parametrize("nodes", ONNX_NODES)
def test_onnx_nodes_with_random_exponents(nodes, monkeypatch, tmp_path):
    weights = {name: noise(8, seed=seed) for seed, name in enumerate(("u", "v", "mean"))}
    weights |= dict(w=noise(8, 8), filter=noise(8, 8, 1), packed=noise(24), last=[-1], yes=True)
    weights |= dict(variance=noise(8) ** 2 + 1, some=range(0, 24, 3))
    text = (
        "g (float[2, 8, 8] x, float[2, 8, 8] z) => (float[2, 8, 8] out) <float two = {2}> {"
        f"a = Mul(x, two) b = Div(z, two) {nodes} out = Mul(y, two) }}"
    )
    original = loaded(tmp_path, model(text, **weights))
    given, other = (tuple(torch.from_numpy(noise(2, 2, 8, 8, seed=seed))) for seed in (5, 6))
    for seed in range(3):
        with monkeypatch.context() as patch:
            scales_alone.scramble(patch, seed)
            plan, _, alone = scales_alone.rescaled_onnx(original, [given])
        assert plan.rescaling.tensors
        assert torch.dist(alone(*other), original(*other)) <= 1e-6 * original(*other).norm()


@pytest.mark.parametrize("name", ["t5", "phi3", "glm"])
def test_a_broken_architecture_of_the_zoo(name, monkeypatch):
    monkeypatch.undo()
    broken, inputs = built(name)
    zoo.heat(broken, inputs)
    row = zoo.rescaled(broken, inputs)
    assert row["verdict"] == "all fp16", row
