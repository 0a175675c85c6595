"""Variations on cases.py: in place, strided, in one row only, in bf16. Model-labelled."""

import functools
import math

import torch
import torch.nn.functional as F

import cases
from cases import BF16, CAST, FP16_MIN, LINEAR, MATMUL, SOFTMAX, additive, future

NEIGHBOURS = []
case = functools.partial(cases.case, into=NEIGHBOURS)


def dirty(s, *shape):
    """Memory from empty() that holds NaN, as recycled memory may."""
    if s.wide:
        return torch.zeros(shape, dtype=s.dtype)
    memory = torch.empty(shape, dtype=s.dtype)
    memory.untyped_storage().copy_(
        torch.full((memory.nbytes,), 255, dtype=torch.uint8).untyped_storage()
    )
    return memory


# Overflow.


@case("overflow", {"pow"})
def rmsnorm_one_row(s):
    x = s.randn(4, 16)
    x[2, 5] = 5000
    return lambda: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@case("overflow", {"mul_"})
def rmsnorm_in_place(s):
    x = s.randn(4, 16, mean=400)
    return lambda: x.clone().mul_(x.clone().mul_(x).mean(-1, keepdim=True).add_(1e-6).rsqrt_())


@case("overflow", {"square"})
def rmsnorm_strided_with_division(s):
    x = s.randn(16, 8, mean=400).t()[::2]
    return lambda: x / x.square().mean(-1, keepdim=True).sqrt()


@case("overflow", {"pow"})
def rmsnorm_by_reciprocal(s):
    x = s.randn(4, 16)
    x[1] = 900
    return lambda: x * x.pow(2).sum(-1, keepdim=True).sqrt().reciprocal()


@case("overflow", {"mul"}, dtype=BF16)
def rmsnorm_bf16(s):
    x = s.randn(4, 16, std=1e20)
    return lambda: x * torch.rsqrt((x * x).mean(-1, keepdim=True))


@case("overflow", {"mul"})
def product_into_a_slice(s):
    x = s.randn(4, 4, mean=400)

    def run():
        out = torch.zeros(4, 8, dtype=s.dtype)
        torch.mul(x, x, out=out[:, ::2])
        return out / 1024

    return run


@case("overflow", LINEAR)
def guard_clamps_both_sides(s):
    x, w = s.randn(4, 16, mean=100), s.randn(8, 16, mean=-60)
    top = torch.finfo(s.dtype).max - 1000
    return lambda: F.layer_norm(F.linear(x, w).clamp(-top, top), (8,))


@case("overflow", {"mul"})
def scaled_down_before_tanh(s):
    x = s.tensor([1, 100, 260, 270])
    return lambda: torch.tanh(x * x * 1e-5)


@case("overflow", MATMUL)
def overflow_beside_a_mask(s):
    q, k, lowest = s.randn(4, 64, mean=40), s.randn(4, 64, mean=40), torch.finfo(s.dtype).min
    causal = additive(future(4), lowest, s)
    return lambda: ((q @ k.T) / 4096 + (causal + causal)).softmax(-1)


@case("overflow", {"sum"})
def mean_by_hand(s):
    x = s.randn(2, 4096, mean=20)
    return lambda: x / x.sum(-1, keepdim=True)


@case("overflow", {"copy_"}, dtype=BF16)
def fp8_cache_written_in_place(s):
    v = s.randn(4, 8, std=20)
    v[1, 3] = 2048

    def run():
        cache = torch.zeros(6, 8, dtype=s.pick(torch.float8_e4m3fnuz))
        cache[:4].copy_(v)
        return cache.to(s.dtype).sum(0)

    return run


@case("overflow", CAST, dtype=BF16)
def fp8_e5m2_gives_inf(s):
    x = s.tensor([1, 2, 1e6])
    return lambda: x.to(s.pick(torch.float8_e5m2)).to(s.dtype) * 2


