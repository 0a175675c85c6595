"""More cases, each the mechanism of the public report named above it, with made-up numbers.

They are model-labelled, and each label was checked against float64. "Adapted" means that the
report's arithmetic was in fp32 or in a custom kernel.
"""

import functools
import types

import torch
import torch.nn.functional as F

import cases
from cases import BF16, CAST, FP16, MATMUL, future

FIELD = []
case = functools.partial(cases.case, into=FIELD)
E4M3 = torch.float8_e4m3fn
CLAMP = {"clamp", "clamp_max", "clip"}


# sgl-project/sglang/pull/23128 (adapted)
@case("overflow", {"exp"}, dtype=BF16)
def ssd_decay_above_diagonal(s):
    """Differences of the cumulative log decay are large and positive above the diagonal; their exp
    is Inf, and multiplying by the causal zeros gives NaN."""
    log_decay, mix, x = s.tensor([-16] * 8), s.randn(8, 8), s.randn(8, 4)

    def run():
        total = log_decay.cumsum(0)
        return (mix.tril() * (total[:, None] - total).exp()) @ x

    return run


# MultimediaTechLab/YOLO/pull/234
@case("overflow", {"mul"})
def nms_group_offset(s):
    """Boxes are shifted apart by group number times image size. A late group's shift is Inf, its
    overlaps are NaN, none exceeds the threshold, and duplicates survive."""
    boxes = s.tensor([[1800, 1700, 1900, 1820], [1804, 1702, 1902, 1824]] * 2)
    group, scores = torch.tensor([0, 0, 40, 40]), s.tensor([0.9, 0.8, 0.75, 0.7])

    def run():
        moved = boxes + (group.to(s.dtype) * (boxes.max() + 1))[:, None]
        low, high = moved[:, :2], moved[:, 2:]
        shared = torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)
        shared, area = shared.clamp_min(0).prod(-1), (high - low).prod(-1)
        beaten = (shared / (area[:, None] + area - shared) > 0.5).triu(1).any(0)
        return scores.masked_fill(beaten, 0)

    return run


# TransformerLensOrg/TransformerLens/issues/318 (adapted: the scores of that model, in fp16)
@case("overflow", MATMUL)
def negative_scores_lose_to_the_mask(s):
    """Every real attention score is below the fp16 range, so the finite mask value is the row's
    largest and tokens attend to the future, with no NaN."""
    q, k, v = s.randn(3, 16, mean=80), s.randn(4, 16, mean=-80), s.randn(4, 8)
    mask = future(4)[:3]
    return lambda: (q @ k.T).masked_fill(mask, torch.finfo(s.dtype).min).softmax(-1) @ v


# fla-org/flash-linear-attention/pull/1195
@case("overflow", CAST)
def keys_with_inverse_decay_cached(s):
    """Keys are stored times the inverse of their accumulated decay, which the query later undoes.
    The newest key is Inf once it is cast for the cache."""
    q, k, v = s.randn(8), s.randn(6, 8), s.randn(6, 4)
    log_decay = torch.arange(1, 7).to(s.fp32) * 2.25

    def run():
        cache = torch.zeros(0, 8, dtype=s.dtype)
        for t in range(6):
            cache = torch.cat([cache, (k[t].to(s.fp32) * log_decay[t].exp()).to(s.dtype)[None]])
        scores = cache.to(s.fp32) @ (q.to(s.fp32) * (-log_decay[-1]).exp())
        return scores.softmax(-1).to(s.dtype) @ v

    return run


# MakazhanAlpamys/Soup/issues/342
@case("overflow", {"exp"}, dtype=BF16)
def policy_ratio_in_backward(s):
    """The probability ratio at a padding token is Inf. The clipped loss drops it and is finite,
    but backward multiplies a zero gradient by it."""
    new, old = s.tensor([-1, -2, -0.5, 0]), s.tensor([-1.0625, -1.9375, -0.5, -120])
    keep, advantage = s.tensor([1, 1, 1, 0]), s.tensor([0.5])
    new.requires_grad_()

    def run():
        with torch.enable_grad():
            ratio = (new - old).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            return torch.autograd.grad(-(gain * keep).sum() / keep.sum(), new)[0]

    return run


# facebookresearch/faiss/issues/3244
@case("overflow", CAST)
def indexed_vector_never_found(s):
    """One feature of a stored item is out of the index's fp16 range, so the item is infinitely far
    from every query, even its own, and another is returned."""
    items = (s.noise(5, 4) * 100).to(s.fp32)
    items[3, 0] = 90000
    query, payload = items[3] + 1, s.tensor([1, 2, 3, 9, 4])

    def run():
        stored = items.to(s.dtype)
        return payload[(stored.to(s.fp32) - query).square().sum(1).topk(1, largest=False).indices]

    return run


# sgl-project/sglang/pull/31017, flashinfer-ai/flashinfer/pull/3803
@case("underflow", {"sigmoid"})
def router_scores_of_one_token(s):
    """All sigmoid scores of one token flush, the bias still selects experts, and renormalising
    divides 0 by 0 in spite of an epsilon."""
    logits, bias = s.randn(4, 6), s.tensor([0, 2, 0, 0, 3, 0])
    logits[2] -= 22

    def run():
        scores = logits.sigmoid()
        chosen = scores.gather(1, (scores + bias).topk(2).indices)
        return chosen / (chosen.sum(1, keepdim=True) + 1e-20)

    return run


