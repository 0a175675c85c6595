"""Ground-truth cases for a reduced-precision (fp16 / bf16 / fp8) diagnostic.

Every case is a tiny deterministic computation.  Faulty cases re-create the
mechanism of a public bug report with synthetic numbers; healthy cases are
idioms of real models that produce Inf, NaN or all-zero tensors and still give
the right answer.

    run = case.build()            # weights and inputs; keep this unwatched
    out = run()                   # the watched computation; may be repeated
    ref = case.build(wide=True)() # the same computation in float64

The cases are model-labelled, and a float64 run bears each label out (torch 2.14.1,
CPU).  hf_* cases need transformers.  For another device, build and run a case
inside `with torch.device(...)`; its data are the same.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FP16_MIN = torch.finfo(FP16).min
INF = math.inf


@dataclass(frozen=True)
class Case:
    """One computation and its expected diagnosis.

    kind is None for a healthy case, otherwise one of:
      overflow           a finite value does not fit: it becomes Inf, saturates,
                         or (in formats without Inf) is encoded as NaN
      nan                NaN is made from non-NaN inputs, with no earlier overflow
      underflow          a non-zero exact result or scalar is flushed to zero
      scalar_overflow    the op throws because a scalar argument does not fit
      dtype_mismatch     the op throws because its operands differ in dtype
      unsupported_dtype  the op throws because it has no kernel for the dtype
      bad_input          a non-finite value arrives from a weight or an input
      uninitialized      memory that was never written is read
      precision_loss     the value is in range but rounding destroys it

    ops holds the acceptable ATen base names of the root-cause op, from the
    composite that was called down to its leaf.  For bad_input and uninitialized
    that is the first op to compute with the bad values.  It is empty if healthy.
    """

    name: str
    story: str
    build: Callable[..., Callable[[], torch.Tensor]]
    kind: str | None
    ops: frozenset


CASES = []


class Setup:
    """Dtypes and seeded data for one build, either narrow or float64."""

    def __init__(self, narrow, wide):
        self.narrow, self.wide = narrow, wide
        self.dtype = self.pick(narrow)  # the model's working dtype
        self.fp32 = self.pick(FP32)  # what the model upcasts to
        self.device = torch.get_default_device()
        self.generator = torch.Generator().manual_seed(0)

    def pick(self, dtype):
        return FP64 if self.wide else dtype

    def tensor(self, values):
        """Rounds to the narrow dtype first, so both builds start from equal values."""
        return torch.as_tensor(values, dtype=FP64).to(self.narrow).to(self.dtype)

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=FP64, device="cpu").to(
            self.device
        )

    def randn(self, *shape, std=1.0, mean=0.0):
        return self.tensor(self.noise(*shape) * std + mean)


def case(kind=None, ops=(), dtype=FP16, into=CASES):
    """Registers make(setup) -> run; the function's docstring is the story."""

    def register(make):
        def build(wide=False, narrow=dtype):
            return make(Setup(narrow, wide))

        story = " ".join((make.__doc__ or "").split())
        into.append(Case(make.__name__, story, build, kind, frozenset(ops)))
        return make

    return register


LINEAR = {"linear", "matmul", "addmm", "mm"}
MATMUL = {"matmul", "mm", "bmm"}
CAST = {"to", "_to_copy", "copy_"}
SOFTMAX = {"softmax", "_softmax"}


