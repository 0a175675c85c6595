"""A slice of the transformers architectures. `make zoo` runs them all."""

import pytest
import torch
import transformers

import zoo

# Masks of each kind, padding rows of zeros, experts, state-space scans and a scaled residual.
HEALTHY = ["bert", "t5", "phi3", "xlm", "olmoe", "mamba2", "qwen3_next", "swiftformer"]


def built(name):
    return zoo.build(name, getattr(transformers, zoo.architectures()[name]), None)


@pytest.mark.parametrize("name", HEALTHY)
def test_no_run_is_accused_missed_or_unsettled(name):
    model, inputs = built(name)
    rows = []
    for dtype in (torch.float16, torch.bfloat16):
        rows += [zoo.one(model, inputs, dtype, False), zoo.extra(model, inputs, "train", dtype)]
    assert rows[0]["verdict"] == "quiet", rows[0]
    zoo.heat(model, inputs)
    rows.append(zoo.one(model, inputs, torch.float16, False))
    assert not [row for row in rows if row["verdict"].isupper()]


@pytest.mark.parametrize("name", ["bloom", "mpt", "t5", "nystromformer"])
def test_a_verified_plan_is_close_to_fp32(name):
    model, inputs = built(name)
    zoo.heat(model, inputs)
    assert zoo.planned(model, inputs)["verdict"] == "verified"


def test_a_network_that_decays_to_zero_is_an_underflow():
    row = zoo.one(*built("mobilenet_v2"), torch.float16, False)
    assert row["verdict"] == "caught" and row["why"].startswith("underflow"), row


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_healthy_model_has_an_ok_forecast_with_or_without_it(name):
    row = zoo.foreseen(*built(name))
    assert (row["ok"], row["verdict"], row["alone"]) == (True, "agrees", "agrees")


def test_a_forecast_foresees_the_fully_masked_rows_of_longt5():
    row = zoo.foreseen(*built("longt5"))
    assert (row["ok"], row["verdict"], row["alone"]) == (False, "agrees", "agrees")
