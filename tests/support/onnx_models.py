"""Published ONNX files and inputs for them, from huggingface.co."""

import huggingface_hub
import numpy
import transformers
from onnx.reference.op_run import OpRun

MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def download(model):
    return huggingface_hub.hf_hub_download(*model)


def tokens(texts):
    """For MiniLM, as one padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return dict(tokenizer(list(texts), padding=True, return_tensors="np"))


def phonemes(text):
    """For piper, with no noise. Its ids 14 to 38 are the letters but g, and 0 comes between."""
    letters = "abcdefhijklmnopqrstuvwxyz"
    ids = [14 + letters.index(c) if c in letters else 3 for c in text.lower()[:60]]
    ids = [1, 0, *(x for one in ids for x in (one, 0)), 2]
    scales = numpy.array([0, 1, 0], "f4")
    return dict(input=numpy.array([ids]), input_lengths=numpy.array([len(ids)]), scales=scales)


def _rms_norm(x, scale, epsilon):
    return x / numpy.sqrt((x * x).mean(-1, keepdims=True) + x.dtype.type(epsilon)) * scale


class SimplifiedLayerNormalization(OpRun):
    """onnx.reference lacks these two. They compute in their operands' dtype, which is harshest."""

    def _run(self, x, scale, epsilon=1e-5, **_):
        return (_rms_norm(x, scale, epsilon),)


class SkipSimplifiedLayerNormalization(OpRun):
    op_domain = "com.microsoft"

    def _run(self, x, skip, scale, epsilon=1e-12):
        y = _rms_norm(x + skip, scale, epsilon)
        return y, y[..., :1], y[..., :1], x + skip


FUSED_NORMS = [SimplifiedLayerNormalization, SkipSimplifiedLayerNormalization]