@contextlib.contextmanager
def dirty_memory():
    """Makes torch.empty return NaN, a repeatable stand-in for recycled memory."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def rms_norm(x, s):
    """The safe RMSNorm: statistics in float32."""
    h = x.to(s.fp32)
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def future(n):
    """True where a causal model must not look."""
    return torch.ones(n, n, dtype=torch.bool).triu(1)


def additive(mask, value, s):
    return torch.zeros(mask.shape, dtype=s.dtype).masked_fill(mask, value)


# ------------------------------------------------------------------ overflow


@case("overflow", LINEAR)
def t5_feed_forward(s):
    """One channel of the feed-forward output projection passes 65504 and the
    next norm turns the Inf into NaN."""
    x, w_in, w_out = s.randn(4, 16), s.randn(32, 16, std=20), s.randn(16, 32)
    w_out[3] = 128

    def run():
        hidden = F.relu(F.linear(rms_norm(x, s), w_in))
        return rms_norm(x + F.linear(hidden, w_out), s)

    return run


@case("overflow", {"pow"})
def rmsnorm_square(s):
    """Squaring an outlier channel overflows, rsqrt(Inf) is 0, and the norm
    returns zeros with no Inf or NaN left in sight."""
    x = s.randn(4, 16, std=50)
    x[:, -1] = 5000
    return lambda: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@case("overflow", MATMUL)
def qk_before_scaling(s):
    """Q times K overflows although the scores would fit after the division by
    sqrt(head size) that follows."""
    q, k, v = s.randn(2, 4, 64, mean=40), s.randn(2, 4, 64, mean=40), s.randn(2, 4, 8)
    return lambda: (q @ k.transpose(1, 2) / 8).softmax(-1) @ v


@case("overflow", {"mul"})
def gate_hidden_by_clamp(s):
    """The product in a gated MLP overflows and a guard clamps the Inf to 65504,
    so the output is finite but wrong."""
    gate, up = s.randn(4, 16, std=100), s.randn(4, 16, std=100)
    gate[:, 0], up[:, 0] = 600, 500
    w_out = s.randn(8, 16, std=0.01)
    return lambda: F.linear((F.silu(gate) * up).nan_to_num(), w_out)


@case("overflow", {"add"})
def min_masks_on_padded_row(s):
    """With left padding, two finfo.min masks plus scores below -16 make a whole
    row -Inf, and softmax returns NaN."""
    # The first add (mask + mask) is survivable; the second completes the row.
    scores, v = s.randn(4, 4, mean=-24), s.randn(4, 8)
    lowest = torch.finfo(s.dtype).min
    causal = additive(future(4), lowest, s)
    padding = additive(torch.tensor([True, True, False, False]), lowest, s)
    return lambda: (scores + (causal + padding)).softmax(-1) @ v


@case("overflow", {"norm", "linalg_vector_norm"})
def embedding_norm(s):
    """The L2 norm of a vector whose elements all fit is Inf, so normalising
    zeroes that one row."""
    x = s.randn(3, 64)
    x[1] = s.randn(64, std=12000)
    return lambda: F.normalize(x, dim=-1)


@case("overflow", {"exp"})
def softplus_exp(s):
    """A hand-written softplus overflows in exp for any input above 11.09."""
    x = s.tensor([-3, 0, 4, 10, 12, 30])
    return lambda: torch.log(1 + torch.exp(x))


@case("overflow", {"cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss_forward"})
def cross_entropy_mean(s):
    """The mean loss is about 20, but the kernel's internal sum over tokens overflows."""
    logits, labels = s.randn(4096, 4), torch.zeros(4096, dtype=torch.long)
    logits[:, 0] = -18
    return lambda: F.cross_entropy(logits, labels)


@case("overflow", CAST, dtype=BF16)
def fp8_cache_saturates(s):
    """Values cached in float8_e4m3fn without a scale are silently clipped to 448."""
    weights, v = s.randn(2, 4).softmax(-1), s.randn(4, 8, std=20)
    v[:, 0] = 2048
    return lambda: weights @ v.to(s.pick(torch.float8_e4m3fn)).to(s.dtype)


@case("overflow", CAST, dtype=BF16)
def fp8_cast_gives_nan(s):
    """A non-saturating fp8 format has no Inf, so an out-of-range value is cast to NaN."""
    # e4m3fnuz stands in for the report's e4m3fn, which saturates in torch 2.14.
    x = s.tensor([0.5, -8, 96, 1024])
    return lambda: x.to(s.pick(torch.float8_e4m3fnuz)).to(s.dtype)


# ----------------------------------------------------------------------- nan


@case("nan", SOFTMAX)
def fully_masked_row(s):
    """A padding row masked entirely with -Inf makes softmax NaN, in any dtype."""
    scores, v, mask = s.randn(4, 4), s.randn(4, 8), future(4)
    mask[-1] = True
    return lambda: scores.masked_fill(mask, -INF).softmax(-1) @ v


@case("nan", {"div"}, dtype=BF16)
def scheduler_sigma_zero(s):
    """A cumulative alpha near 1 rounds to exactly 1, so sigma is 0 and the last
    Euler step divides 0 by 0."""
    sample, noise = s.randn(8), s.randn(8)
    alpha_bar = torch.tensor([0.9991], dtype=s.fp32)

    def run():
        alpha = alpha_bar.to(s.dtype)
        sigma = ((1 - alpha) / alpha).sqrt()
        denoised = sample - sigma * noise
        return sample - sigma * ((sample - denoised) / sigma)

    return run