# ROCm/FlyDSL/pull/1020, flashinfer-ai/flashinfer/pull/5020 (adapted)
@case("underflow", CAST, dtype=BF16)
def fp8_attention_tail(s):
    """Attention weights are cast to fp8 after their sum was taken. The many small ones flush, and
    each row loses almost half of its mass."""
    scores, v = s.randn(2, 2048, std=0.2, mean=-8).to(s.fp32), s.randn(2048, 4, std=0.3, mean=1)
    scores[:, 0] = 0

    def run():
        p = (scores - scores.amax(1, keepdim=True)).exp()
        return (p.to(s.pick(E4M3)).to(s.dtype) @ v) / p.sum(1, keepdim=True).to(s.dtype)

    return run


# horovod/horovod/issues/1699, facebookresearch/fairscale/pull/565
@case("underflow", {"div_"})
def bucket_divided_before_the_sum(s):
    """A flat gradient bucket is divided by the world size before the ranks are summed, which
    flushes the whole gradient of one parameter and spares the other."""
    big, small = s.randn(16, std=0.05), s.randn(16, std=6e-6)

    def run():
        bucket = torch.cat([big, small]).div_(1024)
        return bucket.expand(1024, -1).sum(0)[16:]

    return run


# modelscope/DiffSynth-Studio/issues/1499
@case("precision_loss", CAST, dtype=BF16)
def last_timestep_rounds_up(s):
    """Timestep 999 is 1000 in bf16, and the lookup in a table of 1000 entries throws."""
    table, x = s.tensor(torch.linspace(1, 0.05, 1000)), s.randn(2, 4)
    timesteps = torch.tensor([120, 999]).to(s.fp32)
    return lambda: x * table[timesteps.to(s.dtype).long()][:, None].sqrt()


# pytorch/pytorch, torch/amp/grad_scaler.py
@case()
def grad_scaler_backs_off(s):
    """The default loss scale overflows the first gradients; those steps are skipped and the scale
    is halved until one is taken."""
    x, y, start = (s.randn(*shape).to(s.fp32) for shape in [(4, 8), (4, 2), (2, 8)])

    def run():
        weight = start.clone().requires_grad_()
        optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler(s.device.type)
        while torch.equal(weight, start):
            optimizer.zero_grad()
            with torch.enable_grad():
                with torch.autocast(s.device.type, FP16):
                    loss = F.mse_loss(F.linear(x, weight), y)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight.detach()

    return run


def multinomial_flushes_its_draws():
    """Newer versions of torch draw in fp32, and then the case below is healthy."""
    weights = torch.zeros(150000).half().index_fill(0, torch.tensor(0), 1)
    return torch.multinomial(weights, 1, generator=torch.Generator().manual_seed(20)).item() != 0


# pytorch/pytorch/issues/192812, pytorch/pytorch/pull/195077
@case(*(("underflow", {"multinomial", "exponential_"}) if multinomial_flushes_its_draws() else ()))
def multinomial_draws_an_impossible_token(s):
    """One exponential draw inside multinomial is flushed, 0 / 0 wins its argmax, and a token of
    probability zero is sampled."""
    p, payload = s.tensor(torch.zeros(150000)), s.tensor(-torch.ones(150000))
    p[0], payload[0] = 1, 1
    return lambda: payload[torch.multinomial(p, 1, generator=torch.Generator().manual_seed(20))]


# tinygrad/tinygrad/pull/4985 (adapted: the stock math backend with half reductions allowed)
@case("collapse", {"scaled_dot_product_attention", "_scaled_dot_product_attention_math"})
def attention_row_of_minus_inf_inside(s):
    """All scores of one query overflow to -Inf inside attention, whose safe softmax takes the row
    for masked and returns zeros."""
    q, k, v = (
        s.randn(1, 1, 4, 16, std=0.001),
        s.randn(1, 1, 6, 16, std=8, mean=-160),
        s.randn(1, 1, 6, 8),
    )
    q[0, 0, 2] = 160

    def run():
        before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                return F.scaled_dot_product_attention(q, k, v)
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)

    return run


# marin-community/marin/issues/7659 (adapted)
@case("overflow", CLAMP | CAST | {"mul"}, dtype=BF16)
def stale_amax_clips_activations(s):
    """Delayed scaling remembers the maximum of a quiet microbatch only, so the usual clamp before
    the fp8 cast cuts half of the next activations."""
    x, weight, remembered = s.randn(16, 32, std=6), s.randn(16, 32), torch.tensor(4.0, dtype=s.fp32)
    fp8, one = s.pick(E4M3), torch.tensor(1.0)
    weight, top = weight.to(E4M3).to(fp8), torch.finfo(s.pick(E4M3)).max

    def run():
        scale = 448 / remembered
        codes = (x.to(s.fp32) * scale).clamp(-top, top).to(fp8)
        if s.wide:
            return codes @ weight.T / scale
        return torch._scaled_mm(codes, weight.T, 1 / scale, one, out_dtype=s.dtype)

    return run


# huggingface/transformers, integrations/finegrained_fp8.py (the real class)
@case(dtype=BF16)
def block_fp8_with_outliers_and_an_empty_tile(s):
    """Each fp8 tile is scaled to reach exactly 448, which flushes its tiniest weights, and one tile
    is all zeros."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = types.SimpleNamespace(weight_block_size=(8, 16), scale_fmt="float")
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    weight = s.tensor(s.noise(16, 32) * 0.02 * (s.noise(16, 32) * 3).sigmoid() ** 2)
    weight[0, 3], weight[2, 20], weight[9, 7], weight[8:, 16:] = 4, -3, 5, 0
    x = s.randn(6, 32)

    def run():
        if s.wide:
            return F.linear(x, weight)
        codes, scales = quantizer.convert({"w.weight": weight}).values()
        restored = codes.float().view(2, 8, 2, 16) * scales[:, None, :, None]
        return F.linear(x, restored.view(16, 32).to(s.dtype))

    return run
