"""Kinds of fault, and of healthy work that looks like one."""

import ctypes
import math
import threading

import pytest
import torch
import torch.nn.functional as F

import halfwatch
from verdicts import H, expect, full


def write_raw(target, source):
    """As a Triton kernel or an extension writes."""
    ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def custom():
    library = torch.library.Library("verdict_test", "DEF")
    for name, fn in {"square": lambda x: x * x, "squash": torch.tanh}.items():
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, fn, "CPU")
    yield torch.ops.verdict_test
    library._destroy()


def test_every_output_of_a_list_op_is_followed(mode):
    top, one, big = full(60000), full(1), full(300)
    expect(lambda: torch._foreach_div([top, top], [one, big * big]), "overflow", "mul")
    expect(lambda: torch._foreach_tanh([one, big * big]))


def test_a_computed_minus_inf_is_no_mask(mode):
    q, k = torch.randn(1, 4, 8), torch.randn(1, 4, 8).half()
    q[..., 0], k[..., 0] = -1e5, k[..., 0].abs() + 0.1
    expect(lambda: F.scaled_dot_product_attention(q.to(H), k, k), "overflow", "to")


def test_a_mask_that_is_scaled_down_is_a_fault(mode):
    scores, mask = full(-30), full(-65504).triu(1)
    assert expect(lambda: ((scores + mask) / 8).softmax(-1)).notes[0].evidence == "mask"
    expect(lambda: ((scores + mask) * 1e-5).softmax(-1), "overflow", "add")


def test_an_op_in_place_is_replayed(mode):
    x = torch.tensor([[1, 1000], [2, 3000]], dtype=H)
    report = expect(lambda: x.clone().pow_(2).log1p().clamp(-100, 100), "overflow", "pow_")
    assert report.first.evidence == "replay"
    expect(lambda: x.clone().pow_(2).tanh_())


def test_a_view_is_suspect_only_if_it_holds_a_suspect_element(mode):
    x = torch.tensor([[1, 1000], [2, 3000]], dtype=H)
    expect(lambda: x.pow(2)[:, 0])
    expect(lambda: x.pow(2)[:, 0].mul_(2))
    expect(lambda: x.pow(2)[:, 1], "overflow", "pow")
    expect(lambda: x.pow(2)[:, 0].mul_(60000), "overflow", "mul_")


def test_flushed_elements_are_followed(mode):
    scores, keep = torch.tensor([[0, -20]], dtype=H), torch.tensor([[False, True]])
    expect(lambda: (p := scores.softmax(-1)).where(p > 0, 1.0), "underflow", "softmax")
    expect(lambda: (p := scores.softmax(-1) * keep) / p.sum(-1), "underflow", "softmax")
    x = torch.tensor([[1e-4] * 63 + [3e-4]], dtype=H)
    expect(lambda: x.pow(2) * 1000 * 1000, "underflow", "pow")
    assert not expect(lambda: scores.softmax(-1).where(keep, 1.0).sum()).notes


def test_flushed_rows_are_followed_through_a_buffer(mode):
    x = torch.tensor([[1.0] * 8, [1e-4] * 8], dtype=H)

    def run(row):
        buffer = torch.zeros(2, 8, dtype=H)
        for i in range(2):
            buffer[i] = x[i] * x[i]
        return buffer[row] * 60000

    expect(lambda: run(0))
    expect(lambda: run(1), "underflow", "mul")


def test_indices_are_followed(mode):
    expect(
        lambda: (full(300) * torch.tensor([1, 1, 1, 300, 310, 1, 1, 1])).argmax(-1),
        "overflow",
        "mul",
    )
    expect(lambda: (full(300) * torch.tensor([1, 1, 1, 300, 1, 1, 1, 1])).argmax(-1))
    logits = torch.randn(16, 5000).half() * 5
    expect(lambda: logits.softmax(-1).topk(20))


def test_a_wrong_branch_that_the_residual_drowns_is_a_note(mode):
    x = full(20000, 4, 16)
    report = expect(lambda: x + F.normalize(x) * 1e-5)
    assert "too small to matter" in report.notes[0].consequence
    expect(lambda: full(1, 4, 16) + F.normalize(x), "overflow", "linalg_vector_norm")


@pytest.mark.parametrize("flushed", [0, 1])
def test_a_flushed_query_or_key_spoils_attention(flushed, mode):
    operands = [torch.randn(1, 2, 8, 16).half() for _ in range(3)]

    def run():
        given = list(operands)
        given[flushed] = given[flushed] * 1e-12 * 1e4 * 1e4 * 1e4
        return F.scaled_dot_product_attention(*given)

    expect(run, "underflow", "mul")


def test_sampling_from_flushed_probabilities_is_healthy(mode):
    logits, kept = torch.randn(2, 5000).half() * 4, []

    def top_p():
        p, order = logits.softmax(-1).sort(descending=True)
        kept.append(order)
        return order.gather(-1, p.masked_fill(p.cumsum(-1) - p > 0.9, 0).multinomial(1))

    expect(top_p)


