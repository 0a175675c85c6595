"""Input files as users have them, and the gate's flags."""

import argparse
import collections
import io
import resource
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import halfwatch
import torchscript
from commands import COMMAND, MODULE, assert_refused, execute
from halfwatch._C import read_arrays


class Scale(torch.nn.Module):
    def forward(self, x, gain):
        return x[0] * gain


X, GAIN = torch.tensor([[1.0, 2, 3], [4, 5, 6]]), torch.tensor([10.0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    torchscript.script(Scale()).save(folder / "model.pt")
    torch.export.save(torch.export.export(Scale(), (X, GAIN)), folder / "model.pt2")
    torch.save(GAIN, folder / "gain.pt")
    return folder


@pytest.mark.parametrize("code", "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 g c8 c16".split())  # noqa: SIM905
def test_any_npy_holds_what_numpy_wrote(code, tmp_path):
    random, file = np.random.default_rng(0), tmp_path / "x.npy"
    for _ in range(40):
        dtype = np.dtype(code).newbyteorder(random.choice(["<", ">"]))
        values = random.uniform(0 if dtype.kind == "u" else -100, 100, random.integers(0, 4, 4))
        values = values[(0,) * random.integers(0, 5)] if values.size else values
        array = np.array(values, dtype, order=random.choice(["C", "F"]))
        with file.open("wb") as stream:
            np.lib.format.write_array(stream, array, version=(random.integers(1, 4), 0))
        read = read_arrays(file).numpy()
        wide = {"u2": "i8", "u4": "i8", "u8": "i8", "g": "f8"}.get(code, code)
        np.testing.assert_array_equal(read, array.astype(wide), strict=True)


def test_any_safetensors_file_holds_what_was_written(tmp_path):
    dtypes = "bool int8 int16 int32 int64 uint8 float8_e4m3fn half bfloat16 float double"
    dtypes += " float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
    random = np.random.default_rng(0)
    for _ in range(20):
        tensors = {
            f"\u00e9 {name}": (torch.rand(random.integers(0, 4, 3).tolist()) * 99).to(
                getattr(torch, name)
            )
            for name in dtypes.split()
        }
        safetensors.torch.save_file(tensors, tmp_path / "x", {"format": "pt"})
        torch.testing.assert_close(read_arrays(tmp_path / "x"), tensors, rtol=0, atol=0)


def test_safetensors_scales_are_read(tmp_path):
    scales = torch.tensor([0.5, 4]).to(torch.float8_e8m0fnu)
    data = safetensors.torch.save({"scales": scales.view(torch.uint8)})
    header = data[8:-2].replace(b'"U8"', b'"F8_E8M0"')
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + data[-2:])
    assert read_arrays(tmp_path / "x")["scales"].float().tolist() == [0.5, 4]


def with_metadata(mapping):
    mapping._metadata = collections.OrderedDict(a={"version": 1})
    return mapping


BY_NAME = {"gain": GAIN, "x": X}
WRITERS = {
    "x.npy": lambda file: np.save(file, np.asfortranarray(X)),
    "named.npz": lambda file: np.savez_compressed(file, **BY_NAME),
    "unnamed.npz": lambda file: np.savez(file, X, GAIN),
    "named.safetensors": lambda file: safetensors.torch.save_file(BY_NAME, file),
    "x.safetensors": lambda file: safetensors.torch.save_file({"any name": X}, file),
    "ordered.pt": lambda file: torch.save(collections.OrderedDict(BY_NAME), file),
    "state.pt": lambda file: torch.save(with_metadata(collections.OrderedDict(BY_NAME)), file),
}


@pytest.mark.parametrize(
    ("name", "program"),
    [*((name, "model.pt") for name in WRITERS), ("named.npz", "model.pt2"), ("x.npy", "model.pt2")],
)
def test_each_format_gives_the_same_run(name, program, folder):
    WRITERS[name](folder / name)
    command = (COMMAND, "run") if program == "model.pt" else MODULE
    inputs = [name, "gain.pt"] if name.startswith("x.") else [name]
    status, out, err = execute(folder, *command, program, *inputs, "--json", "-")
    assert status == 0, err
    stats = halfwatch.Report.from_json(out).ops[-1].outputs[0].stats
    assert (stats.min, stats.max) == (10, 30)


def written(write, *args, **keywords):
    stream = io.BytesIO()
    write(stream, *args, **keywords)
    return stream.getvalue()


def saved(value, **keywords):
    return written(lambda stream: torch.save(value, stream, **keywords))


def zipped(stream, name):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, "text")


