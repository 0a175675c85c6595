"""The repair of an eager model, from its plan: in place, or as source."""

import importlib.resources
import textwrap
from collections.abc import Iterable

import torch

from .. import _C
from . import edges


def _changes(submodules: Iterable[_C.Plan.Submodule]) -> edges.Changes:
    def dtype(name: str) -> torch.dtype | None:
        return _C.dtype_named(name) if name else None

    return {one.path: (one.wide, dtype(one.inputs), dtype(one.outputs)) for one in submodules}


def patch(model: torch.nn.Module, dtype: torch.dtype, submodules: list[_C.Plan.Submodule]) -> None:
    edges.convert(model, dtype, _changes(submodules))


def _comment(text: str) -> list[str]:
    plain = "".join(c if c.isprintable() and c.isascii() else ascii(c)[1:-1] for c in text)
    return textwrap.wrap(plain, 100, initial_indent="    # ", subsequent_indent="    # ")


def to_python(plan: _C.Plan) -> str:
    if (submodules := plan.submodules) is None:
        raise _C.Error(
            "to_python needs the plan of an eager model's repair; for a graph, ship the program "
            "that repair returned"
        )
    dtype = _C.dtype_named(plan.dtype)
    by_reason: dict[str, list[_C.Plan.Submodule]] = {}
    for one in submodules:
        by_reason.setdefault(one.why, []).append(one)
    table = []
    for why, alike in by_reason.items():
        table += _comment(why)
        table += [f"    {path!a}: {change}," for path, change in _changes(alike).items()]
    code = importlib.resources.files(__package__).joinpath("edges.py").read_text("utf-8")
    imports, _, rest = code.partition("\n")[2].partition("\n\n\n")
    return "\n".join(
        [
            f'"""Written by halfwatch. `patch(model)` converts the fp32 model to {dtype}."""',
            imports,
            "\nCHANGES: Changes = {",
            *table,
            "}\n\n",
            "def patch(model: torch.nn.Module) -> torch.nn.Module:",
            '    """Changes the model in place, and returns it."""',
            f"    convert(model, {dtype}, CHANGES)",
            "    return model\n\n",
            rest,
        ]
    )