@case("overflow", {"norm", "linalg_vector_norm"})
def gradients_clipped_in_place(s):
    gradient = s.randn(1000, std=5000)
    return lambda: gradient.clone().mul_((1 / gradient.norm()).clamp(max=1))


@case("overflow", MATMUL)
def nan_fails_a_threshold(s):
    a, b = s.randn(4, 64, mean=40), s.randn(64, 8, mean=40)

    def run():
        p = (a @ b).softmax(-1)
        return torch.where(p > 0.5, p, 0)

    return run


@case("overflow", {"mul"})
def inf_replaced_after_a_test(s):
    x = s.tensor([1, 100, 300])

    def run():
        y = x * x / 16
        return torch.where(y.isfinite(), y, 0)

    return run


@case("overflow", {"mul"})
def compared_after_scaling_down(s):
    x = s.tensor([1, 100, 300])
    return lambda: x.masked_fill(x * x / 1e4 > 10, 0)


@case("overflow", MATMUL)
def negative_scores_scaled_down(s):
    q, k = s.tensor([[32] * 64]), s.tensor([[-31.9375] * 64, [-32] * 64])
    return lambda: (q @ k.T / 128).softmax(-1)


@case("overflow", {"pow"})
def nearest_by_overflowed_distances(s):
    points, table = s.tensor([400, 300, 500]), s.randn(3, 2)
    return lambda: F.embedding(points.pow(2).argmin(), table)


@case("overflow", {"batch_norm"})
def running_variance_overflows_in_training(s):
    x = s.randn(64, 4, std=2000)

    def run():
        mean, variance = x.new_zeros(4), x.new_ones(4)
        F.batch_norm(x, mean, variance, training=True)
        return F.batch_norm(x, mean, variance)

    return run


# Collapse.


@case("collapse", {"rms_norm"}, dtype=BF16)
def fused_rms_norm_overflows_in_one_row(s):
    x = s.tensor([[-1, 1] * 8, [-3e19, 3e19] * 8])
    return lambda: F.rms_norm(x, (16,))


@case("collapse", {"rms_norm"}, dtype=BF16)
def fused_rms_norm_overflows(s):
    x = s.randn(2, 16, std=1e25)
    return lambda: F.rms_norm(x, (16,))


# Underflow.


@case("underflow", {"add_"})
def epsilon_added_in_place(s):
    x = s.randn(3, 8)
    x[1] = 0
    return lambda: x / x.abs().sum(-1, keepdim=True).add_(1e-9)


@case("underflow", {"pow"})
def tiny_row_squared(s):
    x = s.randn(3, 8)
    x[1] = 1e-4
    return lambda: x * x.pow(2).mean(-1, keepdim=True).rsqrt()


@case("underflow", {"sigmoid"})
def log_of_sigmoid_strided(s):
    x = s.tensor([[1, 0, -20, 0], [2, 0, 3, 0]])[:, ::2]
    return lambda: x.sigmoid().log()


@case("underflow", {"exp"}, dtype=BF16)
def log_of_exp_bf16(s):
    x = s.tensor([-1, -5, -120])
    return lambda: x.exp().log()


@case("underflow", {"mul"})
def scaled_down_and_up_again(s):
    x, residual = s.randn(4, 8), s.randn(4, 8, std=0.1)
    return lambda: residual + x * 1e-10 * 1e5 * 1e5


@case("underflow", {"prod"})
def log_of_a_long_product(s):
    p = s.randn(4, 40, mean=0.3, std=0.05)
    return lambda: p.prod(-1).log()


@case("underflow", {"cumprod"})
def log_of_a_running_product(s):
    p = s.randn(4, 40, mean=0.3, std=0.05)
    return lambda: p.cumprod(-1).log()


@case("underflow", {"softmax", "add"})
def epsilon_that_guards_a_logarithm(s):
    logits = s.tensor([[12, 10, -7, 8]])
    return lambda: (logits.softmax(-1) + 1e-10).log()


