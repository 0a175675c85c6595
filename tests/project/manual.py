"""Follows a page of the manual from top to bottom, in a folder of its own, as a reader would.

A block whose first line is a comment with a file's name is written to that file. Any other is run
by the method of `Reader` that is named for its language. A `text` block is what the block before
it must print. What a page takes for granted, such as `model`, is in manual_setups.py for Python
and the shell, and in the `Manual` fixture of consumer/app_tests.cpp for C++.
"""

import contextlib
import dataclasses
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import halfwatch
from commands import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\S+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PACKAGING = "tests/slow/packaging_check.py"
# Commands that take minutes, and what runs them instead. test_manual.py checks that it does.
SLOW = {
    "make test": ".ci/run",
    "make demo": PACKAGING,
    "pip install .": PACKAGING,
    "pip install '.[onnx,rescale]'": PACKAGING,
    "cmake -B build": PACKAGING,
    "cmake --build build -j2": PACKAGING,
    "cmake --install build --prefix ~/.local": PACKAGING,
}


@dataclasses.dataclass
class Block:
    page: str
    line: int
    language: str
    code: str
    shown: str = ""

    @property
    def file(self):
        named = re.match(r"(?:#|//) (\S+\.\w+)\n", self.code)
        return named and named[1]

    @property
    def name(self):
        return re.sub(r"\W", "_", f"{Path(self.page).stem}_{self.line}")


def parse(page, text):
    """Refuses code that no test would run."""
    stray = re.search(r"(?:```|~~~|\n\n(?: {4}|\t)).*", FENCED.sub("", text))
    assert not stray, f"{page}: code needs ``` and a language, at a line's start: {stray[0]}"
    found = []
    for match in FENCED.finditer(text):
        block = Block(page, text.count("\n", 0, match.start(2)) + 1, *match.groups())
        place = f"{page}:{block.line}"
        if block.language == "text":
            is_output = found and not found[-1].shown and not found[-1].file
            assert is_output, f"{place}: this is the output of no block"
            found[-1].shown = block.code
        elif block.language != "{toctree}":
            can_run = block.file or hasattr(Reader, f"run_{block.language}")
            assert can_run, f"{place}: Reader has no run_{block.language}"
            found.append(block)
    for index, block in enumerate(found):
        # CMake finds its own file; any other must be named by the page's other code.
        others = "".join(one.code for one in found[:index] + found[index + 1 :])
        is_used = not block.file or block.file.replace("CMakeLists.txt", "cmake -B") in others
        assert is_used, f"{page}:{block.line}: nothing uses {block.file}"
    return found


def blocks(page):
    return parse(page, (ROOT / page).read_text())


def snippets(language):
    """The blocks of all pages that are no whole files."""
    found = [block for page in PAGES for block in blocks(page)]
    return [block for block in found if block.language == language and not block.file]


def commands(code):
    """Each line's command, and its exit status: 0 unless its comment says "exits with N"."""
    for line in code.replace("\\\n", "").splitlines():
        command, _, comment = line.partition(" # ")
        status = re.search(r"exits with (\d+)", comment)
        yield command.strip(), int(status[1]) if status else 0


def assert_shows(output, block):
    """A page may leave lines out, and put ... for a part of one."""
    rest = iter(output.splitlines())
    for line in block.shown.splitlines():
        pattern = re.escape(line).replace(r"\.\.\.", ".*")
        is_there = any(re.fullmatch(pattern, one) for one in rest)
        assert is_there, f"{block.page}:{block.line} printed\n{output}\nand not\n{line}"


class Reader:
    """Each `run_` method returns what its block printed."""

    def __init__(self, names, consumer):
        """`names` are the globals of the Python blocks, and `consumer()` gives its build folder."""
        self.names, self.consumer = names, consumer

    def follow(self, page_blocks):
        for block in page_blocks:
            if block.file:
                Path(block.file).write_text(block.code)
            else:
                assert_shows(getattr(self, f"run_{block.language}")(block), block)

    def run_python(self, block):
        """In the page's one namespace. A function that is named as a test is called."""
        before = set(self.names)
        code = compile("\n" * (block.line - 1) + block.code, ROOT / block.page, "exec")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, self.names)
            for name in sorted(self.names.keys() - before):
                if name.startswith("test_"):
                    self.names[name]()
        return output.getvalue()

    def run_sh(self, block):
        """Each line in a shell of its own."""
        return "".join(self.shell(*one) for one in commands(block.code) if one[0] not in SLOW)

    def run_cpp(self, block):
        """consumer_build.py has made it the body of a test."""
        output = self.shell(f"'{self.consumer()}/app_tests' --gtest_filter=Manual.{block.name}")
        assert "[  PASSED  ] 1 test." in output
        return output

    def run_cmake(self, block):
        """consumer_build.py has made it part of its project."""
        assert block.code in (self.consumer().parent / "consumer/manual.cmake").read_text()
        return ""

    def run_diff(self, block):
        header, *lines = block.code.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
        file = Path(header.removeprefix("--- ").strip())
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))
        return ""

    def run_yaml(self, block):
        """The steps of a GitHub workflow."""
        steps = re.findall(r"- run: (.*)", block.code)
        assert steps, f"{block.page}:{block.line} has nothing to run"
        return "".join(map(self.shell, steps))

    @staticmethod
    def shell(command, status=0):
        environment = os.environ | {
            "CMAKE_PREFIX_PATH": str(Path(halfwatch.__file__).parent),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-ec", f"exec 2>&1\n{command}"],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert done.returncode == status, f"{command}\n{done.stdout}"
        # Python's status for an exception is that of a finding.
        assert "Traceback (most recent call last)" not in done.stdout, done.stdout
        return done.stdout
