"""`python -m halfwatch` on modules, launchers and jobs that are stopped."""

import signal
import subprocess
import sys

import pytest

import halfwatch
from commands import MODULE, execute

RANKS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
x = torch.full((4,), 300 if dist.get_rank() == 1 else 1).half()
y = x * x
dist.all_reduce(y)
print(y.sum().item())
dist.destroy_process_group()
"""
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


def test_a_module_runs_as_with_python_m(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(
        "import sys, collapsing\n"
        "zeros = collapsing.collapse(300)\n"
        "print(__name__, __spec__.name, sys.argv[0] == __file__, sys.argv[1:], zeros)"
    )
    code, out, err = execute(tmp_path, *MODULE, "-m", "app", "--json", "-m")
    assert (code, out) == (1, "__main__ app.__main__ True ['--json', '-m'] True\n"), err
    code, _, err = execute(tmp_path, *MODULE, "-m", "absent")
    assert code == 2 and "No module named absent" in err


def test_around_torchrun_there_is_one_merged_report(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(RANKS)
    code, _, err = execute(tmp_path, *MODULE, "--json", "all.json", *TORCHRUN, "train.py")
    assert code == 1, err
    assert [path.name for path in tmp_path.glob("*.json")] == ["all.json"]
    report = halfwatch.Report.load(tmp_path / "all.json")
    assert [(found.op, found.rank) for found in report.findings] == [("aten::mul", 1)]
    assert report.unobserved == []


def test_inside_torchrun_each_rank_has_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(RANKS)
    execute(tmp_path, sys.executable, *TORCHRUN, "-m", "halfwatch", "--json", "r.json", "train.py")
    reports = [halfwatch.Report.load(tmp_path / f"r.rank{rank}.json") for rank in (0, 1)]
    assert [report.first.received for report in reports] == [True, False]


def test_a_job_prints_its_first_finding_at_once_and_reports_when_it_is_terminated(tmp_path):
    (tmp_path / "job.py").write_text(
        "import ctypes, torch\n"
        "torch.full((4,), 300).half().square().sum().item()\n"
        "while True: ctypes.CDLL(None).sleep(100)\n"
    )
    words = [*MODULE, "--json", "report.json", "job.py"]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert "so far: fp16 overflow in aten::square" in job.stderr.readline()
            job.terminate()
            assert job.wait(60) == -signal.SIGTERM
        finally:
            job.kill()
    assert halfwatch.Report.load(tmp_path / "report.json").first.op == "aten::square"


ENDINGS = {
    "a signal to itself": ("collapse(300); os.kill(os.getpid(), 15)", -signal.SIGTERM),
    "os._exit": ("collapse(300); os._exit(0)", 1),
    "atexit": ("collapse(1); atexit.register(collapse, 300)", 1),
    "os.system": (
        "os.system(sys.executable + ' -c \"import collapsing as c; c.collapse(300)\"')",
        1,
    ),
    "fork": ("collapse(1)\nif os.fork(): assert os.wait()[1] == 7 << 8\nelse: sys.exit(7)", 0),
    "a loader that is left running": (
        "loader = iter(torch.utils.data.DataLoader(torch.ones(64, 2), num_workers=1))\n"
        "next(loader) * 2",
        0,
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_there_is_one_report_however_the_work_ends(name, tmp_path):
    text, status = ENDINGS[name]
    start = "import atexit, os, sys, torch\nfrom collapsing import collapse\n"
    (tmp_path / "script.py").write_text(start + text)
    code, _, err = execute(tmp_path, *MODULE, "script.py")
    assert (code, err.count("halfwatch: ")) == (status, 1), err


def test_the_users_own_line_is_shown_from_under_many_library_frames(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    calls = "".join(f"def f{depth + 1}(x): return f{depth}(x)\n" for depth in range(12))
    (library / "deep.py").write_text("def f0(x): return x * x\n" + calls)
    (tmp_path / "script.py").write_text(
        "import sys, torch; sys.path.append('site-packages'); import deep\n"
        "y = deep.f12(torch.full((4,), 300).half())\n"
    )
    code, _, err = execute(tmp_path, *MODULE, "script.py")
    assert code == 1 and "deep.py:1" in err and "script.py:2" in err