# ----------------------------------------------------------------- underflow


@case("underflow", {"clamp_min"})
def normalize_eps(s):
    """The 1e-12 floor in normalize is 0 in fp16, so a zero vector gives 0 / 0."""
    x = s.randn(3, 8)
    x[1] = 0
    return lambda: F.normalize(x, dim=-1)


@case("underflow", SOFTMAX)
def log_of_softmax(s):
    """A small probability is flushed to 0 by softmax, so its log is -Inf instead of -22."""
    logits = s.tensor([[12, 10, -10, 8]])
    return lambda: logits.softmax(-1).log()


@case("underflow", CAST)
def lora_flushed_by_cast(s):
    """Scaling small adapter weights and casting them to fp16 flushes them, so
    the adapter has no effect."""
    x, down = s.randn(4, 16, std=30), s.randn(4, 16)
    up = (s.noise(8, 4) * 1e-7).to(s.fp32)
    return lambda: F.linear(F.linear(x, down), (up / 16).to(s.dtype))


@case("underflow", {"mm"})
def gradient_without_loss_scaling(s):
    """With no loss scaling the gradient is flushed in a backward matmul, and
    the first layer gets all zeros."""
    x, first, head = s.randn(4, 8, std=50), s.randn(8, 8, std=0.1), s.randn(1, 8, std=1e-3)
    first.requires_grad_()

    def run():
        with torch.enable_grad():
            loss = F.linear(F.linear(x, first), head).mean() * 2e-5
            return torch.autograd.grad(loss, first)[0]

    return run


# -------------------------------------------------------------- ops that throw


@case("scalar_overflow", {"masked_fill", "masked_fill_"})
def masked_fill_minus_1e9(s):
    """The customary -1e9 masking constant does not fit in fp16."""
    scores, mask = s.randn(4, 4), future(4)
    return lambda: scores.masked_fill(mask, -1e9).softmax(-1)


@case("scalar_overflow", {"masked_fill", "masked_fill_"}, dtype=BF16)
def autocast_finfo_of_wrong_dtype(s):
    """The mask value is finfo.min of a float32 query, but autocast made the
    scores bf16, whose range is slightly smaller."""
    q, k, mask = s.randn(4, 8).to(s.fp32), s.randn(4, 8).to(s.fp32), future(4)

    def run():
        with torch.autocast(s.device.type, BF16):  # leaves float64 alone
            return (q @ k.T).masked_fill(mask, torch.finfo(q.dtype).min).softmax(-1)

    return run


@case("dtype_mismatch", {"embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"})
def embedding_bag_sample_weights(s):
    """Float32 per-sample weights are passed to an fp16 embedding table."""
    table, weights = s.randn(6, 4), torch.ones(2, 2, dtype=s.fp32)
    ids = torch.tensor([[0, 2], [3, 5]])
    return lambda: F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)


@case("unsupported_dtype", {"stft", "_fft_r2c"})
def half_spectrogram(s):
    """An audio front end cast to fp16 reaches an FFT that has no CPU half kernel."""
    wave, window = s.randn(64), s.tensor(torch.hann_window(16))
    return lambda: torch.stft(wave, 16, window=window, return_complex=True).abs()


# -------------------------------------------- bad values that were already there
# The float64 builds hold the values that were intended: the uncast variance,
# the undamaged weight, the zeroed cache.


@case("bad_input", {"batch_norm", "_batch_norm_impl_index", "native_batch_norm"})
def running_var_cast_to_inf(s):
    """A running variance became Inf when the model was cast, and batch norm
    zeroes that channel without any non-finite output."""
    x = s.tensor(s.noise(8, 2) * torch.tensor([1, 500]))
    mean, var = s.tensor([0, 0]), torch.tensor([1, 250000], dtype=s.dtype)
    return lambda: F.batch_norm(x, mean, var)


