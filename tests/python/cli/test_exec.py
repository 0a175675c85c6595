"""`halfwatch exec`, on support/programs and the examples, which `make test` builds."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import halfwatch
from commands import COMMAND, PROGRAMS, ROOT, assert_refused, execute

HOST = PROGRAMS / "test_host"
OPS = {"norm": "mul", "gate": "mul", "scores": "matmul", "cache": "copy_"}


def marked_line(file, mark):
    lines = (ROOT / file).read_text().splitlines()
    (number,) = [i for i, line in enumerate(lines, 1) if line.endswith(mark)]
    return f"{file}:{number}"


FAULT = marked_line("tests/support/programs/host.cpp", "// the fault")


def watch(folder, *command, options=()):
    return execute(folder, COMMAND, "exec", *options, "--", *command)


@pytest.mark.parametrize("fault", OPS)
def test_the_decoders_faults_have_their_lines_linked_and_not(fault, tmp_path):
    line = marked_line("examples/decoder.cpp", f"// fault: {fault}")
    status, linked, _ = execute(tmp_path, PROGRAMS / "decode_watched", fault)
    assert status == 1
    assert re.match(
        rf".* overflow in aten::{OPS[fault]} .*\n  at +layers\.1\S* +\S+{line}\n", linked
    )
    status, out, _ = watch(tmp_path, PROGRAMS / "decode", fault, options=["--json", "r.json"])
    assert (status, out) == (1, execute(tmp_path, PROGRAMS / "decode", fault)[1])
    first = halfwatch.Report.load(tmp_path / "r.json").first
    assert (first.kind, first.op) == ("overflow", f"aten::{OPS[fault]}")
    assert first.source.endswith(line)
    assert "examples/decode" in first.callers[0]


def test_a_healthy_decoder_keeps_to_its_baseline_at_another_size(tmp_path):
    assert execute(tmp_path, PROGRAMS / "decode_watched")[0] == 0
    gate = ["--require-dtype", "fp16", "--min-headroom-bits", "4"]
    decode = PROGRAMS / "decode"
    assert watch(tmp_path, decode, "none", "2", "32", options=[*gate, "--json", "b.json"])[0] == 0
    status, _, err = watch(tmp_path, decode, "none", "5", "80", options=["--baseline", "b.json"])
    assert (status, "no site is worse off" in err) == (0, True), err
    assert watch(tmp_path, decode, options=["--require-dtype", "bf16"])[0] == 3


def test_a_drift_with_no_finding_fails_against_a_small_baseline(tmp_path):
    record = ["exec", "--max-ops", "1", "--json", "b.json", "--", "build/decode"]
    gate = ["exec", "--baseline", "b.json", "--html", "report.html", "--", "build/decode"]
    (tmp_path / "build").symlink_to(PROGRAMS)
    assert execute(tmp_path, COMMAND, *record)[0] == 0
    assert execute(tmp_path, COMMAND, *gate)[0] == 0
    status, _, err = execute(tmp_path, COMMAND, *gate, "drift")
    assert (status, err[:13], "fp16 headroom fell" in err) == (1, "halfwatch: ok", True), err
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("strip", ["--strip-debug", "--strip-all"])
def test_without_debug_information_addr2line_finds_the_line(strip, tmp_path):
    subprocess.run(["objcopy", strip, PROGRAMS / "decode_watched", tmp_path / "app"], check=True)
    text = execute(tmp_path, tmp_path / "app", "gate")[1]
    place = text.splitlines()[1]
    assert ("example::" in place) == (strip == "--strip-debug")
    offset = re.search(r"/app\+(0x[0-9a-f]+)\)?, under \S+decode_watched.cpp:\d+$", place)[1]
    lines = execute(tmp_path, "addr2line", "-ie", PROGRAMS / "decode_watched", offset)[1]
    assert marked_line("examples/decoder.cpp", "// fault: gate") in lines


@pytest.mark.parametrize(
    "ending",
    [
        *("return", "exit", "_exit", "quick_exit", "errx", "exit on a thread", "pthread_exit"),
        *("thread", "early pool", "parallel_for", "launch", "fork"),
    ],
)
def test_every_thread_and_ending_is_reported(ending, tmp_path):
    status, out, err = watch(tmp_path, HOST, "300", ending)
    assert (status, out, FAULT in err, "unseen" in err) == (1, "", True, False), err


@pytest.mark.parametrize("ending", ["return", "fork", "plugin", "convolve"])
def test_a_healthy_program_is_ok(ending, tmp_path):
    status, _, err = watch(tmp_path, HOST, "3", ending)
    assert (status, err.count("\n")) == (0, 1), err


def test_the_ops_inside_a_kernel_are_not_the_programs(tmp_path):
    assert watch(tmp_path, HOST, "300", "convolve", options=["--json", "r.json"])[0] == 1
    report = halfwatch.Report.load(tmp_path / "r.json")
    assert [op.op for op in report.ops] == ["aten::full", "aten::full", "aten::conv3d"]


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [("fail", 7, FAULT), ("throw", 134, FAULT), ("kill", 137, "before it could report")],
)
def test_a_failed_program_keeps_its_status(ending, status, said, tmp_path):
    result = watch(tmp_path, HOST, "300", ending)
    assert (result[0], said in result[2]) == (status, True), result[2]


@pytest.mark.parametrize(
    "server",
    ["busy", "idle", "worker", "graceful", "exit in handler", "raise in handler", "sigwait"],
)
@pytest.mark.parametrize(
    ("value", "status", "number", "send"),
    [("300", 1, signal.SIGTERM, os.kill), ("3", 0, signal.SIGINT, os.killpg)],
    ids=["broken, to the command", "healthy, to the group"],
)
def test_a_server_ends_by_a_signal(server, value, status, number, send):
    with subprocess.Popen(
        ["env", "--default-signal=INT", COMMAND, "exec", "--", HOST, value, server],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            send(process.pid, number)
            out, err = process.communicate(timeout=50)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert (process.returncode, out, FAULT in err) == (status, "", status == 1), err


def test_a_script_may_start_several_programs_and_change_folder(tmp_path):
    script = f"cd /; cat; {HOST} 3 return; {HOST} 300 return"
    done = subprocess.run(
        [COMMAND, "exec", "--capture-dir", "kept", "--label", b"\xff", "sh", "-c", script],
        cwd=tmp_path,
        input="from standard input",
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (1, "from standard input")
    assert FAULT in done.stderr
    assert len(list(tmp_path.glob("kept/*.hwcapture"))) == 1


def test_a_program_that_is_linked_with_halfwatch_too(tmp_path):
    status, out, err = watch(tmp_path, PROGRAMS / "decode_watched")
    assert (status, out[:13], err[:13]) == (0, "halfwatch: ok", "halfwatch: ok")


def test_what_cannot_be_watched_is_never_ok(tmp_path):
    assert_refused(watch(tmp_path, "true"), "true is not linked with LibTorch")
    assert watch(tmp_path, "sh", "-c", "exit 9")[0] == 9
    assert_refused(watch(tmp_path, "./absent"), "./absent: cannot run it: No such file")
    assert_refused(watch(tmp_path, sys.executable, "-c", "import torch"), "python -m halfwatch")
    assert watch(tmp_path, HOST, "3", "nothing")[0] == 3
    assert_refused(watch(tmp_path, "true", options=["--json", "-"]), "standard output")
    assert_refused(watch(tmp_path, "touch", "ran", options=["--allow", "poww"]), "no op aten::poww")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("version", "code"),
    [("2.9.1", "long aoti_torch_abi_version() { return 0x020901L << 40; }"), ("an older one", "")],
)
def test_another_libtorch_goes_on_unwatched(version, code, tmp_path):
    (tmp_path / "torch.c").write_text(code + " int answer() { return 0; }")
    (tmp_path / "app.c").write_text("int answer(); int main() { return answer(); }")
    execute(tmp_path, "cc", "-shared", "-fPIC", "torch.c", "-o", "libtorch_cpu.so")
    execute(tmp_path, "cc", "app.c", "-o", "app", "-L.", "-ltorch_cpu", f"-Wl,-rpath,{tmp_path}")
    status, _, err = watch(tmp_path, "./app")
    built_for = torch.__version__.partition("+")[0]
    assert (status, f"built for LibTorch {built_for} but {version} is" in err) == (2, True), err
    status, _, err = watch(tmp_path, "sh", "-c", f"./app; {HOST} 3 return")
    assert (status, "unseen  process: app:" in err) == (3, True), err


def test_an_installation_whose_path_has_a_space(tmp_path):
    site = tmp_path / "my projects"
    shutil.copytree(COMMAND.parents[1], site / "halfwatch")
    (site / "torch").symlink_to(Path(torch.__file__).parent)
    result = execute(tmp_path, site / "halfwatch/bin/halfwatch", "exec", HOST, "300", "return")
    assert (result[0], FAULT in result[2]) == (1, True), result[2]


def test_the_program_inherits_no_ignored_or_blocked_signal(tmp_path):
    masks = ("grep", "^Sig[BI]", "/proc/self/status")
    entry_point = Path(sys.executable).with_name("halfwatch")

    def standard_signals(*command):
        lines = execute(tmp_path, *command, *masks)[1].splitlines()
        return [int(line.split()[1], 16) % 2**31 for line in lines]

    assert standard_signals(entry_point, "exec", "--") == standard_signals()
