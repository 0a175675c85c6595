"""Tensor subclasses are watched through the plain ops that they run."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode
from torchao import quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import halfwatch

RECIPES = {
    "int8 weights": quantization.Int8WeightOnlyConfig,
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8 weights": quantization.Float8WeightOnlyConfig,
}


def layers(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(dtype)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_a_quantized_model_is_ok_and_unchanged(recipe, dtype):
    model, x = layers(dtype), torch.randn(16, 64).to(dtype)
    unwatched = copy.deepcopy(model)
    quantization.quantize_(unwatched, RECIPES[recipe]())
    with torch.no_grad(), halfwatch.watch(model) as watch:
        quantization.quantize_(model, RECIPES[recipe]())
        output = model(x)
    assert watch.report.ok, watch.report
    assert {"0", "2"} <= {site.scope for site in watch.report.sites}
    assert output.equal(unwatched(x))


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_overflow_inside_a_quantized_layer_is_placed(recipe):
    model, x = layers(torch.half), torch.randn(16, 64).half() * 30
    model[2].weight.data *= 1e5
    quantization.quantize_(model, RECIPES[recipe]())
    with torch.no_grad():
        output, report = halfwatch.run(lambda: model(x), model)
    assert not output.isfinite().all()
    assert (report.first.kind, report.first.scope) == ("overflow", "2"), report


@pytest.mark.parametrize("gain", [1, 1e5])
def test_float8_training(gain):
    model = convert_to_float8_training(layers(torch.half), config=Float8LinearConfig(emulate=True))
    model[2].weight.data *= gain
    x = torch.randn(16, 64).half() * 30
    with halfwatch.watch(model) as watch:
        model(x).float().sum().backward()
    if gain == 1:
        assert watch.report.ok, watch.report
    else:
        assert (watch.report.first.kind, watch.report.first.scope) == ("overflow", "2")


def test_a_jagged_tensor_is_watched():
    rows = [torch.full((2, 8), 300).half(), torch.ones(3, 8).half()]
    report = halfwatch.run(lambda: torch.nested.nested_tensor(rows, layout=torch.jagged) * 300)[1]
    assert (report.first.op, report.unobserved) == ("aten::mul", [])


def test_a_dispatch_mode_sees_what_it_always_sees():
    pair = TwoTensor(*(torch.full((8, 8), 300).half() for _ in range(2)))

    def flops():
        with FlopCounterMode(display=False) as counter:
            pair @ pair
        return counter.get_total_flops()

    watched, report = halfwatch.run(flops)
    assert (watched, report.first.op) == (flops(), "aten::mm")
