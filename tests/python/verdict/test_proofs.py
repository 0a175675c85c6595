"""Nothing is ok without a proof, what the program meant is ok, and no option changes a verdict."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import halfwatch
from verdicts import H, expect, full

ROOT = Path(__file__).parents[3]
ILLEGAL = (torch.arange(10) > 6).expand(4, 10)
pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(*shape).half()


def broken(fn, *args, kind, op):
    """float64 bears out that the result is wrong."""
    got, want = fn(*args).double(), fn(*(x.double() if x.dtype == H else x for x in args))
    assert not (got - want).norm() <= 0.1 * want.norm()
    return expect(lambda: fn(*args), kind, op)


# An old Inf or NaN explains a new one only in its own place.


def padded():
    """Doubling overflows in row 0, and squaring in row 1."""
    x = full(1, 2, 8)
    x[0, 0], x[1, 0] = 40000, 150
    return x


def test_an_old_inf_does_not_explain_a_new_one():
    def norm(x):
        y = x * 2
        return (y * ((y * y).mean(-1, keepdim=True) + 1e-6).rsqrt())[1:]

    assert broken(norm, padded(), kind="overflow", op="mul").first.index == 2


@pytest.mark.parametrize(
    ("op", "second"),
    [
        ("mul", lambda y: y * y),
        ("pow", lambda y: y.pow(2)),
        ("exp", torch.exp),
        ("sum", lambda y: y.repeat(1, 300).sum(-1, keepdim=True)),
        ("matmul", lambda y: y @ full(300, 8, 2)),
        ("cumsum", lambda y: y.repeat(1, 300).cumsum(-1)[:, -1:]),
    ],
)
@pytest.mark.parametrize("old", ["overflow", "pole", "nan", "mask", "input"])
def test_a_new_overflow_is_found_beside_any_old_one(op, second, old):
    x, first = padded(), torch.tensor([[True], [False]])
    start = {
        "overflow": lambda: x * 2,
        "pole": lambda: (x + x.new_zeros(())).clamp(max=150) / torch.tensor([[0], [0.5]], dtype=H),
        "nan": lambda: (x.clamp(max=150) * 2).masked_fill(first, math.nan),
        "mask": lambda: (x.clamp(max=150) * 2).masked_fill(first, math.inf),
        "input": lambda given=x * 2: given.clone(),
    }[old]
    report = halfwatch.run(lambda: (second(start()) * 1e-3).reciprocal()[1:] * 6e4)[1]
    assert ("overflow", f"aten::{op}") in [(one.kind, one.op) for one in report.findings], report


def test_an_old_zero_does_not_explain_a_new_one():
    x = torch.tensor([[0, 1], [1e-4, 1]], dtype=H)
    broken(lambda x: (x * x.flip(0).clamp(1e-4, 1))[1:, :1] * 6e4, x, kind="underflow", op="mul")


def test_each_origin_is_reported_for_its_own_elements():
    x = torch.tensor([12.0, 6.0], dtype=H)
    assert [one.op for one in halfwatch.run(lambda: x.exp() * 400)[1].findings] == [
        "aten::exp",
        "aten::mul",
    ]
    expect(lambda: (x.exp() * 400)[1:], "overflow", "mul")
    expect(lambda: (x.exp() * 400)[:1], "overflow", "exp")
    expect(lambda: x.exp() * 400, "overflow", "mul", allow="exp")
    expect(lambda: (x.exp() * 400).neg()[1:], "overflow", "mul", allow="exp")


def test_origins_stay_apart_in_a_concatenation():
    x = full(300)
    report = halfwatch.run(lambda: torch.cat([x * x, x.pow(2)]))[1]
    assert [one.op for one in report.findings] == ["aten::mul", "aten::pow"]
    expect(lambda: torch.stack([x * x, x.pow(2)])[1], "overflow", "pow")


def test_a_score_that_overflows_with_its_mask_is_no_mask():
    def attend(q, k, v, mask):
        bias = q.float() @ k.float().mT + mask
        return F.scaled_dot_product_attention(v, v, v, attn_mask=bias.to(v.dtype))

    q, k, v = randn(2, 8, 64) + 35, randn(2, 8, 64) - 35, randn(2, 8, 64)
    for hidden in (-math.inf, torch.finfo(torch.float32).min):
        mask = torch.full((8, 8), hidden).triu(1)
        broken(attend, q, k, v, mask, kind="overflow", op="to")
        expect(lambda mask=mask: attend(q / 35, k, v, mask))


# Bounds are bound to the call's arguments.


@pytest.mark.parametrize(
    "add_up",
    [
        lambda into, index, x: into.index_put((index,), x, accumulate=True),
        lambda into, index, x: into.index_put_((index,), x, accumulate=True),
        lambda into, index, x: into.put(index, x, accumulate=True),
        lambda into, index, x: into.scatter(0, index, x, reduce="add"),
        lambda into, index, x: into.index_add(0, index, x),
    ],
)
@pytest.mark.filterwarnings("ignore:The reduce argument")
def test_flushed_terms_add_up_in_a_scatter(add_up):
    terms, index = full(1.5e-4, 200_000), torch.zeros(200_000, dtype=torch.long)
    terms[0] = 0.01
    expect(lambda: add_up(full(1e-3, 1), index, terms * terms), "underflow", "mul")


def test_a_count_or_a_divisor_makes_much_of_a_flushed_value():
    x = torch.tensor([1e-4, 1e-4, 1], dtype=H)
    expect(lambda: torch.linalg.vector_norm(x * x, 0), "underflow", "mul")
    expect(lambda: torch.div(torch.tensor(1e-6), x * x).clamp(max=1000), "underflow", "mul")


# What comes from outside.


@pytest.mark.parametrize("size", [16, 300])
def test_a_nan_weight_behind_a_threshold_is_found(size):
    head, x = torch.nn.Linear(size, size).half().requires_grad_(False), randn(2, size)
    head.weight[1, 3] = math.nan
    expect(lambda: head(x).sigmoid() > 0.5, "bad_input", "linear")
    expect(lambda: head.weight > 0, "bad_input", "gt")
    expect(lambda: head.weight.abs().ge(0.01).sum().half(), "bad_input", "abs")
    expect(lambda: head.weight.masked_fill(head.weight != head.weight, 0))
    expect(lambda: head.weight.masked_fill(head.weight.isnan(), 0))


@pytest.mark.parametrize("size", [16, 400])
def test_an_inf_input_that_is_clipped_is_found(size):
    x = (torch.rand(size, size) * 2e5).half()
    expect(lambda: x.nan_to_num() / 1e4, "bad_input", "nan_to_num")
    expect(lambda: x.clamp(max=65504) / 1e4, "bad_input", "clamp")
    expect(lambda: full(6e4, 1) / x.amax(-1), "bad_input", "amax")
    expect(lambda: (full(6e4, 1) / x).clamp(max=1), "bad_input", "div")
    expect(lambda: x.tanh())


def test_an_inf_that_the_program_replaces_is_meant():
    lse = torch.randn(2, 3)
    lse[0, 1] = math.inf
    for sane in (
        lambda: torch.where(lse == math.inf, -math.inf, lse),
        lambda: lse.masked_fill(lse.isinf(), -math.inf),
        lambda: lse.where(lse.isfinite(), -100),
        lambda: lse.nan_to_num(posinf=-100),
        lambda: lse.double().nan_to_num(0, 1, -1),
        lambda: lse.masked_fill(lse.abs() == math.inf, 0),
        lambda: (y := lse * 2).where(y.isfinite(), 0),
    ):
        expect(lambda sane=sane: ((y := sane()) - y.amax(0)).exp())


# Inside kernels.


@pytest.mark.parametrize("rows", [8, 2000])
def test_a_composite_op_that_overflows_inside_is_found(rows):
    a = randn(rows, 768)
    args = a, a + randn(rows, 768) / 10, torch.ones(rows, dtype=H)
    report = broken(F.cosine_embedding_loss, *args, kind="collapse", op="cosine_embedding_loss")
    assert report.first.remedy.startswith("compute cosine_embedding_loss in fp32")
    expect(lambda: F.cosine_embedding_loss(a / 30, args[1] / 30, args[2]))


def test_a_product_of_three_that_flushes_inside_is_found():
    a, b, c = randn(8, 16) * 1e-4, randn(16, 16) * 1e-4, randn(16, 8) * 1e4
    broken(lambda *x: torch.einsum("ij,jk,kl->il", *x), a, b, c, kind="underflow", op="einsum")
    assert not halfwatch.run(lambda: torch.linalg.multi_dot([a, b, c.repeat(1, 9)]))[1].ok
    expect(lambda: torch.einsum("ij,jk,kl->il", a * 1e4, b * 1e4, c / 1e4))


def test_rounding_inside_a_kernel_is_no_fault_of_range():
    a = randn(64, 3) * 50
    expect(lambda: torch.linalg.cross(a, a * 1.001))


def test_a_kernel_that_is_too_large_to_look_inside_is_unsettled():
    a = randn(64, 768)
    report = halfwatch.run(lambda: F.cosine_embedding_loss(a, a, full(1, 64)), replay_bytes=1000)[1]
    assert not report.ok and "raise replay_bytes" in report.unobserved[0].reason


def test_sampling_is_judged_by_what_can_be_drawn():
    p = torch.tensor([0.5, 0.5, 0, 0], dtype=H)
    expect(lambda: torch.multinomial(p * 2, 3))
    expect(lambda: p.sum() * torch.multinomial(p, 1))


# Subnormals.


@pytest.mark.parametrize("quiet_rows", [1, 8])
def test_a_variance_among_the_subnormals_is_found(quiet_rows):
    x = randn(8, 256)
    x[:quiet_rows] *= 2e-4
    broken(
        lambda x: (x / x.var(-1, keepdim=True).sqrt())[:quiet_rows], x, kind="underflow", op="var"
    )


def test_gradients_among_the_subnormals_are_found():
    x = torch.ones(4, 3, 1024, 1024, dtype=H, requires_grad=True)
    report = expect(lambda: torch.autograd.grad(x.mean(), x), "underflow", "div")
    assert "subnormal" in report.first.reason and "scale the loss up" in report.first.remedy


def test_a_row_of_subnormals_from_a_matmul_is_found():
    x, weight = randn(200, 64), randn(64, 200) * 1e-3
    x[7] *= 1.2e-5
    broken(lambda x, w: (x @ w)[7] * 6e4, x, weight, kind="underflow", op="matmul")


def test_subnormals_that_do_no_harm_are_quiet():
    x, weight = randn(64, 512), randn(512, 512) / 20
    assert not expect(lambda: x + (x * x * 1e-3) @ weight).notes
    expect(lambda: full(2**-12) * 2**-11)  # exactly two steps


# What the program meant.


@pytest.mark.parametrize("temperature", [0.7, 0.05, torch.full((4, 1), 0.5, dtype=H)])
def test_masked_logits_with_a_temperature_are_meant(temperature):
    x, lowest = randn(4, 10), torch.finfo(H).min
    outside = x.masked_fill(ILLEGAL, lowest)
    expect(lambda: x.masked_fill(ILLEGAL, lowest) / temperature)
    expect(lambda: (x + ILLEGAL.to(H) * lowest) / temperature)
    expect(lambda: outside / temperature)


def test_a_score_that_overflows_under_a_temperature_is_found():
    x = full(1, 4, 10)
    x[0, 0] = -50000
    expect(lambda: x.masked_fill(ILLEGAL, -65504) / 0.7, "overflow", "div")
    expect(lambda: full(-40000) * 2, "overflow", "mul")
    expect(lambda: full(-40000, 2) + torch.tensor([-30000, 5], dtype=H), "overflow", "add")


def test_rows_of_a_mask_are_opened_in_place():
    x, allowed = randn(3, 50), torch.tensor([7])

    def run():
        mask = torch.full_like(x, -math.inf)
        for row in mask:
            row[allowed] = 0
        return x + mask

    expect(run)


def test_the_logarithm_of_a_masked_probability_is_meant():
    x = randn(4, 10)
    for hidden in (-math.inf, torch.finfo(H).min):
        expect(lambda hidden=hidden: x.masked_fill(ILLEGAL, hidden).softmax(-1).log())
    expect(lambda: (x.softmax(-1) * ~ILLEGAL).log())
    expect(
        lambda: (x * 12).masked_fill(ILLEGAL, -math.inf).softmax(-1).log(), "underflow", "softmax"
    )
    expect(lambda: (x.softmax(-1) * ~ILLEGAL).log().mean(), "nan", "log")
    expect(lambda: (1 - (x.abs() * 100).sigmoid()).log(), "nan", "log")


def test_a_flush_beside_an_outside_infinity_is_judged_by_itself():
    x = torch.tensor([math.inf, 1e-4, 3], dtype=H)
    expect(lambda: (x * x).nan_to_num(0, 0, 0))
    expect(lambda: (y := x * x).masked_fill(~y.isfinite(), 0))
    expect(lambda: (y := x * x)[y.isfinite()].mean())
    expect(lambda: (x * x)[1:])
    expect(lambda: (x * x).nan_to_num(0, 0, 0)[:2] * 6e4, "underflow", "mul")
    expect(lambda: (x * x)[::2], "bad_input", "mul")


def test_a_result_that_leaves_out_an_overflow_and_holds_a_harmless_flush_is_ok():
    x = torch.tensor([300, 1e-4, 3], dtype=H)
    expect(lambda: (x * x)[1:])


def test_a_pole_is_blamed_on_the_flush_of_its_own_element():
    x = torch.tensor([[8.24e-5], [5.077e-3], [6.248e-3], [2.329e-3]], dtype=H)
    # The division rounds the last among the subnormals, by more than the first has lost.
    expect(lambda: (x.pow(2) / 8).log(), "underflow", "pow")


def test_rounding_among_the_subnormals_is_listed_after_a_later_overflow():
    x = torch.tensor([[3.953e-4], [43.3]], dtype=H)
    expect(lambda: (y := x.square()) * (y.pow(2) + 1e-5).rsqrt(), "overflow", "pow")


def test_an_overflow_beside_subnormals_is_listed_before_a_later_one():
    x = torch.tensor([3.953e-4, 300.0], dtype=H)
    expect(lambda: (x * x, (x + 1).exp()), "overflow", "mul")


def test_a_write_to_a_part_of_a_faulty_tensor_leaves_no_origin_unsettled():
    x = randn(4, 16) * 1e-3

    def program():
        square = x.pow(2)
        result = square.pow(2).rsqrt()
        result[:, :4] = square[:, :4]
        return result

    assert not expect(program, "underflow", "pow").unobserved


def test_a_confident_probability_is_meant_at_any_batch_size():
    logit, logits = torch.tensor([[-18.0]], dtype=H), torch.tensor([[10.0, -10.0]], dtype=H)
    expect(logit.sigmoid)
    expect(lambda: logit.sigmoid().float().item())
    expect(lambda: logits.softmax(-1)[:, 1].clone())
    expect(lambda: logit.sigmoid().mean())
    expect(lambda: logits.log_softmax(-1)[:, 1].exp())
    expect(lambda: F.logsigmoid(logit).exp())
    expect(logit.exp, "underflow", "exp")
    expect(lambda: F.cross_entropy(logits, torch.tensor([0])))
    expect(lambda: logit.sigmoid() * 6e4, "underflow", "sigmoid")
    with halfwatch.watch() as watch:
        kept = logit.sigmoid()
    assert kept == 0 and watch.report.ok


# Options filter the report.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"callback": lambda finding: None},
        {"on_finding": "raise"},
        {"on_finding": "raise", "synchronous": True},
        {"max_findings": 1, "max_ops": 1, "max_sites": 1},
    ],
)
def test_no_option_changes_a_verdict(options):
    big = full(20000, 4, 16)
    expect(lambda: big + F.normalize(big) * 1e-5, **options)


def test_an_earlier_finding_changes_no_verdict():
    big, x = full(20000, 4, 16), full(12, 2)

    def run():
        x.exp()
        return big + F.normalize(big) * 1e-5

    assert [one.op for one in halfwatch.run(run)[1].findings] == ["aten::exp"]
    expect(run, allow="exp")


def test_a_fault_behind_an_allowed_one_is_not_ok():
    x = torch.tensor([[-1.0, 1.0], [4.0, 300.0]], dtype=H)
    expect(lambda: x.sqrt() * x * x, "overflow", "mul", allow="sqrt")
    assert not halfwatch.run(lambda: x.sqrt() + (x.flip(0) - 1).log(), allow="sqrt")[1].ok


@pytest.mark.parametrize("count", [10, 5000])
def test_a_full_table_changes_no_verdict(count):
    tiny, weight = full(1e-4, 4), torch.ones(2, requires_grad=True)

    def drop():
        for _ in range(count):
            tiny * tiny
        return full(1, 4) + 1

    def skip():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for _ in range(count):
            scaler.scale(weight.half().float().sum()).backward()
        scaler.step(torch.optim.SGD([weight]))

    expect(drop)
    expect(skip)


def test_a_callback_hears_of_findings_that_the_report_has_no_room_for():
    x, heard = full(300), []
    report = halfwatch.run(
        lambda: (x * x, x.exp(), x.pow(2)), max_findings=1, callback=heard.append
    )[1]
    assert len(report.findings) == 1 and len(heard) == 3


def test_the_manual_lists_what_the_code_assumes():
    code = re.search(
        r"enum class Assumption[^{]*{(.*?)}", (ROOT / "src/verdict/proof.h").read_text(), re.S
    )[1]
    manual = (ROOT / "docs/findings.md").read_text().split("## What is assumed")[1]
    names = re.findall(r"^ +(\w+),", code, re.M)
    assert names == re.findall(r"^\| `(\w+)`", manual, re.M)
    rules = "".join(file.read_text() for file in (ROOT / "src/verdict").glob("*.cpp"))
    assert set(names) == set(re.findall(r"Assumption::(\w+)", rules))


@pytest.mark.parametrize("pick", [torch.amin, lambda x: -torch.max_pool1d(-x[None], 4)])
def test_an_overflow_with_no_true_value_is_not_cleared_by_losing_a_ranking(pick):
    x = torch.full((2,), 300.0).half()
    least, report = halfwatch.run(lambda: pick(torch.cat([x * x / 1000, x])), replay_bytes=0)
    assert least == 300  # in place of 90
    assert not report.ok
