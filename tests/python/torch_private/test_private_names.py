"""Torch's private names are used in one package alone, and each of them is still there."""

import ast
import pkgutil
import re

import pytest

from commands import ROOT

PACKAGE = ROOT / "python/halfwatch"
LAYERS = ["_C", "_base", "_torch_private", "_watch", "_repair", "_onnx", "_cli"]


def private_names(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names.update(prefix + alias.name for alias in node.names)
    return {name for name in names if re.fullmatch(r"torch(\.\w+)*\._[A-Za-z][\w.]*", name)}


def sources(inside):
    files = sorted(PACKAGE.rglob("*.py"))
    return [file for file in files if ("_torch_private" in file.parts) == inside]


def test_no_other_package_uses_one():
    assert private_names("from torch.utils import _pytree; torch._C.x; torch.__version__") == {
        "torch.utils._pytree",
        "torch._C",
        "torch._C.x",
    }
    assert [name for file in sources(False) for name in private_names(file.read_text())] == []


@pytest.mark.parametrize("file", sources(True), ids=lambda file: file.stem)
def test_each_is_still_there(file):
    found = [pkgutil.resolve_name(name) for name in private_names(file.read_text())]
    assert None not in found


def test_a_layer_imports_only_those_before_it():
    for file in PACKAGE.glob("_*/**/*.py"):
        own, *inner = file.relative_to(PACKAGE).parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > len(inner):
                imported = (node.module or node.names[0].name).partition(".")[0]
                assert LAYERS.index(imported) < LAYERS.index(own), file