NPY, NPZ, SAFE = written(np.save, X), written(np.savez, x=X), safetensors.torch.save(BY_NAME)
BAD_FILES = {
    "truncated, with 20 of 24 bytes": NPY[:-4],
    "several arrays": NPY + NPY,
    "no valid 'shape'": NPY.replace(b"(2, 3)", b"(2,-3)"),
    "larger than the limit": NPY.replace(b"(2, 3), }         ", b"(2, 3000000000), }"),
    "Python objects": written(np.save, np.array([None])),
    "holds text": written(np.save, np.array(["a"])),
    "named fields": written(np.save, np.zeros(1, [("a", "f4")])),
    "bfloat16": written(np.save, np.zeros(1, "V2")),
    "does not fit int64": written(np.save, np.array([2**63], "u8")),
    "truncated or damaged zip": NPZ[:-30],
    "array 'x': it is damaged: CRC": NPZ.replace(X.numpy().tobytes(), bytes(24)),
    "holds no tensor": written(np.savez),
    "it holds 'y', and the method's arguments are: x, gain": written(np.savez, x=X, y=X),
    "tensor 'x': the file is truncated": SAFE[:-1],
    "safetensors header is damaged": SAFE.replace(b'"shape"', b"'shape'"),
    "dtype F31": SAFE.replace(b"F32", b"F31"),
    "pickle_protocol=4": saved(X, pickle_protocol=4),
    "NumPy value": saved({"x": X.numpy()}),
    "argparse.Namespace": saved(argparse.Namespace(x=X)),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not torch's": written(zipped, "notes.txt"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_file_that_cannot_be_read_gets_its_cause(cause, folder, tmp_path):
    (tmp_path / "input").write_bytes(BAD_FILES[cause])
    assert_refused(execute(tmp_path, COMMAND, "run", folder / "model.pt", "input"), cause)


@pytest.mark.parametrize(
    ("item", "cause"), [("0", "tiny values"), ("[]", "tiny values"), ('{"a":0}', "enough memory")]
)
def test_a_json_file_of_tiny_values_under_a_memory_cap(item, cause, tmp_path):
    items = f"{item}," * (10**8 // (len(item) + 1))
    (tmp_path / "r.json").write_text(f'{{"format":"halfwatch.report","ops":[{items}0]}}')
    cap = (2**30, 2**30)
    done = subprocess.run(
        [COMMAND, "show", tmp_path / "r.json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, cap),
        capture_output=True,
        text=True,
    )
    assert_refused((done.returncode, done.stdout, done.stderr), cause)


@pytest.mark.parametrize(
    ("command", "model"), [((COMMAND, "run"), "model.pt"), (MODULE, "model.pt2")]
)
def test_a_baseline_and_the_gates_flags(command, model, folder, tmp_path):
    def run(gain, *flags):
        torch.save((X, GAIN * gain), tmp_path / "in.pt")
        status, out, err = execute(tmp_path, *command, folder / model, "in.pt", *flags)
        return status, out + err

    half = ("--dtype", "fp16", "--baseline", "good.json")
    assert run(1, "--dtype", "fp16", "--json", "good.json", "--require-dtype", "fp16")[0] == 0
    status, text = run(8, *half)
    assert (status, "aten::mul: fp16 headroom fell from 11.1 bits to 8.1" in text) == (1, True)
    assert run(8, *half, "--baseline-bits", "3")[0] == 0
    assert run(1, "--dtype", "fp16", "--min-headroom-bits", "12")[0] == 1
    assert run(1, *half, "--json", "good.json")[0] == 2
    status, text = run(1, "--baseline", "good.json")
    assert (status, "share no site" in text) == (2, True)


def test_the_gate_from_python():
    def run(gain, **options):
        return halfwatch.run(lambda: X.half() * gain, **options)[1]

    (lost,) = halfwatch.regressions(run(1), run(4))
    assert (lost.op, lost.finding, lost.baseline_headroom - lost.headroom) == (
        "aten::mul",
        None,
        pytest.approx(2),
    )
    assert halfwatch.regressions(run(1), run(4), bits=2) == []
    assert run(1, require_dtype=torch.float16).ok
    assert not run(1, require_dtype="bf16").ok
