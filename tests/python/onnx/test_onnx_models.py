"""Real models, from their ONNX files alone. Downloads them from huggingface.co."""

import numpy
import onnx.reference
import pytest
import torch
import transformers
from onnxruntime.transformers import optimizer

import halfwatch
import onnx
import onnx_models
from onnx_graphs import converted, distance, loaded, under_runtime
from sentences import OTHERS, SAMPLES


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small").encoder

    def forward(self, ids):
        return self.encoder(input_ids=ids).last_hidden_state


@pytest.fixture(scope="module")
def t5(missing, tmp_path_factory):
    try:
        model, tokenizer = (
            Encoder(),
            transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        )
    except OSError as error:
        missing(f"t5-small cannot be downloaded: {error}")
    ids = [tokenizer(text, return_tensors="pt").input_ids for text in (*SAMPLES, *OTHERS[:6])]
    path, axes = tmp_path_factory.mktemp("t5") / "t5.onnx", {"ids": {1: "tokens"}}
    torch.onnx.export(model, (ids[0],), path, dynamo=False, input_names=["ids"], dynamic_axes=axes)
    return onnx.load(path), ids


@pytest.mark.parametrize("fused", [False, True])
def test_t5_is_diagnosed_foreseen_and_repaired(tmp_path, t5, fused):
    proto, ids = t5
    place = "onnx::Pow", "/encoder/block.0/layer.0/layer_norm/Pow"
    if fused:
        copy = onnx.load_from_string(proto.SerializeToString())
        fusing = optimizer.optimize_by_fusion(copy, "t5", num_heads=8, hidden_size=512)
        fusing.topological_sort()
        fusing.model.opset_import.add(domain="com.microsoft", version=1)
        proto, place = fusing.model, ("onnx::SkipSimplifiedLayerNormalization", "SkipLayerNorm_1")
    narrow, wide = loaded(tmp_path, converted(proto)), loaded(tmp_path, proto)
    assert halfwatch.run(lambda: wide(ids[0]), wide)[1].ok
    for report in (
        halfwatch.run(lambda: narrow(ids[0]), narrow)[1],
        halfwatch.forecast(lambda: wide(ids[0]), model=wide),
    ):
        assert (report.first.op, report.first.scope) == place
    fixed, plan = halfwatch.repair(wide, [(one,) for one in ids[:2]])
    fixed.save(tmp_path / "fixed.onnx")
    evaluator = onnx.reference.ReferenceEvaluator(
        onnx.load(tmp_path / "fixed.onnx"), new_ops=onnx_models.FUSED_NORMS
    )
    with numpy.errstate(all="ignore"):
        for one in ids[2:]:
            assert distance(evaluator.run(None, {"ids": one.numpy()})[0], wide(one)) < 0.01
    assert plan.narrow_weights > 0.99


@pytest.mark.parametrize(
    ("model", "prepare"),
    [
        (onnx_models.MINILM, lambda text: onnx_models.tokens([text, "Yes"])),
        (onnx_models.PIPER, onnx_models.phonemes),
    ],
    ids=["MiniLM", "piper"],
)
def test_a_published_file_gives_onnx_runtimes_result_a_verdict_and_a_repair(
    missing, model, prepare
):
    try:
        path, (given, other) = onnx_models.download(model), map(prepare, OTHERS[2:4])
    except OSError as error:
        missing(f"{model[0]} cannot be downloaded: {error}")
    wide, (want,) = halfwatch.load_onnx(path), under_runtime(onnx.load(path), **other)
    assert distance(wide(**other), want) < 1e-3
    assert halfwatch.forecast(lambda: wide(**given), model=wide).ok
    fixed, plan = halfwatch.repair(wide, [given])
    assert plan.narrow_matmuls > 0.8 and distance(fixed(**other), want) < 0.02
