"""repair for eager modules. `make repairs` has the pretrained ones."""

import copy
import io
import sys

import pytest
import torch
import transformers
from torch import nn

import halfwatch
import repair_models as models
from commands import execute
from models import Stack
from repair_models import CASES, Function, noise, rows


def built(cls, *args):
    torch.manual_seed(0)
    return cls(*args).eval()


def error(fixed, model, x):
    got, want = fixed(x.half() if x.is_floating_point() else x), model(x)
    got, want = (y["top"] if isinstance(y, dict) else y for y in (got, want))
    assert got.dtype == torch.float16
    return (torch.dist(got.float(), want) / want.norm()).item()


def wide(plan):
    return [one.path for one in plan.submodules if one.wide]


def patched(plan, model):
    names = {}
    exec(plan.to_python(), names)
    return names["patch"](copy.deepcopy(model))


WIDE = {
    "norm": ["layers.0.norm"],
    "residual": ["hot", "norm"],
    "own_casts": [],
    "gelu": [],
    "mixed_dtypes": [],
    "no_half_kernel": ["", "proj"],
    "large_weight": ["norm"],
}


@pytest.mark.parametrize("name", CASES)
def test_the_module_and_its_patch_are_right_on_an_input_that_they_have_not_seen(name):
    cls, (*calls, (unseen,)) = CASES[name]
    model = built(cls)
    before = copy.deepcopy(model.state_dict())
    fixed, plan = halfwatch.repair(model, calls)
    assert type(fixed) is cls and error(fixed, model, unseen) < 0.01
    assert wide(plan) == WIDE.get(name, [""]), plan
    assert error(patched(plan, model), model, unseen) == error(fixed, model, unseen)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for key, weight in fixed.state_dict().items():
        kept = key.rpartition(".")[0] in wide(plan) or not weight.is_floating_point()
        torch.testing.assert_close(
            weight, before[key] if kept else before[key].half(), rtol=0, atol=0
        )


def test_an_outlier_of_one_layer_is_allowed_for_in_the_others():
    model, late, (early,) = built(models.Outliers), models.with_feature(2), models.with_feature(1)
    fixed, plan = halfwatch.repair(model, [late])
    assert "*.down in fp32 (2 of 2 modules)" in str(plan) and plan.narrow_weights == 0.5
    assert error(fixed, model, early) < 0.01
    assert wide(halfwatch.repair(model, [late], margin_bits=0)[1]) == ["blocks.1.down"]


def test_tied_weights_stay_tied_and_positions_hold_beyond_the_inputs():
    model, ids = built(models.Tied), torch.arange(16)
    fixed, _ = halfwatch.repair(model, [(ids,)])
    assert fixed.embed.weight is fixed.head.weight and error(fixed, model, ids) < 0.01
    model = nn.Sequential(nn.Linear(8, 8), models.Rotary())
    fixed, plan = halfwatch.repair(model, rows(1)[:1])
    assert wide(plan) == ["1"] and error(fixed, model, noise(5000, 8)) < 0.01


@pytest.mark.parametrize("lowest", [models.LOWEST, -1e9])
def test_a_mask_outweighs_wide_scores(lowest):
    model, x, some = (
        built(models.Attention, lowest),
        noise(4, 8, scale=600),
        torch.tensor([1, 0, 0, 1]),
    )
    fixed, _ = halfwatch.repair(model, [{"x": x, "keep": torch.ones(4).long()}])
    assert torch.dist(fixed(x.half(), some).float(), model(x, some)) < 0.01


def test_what_the_model_returns_in_fp32_stays_in_fp32():
    child = Function(lambda x: x.float().pow(2) * torch.arange(8).cos())
    model = Function(lambda child, x: child(x).abs().sum(), child)
    loud = noise(4, 8, scale=1000)
    for given in (noise(4, 8), loud):
        fixed, _ = halfwatch.repair(model, [(given,)])
        torch.testing.assert_close(fixed(loud.half()), model(loud), rtol=0.01, atol=0)


def test_positions_in_a_childs_dtype_and_an_epsilon_hold_beyond_the_inputs():
    def wave(f, x):
        return f(x) * torch.arange(len(x), dtype=f.weight.dtype).sin()[:, None]

    model = Function(wave, nn.Linear(8, 8))
    assert error(halfwatch.repair(model, rows(1)[:1])[0], model, noise(5000, 8)) < 0.01
    model, x = Function(nn.functional.normalize), noise(3, 8)
    assert (
        error(halfwatch.repair(model, [(x,)])[0], model, x * torch.tensor([[1], [0], [1]])) < 0.01
    )


def test_an_array_is_an_output():
    model, x = Function(lambda x: (x + 4096 - 4096).numpy()), noise(4, 8)
    assert abs(halfwatch.repair(model, [(x,)])[0](x.half()) - x.numpy()).max() < 0.01


