"""The node tests that the onnx package ships. As a script, prints the share that pass."""

import collections
import functools
import tempfile
import warnings
from pathlib import Path

import numpy
import onnx
import onnx.backend.test.case.node
import torch

import halfwatch
from halfwatch._onnx import tensors

# Their expected values are one draw of NumPy's generator.
RANDOM = {"Bernoulli", "RandomUniformLike"}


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


def outcome(case, folder):
    """ "passed", "refused" or "wrong", and why."""
    onnx.save(case.model, path := folder / "case.onnx")
    values = not RANDOM & {node.op_type for node in case.model.graph.node}
    values &= "training_dropout" not in case.name or "zero_ratio" in case.name
    try:
        model = halfwatch.load_onnx(path)
        for inputs, expected in case.data_sets:
            outputs, _ = halfwatch.run(lambda: model(*map(plain, inputs)), model)  # noqa: B023
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            for got, want in zip(outputs, expected, strict=True):
                assert_same(tensors.to_numpy(got), plain(want), case, values)
    except halfwatch.Error as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""


if __name__ == "__main__":
    torch.set_num_threads(1)
    totals = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases():
            try:
                result, why = outcome(case, Path(folder))
            except Exception as e:
                result, why = "crash", repr(e)
            totals[result] += 1
            if why or result != "passed":
                print(f"{result} {case.name}: {why[-220:]}")
    print(dict(totals))
