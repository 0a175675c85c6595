"""The manual's size, links and lists, and the API's sentences. test_installed.py runs its code."""

import inspect
import re
import shutil
import subprocess
import typing
from xml.etree import ElementTree

import pytest

import halfwatch
from manual import FENCED, PAGES, ROOT, SLOW, Reader, commands, parse, snippets


def prose(page):
    return FENCED.sub("", (ROOT / page).read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manual_has_at_most_2000_lines():
    assert sum((ROOT / page).read_text().count("\n") for page in PAGES) <= 2000


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", prose("README.md"), re.MULTILINE)
    assert {"README.md", "docs/index.md", *listed} == set(PAGES)


def test_each_page_that_the_source_cites_exists():
    folders = ("bench", "cmake", "cuda", "examples", "include", "python", "src", "tests/slow")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.*")]
    assert [
        f"{file}: {page}"
        for file in [ROOT / "Makefile", *files]
        if file.suffix in ("", ".cpp", ".cu", ".h", ".py", ".pyi", ".sh")
        for page in re.findall(r"docs/\w+\.md", file.read_text())
        if page not in PAGES
    ] == []


def test_each_make_target_that_the_manual_names_exists():
    named = re.findall(r"`make ([\w-]+)", "".join(map(prose, PAGES)))
    rules = re.findall(r"^([\w -]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(named) <= set(" ".join(rules).split())


@pytest.mark.parametrize(("command", "runner"), SLOW.items())
def test_a_slow_command_is_run_elsewhere(command, runner):
    assert (command, 0) in [one for block in snippets("sh") for one in commands(block.code)]
    assert re.search(rf'(^|"){re.escape(command)}("|$)', (ROOT / runner).read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    "text",
    [
        "```rust\nmain()\n```\n",
        "```\nls\n```\n",
        "~~~sh\nls\n~~~\n",
        "- A list\n  ```sh\n  ls\n  ```\n",
        "Indented:\n\n    ls\n",
        "```text\nthe output of nothing\n```\n",
        "```python\n# unused.py\n```\n",
        "```yaml\nsteps: []\n```\n",
        "```sh\nfalse\ntrue\n```\n",
        "```sh\ntrue   # exits with 1\n```\n",
        "```python\nprint(12)\n```\n\n```text\n1\n```\n",
        "```python\ndef test_it():\n    assert False\n```\n",
    ],
)
def test_a_block_that_is_not_run_or_not_true_fails(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError):
        Reader({}, None).follow(parse("page.md", text))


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
    assert sorted(listed) == sorted([*halfwatch.__all__, *3 * ["integrations"]])


def test_the_typed_options_are_the_librarys_and_the_manuals():
    typed = set(halfwatch.Options.__annotations__)
    library = {name for name, _, _ in halfwatch._C.OPTIONS}
    assert typed == library | {"callback", "compiled", "on_finding"}
    table = (ROOT / "docs/reference.md").read_text().split("### Rules")[0]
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