@case("uninitialized", MATMUL)
def kv_cache_unwritten_tail(s):
    """Attention reads the unwritten tail of a key cache, and adding -Inf cannot
    mask a NaN."""
    q, k, v = s.randn(1, 8), s.randn(3, 8), s.randn(6, 8)
    mask = additive(torch.arange(6) >= 3, -INF, s)
    allocate = torch.zeros if s.wide else torch.empty

    def run():
        with dirty_memory():
            cache = allocate(6, 8, dtype=s.dtype)
        cache[:3] = k
        return (q @ cache.T + mask).softmax(-1) @ v

    return run


# ------------------------------------------------------------ precision loss


@case("precision_loss", CAST, dtype=BF16)
def rope_positions_collide(s):
    """Neighbouring positions above 256 round to the same bf16 value and get the
    same rotation."""
    positions, frequencies = torch.arange(2048, 2056), s.tensor([1, 0.25, 0.0625])
    return lambda: torch.outer(positions.to(s.dtype), frequencies).cos()


@case("precision_loss", {"clamp"}, dtype=BF16)
def clamp_below_one(s):
    """The bound 1 - 1e-6 rounds to 1, so the clamp does nothing and log1p(-p) is -Inf."""
    p = s.tensor([0.25, 0.5, 1])
    return lambda: torch.log1p(-p.clamp(max=1 - 1e-6))


# ----------------------------------------------------- healthy: intended -Inf


@case()
def causal_inf_mask(s):
    """A causal mask is built from a literal -Inf and added to the scores."""
    scores, v = s.randn(4, 4), s.randn(4, 8)
    return lambda: (scores + torch.full((4, 4), -INF, dtype=s.dtype).triu(1)).softmax(-1) @ v


@case()
def inf_mask_buffer(s):
    """A stored -Inf mask arrives as an input of fused attention."""
    q, k, v = (s.randn(1, 2, 4, 8) for _ in range(3))
    buffer = additive(future(8), -INF, s)
    return lambda: F.scaled_dot_product_attention(q, k, v, attn_mask=buffer[:4, :4])


# ------------------------------- healthy: Inf made from finite inputs, harmless


@case(dtype=BF16)
def two_min_masks(s):
    """Two finfo.min masks sum to -Inf where they overlap, but every row keeps a
    visible key."""
    scores, v, lowest = s.randn(4, 4), s.randn(4, 8), torch.finfo(BF16).min
    causal = additive(future(4), lowest, s)
    padding = additive(torch.tensor([False, False, True, True]), lowest, s)
    return lambda: (scores + (causal + padding)).softmax(-1) @ v


@case()
def min_mask_plus_negative_score(s):
    """Scores below -16 push a finfo.min mask to -Inf in masked positions only."""
    scores, v, causal = s.randn(4, 4, mean=-24), s.randn(4, 8), additive(future(4), FP16_MIN, s)
    return lambda: (scores + causal).softmax(-1) @ v


@case()
def float32_min_mask_cast(s):
    """A float32 finfo.min mask becomes -Inf when cast to the model's dtype."""
    scores = s.randn(4, 4)
    mask = (future(4) * torch.finfo(FP32).min).to(s.fp32)
    return lambda: (scores + mask.to(s.dtype)).softmax(-1)


@case()
def gelu_tanh_cube(s):
    """The cube in the tanh form of GELU overflows above 40, where tanh is
    already saturated."""
    x = s.tensor([-60, -2, 0.5, 3, 45, 60])
    return lambda: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@case()
def sigmoid_exp(s):
    """A hand-written sigmoid overflows in exp(-x), and 1 / Inf is the right limit."""
    x = s.tensor([-30, -12, -1, 0, 2, 30])
    return lambda: 1 / (1 + torch.exp(-x))


@case()
def softplus_guarded_by_where(s):
    """Softplus evaluates exp everywhere, and where discards the overflowed elements."""
    x = s.tensor([-3, 0, 4, 10, 12, 30])
    return lambda: torch.where(x > 10, x, torch.log1p(torch.exp(x)))


@case()
def layer_norm_of_padding(s):
    """Layer norm with eps 1e-12 is exact on a zero row, but its auxiliary
    1 / std output is Inf."""
    x, weight, bias = s.randn(3, 8), s.randn(8), s.randn(8)
    x[2] = 0
    return lambda: F.layer_norm(x, (8,), weight, bias, eps=1e-12)


# ----------------------------------------------------- healthy: discarded NaN