def test_a_fused_layer_whose_parent_reads_its_weights():
    model = built(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    for scale, share in ((1, 1), (2000, 0.4)):
        x = noise(2, 5, 8, scale=scale)
        fixed, plan = halfwatch.repair(model, [(x,)])
        assert plan.narrow_weights >= share and not plan.warnings, plan
        with torch.no_grad():
            assert error(fixed, model, x) < 0.01


def test_what_no_input_reaches_stays_wide_and_works():
    model = Function(lambda used, _, x: used(x), nn.Linear(8, 8), built(Stack))
    fixed, plan = halfwatch.repair(model, rows(1))
    assert "the first is layers.1" in plan.warnings[0] and "layers.0" not in wide(plan)
    assert error(fixed.layers[1], model.layers[1], noise(3, 8, scale=400)) < 0.01


def test_generate_with_its_cache():
    sizes = dict(vocab_size=64, d_model=32, d_ff=64, d_kv=8, num_heads=4, num_layers=2)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, tie_word_embeddings=False)
    model = built(transformers.T5ForConditionalGeneration, config)
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense.wo.weight.data *= 5e4
    ids = torch.arange(2, 18).view(2, 8)
    call = {"input_ids": ids, "decoder_input_ids": ids[:, :3]}
    fixed, plan = halfwatch.repair(model, [call])
    assert len(wide(plan)) == 2 and not halfwatch.forecast(lambda: model(**call), model=model).ok
    options = dict(
        max_new_tokens=6, min_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    got, want = (one.generate(ids.flip(1), **options) for one in (fixed, model))
    assert torch.equal(got.sequences, want.sequences) and got.past_key_values is not None
    assert torch.dist(got.logits[-1], want.logits[-1]) < 0.01 * want.logits[-1].norm()


def test_it_compiles_whole_and_can_be_pickled():
    model, (x,) = built(models.Residual), rows(10)[0]
    fixed, file = halfwatch.repair(model, [(x,)])[0], io.BytesIO()
    assert error(torch.compile(fixed, fullgraph=True, backend="aot_eager"), model, x) < 0.01
    torch.save(fixed, file)
    assert error(torch.load(io.BytesIO(file.getvalue()), weights_only=False), model, x) < 0.01


def test_the_patch_needs_only_torch_and_module_names_stay_text(tmp_path):
    name = 'é\'"""\\\nraise SystemExit(7) # {x}\u2028'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(8, 8))
    model.add_module("norm", nn.LayerNorm(8))
    model[0].weight.data *= 3e4
    _, plan = halfwatch.repair(model, rows(10))
    source = halfwatch.Plan.from_json(plan.to_json()).to_python()
    assert source == plan.to_python() and "    # linear reaches" in source and source.isascii()
    (tmp_path / "fix.py").write_text(source)
    torch.save(model, tmp_path / "model.pt")
    script = (
        "import sys; sys.modules['halfwatch'] = None; import torch, fix;"
        "model = torch.load('model.pt', weights_only=False); fix.patch(model);"
        "assert model(torch.ones(8).half() * 10).isfinite().all()"
    )
    assert execute(tmp_path, sys.executable, "-c", script)[0] == 0


def test_a_patch_leaves_another_model_as_it_was():
    model = built(models.Residual)
    fixed, plan = halfwatch.repair(model, rows(10))
    with pytest.raises(ValueError, match="load it in fp32"):
        patched(plan, fixed)
    with pytest.raises(AttributeError, match="hot"):
        patched(plan, built(Stack))
    with pytest.raises(halfwatch.Error, match="eager model"):
        halfwatch.Plan().to_python()


@pytest.mark.parametrize(
    ("model", "scale", "options", "cause"),
    [
        (Function(lambda x: x * x), 300, {}, "the result reaches .* does not fit fp16"),
        (Function(lambda x: x * x), 1e-5, {}, "the result reaches .*e-.* does not fit fp16"),
        (Function(lambda x: x / 100), 1e5, {}, "an input reaches"),
        (Function(torch.log), 1, {}, "itself returns NaN for input 1"),
        (nn.Dropout(), 1, {}, "does not repeat itself"),
        (nn.ReLU(), 1, {"tolerance": 1e-6}, "with every module in fp32"),
        (nn.ReLU(), 1, {"margin_bits": -1}, "margin_bits must be"),
        (nn.Linear(4, 4), 1, {}, "the fp32 model threw on input 1"),
        (nn.Linear(8, 8).half(), 1, {}, "fp32 original"),
        (Function(lambda x: None), 1, {}, "returns no tensor"),
    ],
)
def test_what_cannot_be_repaired_is_refused_with_the_cause(model, scale, options, cause):
    with pytest.raises(halfwatch.Error, match=cause):
        halfwatch.repair(model, rows(scale), **options)
