"""The commands on ONNX files."""

import functools
import json
import os
import pty
import subprocess
import sys

import numpy
import pytest
import torch

import halfwatch
import onnx
import onnx_graphs
from commands import MODULE, assert_refused, execute
from onnx_graphs import LOUD, OTHER, QUIET, converted, distance, model, norm, under_reference


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    onnx.save(norm(), tmp_path / "model.onnx")
    onnx.save(converted(norm()), tmp_path / "half.onnx")
    numpy.savez(tmp_path / "loud.npz", x=LOUD)
    numpy.save(tmp_path / "quiet.npy", QUIET)
    numpy.savez(tmp_path / "ids.npz", ids=LOUD)
    numpy.savez(tmp_path / "double.npz", LOUD.astype("f8"))
    return functools.partial(onnx_graphs.command, monkeypatch, capfd, tmp_path)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("run half.onnx -i loud.npz", 1),
        ("run half.onnx quiet.npy loud.npz", 1),
        ("run half.onnx -i 3x8:fp32:300", 1),
        ("run model.onnx -i loud.npz --dtype fp16", 1),
        ("forecast model.onnx -i loud.npz", 1),
        ("compare half.onnx -i loud.npz", 1),
        ("run model.onnx -i loud.npz", 0),
        ("run half.onnx -i 3x8", 0),
        ("run half.onnx -i quiet.npy --accumulate fp16", 0),
        ("forecast model.onnx -i loud.npz --dtype bf16", 0),
    ],
)
def test_the_verdict_is_the_exit_status_and_is_saved(command, tmp_path, line, status):
    code, _, err = command(f"{line} --json r.json --html r.html")
    assert code == status, err
    report = halfwatch.Report.load(tmp_path / "r.json")
    assert report.ok or (report.first.scope == "n_squares" and "onnx::Pow" in err)
    assert "n_squares" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run model.onnx", "input 'x' is missing; the graph takes (x: fp32[N, 8])"),
        ("run model.onnx -i ids.npz", "ids.npz: there is no input 'ids'; the graph takes"),
        ("forecast model.onnx -i double.npz", "input 'x' is fp64[5, 8]"),
        ("run model.onnx -i 3x9", "input 'x' is fp32[3, 9]"),
        ("run model.onnx -i absent.npz", "absent.npz"),
        ("run absent.onnx", "no such file"),
        ("run model.onnx -i loud.npz --accumulate int8", "invalid choice"),
        ("repair model.onnx -o a.pt2 loud.npz", "written as .onnx"),
        ("repair model.onnx -o model.onnx loud.npz", "overwrite"),
        ("repair model.onnx -o a.onnx", "input 'x' is missing"),
        ("repair model.onnx -o absent/a.onnx loud.npz", "absent"),
    ],
)
def test_misuse_is_refused_with_its_cause(command, line, cause):
    assert_refused(command(line), cause)


def test_a_node_that_throws_is_no_verdict(command, tmp_path):
    text = "g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, x) }"
    onnx.save(model(text), tmp_path / "bad.onnx")
    for name in ("run", "forecast", "compare"):
        command("run half.onnx -i loud.npz")  # whose finding is not this model's
        assert_refused(command(f"{name} bad.onnx -i quiet.npy"), "node 'n_y' (MatMul) threw")


def test_a_number_is_an_input_with_no_axes(command, tmp_path):
    text = "g (float16[2] x, float16 k, bool b) => (float16[2] y) { h = Mul(x, k)\n y = Where(b, h, x) }"  # noqa: E501
    onnx.save(model(text), tmp_path / "k.onnx")
    assert command("run k.onnx 2:fp16:300 3 true")[0] == 0
    assert command("run k.onnx 2:fp16:300 300 true")[0] == 1


def test_repair_writes_a_verified_file_and_prints_the_block_list(command, tmp_path):
    code, out, err = command("repair model.onnx -o fixed.onnx -i loud.npz -i quiet.npy --json p")
    assert code == 0, err
    got = under_reference(onnx.load(tmp_path / "fixed.onnx"), x=OTHER)[0]
    assert distance(got, under_reference(norm(), x=OTHER)[0]) < 0.002
    printed = json.loads(out.partition("block list: ")[2])
    assert printed == halfwatch.Plan.load(tmp_path / "p").block_list and "n_squares" in printed
    assert command("run fixed.onnx -i loud.npz --require-dtype fp16")[0] == 0


def test_a_file_that_is_written_wrong_is_not_kept(command, tmp_path, monkeypatch):
    from halfwatch._onnx import files

    monkeypatch.setattr(files, "write", lambda _, path, __: onnx.save(converted(norm()), path))
    code, out, _ = command("repair model.onnx -o fixed.onnx -i loud.npz")
    assert code == 1 and "the written model" in out and not (tmp_path / "fixed.onnx").exists()


def test_weights_that_were_beside_the_model_are_beside_its_repair(command, tmp_path):
    proto = model(
        onnx_graphs.NORM.replace("8]", "64]"),
        w=numpy.eye(64, dtype="f4"),
        v=numpy.eye(64, dtype="f4"),
    )
    onnx.save(proto, tmp_path / "big.onnx", save_as_external_data=True, location="old.onnx.data")
    before = (tmp_path / "old.onnx.data").read_bytes()
    assert command("repair big.onnx -o new.onnx 3x64")[0] == 0
    assert (tmp_path / "new.onnx.data").stat().st_size == len(before) / 2
    assert halfwatch.load_onnx(tmp_path / "new.onnx")(torch.ones(1, 64)).mean() == pytest.approx(1)
    code, _, err = command("repair big.onnx -o old.onnx 3x64")
    assert code == 2 and "would overwrite old.onnx.data" in err
    assert (tmp_path / "old.onnx.data").read_bytes() == before


def test_a_terminal_shows_progress_and_a_pipe_does_not(command, tmp_path):
    assert "nodes" not in command("run model.onnx -i quiet.npy")[2]
    start = "from halfwatch._cli import commands, onnx; onnx.PATIENCE = 0; commands.command()"
    ours, theirs = pty.openpty()
    words = [sys.executable, "-c", start, "run", "model.onnx", "quiet.npy"]
    environment = {**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "24", "TQDM_MININTERVAL": "0"}
    subprocess.run(words, cwd=tmp_path, stderr=theirs, check=True, timeout=120, env=environment)
    shown = os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert b"7/7" in shown and b"halfwatch: ok" in shown


def test_without_its_packages_onnx_is_refused_and_the_rest_works(command, tmp_path):
    (tmp_path / "onnx.py").write_text("raise ImportError(name='onnx')")
    result = execute(tmp_path, *MODULE, "model.onnx", "quiet.npy")
    assert_refused(result, "ONNX needs onnx: pip install 'halfwatch[onnx]'")
