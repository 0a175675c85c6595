"""Repairs ONNX files from two inputs, beside the converter and AutoCast, and scores twenty others.

    python onnx_files.py <folder> [<a python with ModelOpt>]

Prints the table of docs/limits.md, and fails if an encoder's repair is more than 1% from fp32.
"""

import json
import logging
import sys
import time
import warnings
from pathlib import Path

import numpy
import onnx.reference
import torch
import transformers
from onnxruntime.transformers import optimizer

import halfwatch
import onnx
import onnx_models
from onnx_graphs import converted, distance, under_runtime
from repairs import Case, percent, row, run
from sentences import OTHERS, SAMPLES

AUTOCAST = """
import sys, time, onnx
from modelopt.onnx.autocast import convert_to_mixed_precision
start = time.perf_counter()
model = convert_to_mixed_precision(
    sys.argv[1], calibration_data=sys.argv[2], providers=["cpu"], keep_io_types=True
)
seconds = time.perf_counter() - start
onnx.save(model, sys.argv[3])
print(seconds)
"""


def share_of_narrow_weights(proto):
    sizes = {onnx.TensorProto.FLOAT: 0, onnx.TensorProto.FLOAT16: 0}
    for weight in proto.graph.initializer:
        if weight.data_type in sizes:
            sizes[weight.data_type] += numpy.prod(weight.dims)
    return sizes[onnx.TensorProto.FLOAT16] / sum(sizes.values())


class File:
    def __init__(self, name, path, prepare, folder, by_reference=True):
        """onnx.reference lacks fused ops, and takes too long over convolutions."""
        self.name, self.path, self.by_reference = name, path, by_reference
        self.folder = folder / "files" / name.replace(" ", "")
        (self.folder / "inputs").mkdir(parents=True, exist_ok=True)
        self.proto, self.others = onnx.load(path), list(map(prepare, OTHERS))
        self.files = [self.folder / f"inputs/{i}.npz" for i in range(len(SAMPLES))]
        for file, text in zip(self.files, SAMPLES, strict=True):
            numpy.savez(file, **prepare(text))
        self.truths = [under_runtime(self.proto, **feeds)[0] for feeds in self.others]

    def outputs(self, proto):
        if not self.by_reference:
            onnx.save(proto, self.folder / "scored.onnx")
            model = halfwatch.load_onnx(self.folder / "scored.onnx")
            return [model(**feeds) for feeds in self.others]
        evaluator = onnx.reference.ReferenceEvaluator(proto)
        with numpy.errstate(all="ignore"):
            return [evaluator.run(None, feeds)[0] for feeds in self.others]

    def score(self, way, proto, seconds=None):
        """Returns the largest error."""
        pairs = list(zip(self.outputs(proto), self.truths, strict=True))
        errors = [distance(got, want) for got, want in pairs if got.shape == want.shape]
        error = percent(numpy.max(errors))
        error += f"; {len(pairs) - len(errors)} of another length" * (len(errors) < len(pairs))
        took = f"{seconds:.0f} s" if seconds else ""
        row(self.name, way, error, percent(share_of_narrow_weights(proto)), took)
        return numpy.max(errors) if len(errors) == len(pairs) else numpy.inf

    def compare(self, modelopt):
        """Returns the error of the repair."""
        fixed, plan = self.folder / "fixed.onnx", self.folder / "plan.json"
        start = time.perf_counter()
        run(["halfwatch", "repair", self.path, "-o", fixed, "--json", plan, *self.files])
        error = self.score("`repair`", onnx.load(fixed), time.perf_counter() - start)
        names = json.loads(plan.read_text())["block_list"]
        self.score(
            "The converter, with its block list", converted(self.proto, node_block_list=names)
        )
        self.score("The converter alone", converted(self.proto))
        if not modelopt:
            print("SKIPPED: AutoCast; give MODELOPT=<a python that has it>")
            return error
        output = self.folder / "autocast.onnx"
        try:
            out = run([modelopt, "-c", AUTOCAST, self.path, self.folder / "inputs", output])
            self.score("AutoCast", onnx.load(output), float(out.split()[-1]))
        except (SystemExit, halfwatch.Error) as failure:
            row(self.name, "AutoCast", "fails: " + str(failure).strip().splitlines()[-1][:200])
        return error


def t5_files(name, folder, fused):
    tokenizer, case = transformers.AutoTokenizer.from_pretrained(name), Case(name, folder)
    path = case.folder / "model.onnx"
    torch.onnx.export(case.program, dynamo=True, verbose=False).save(path)

    def prepare(text):
        return {"ids": tokenizer(text, return_tensors="np").input_ids}

    yield File(case.name, path, prepare, folder)
    if fused:
        fusing = optimizer.optimize_by_fusion(onnx.load(path), "t5", num_heads=8, hidden_size=512)
        fusing.save_model_to_file(str(case.folder / "fused.onnx"))
        yield File(f"{case.name}, fused", case.folder / "fused.onnx", prepare, folder, False)


def main(folder, modelopt=None):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    folder, download = Path(folder), onnx_models.download
    row("File", "Way", "Error", "Weights in fp16", "Time")
    encoders = [
        *t5_files("google-t5/t5-small", folder, fused=True),
        *t5_files("google/flan-t5-small", folder, fused=False),
        File("MiniLM", download(onnx_models.MINILM), lambda x: onnx_models.tokens([x]), folder),
    ]
    errors = [file.compare(modelopt) for file in encoders]
    speech = File("piper", download(onnx_models.PIPER), onnx_models.phonemes, folder, False)
    assert numpy.isfinite(speech.compare(modelopt))
    assert max(errors) <= 0.01, errors


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
