"""The tutorial and the guide by symptom, followed as a reader would, and the API's sentences."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path
from xml.etree import ElementTree

import pytest

import halfwatch
from manual import ROOT, assert_shows, examples


def apply_diff(folder, diff):
    header, *lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    file = folder / header.removeprefix("--- ").strip()
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def test_the_tutorial(tmp_path):
    environment = os.environ | {
        "CMAKE_PREFIX_PATH": str(Path(halfwatch.__file__).parent),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    statuses = []

    def shell(commands, shown=""):
        done = subprocess.run(
            ["bash", "-ec", f"exec 2>&1\n{commands}"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert (done.returncode != 0) == ("FAILED" in shown), done.stdout
        assert_shows(done.stdout, shown)
        statuses.append(done.returncode)

    for language, code, shown in examples("docs/tutorial.md"):
        if language == "sh":
            shell(code, shown)
        elif language == "diff":
            apply_diff(tmp_path, code)
        elif language == "yaml":
            shell("\n".join(re.findall(r"run: (.*)", code)), "100% tests passed")
        else:
            (tmp_path / code.split()[1]).write_text(code)
    assert statuses == [1, 0, 0, 0, 0, 0]


def test_the_guide_by_symptom(capsys):
    names = {}
    checked = 0
    for _, code, shown in examples("docs/symptoms.md"):
        exec(code, names)
        assert_shows(capsys.readouterr().out, shown)
        checked += bool(shown)
    assert checked == 7


def public_names(owner, names):
    for name in names:
        value = inspect.getattr_static(owner, name)
        value = getattr(value, "__func__", value)
        yield f"{owner.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public_names(value, value.__all__)
        elif inspect.isclass(value):
            yield from public_names(value, (one for one in vars(value) if one[0] != "_"))


def test_every_public_python_name_has_a_sentence():
    names = dict(public_names(halfwatch, halfwatch.__all__))
    assert {"Report.ok", "Entry.after", "halfwatch.testing.assert_no_overflow"} <= names.keys()
    assert [
        name for name, value in names.items() if not re.search(r"\.\s*$", value.__doc__ or "")
    ] == []


def cpp_names_without_comments(folder):
    """From Doxygen's output, since its warnings pass over free functions and enumerators."""
    (folder / "build/docs").mkdir(parents=True)
    subprocess.run(["doxygen", ROOT / "docs/Doxyfile"], cwd=folder, check=True)
    for file in (folder / "build/docs/doxygen/xml").glob("*.xml"):
        for node in ElementTree.parse(file).iterfind(".//*[briefdescription]"):
            comment = [
                *node.find("briefdescription").itertext(),
                *node.find("detaileddescription").itertext(),
            ]
            if not (
                "".join(comment).strip()
                or node.get("prot", "public") != "public"
                or node.get("kind") in ("dir", "file", "friend", "namespace")
                or node.findtext("argsstring", "").endswith("=delete")
            ):
                yield node.findtext("name") or node.findtext("compoundname")


def test_every_public_cpp_name_has_a_comment(tmp_path, missing):
    if not shutil.which("doxygen"):
        missing("Doxygen is not installed")
    shutil.copytree(ROOT / "include", tmp_path / "include")
    (tmp_path / "include/halfwatch/planted.h").write_text(
        "#define MACRO 1\n"
        "namespace halfwatch { int function(); struct Type { int field; }; enum Enum { value }; }\n"
    )
    planted = ["Enum", "MACRO", "field", "function", "halfwatch::Type", "value"]
    assert sorted(cpp_names_without_comments(tmp_path)) == planted


def test_the_reference_lists_every_public_name():
    listed = re.findall(r":: halfwatch\.(\w+)", (ROOT / "docs/api/python.rst").read_text())
    assert sorted(listed) == sorted(halfwatch.__all__)


def test_the_typed_options_are_the_librarys_and_the_manuals():
    typed = set(halfwatch.Options.__annotations__)
    library = {name for name, _, _ in halfwatch._C.OPTIONS}
    assert typed == library | {"callback", "compiled", "on_finding"}
    table = (ROOT / "docs/options.md").read_text().split("## Rules")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert set(listed) == typed | {"model"}
    header = (ROOT / "include/halfwatch/options.h").read_text()
    assert listed == [
        *re.findall(r"^  \w.* (\w+)(?:\{\}| = .*);$", header, re.MULTILINE),
        "compiled",
    ]


@pytest.mark.parametrize(
    "function",
    [
        halfwatch.Watch.__init__,
        halfwatch.watch,
        halfwatch.run,
        halfwatch.forecast,
        halfwatch.compare,
        halfwatch.repeat,
        halfwatch.find_plan,
        halfwatch.testing.assert_no_overflow,
    ],
)
def test_a_function_declares_its_options(function):
    assert typing.get_args(function.__annotations__["options"]) == (halfwatch.Options,)