def test_attention_with_dropout_is_healthy(mode):
    x = (torch.randn(2, 4, 32, 16).half() * 3).requires_grad_()
    expect(lambda: (F.dropout((x @ x.mT / 4).softmax(-1), 0.1) @ x).float().sum().backward())


def test_what_the_program_reads_out_is_a_result(mode):
    big, tiny = full(400, 1), full(1e-4)
    expect(lambda: (y := big * big).tanh() / y.item(), "overflow", "mul")
    expect(lambda: tiny[tiny * tiny > 0].sum(), "underflow", "mul")


def test_a_flush_is_seen_in_whatever_op_makes_it(mode):
    tiny = full(1e-5)
    expect(lambda: torch.zeros_like(tiny).add_(tiny, alpha=1e-4), "underflow", "add_")
    expect(
        lambda: torch.full((4, 8), 1e-25).bfloat16().norm(dim=-1), "underflow", "linalg_vector_norm"
    )
    x, weight = torch.rand(64, 64).half() / 100, torch.randn(64, 256).half()
    x[5], weight[:, 0] = 0, 0
    weight[0, 0] = 1e-7
    expect(lambda: (x @ weight)[:, 0].float() * 1e9, "underflow", "matmul")
    huge = (torch.rand(4, 8) * 1e21).bfloat16()
    expect(lambda: F.batch_norm(huge, None, None, training=True), "collapse", "batch_norm")


def test_odd_reads_of_a_suspect_are_survived(mode):
    x = torch.randn(256, 256).half() * 4
    expect(lambda: F.gelu(x).view(torch.uint8).sum())
    expect(lambda: torch.view_as_complex(F.gelu(x).float().view(256, 128, 2)) * 1j)
    expect(lambda: (x * 100 * 400).int().min(), "overflow", "mul")

    def grown():
        y = (x / 1e4).square()
        y.untyped_storage().resize_(1 << 22)
        return y.as_strided((1 << 21,), (1,)).log()

    assert not halfwatch.run(grown)[1].ok


def test_memory_filled_by_slices_is_written(mode):
    x = torch.full((2, 16), 1e6)

    def run():
        buffer = torch.empty(4, 16)
        buffer[:2], buffer[2:] = x, x
        return buffer.to(H)

    expect(run, "overflow", "to")


def test_a_reused_staging_buffer_is_read_afresh():
    x, spoiled = full(1), full(torch.inf)

    def run():
        full(1) / x
        write_raw(x, spoiled)
        return full(1) / x

    expect(run, "bad_input", "div")


def test_lent_memory_is_not_read_after_its_op():
    memory = bytearray(torch.tensor([[0, -20]], dtype=H).numpy().tobytes())

    def run():
        p = torch.frombuffer(memory, dtype=H).softmax(-1)
        memory[:] = bytes(4)
        return p.log()

    assert "2.06e-9" in expect(run, "underflow", "softmax").first.reason


def test_only_a_computed_minus_inf_has_negative_headroom():
    x = torch.tensor([-300, 1], dtype=H)
    assert expect(lambda: x * 300, "overflow", "mul").sites[0].headroom < 0
    assert expect(lambda: x.masked_fill(x < 0, -math.inf)).sites[0].headroom > 15


def test_the_backward_of_masked_attention_is_healthy(mode):
    q, k, v = (torch.randn(2, 4, 16, 16).mul(0.2).requires_grad_() for _ in range(3))
    causal, grad = torch.ones(16, 16, dtype=torch.bool).tril(), torch.randn(2, 4, 16, 16)
    expect(lambda: F.scaled_dot_product_attention(q, k, v, attn_mask=causal).backward(grad))


def test_a_suspect_with_no_evidence_is_unsettled(custom, mode):
    big = full(300)
    runs = [
        (lambda: custom.squash(big * big), {}, "verdict_test::squash cannot be run again"),
        (lambda: custom.square(big).tanh(), {}, "verdict_test::square cannot be run again"),
        (lambda: custom.squash(full(1e-4) * 1e-4), {}, "verdict_test::squash cannot be run again"),
        (lambda: (big * big).tanh(), {"replay_bytes": 0}, "raise replay_bytes"),
    ]
    for fn, options, reason in runs:
        report = halfwatch.run(fn, **options)[1]
        assert not report.ok and not report.findings and not report.notes, report
        assert reason in report.unobserved[0].reason
    scores = torch.randn(4, 64).half() * 10
    expect(lambda: custom.squash(scores.softmax(-1)))


def test_a_lost_operand_loses_no_other_finding(mode):
    x, weight = full(300, 1, 256), full(1, 256, 256)
    with halfwatch.watch() as watch:
        kept = [F.linear(x, weight)]
        weight.untyped_storage().resize_(0)
        kept.append(x * x)
    assert [finding.op for finding in watch.report.findings] == ["aten::linear", "aten::mul"]


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("optimizer", [{}, {"foreach": True}, {"fused": True}])
def test_a_step_that_a_scaler_skips_is_a_note(clip, optimizer, mode):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)), torch.randn(4, 8)
    adam = torch.optim.Adam(model.parameters(), **optimizer)

    def step(scaler, factor=1):
        adam.zero_grad()
        with torch.autocast("cpu", H):
            loss = model(x).float().square().sum() * factor
        scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(adam)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(adam)
        scaler.update()

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
    report = expect(lambda: [step(scaler) for _ in range(9)], on_finding="raise")
    assert scaler.get_scale() < 2**19 and "skips the step" in report.notes[0].consequence
    report = halfwatch.run(lambda: step(torch.amp.GradScaler("cpu", enabled=False), 2.0**22))[1]
    assert report.first.kind == "overflow" and "scale the loss down" in report.first.remedy