@case("underflow", {"exp"})
def flushed_quotient_cleaned_up(s):
    x = s.tensor([-20, -21, -22])
    return lambda: (x.exp() / x.exp().sum()).nan_to_num()


# NaN.


@case("nan", SOFTMAX, dtype=BF16)
def stored_mask_hides_a_row(s):
    scores, mask = s.randn(4, 4), additive(future(4), -math.inf, s)
    mask[2] = -math.inf
    return lambda: (scores + mask).softmax(-1)


@case("nan", {"sqrt_"})
def root_of_negative_in_place(s):
    x = s.tensor([4, 1, -1])
    return lambda: x.clone().sqrt_()


@case("nan", {"mul"})
def zero_times_minus_inf(s):
    keep = s.tensor([1, 1, 0])
    return lambda: (1 - keep) * -math.inf


@case("nan", {"log"})
def entropy_of_a_certain_event(s):
    p = s.tensor([1, 0])
    return lambda: -(p * p.log()).sum()


# Values that were there already.


@case("bad_input", {"mul"})
def nan_in_a_tensor_made_from_a_list(s):
    values = [1, 2 if s.wide else math.nan]
    return lambda: torch.tensor(values, dtype=s.dtype) * 2


@case("bad_input", LINEAR, dtype=BF16)
def nan_in_a_large_weight(s):
    x, w = s.randn(2, 128), s.randn(128, 128)
    w[77, 3] = 0 if s.wide else math.nan
    return lambda: F.linear(x.relu(), w.t()).softmax(-1)


@case("bad_input", {"add_"})
def inf_in_an_accumulator(s):
    total, x = s.randn(200, 100), s.randn(200, 100)
    total[5, 5] = 0 if s.wide else math.inf
    return lambda: total.add_(x)


@case("bad_input", {"div"})
def inf_divisor(s):
    x, scale = s.tensor([[0.5, 40000], [1, 9000]]), torch.tensor([1, 1e5], dtype=s.dtype)
    return lambda: x / scale


@case("uninitialized", {"sum"}, dtype=BF16)
def strided_cache_read_too_far(s):
    k = s.randn(3, 4)

    def run():
        cache = dirty(s, 6, 8)
        cache[:3, ::2] = k
        return cache[:4, ::2].sum(0)

    return run


# Healthy.


@case()
def sigmoid_in_place(s):
    x = s.tensor([-30, -12, -1, 0, 2, 30])
    return lambda: x.neg().exp_().add_(1).reciprocal_() * x


@case(dtype=BF16)
def sigmoid_bf16_gating(s):
    x, value = s.tensor([-200, -1, 0, 3]), s.randn(4)
    return lambda: 1 / (1 + torch.exp(-x)) * value


@case()
def gelu_in_place_strided(s):
    x = s.tensor([[-60, -2, 0.5], [3, 45, 60]]).t()
    return lambda: x.pow(3).mul_(0.044715).add_(x).mul_(0.79788).tanh_().add_(1).mul_(x)


@case()
def mask_added_in_place(s):
    scores, causal = s.randn(2, 4, 4, mean=-24), additive(future(4), FP16_MIN, s)
    return lambda: scores.clone().add_(causal).softmax(-1)


@case()
def mask_clamped_back_to_the_minimum(s):
    scores, causal = s.randn(4, 4, mean=-24), additive(future(4), FP16_MIN, s)
    lowest = s.tensor(FP16_MIN)
    return lambda: torch.max(scores + causal, lowest).to(s.fp32).softmax(-1)


@case()
def bounded_scale(s):
    x = s.tensor([1, 4, 20])
    return lambda: x.exp().clamp(max=100)


@case()
def empty_rows_cleaned_after_softmax(s):
    scores, mask = s.randn(4, 4), future(4)
    mask[0] = True
    return lambda: scores.masked_fill(mask, -math.inf).softmax(-1).nan_to_num(0)


@case(dtype=BF16)
def nan_replaced_in_place(s):
    x, count = s.randn(3, 4), s.tensor([[2], [0], [1]])
    return lambda: (x * count / count).masked_fill_(count == 0, 0)


