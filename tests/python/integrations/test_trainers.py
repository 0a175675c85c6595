"""The callbacks of both trainers. This file is also the program of two ranks."""

import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning
import torch

import halfwatch
from fine_tuning import GROWING, TRAINERS, FineTune, tiny_gpt2

each_trainer = pytest.mark.parametrize(("train", "Callback"), TRAINERS.values(), ids=TRAINERS)


def jump_at(when):
    return lambda step: 1e5 if step == when else 1


def sites(report):
    return [(one.kind, one.op, one.scope, one.step) for one in report.findings]


def watched_steps(report):
    return max((module.steps for module in report.history), key=len)


@each_trainer
@pytest.mark.parametrize("autocast", [torch.half, torch.bfloat16])
def test_a_healthy_run_is_ok_unchanged_and_logged(tmp_path, train, Callback, autocast):
    plain, watched = (FineTune(tmp_path, steps=7, autocast=autocast, accumulate=2) for _ in "ab")
    train(plain)
    train(watched, callback := Callback(every=3))
    assert all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    report = callback.report
    assert report.ok and not report.trends, report
    assert (watched_steps(report), report.counts.unsampled) == ([0, 3, 6], 4)
    logged = [one["halfwatch/headroom"] for one in watched.logs if "halfwatch/headroom" in one]
    assert logged == [min(module.headroom[i] for module in report.history) for i in range(3)]
    assert not halfwatch._C.hook_active()


@each_trainer
@pytest.mark.parametrize("extras", [{}, {"accumulate": 2, "checkpointing": True}], ids=str)
def test_one_fault_is_one_finding_with_its_step(tmp_path, train, Callback, extras, caplog):
    run, called = FineTune(tmp_path, steps=5, growth=jump_at(3), **extras), []
    train(run, callback := Callback(callback=called.append))
    assert sites(callback.report) == [("overflow", "aten::addmm", GROWING, 3)], callback.report
    assert callback.report.first.count == 2 * run.accumulate
    assert [one.step for one in called] == [run.overflowed_at] == [3]
    assert caplog.text.count("fp16 overflow in aten::addmm") == 1


@each_trainer
def test_the_steps_after_a_bad_loss_are_watched(tmp_path, train, Callback):
    train(FineTune(tmp_path, steps=6, growth=jump_at(3)), callback := Callback(every=20))
    report = callback.report
    assert sites(report) == [("overflow", "aten::addmm", GROWING, 4)]
    assert watched_steps(report) == [0, 4, 5]
    assert "result of step 3: it held NaN, and was not watched" in str(report)


@each_trainer
def test_a_bad_loss_in_the_last_step_is_not_ok(tmp_path, train, Callback):
    train(FineTune(tmp_path, growth=jump_at(3)), callback := Callback(every=20))
    assert "not ok: 1 bad result is unexplained" in str(callback.report)


@each_trainer
def test_weights_that_the_last_step_has_ruined_are_not_ok(tmp_path, train, Callback):
    run = FineTune(tmp_path, autocast=None)
    run.model.lm_head.weight.register_hook(lambda grad: grad * (math.nan if run.step == 3 else 1))
    train(run, callback := Callback(every=20))
    assert "result of training: it held NaN" in str(callback.report)


def test_a_bad_loss_in_an_evaluation_is_not_ok(tmp_path):
    train, Callback = TRAINERS["transformers"]
    train(run := FineTune(tmp_path, steps=1, autocast=None), callback := Callback())
    run.trainer.evaluate(run.trainer.train_dataset[:2])
    assert callback.report.ok
    run.model.lm_head.register_forward_hook(lambda _, __, logits: logits * math.inf)
    run.trainer.evaluate(run.trainer.train_dataset[:2])
    assert "result of an evaluation: it held NaN" in str(callback.report)


def test_a_bad_loss_in_a_validation_is_not_ok():
    class Module(pytorch_lightning.LightningModule):
        def validation_step(self, batch):
            self.log("val_loss", math.inf)

    callback = TRAINERS["lightning"][1]()  # Lightning's other name takes it too
    trainer = pytorch_lightning.Trainer(accelerator="cpu", callbacks=[callback], logger=False)
    trainer.validate(Module(), torch.utils.data.DataLoader(torch.ones(1)))
    assert "result of an evaluation: it held +Inf" in str(callback.report)