def test_a_step_that_is_taken_after_all_is_a_fault(mode):
    weight, x = torch.ones(2, 8, requires_grad=True), torch.ones(4, 8)
    sgd, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu")

    def run():
        with torch.autocast("cpu", H):
            loss = F.linear(x, weight).float().sum()
        scaler.scale(loss).backward()
        scaler.unscale_(sgd)
        sgd.step()

    assert "reached the weights" in expect(run, "overflow", "to").first.consequence


def test_a_plan_sees_a_write_by_another_thread():
    def run():
        y = full(1.1) * 3.37
        thread = threading.Thread(target=y.zero_)
        thread.start(), thread.join()
        return y + 1

    with halfwatch.apply(halfwatch.Plan([halfwatch.Plan.Entry("*", "*")])):
        assert torch.equal(run(), full(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_forecast_foresees_a_fully_masked_row(dtype):
    scores = torch.randn(2, 4).to(dtype)

    def attend(keep):
        mask = torch.where(torch.tensor(keep).bool(), 0.0, -1e10)
        return halfwatch.forecast(lambda: (scores + mask.to(dtype)).softmax(-1))

    assert attend([[1, 1, 0, 0], [1, 0, 0, 0]]).ok
    assert not attend([[1, 1, 0, 0], [0, 0, 0, 0]]).ok


@pytest.mark.parametrize("under", [halfwatch.run, halfwatch.compare, halfwatch.forecast])
def test_an_exception_does_not_lose_the_diagnosis(under):
    x = full(300).float() if under is halfwatch.forecast else full(300)

    def sample():
        x.pow(2).softmax(-1).multinomial(1)
        raise RuntimeError("the model's own check")

    with pytest.raises(RuntimeError) as raised:
        under(sample)
    assert halfwatch.last_report().first.op == "aten::pow"
    assert "overflow in aten::pow" in raised.value.__notes__[0]
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(halfwatch.last_report()))
    thread.start(), thread.join()
    assert elsewhere[0].counts.ops == 0


def fix(fn):
    try:
        return halfwatch.run(fn)[1].first.remedy
    except RuntimeError:
        return halfwatch.last_report().first.remedy


def test_a_fix_names_the_stretch_or_the_constant():
    x, zero = full(300), full(0)
    assert fix(lambda: ((x * x + x) * 1e-5).tanh()) == (
        "compute mul .. mul in fp32, or use bf16; or keep fp16 with halfwatch repair --rescale"
    )
    assert fix(lambda: F.normalize(zero)).startswith("raise the constant 1e-12 to 6.16e-5")
    expect(lambda: F.normalize(zero, eps=6.16e-5))
    assert "with -65504" in fix(lambda: x.masked_fill(x > 0, -1e9))
    low = full(-65504)
    assert "-10000 works" in fix(lambda: (low + low).softmax(-1))
    assert "only after div" in fix(lambda: (x.float() * 300).half() / 300)


def test_a_fix_offers_no_format_that_cannot_help():
    bf16 = full(100).bfloat16()
    assert "bf16" not in fix(lambda: bf16.exp() * 0) and "88" in fix(lambda: bf16.exp() * 0)
    for narrow in (H, torch.float8_e4m3fn):
        stored = fix(lambda narrow=narrow: (bf16 * 1000).to(narrow).float())
        assert stored.startswith("scale the tensor down by")
        assert "fp32" not in stored and "bf16" not in stored
    assert "fp32" not in fix(lambda: full(300) * 300)


def test_outside_infinities_that_were_copied_beside_a_literal_one_are_followed():
    x = torch.tensor([[-torch.inf, 2, 3, 4]], dtype=torch.half)
    keep = torch.tensor([True, True, True, False])

    def filled():
        return x.masked_fill(~keep, torch.inf)

    with halfwatch.watch() as watch:
        least = torch.linalg.vector_norm(filled(), -torch.inf)
    assert least == 2 and watch.report.ok, watch.report
    report = halfwatch.run(lambda: filled().reciprocal()[:, 0] * 6e4)[1]
    assert report.first.kind == "bad_input", report


def test_a_positive_literal_makes_a_mask_only_when_a_flag_multiplies_it(mode):
    scores, padded = full(-60000), (torch.arange(8) > 5).expand(4, 8)
    scores[:, :6] = 1
    expect(lambda: (scores - padded.half() * 1e4).softmax(-1))
    expect(lambda: torch.where(padded, 6e4, 1.0).half() * 2, "overflow", "mul")
    expect(lambda: (-torch.where(padded, 6e4, 1.0)).half() * 2, "overflow", "mul")
    expect(lambda: torch.where(padded, -6e4, 0.0).half() * 2)
