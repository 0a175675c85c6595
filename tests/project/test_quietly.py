"""What `make demo` shows while it builds."""

import os
import pty
import subprocess

from commands import ROOT, execute

QUIETLY = ROOT / "cmake/quietly.sh"
BUILD = "echo 'halfwatch: installing x' >&2; echo '[1/2] a.cpp'; echo noise; echo '[100%] b.cpp'"


def test_a_build_shows_one_line_and_what_it_installs(tmp_path):
    shown = "halfwatch: building; the log is in logs/a\nhalfwatch: installing x\n"
    assert execute(tmp_path, QUIETLY, "logs/a", "sh", "-c", BUILD) == (0, "", shown)
    assert "noise" in (tmp_path / "logs/a").read_text()


def test_a_failure_shows_the_log_and_keeps_its_status(tmp_path):
    status, _, err = execute(tmp_path, QUIETLY, "log", "sh", "-c", f"{BUILD}; exit 3")
    assert (status, "noise" in err, "the build failed" in err) == (3, True, True)


def test_a_terminal_gets_each_step_on_the_same_line(tmp_path):
    reader, terminal = pty.openpty()
    subprocess.run([QUIETLY, tmp_path / "log", "sh", "-c", BUILD], stderr=terminal, check=True)
    os.write(terminal, b"END\n")
    with os.fdopen(reader, "rb") as screen:
        installs, steps = screen.readline(), screen.readline()
    os.close(terminal)
    assert installs.endswith(b"\x1b[Khalfwatch: installing x\r\n")
    assert steps.endswith(b"building [1/2]\r\x1b[Khalfwatch: building [100%]\r\x1b[KEND\r\n")
