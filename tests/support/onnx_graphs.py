"""Small ONNX models from text, and the runtimes to hold them against."""

import sys

import numpy
import onnx.parser
import onnx.reference
import onnxruntime
import pytest
from onnxruntime.transformers.onnx_model import OnnxModel

import halfwatch
import halfwatch._cli.commands
import onnx


def model(text, opset=21, named=True, **weights):
    """Each node is named after its first output, with "n_" before it."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(numpy.asarray(array), name) for name, array in weights.items()
    )
    for node in nodes(proto.graph) if named else ():
        node.name = node.name or f"n_{node.output[0]}"
    return proto


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def loaded(folder, proto, **options):
    onnx.save(proto, folder / "model.onnx")
    return halfwatch.load_onnx(folder / "model.onnx", **options)


def noise(*shape, scale=1.0, seed=0, dtype="f4"):
    return (numpy.random.default_rng(seed).normal(size=shape) * scale).astype(dtype)


def under_reference(proto, **feeds):
    with numpy.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(proto).run(None, feeds)


def under_runtime(proto, **feeds):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)


def converted(proto, **options):
    """By ONNX Runtime's converter."""
    converter = OnnxModel(onnx.load_from_string(proto.SerializeToString()))
    converter.convert_float_to_float16(use_symbolic_shape_infer=False, **options)
    converter.topological_sort()
    return converter.model


def distance(got, want):
    got, want = numpy.asarray(got, "f8"), numpy.asarray(want, "f8")
    assert got.shape == want.shape
    return numpy.linalg.norm(got - want) / numpy.linalg.norm(want)


def command(monkeypatch, capfd, folder, line):
    """The command that pip installs, in this process, since importing torch takes a while."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["halfwatch", *line.split()])
    with pytest.raises(SystemExit) as end:
        halfwatch._cli.commands.command()
    return end.value.code, *capfd.readouterr()


NORM = """
norm (float[N, 8] x) => (float[N, 8] y) <float two = {2}, float eps = {1e-6}> {
  h = MatMul(x, w)
  squares = Pow(h, two)
  axes = Constant<value = int64[1] {-1}>()
  mean = ReduceMean(squares, axes)
  guarded = Add(mean, eps)
  root = Sqrt(guarded)
  unit = Div(h, root)
  y = MatMul(unit, v)
}
"""


def norm(**options):
    """Its squares overflow on LOUD."""
    return model(NORM, w=noise(8, 8), v=noise(8, 8, seed=1), **options)


LOUD, OTHER, QUIET = noise(5, 8, scale=200), noise(9, 8, scale=300, seed=2), noise(5, 8)
