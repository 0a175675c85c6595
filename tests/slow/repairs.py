"""Repairs pretrained T5 encoders from two sentences, and scores what is written on twenty others.

    python repairs.py <folder> <the program from examples/shipped.cpp>

Prints the tables of docs/limits.md, and fails if a result is more than 0.5% from fp32 in fp16,
or 1% in bf16.
"""

import json
import logging
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy
import onnx.reference
import torch
import transformers
from onnxruntime.transformers import float16
from onnxruntime.transformers.onnx_model import OnnxModel

import halfwatch
import onnx
import torchscript
from sentences import OTHERS, SAMPLES

TARGET = 0.005


class Encoder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.encoder = transformers.T5EncoderModel.from_pretrained(name).encoder
        self.eval().requires_grad_(False)

    def forward(self, ids):
        return self.encoder(input_ids=ids).last_hidden_state


class Case:
    def __init__(self, name, folder):
        self.name = name.partition("/")[2]
        self.folder = folder / self.name
        self.folder.mkdir(parents=True, exist_ok=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.samples, self.others = (
            [tokenizer(text, return_tensors="pt").input_ids for text in texts]
            for texts in (SAMPLES, OTHERS)
        )
        self.files = [self.folder / f"ids{i}.pt" for i in range(len(self.samples))]
        for ids, file in zip(self.samples, self.files, strict=True):
            torch.save(ids, file)
        self.model = Encoder(name)
        self.truths = [self.model(ids) for ids in self.others]
        tokens = torch.export.Dim("tokens", max=2048)
        self.program = torch.export.export(
            self.model, (self.samples[0],), dynamic_shapes=({1: tokens},)
        )
        torch.export.save(self.program, self.folder / "model.pt2")

    def error(self, outputs):
        """Of the sentence that is furthest off."""
        errors = [
            torch.dist(torch.as_tensor(output).float(), truth) / truth.norm()
            for output, truth in zip(outputs, self.truths, strict=True)
        ]
        return torch.stack(errors).max().item()

    def repair(self, model, output):
        plan = self.folder / "plan.json"
        command = ["halfwatch", "repair", self.folder / model, "-o", self.folder / output]
        start = time.perf_counter()
        run([*command, "--json", plan, *self.files])
        return json.loads(plan.read_text()), time.perf_counter() - start


def run(command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def percent(share):
    return f"{100 * share:.3g}%" if numpy.isfinite(share) else "NaN"


def under_reference(case, model):
    evaluator = onnx.reference.ReferenceEvaluator(model)
    with numpy.errstate(all="ignore"):
        return case.error([evaluator.run(None, {"ids": ids.numpy()})[0] for ids in case.others])


def kept_in_fp32(model):
    """The nodes other than casts whose result is fp32, and the share of the weights in fp16."""
    wide, narrow = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    model.graph.ClearField("value_info")  # the converter leaves it wrong for wide weights
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    nodes = [node for node in graph.node if node.op_type not in ("Cast", "Constant")]
    sizes = {wide: 0, narrow: 0}
    for weight in graph.initializer:
        if weight.data_type in sizes:
            sizes[weight.data_type] += numpy.prod(weight.dims)
    count = sum(types.get(node.output[0]) == wide for node in nodes)
    return count, sizes[narrow] / sum(sizes.values())


def formats(case, shipped):
    """Returns the error and the share of narrow weights of each."""
    results = []

    def add(what, plan, error):
        results.append((error, plan["narrow_weights"]))
        row(what, percent(error), percent(plan["narrow_weights"]), percent(plan["narrow_matmuls"]))

    row(case.name, "Error", "Weights in fp16", "Matmul work in fp16")
    traced = torchscript.trace(case.model, case.samples[0], check_trace=False)
    torchscript.save(traced, case.folder / "model.pt")
    plan, _ = case.repair("model.pt", "fixed.pt")
    torch.save(case.others, case.folder / "inputs.pt")
    run([shipped, *(case.folder / name for name in ("fixed.pt", "inputs.pt", "outputs.pt"))])
    add(
        "TorchScript, from C++",
        plan,
        case.error(torch.load(case.folder / "outputs.pt", weights_only=False)),
    )

    plan, _ = case.repair("model.pt2", "fixed.pt2")
    package = torch._inductor.aoti_compile_and_package(
        torch.export.load(case.folder / "fixed.pt2"), package_path=str(case.folder / "package.pt2")
    )
    compiled = torch._inductor.aoti_load_package(package)
    add("AOTInductor package", plan, case.error([compiled(ids) for ids in case.others]))
    return results


def in_bf16(case):
    try:
        fixed, plan = halfwatch.repair(
            case.program, [(ids,) for ids in case.samples], torch.bfloat16
        )
    except halfwatch.Error as refusal:
        row(case.name, f"refused: {refusal}")
        return 0
    error = case.error(map(fixed.module(), case.others))
    shares = percent(plan.narrow_weights), percent(plan.narrow_matmuls)
    row(case.name, percent(plan.error), percent(error), *shares)
    return error


def conversions(case):
    """Returns the error and the share of narrow weights of each, by its name."""
    results = {}

    def add(what, model, seconds=None):
        count, share = kept_in_fp32(model)
        results[what] = under_reference(case, model), share
        took = f"{seconds:.1f} s" if seconds else ""
        row(case.name, what, percent(results[what][0]), count, percent(share), took)

    def converted(**options):
        model = OnnxModel(onnx.load(path))
        model.convert_float_to_float16(use_symbolic_shape_infer=False, **options)
        model.topological_sort()
        return model.model

    path = case.folder / "model.onnx"
    torch.onnx.export(case.program, dynamo=True, verbose=False).save(path)
    start = time.perf_counter()
    halfwatch.repair(case.program, [(ids,) for ids in case.samples])
    seconds = time.perf_counter() - start
    _, with_export = case.repair("model.pt2", "fixed.onnx")
    onnx.checker.check_model(case.folder / "fixed.onnx", full_check=True)
    add("repair", onnx.load(case.folder / "fixed.onnx"), seconds)

    start = time.perf_counter()
    report = halfwatch.forecast(
        lambda: [case.model(ids) for ids in case.samples], model=case.model, narrow_casts=True
    )
    names = halfwatch.node_block_list(report, path)
    seconds = time.perf_counter() - start
    add("block list", converted(node_block_list=names), seconds)
    add("no list", converted())
    bare = OnnxModel(float16.convert_float_to_float16(onnx.load(path), node_block_list=names))
    bare.topological_sort()
    add("block list, bare function", bare.model)
    print(f"({case.name}: the command took {with_export:.0f} s for ONNX, export included)")
    return results


def main(folder, shipped):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    flan = Case("google/flan-t5-small", Path(folder))
    repaired = formats(flan, shipped)
    row("Model", "Way", "Error", "Nodes in fp32", "Weights in fp16", "Time to find")
    cases = flan, Case("google-t5/t5-small", Path(folder))
    for case in cases:
        results = conversions(case)
        repaired += [results["repair"], results["block list"]]
        assert not results["no list"][0] < 0.25, "the plain conversion is not broken"
    assert all(error <= TARGET and share >= 0.85 for error, share in repaired), repaired
    row("In bf16", "Error on the two", "On the twenty", "Weights in bf16", "Matmul work in bf16")
    assert max(map(in_bf16, cases)) <= 0.01


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
