"""docstrings.py STUB OUT: writes the stub's docstrings as C++ initialisers, so help() has them."""

import ast
import json
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path


def docstrings(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, object]]:
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            yield prefix + node.name, text
        if isinstance(node, ast.ClassDef):
            yield from docstrings(node.body, f"{prefix}{node.name}.")
    for pair in pairwise(body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(sentence)):
                yield prefix + name, sentence


if __name__ == "__main__":
    stub, out = map(Path, sys.argv[1:])
    found = docstrings(ast.parse(stub.read_bytes()).body)
    out.write_text(
        "".join(f"{{{json.dumps(name)}, {json.dumps(text)}}},\n" for name, text in found)
    )