def test_steps_are_sampled_from_the_first_and_also_if_they_skip():
    sampler = halfwatch._C.Sampler(halfwatch._C.Options(), 4, False)
    assert [step for step in (7, 9, 9, 11, 13, 15) if sampler.admit(step)] == [7, 9, 9, 13]


@each_trainer
def test_a_climb_is_foreseen_and_its_last_steps_are_watched(tmp_path, train, Callback, caplog):
    callback, foreseen = Callback(every=3), {}
    run = FineTune(tmp_path, steps=46, growth=lambda _: 1.25)
    run.after_step = lambda step: foreseen.update({step: callback.report.trends})
    train(run, callback)
    assert run.overflowed_at % 3 != 0
    assert sites(callback.report) == [("overflow", "aten::addmm", GROWING, run.overflowed_at)]
    early = foreseen[run.overflowed_at // 2][0]
    assert (early.scope, early.op) == (GROWING, "aten::addmm")
    assert early.overflow_step == pytest.approx(run.overflowed_at, abs=4)
    assert caplog.text.index("would overflow at about") < caplog.text.index("fp16 overflow")
    assert any("halfwatch/overflow_step" in one for one in run.logs)


@each_trainer
def test_ruined_weights_give_no_further_findings(tmp_path, train, Callback):
    run = FineTune(tmp_path, tiny_gpt2().half(), autocast=None, growth=jump_at(0))
    train(run, callback := Callback())
    assert run.model.lm_head.weight.isnan().any()
    assert sites(callback.report) == [("overflow", "aten::addmm", GROWING, 0)], callback.report


@each_trainer
def test_narrow_weights_are_told_what_the_optimizer_loses(tmp_path, train, Callback):
    train(FineTune(tmp_path, tiny_gpt2().half(), autocast=None), callback := Callback())
    assert sites(callback.report) == [("underflow", "AdamW.step", "", 0)]
    assert "the eps of AdamW, 1e-8, is zero in fp16" in callback.report.first.reason
    train(FineTune(tmp_path, tiny_gpt2().bfloat16(), autocast=None), callback := Callback())
    assert sites(callback.report) == [("precision_loss", "AdamW.step", "", 0)]


@each_trainer
@pytest.mark.parametrize("place", ["forward", "optimizer"])
def test_a_finding_can_stop_the_run(tmp_path, train, Callback, place):
    run = FineTune(tmp_path, growth=jump_at(2))
    if place == "optimizer":
        run = FineTune(tmp_path, tiny_gpt2().bfloat16(), autocast=None)
    callback = Callback(on_finding="raise")
    with pytest.raises(halfwatch.FindingError) as raised:
        train(run, callback)
    assert callback.report.first.op == raised.value.finding.op
    assert not halfwatch._C.hook_active()


@each_trainer
def test_bad_arguments_and_pickling(train, Callback):
    with pytest.raises(halfwatch.Error, match="every must be a whole number of at least 1, not 0"):
        Callback(every=0)
    with pytest.raises(TypeError, match="no option 'alow'"):
        Callback(alow="pow")
    assert not pickle.loads(pickle.dumps(Callback(every=2))).report.ok


def one_of_two_ranks(folder):
    rank = int(os.environ["RANK"])
    for name, (train, Callback) in TRAINERS.items():
        for fault, growth in (("none", lambda _: 1), ("rank_1", jump_at(2 if rank else -1))):
            train(FineTune(folder, ranks=2, growth=growth, accumulate=2), callback := Callback())
            callback.report.save(folder / f"{name}-{fault}-{rank}.json")


def test_two_ranks(tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *launch, "--nproc-per-node=2", __file__, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=300,
        check=True,
    )
    for name in TRAINERS:
        healthy, broken = (
            [halfwatch.Report.load(tmp_path / f"{name}-{fault}-{rank}.json") for rank in (0, 1)]
            for fault in ("none", "rank_1")
        )
        assert halfwatch.merge(healthy).ok, healthy
        report = halfwatch.merge(broken)
        assert sites(report) == [("overflow", "aten::addmm", GROWING, 2)], report
        assert (report.first.rank, watched_steps(report)) == (1, [0, 1, 2, 3])


if __name__ == "__main__":
    one_of_two_ranks(Path(sys.argv[1]))