@case()
def log_of_a_mask(s):
    scores, keep = s.randn(2, 4), s.tensor([1, 1, 0, 1])
    return lambda: (scores + keep.log()).softmax(-1)


@case()
def position_buckets(s):
    distance, table = torch.arange(8), s.randn(16, 2)

    def run():
        far = 2 + (distance.to(s.fp32) / 2).log().to(torch.long)
        return F.embedding(torch.where(distance < 2, distance, far), table)

    return run


@case()
def suppressed_tokens(s):
    logits, table = s.randn(2, 8), s.randn(8, 4)

    def run():
        scores = logits.clone()
        scores[:, :3] = -math.inf
        return F.embedding((scores / 0.7).argmax(-1), table)

    return run


@case()
def dirty_tail_masked_out(s):
    q, k = s.randn(1, 8), s.randn(3, 8)

    def run():
        cache = dirty(s, 6, 8)
        cache[:3] = k
        return (q @ cache.T).masked_fill(torch.arange(6) >= 3, -math.inf).softmax(-1)

    return run


@case()
def decay_flushed_in_place(s):
    state, update, log_decay = s.randn(2, 8), s.randn(2, 8), s.randn(2, 8, mean=-30)
    return lambda: log_decay.clone().exp_().mul_(state).add_(update)


@case(dtype=BF16)
def exact_cancellation(s):
    x = s.randn(4, 8)
    return lambda: F.layer_norm(x - x + 3, (8,)) + x


@case()
def unneeded_epsilon(s):
    x = s.randn(4, 8).relu()
    return lambda: (x + 1e-10).sum(-1)


@case()
def mask_from_a_literal_tensor(s):
    scores = s.randn(4, 4)
    return lambda: torch.where(future(4), torch.tensor(-math.inf), scores).amax(-1)


@case()
def missing_values_padded_and_skipped(s):
    x = s.randn(8)
    return lambda: torch.cat([x, torch.tensor([math.nan], dtype=s.dtype)]).nanmean()


@case()
def missing_values_in_the_input(s):
    x = s.tensor([1, math.nan, 3])
    return lambda: x.nan_to_num() * 2


@case()
def entropy_of_a_sharp_softmax(s):
    logits = s.tensor([[12, 11, -10, 8]])

    def run():
        p = logits.softmax(-1)
        return -(p * p.log()).nansum(-1)

    return run


@case()
def unlikely_tokens_dropped(s):
    logits = s.tensor([[12, 11, -10, 8]])
    return lambda: logits.masked_fill(logits.softmax(-1).log() < -3, -math.inf).softmax(-1)


@case()
def nearest_unmasked(s):
    distances, table = s.randn(4, 4), s.randn(4, 2)
    return lambda: table[torch.where(future(4), 1e9, distances).argmin(-1)]


@case()
def ratio_of_padding_only_compared(s):
    x = s.tensor([[0, 0], [1, 4]])
    return lambda: (x + 1).masked_fill(x / x.amax(-1, keepdim=True) > 0.5, 0)


@case()
def bounded_by_its_own_comparison(s):
    x = s.tensor([1, 4, 20])

    def run():
        y = x.exp()
        return torch.where(y > 100, 100, y)

    return run


@case()
def masked_logits_with_temperature(s):
    logits = s.randn(4, 4)
    return lambda: (logits.masked_fill(future(4), FP16_MIN) / 0.7).softmax(-1)


@case()
def running_product_of_a_mask(s):
    scores, keep = s.randn(4), s.tensor([1, 1, 0, 1])
    return lambda: (scores + keep.cumprod(0).log()).softmax(-1)


@case()
def fully_masked_row_with_a_finite_mask(s):
    scores, v = s.randn(4, 4, std=0.01), s.randn(4, 8)
    mask = additive(torch.ones(4, 4, dtype=torch.bool).triu(), FP16_MIN, s)
    return lambda: (scores + mask).softmax(-1) @ v
