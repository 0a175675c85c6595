"""The node tests that the onnx package ships. As a script, counts their outcomes."""

import collections
import contextlib
import dataclasses
import functools
import tempfile
import warnings
from pathlib import Path

import numpy
import onnx.backend.test.case.node
import onnxruntime
from onnx.reference import ReferenceEvaluator

import halfwatch
import onnx
from halfwatch._onnx import tensors

# Their expected values are one draw of NumPy's generator.
RANDOM = {"Bernoulli", "RandomUniformLike"}
GOOD = (
    "passed",
    "only the shape and dtype checked",
    "as onnx.reference, which fails it too",
    "as this old ONNX Runtime, which fails it too",
)
# The last for Python 3.10.
OLD_RUNTIME = onnxruntime.__version__.startswith("1.23.")


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return onnx.backend.test.case.node.collect_testcases()


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [plain(item) for item in value] if isinstance(value, list) else value


def assert_same(got, want, case, values):
    if want is None or isinstance(want, list):
        assert type(got) is type(want)
        for pair in zip(got or (), want or (), strict=True):
            assert_same(*pair, case, values)
        return
    got, want = numpy.asarray(got), numpy.asarray(want)
    assert got.shape == want.shape
    if want.dtype.kind in "OUS":
        assert got.tolist() == want.tolist()
        return
    assert got.dtype == want.dtype
    if values and want.dtype.kind in "biu":
        numpy.testing.assert_array_equal(got, want)
    elif values:
        # ONNX's own runner allows bf16 two steps.
        rtol = max(case.rtol, 2**-6 if want.dtype.name == "bfloat16" else 0)
        wide = numpy.complex128 if want.dtype.kind == "c" else numpy.float64
        numpy.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol, case.atol)


def check(case, run, values=True):
    for inputs, expected in case.data_sets:
        for got, want in zip(run(list(map(plain, inputs))), expected, strict=True):
            assert_same(got, plain(want), case, values)


def outcome(case, folder):
    """One of GOOD, "refused" or "wrong", and why."""
    onnx.save(case.model, path := folder / "case.onnx")
    values = not RANDOM & {node.op_type for node in case.model.graph.node}
    values &= "training_dropout" not in case.name or "zero_ratio" in case.name

    def own(inputs):
        model = halfwatch.load_onnx(path)
        outputs, _ = halfwatch.run(lambda: model(*inputs), model)
        return tensors.to_numpy(list(outputs) if isinstance(outputs, tuple) else [outputs])

    def gives_the_same(session):
        names = [x.name for x in case.model.graph.input]
        sets = [(x, session.run(None, dict(zip(names, x, strict=True)))) for x, _ in case.data_sets]
        with contextlib.suppress(AssertionError):
            check(dataclasses.replace(case, data_sets=sets), own)
            return True
        return False

    try:
        check(case, own, values)
    except halfwatch.Error as error:
        return "refused", str(error)
    except AssertionError as error:
        # An op's test may want more digits than the function that defines the op can give.
        if "_expanded" in case.name and gives_the_same(ReferenceEvaluator(case.model)):
            return GOOD[2], ""
        if OLD_RUNTIME and gives_the_same(onnxruntime.InferenceSession(path)):
            return GOOD[3], ""
        return "wrong", " ".join(str(error).split())
    return GOOD[not values], ""


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        totals = collections.Counter(outcome(case, Path(folder))[0] for case in cases())
    for result, count in totals.most_common():
        print(f"{count} of {len(cases())}: {result}")
