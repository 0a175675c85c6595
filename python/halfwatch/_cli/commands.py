"""The commands' arguments, outputs and exit status."""

import argparse
import contextlib
import os
import signal
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .. import _C
from .._base import version
from .._base.text import cause_of
from .._repair.exported import load
from .._watch.options import make_options
from .._watch.package import compile_package
from .._watch.process import Exit
from . import exported, flags, onnx, repair, script

OK, FINDING, MISUSE, UNOBSERVED = range(4)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _C.Error(f"{message}; see {self.prog} --help")


def make_parser(
    rest: str = argparse.REMAINDER, prog: str = "python -m halfwatch", command: str = "run"
) -> Parser:
    parser = Parser(
        prog=prog,
        description="Watches a script, a module, an exported program or an ONNX model, and reports "
        "on stderr. A model file is code: run only those you trust.",
        epilog="Exit status: 0 ok, 1 a finding or a regression, 2 misuse or a failed program, "
        "3 unobserved.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("program", nargs="?", type=Path, help="script.py, a module, model.pt2 or model.onnx")
    add("args", nargs=rest, help="the script's arguments, or a model's input files")
    flags.add(parser, "--input", default=[])
    flags.add(parser, "-m", dest="module")
    if command == "forecast":
        flags.add(parser, "--dtype", help="the format to forecast for (default fp16)")
    else:
        flags.add(parser, "--dtype", choices=exported.DTYPES)
    if command == "compare":
        flags.add(parser, "--tolerance", default=0.1, help="the relative error that ruins a result")
    flags.add(parser, "--accumulate", choices=("fp32", "fp16"))
    flags.add(parser, "--baseline-bits", default=1)
    for flag in ("--baseline", "--json", "--html", "--table", *(row[0] for row in flags.OPTIONS)):
        flags.add(parser, flag)
    flags.add(parser, "--compiled", choices=("probes", "eager"))
    flags.add(parser, "--cmake-dir")
    return parser


def library_options(chosen: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(chosen, name) for name, _, _ in _C.OPTIONS}
    options["compiled"] = chosen.compiled
    if chosen.capture_dir:  # the script may change the working directory
        options["capture_dir"] = chosen.capture_dir.absolute()
    try:
        make_options(None, options)
    except TypeError as error:  # such as a number that is too large
        raise _C.Error(str(error)) from None
    return options


def outputs(chosen: argparse.Namespace, read: list[str]) -> dict[str, Path | int]:
    """Where each of "json" and "html" goes, if it was asked for: a file, or a descriptor."""
    files = {
        name: _C.for_this_rank(file) for name in ("json", "html") if (file := getattr(chosen, name))
    }
    _C.check_outputs(files.get("json", ""), files.get("html", ""), [*read, chosen.baseline or ""])
    return {
        name: take_standard_output() if getattr(chosen, name) == "-" else file.absolute()
        for name, file in files.items()
    }


def take_standard_output() -> int:
    """Returns a descriptor for it, and sends whatever the program prints to standard error."""
    descriptor = os.dup(1)
    os.dup2(2, 1)
    return descriptor


def write(place: Path | int, text: str) -> None:
    if isinstance(place, Path):
        _C.write_file(place, text)
        return
    try:
        with open(place, "w", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise _C.Error(f"cannot write to standard output: {error.strerror}") from None


class Presenter:
    """Prints and saves a report, and holds it to the baseline, which is read before the work."""

    def __init__(self, chosen: argparse.Namespace, read: list[str]) -> None:
        if not chosen.baseline_bits >= 0:
            raise _C.Error(f"--baseline-bits must be at least 0, not {chosen.baseline_bits}")
        self._chosen = chosen
        self._baseline = _C.Report.load(chosen.baseline) if chosen.baseline else None
        self._saves = outputs(chosen, read)
        self._streams = sys.stdout, sys.stderr  # the program may put others in their place

    def __call__(self, report: _C.Report) -> int:
        try:
            for name, place in self._saves.items():
                write(place, report.to_json() if name == "json" else report.to_html())
        finally:
            regressed = self._print(report)
        return FINDING if report.first or regressed else OK if report.ok else UNOBSERVED

    def _print(self, report: _C.Report) -> bool:
        """Returns whether a site is worse off than in the baseline."""
        for stream in self._streams:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        text = report.to_table() if self._chosen.table else ""
        text += report.to_text(colour=os.isatty(2) and not os.environ.get("NO_COLOR"))
        regressed, verdict = False, ""
        if self._baseline is not None:
            bits = self._chosen.baseline_bits
            regressed, verdict = _C.against_baseline(self._baseline, report, bits)
        with open(2, "w", encoding="utf-8", closefd=False) as stream:
            stream.write(text + verdict)
        return regressed


def watch_program(chosen: argparse.Namespace, command: str = "run") -> int:
    path: Path = chosen.program
    if not chosen.module and not path.is_file():
        raise _C.Error(f"{path}: there is no such file")
    options = library_options(chosen)
    if chosen.accumulate and not onnx.is_onnx(path):
        raise _C.Error("--accumulate is for ONNX models")
    if is_program_file(chosen):
        if chosen.input and chosen.args:
            raise _C.Error("give all the inputs with --input, or none, so that they have an order")
        inputs = chosen.input or chosen.args
        present = Presenter(chosen, [str(path), *inputs])
        if onnx.is_onnx(path):
            return present(onnx.examine(command, chosen, inputs, options))
        return present(exported.watch_exported(path, inputs, chosen.dtype, options))
    if chosen.dtype or chosen.input:
        raise _C.Error("--dtype and --input are for .pt2 and .onnx files; a script chooses its own")
    present = Presenter(chosen, [str(path), *chosen.args])
    program = (
        script.module(str(path), chosen.args) if chosen.module else script.script(path, chosen.args)
    )
    if script.watch_program(program, options, present) or Exit.status == FINDING:
        return Exit.status
    print("halfwatch: the program failed, so this covers only what ran", file=sys.stderr)
    return MISUSE


def is_program_file(chosen: argparse.Namespace) -> bool:
    return not chosen.module and (chosen.program.suffix == ".pt2" or onnx.is_onnx(chosen.program))


def watch_module_arguments() -> int:
    parser = make_parser()
    chosen = parser.parse_args()
    if chosen.cmake_dir:
        print(version.HERE / "lib/cmake/halfwatch")
        return OK
    if chosen.program is None:
        parser.error("give a script, -m and a module, or a .pt2 or .onnx file")
    if is_program_file(chosen):  # it has no options of its own, so ours may follow it
        chosen = make_parser(rest="*").parse_intermixed_args()
    return watch_program(chosen)


def examine_file() -> int:
    command = sys.argv[1]
    parser = make_parser("*", f"halfwatch {command}", command)
    chosen = parser.parse_intermixed_args(sys.argv[2:])
    if chosen.program is None or not is_program_file(chosen):
        parser.error("give the model first")
    return watch_program(chosen, command)


def compile_exported() -> int:
    parser = Parser(
        prog="halfwatch compile",
        description="Builds an AOTInductor package with probes, so that a watch sees its kernels. "
        "A model file is code: compile only those you trust.",
    )
    parser.add_argument("program", type=Path, help="model.pt2, from torch.export.save")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PACKAGE.pt2")
    chosen = parser.parse_args(sys.argv[2:])
    if not chosen.program.is_file():
        raise _C.Error(f"{chosen.program}: there is no such file")
    if chosen.output.exists() and chosen.output.samefile(chosen.program):
        raise _C.Error(f"-o would overwrite {chosen.program}")
    program = load(chosen.program)
    try:
        compile_package(program, chosen.output)
    except _C.Error:
        raise
    except Exception as error:
        raise _C.Error(f"{chosen.program}: Inductor cannot compile it: {cause_of(error)}") from None
    return OK


def repair_model() -> int:
    parser = Parser(
        prog="halfwatch repair",
        description="Writes a model that is right in fp16 or bf16, and needs no halfwatch. "
        "A model file is code: repair only those you trust.",
        allow_abbrev=False,
    )
    repair.add_arguments(parser)
    chosen = parser.parse_intermixed_args(sys.argv[2:])
    saved = take_standard_output() if chosen.json == "-" else Path(chosen.json)
    plan = repair.repair_file(chosen)
    print(plan, end="")
    if not plan.verified:
        return FINDING
    if chosen.json:
        write(saved, plan.to_json())
    return OK


def main(action: Callable[[], int] = watch_module_arguments) -> int:
    try:
        return action()
    except _C.Error as error:
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error))
        print(f"halfwatch: {line}", file=sys.stderr)
        return MISUSE


def is_exported(word: str) -> bool:
    if not word.endswith(".pt2") or not zipfile.is_zipfile(word):
        return False
    try:
        with zipfile.ZipFile(word) as archive:
            return not any("/aotinductor/" in name for name in archive.namelist())
    except zipfile.BadZipFile:  # the compiled command has the words for that
        return False


def command() -> None:
    """The `halfwatch` entry point, which hands over to the compiled command where it can."""
    name, words = "".join(sys.argv[1:2]), sys.argv[2:]
    has_onnx = any(map(onnx.is_onnx, words))
    if name == "compile":
        sys.exit(main(compile_exported))
    if (name in onnx.COMMANDS and has_onnx) or (name == "run" and any(map(is_exported, words))):
        sys.exit(main(examine_file))
    if name == "repair" and (has_onnx or any(map(is_exported, words))):
        sys.exit(main(repair_model))
    program = version.HERE / "bin/halfwatch"
    # Python ignores these, and the program under `halfwatch exec` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["halfwatch", *sys.argv[1:]])