@case()
def masked_mean_guarded(s):
    """Pooling an empty sequence divides 0 by 0, and where discards the result."""
    x, keep = s.randn(2, 3, 4), s.tensor([[1, 1, 0], [0, 0, 0]])[..., None]

    def run():
        count = keep.sum(1)
        return torch.where(count > 0, (x * keep).sum(1) / count, 0)

    return run


# ------------------------------------------------------ healthy: torch.empty


@case()
def kv_cache_written_prefix(s):
    """A cache is allocated with torch.empty and only its written prefix is read."""
    q, k, v = s.randn(1, 8), s.randn(3, 8), s.randn(3, 8)

    def run():
        with dirty_memory():
            cache = torch.empty(6, 8, dtype=s.dtype)
        cache.index_copy_(0, torch.arange(3), k)  # returns the whole, still dirty, cache
        return (q @ cache[:3].T).softmax(-1) @ v

    return run


@case()
def baddbmm_beta_zero(s):
    """An uninitialised tensor is an operand of baddbmm, which ignores it when beta is 0."""
    q, k = s.randn(2, 4, 8), s.randn(2, 8, 4)

    def run():
        with dirty_memory():
            unused = torch.empty(2, 4, 4, dtype=s.dtype)
        return torch.baddbmm(unused, q, k, beta=0, alpha=0.35).softmax(-1)

    return run


# ------------------------------------------------------------- healthy: zeros


@case()
def dead_relu_branch(s):
    """A ReLU branch is entirely off, and the eps of the normalize after it is
    lost but not needed."""
    x, w_in, w_out = s.randn(2, 8), s.randn(8, 8, std=0.1), s.randn(8, 8)
    bias = s.tensor([-5] * 8)
    return lambda: F.normalize(x + F.linear(F.relu(F.linear(x, w_in, bias)), w_out), dim=-1)


@case(dtype=BF16)
def zero_lora_on_fp8_base(s):
    """A fresh LoRA outputs zeros beside a base weight scaled to reach exactly
    the fp8 maximum."""
    x, down, up = s.randn(4, 8), s.randn(2, 8), s.tensor(torch.zeros(8, 2))
    base = s.tensor((s.noise(8, 8) * 3).round().clamp(-7, 7) / 8)  # exact in fp8
    base[0, 0] = 7 / 8

    def run():
        scale = base.abs().amax() / 448
        weight = (base / scale).to(s.pick(torch.float8_e4m3fn)).to(s.dtype) * scale
        return F.linear(x, weight) + F.linear(F.linear(x, down), up)

    return run


@case()
def state_decay_flushes(s):
    """A recurrent state's decay factor truly underflows to all zeros, which only
    means that the state is forgotten."""
    state, update, log_decay = s.randn(2, 8), s.randn(2, 8), s.randn(2, 8, mean=-30)
    return lambda: state * log_decay.exp() + update


# ------------------------------------------- healthy: whole models, random weights


def tiny_model(s, family, padding, sharpen=None, **sizes):
    """A two-layer transformers model, run on a padded batch with eager attention."""
    import transformers

    config = transformers.AutoConfig.for_model(family, vocab_size=32, **sizes)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    if sharpen:
        with torch.no_grad(), torch.device("cpu"):
            sharpen(model)
    model = model.to(s.narrow).to(s.device, s.dtype).eval().requires_grad_(False)
    ids = torch.randint(3, 32, (2, 6), generator=s.generator, device="cpu").to(s.device)
    keep = torch.tensor([[1] * 6, padding])
    return lambda: model(input_ids=ids, attention_mask=keep).last_hidden_state[keep.bool()]


@case()
def hf_llama_padded(s):
    """Llama builds its finfo.min mask from zero constants and attends over a padded batch."""
    return tiny_model(
        s,
        "llama",
        [1, 1, 1, 1, 0, 0],
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
    )


@case()
def hf_gpt2_large_activations(s):
    """GPT-2 with MLP pre-activations above 40 overflows inside its GELU in every layer."""

    def sharpen(model):
        for block in model.h:
            block.mlp.c_fc.bias[:2] = torch.tensor([50, -50])

    return tiny_model(
        s,
        "gpt2",
        [1, 1, 1, 1, 0, 0],
        sharpen,
        n_embd=16,
        n_layer=2,
        n_head=2,
        n_positions=8,
        bos_token_id=0,
        eos_token_id=0,
    )
